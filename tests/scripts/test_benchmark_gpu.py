import pytest
import torch
from torch._dynamo.utils import counters

from tiny import make_tiny_model


@pytest.fixture
def script():
    from scripts import benchmark_gpu

    return benchmark_gpu


@pytest.fixture
def run_benchmark(script, monkeypatch, capsys):
    def run_command(command, depth):
        """Return the cells of the printed table."""
        monkeypatch.setitem(
            script.MODEL_CONFIGS, "toy", make_tiny_model("qwen3", head_dim=16, num_hidden_layers=depth).config
        )
        script.main([*command.split(), "--widths", "toy", "--device", "cpu"])
        return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[3:]]

    return run_command


def test_each_model_generates_and_compiles_into_one_graph(run_benchmark):
    torch.compiler.reset()
    counters.clear()
    rows = run_benchmark("generate --prompt-tokens 24 --new-tokens 2 --rounds 1", depth=1)
    assert [row[0] for row in rows] == ["prefill, 24 tokens", "decode, eager", "decode, compiled"]
    assert counters["stats"]["unique_graphs"] == 2
    assert not counters["graph_break"]


def test_quantizing_is_extrapolated_from_real_runs(run_benchmark, script, monkeypatch):
    clock, quantize = [0], script.quantize_model

    def quantize_and_advance_clock(model, config, plan):
        result = quantize(model, config, plan)
        clock[0] += 100 + len(result.layers)

    monkeypatch.setattr(script, "quantize_model", quantize_and_advance_clock)
    monkeypatch.setattr(script, "perf_counter", lambda: clock[0])
    rows = run_benchmark("quantize --blocks 1 2 --sequences 4 --seq-len 16", depth=5)
    assert rows == [["2", "114.0"], ["1", "107.0"], ["5, extrapolated", "135"]]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("head_bits", [4, 8])
def test_a_static_cache_replays_cuda_graphs_with_the_eager_logits(script, head_bits):
    torch.compiler.reset()
    counters.clear()
    config = make_tiny_model(hidden_size=320, head_dim=16, intermediate_size=448).config
    model, prompt = script.quantized_model(config, 2, head_bits, "cuda"), torch.arange(8, device="cuda")[None]
    settings = {"max_new_tokens": 8, "eos_token_id": None, "output_logits": True}
    output = model.generate(prompt, cache_implementation="static", return_dict_in_generate=True, **settings)
    with torch.no_grad():
        expected = model(output.sequences[:, :-1]).logits[:, 7:].float()
    assert (torch.stack(output.logits, 1) - expected).norm() < 0.05 * expected.norm()
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["inductor"]["cudagraph_skips"]
