"""Model evaluation: KL divergence, perplexity, lm-eval tasks and speed."""
