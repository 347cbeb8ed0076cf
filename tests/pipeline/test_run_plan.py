import pytest

from quantization_runs import CPU, build_model
from tiny import make_tiny_model, make_tiny_tokenizer
from transformers_cosvq import CosVQConfig
from transformers_cosvq.pipeline.effort import resolve_effort
from transformers_cosvq.pipeline.run_plan import plan_run


@pytest.mark.parametrize(
    ("architecture", "settings", "expected", "warns"),
    [
        ("llama", {}, (40, 256), False),
        ("gpt2", {}, (10, 1024), False),
        ("opt", {"effort": "standard"}, (92, 1024), False),
        ("gpt2", {"num_samples": 7}, (7, 1024), False),
        ("gpt2", {"seq_len": 64}, (40, 64), True),
    ],
)
def test_every_learned_position_is_calibrated(architecture, settings, expected, warns, caplog):
    model = build_model(architecture, max_position_embeddings=1024)
    effort = resolve_effort(model, CosVQConfig(**{"effort": "fast"} | settings), CPU)
    assert (effort.num_samples, effort.seq_len) == expected
    assert ("for each position" in caplog.text) == warns


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "warp"}, "cannot work on device 'warp'"),
        ({"device": "meta"}, "cannot work on device 'meta'"),
        ({"device": "cuda:99"}, "cannot work on device 'cuda:99'"),
        ({"seq_len": 129}, "context is 128"),
        ({"modules_to_not_convert": ["down"]}, "no module named 'down'"),
        ({"modules_to_not_convert": ["layers"]}, "no layer"),
    ],
)
def test_invalid_settings_are_refused_without_weights(settings, message):
    with pytest.raises(ValueError, match=message):
        plan_run(make_tiny_model().to("meta"), CosVQConfig(**settings), make_tiny_tokenizer())
