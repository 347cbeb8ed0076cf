"""Compare CoS-VQ with other quantizers on the same models and data. See docs/benchmarks.md."""
