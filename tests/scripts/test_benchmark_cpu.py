import itertools

import pytest
import torch

from tiny import make_tiny_model


@pytest.fixture
def run_benchmark(capsys):
    def run(script, line):
        script.main([*line.split(), "--rounds", "1", "--threads", str(torch.get_num_threads())])
        lines = capsys.readouterr().out.splitlines()
        return [[cell.strip() for cell in row.split("|")[1:-1]] for row in lines if "×" in row]

    return run


def test_layer_time_is_reported_as_a_ratio_to_each_peer(run_benchmark, monkeypatch):
    from scripts import benchmark_linear

    monkeypatch.setattr(benchmark_linear, "CYCLED_BYTES", 1 << 14)
    measure = benchmark_linear.Benchmark.measure_seconds_per_layer
    durations = itertools.cycle([200e-6, 50e-6, 600e-6, 100e-6])  # CoS-VQ, memory read, BF16, FP32

    def measure_and_replace(benchmark):
        assert measure(benchmark) > 0
        return next(durations)

    monkeypatch.setattr(benchmark_linear.Benchmark, "measure_seconds_per_layer", measure_and_replace)
    rows = run_benchmark(benchmark_linear, "--shapes 64x96 --tokens 1 3 --peers BF16 FP32")
    assert [row[:3] for row in rows] == [["64x96", "2", "1"], ["64x96", "2", "3"]]
    assert [row[-4:] for row in rows] == [["200", "25%", "3.00×", "0.50×"]] * 2


def test_generation_is_reported_as_a_ratio_to_the_peer(run_benchmark, monkeypatch):
    from scripts import benchmark_generate

    monkeypatch.setitem(benchmark_generate.MODEL_CONFIGS, "toy", make_tiny_model().config)
    monkeypatch.setattr(benchmark_generate, "load_peer", lambda *_: lambda *_: [2.0, 2.5, 3.0])
    prefill, decode = run_benchmark(benchmark_generate, "toy --prompt-tokens 8 --new-tokens 3")
    for row, peer_speed in ((prefill, 4), (decode, 2)):
        speed, ratio = row[-1].removesuffix("×)").split(" (")
        assert float(speed) == peer_speed
        assert float(ratio) == pytest.approx(float(row[-2]) / peer_speed, abs=0.02)
