import copy
import json
from pathlib import Path

import pytest

from transformers_cosvq import CosVQConfig, SolverOptions
from transformers_cosvq.config import build_saved_config
from transformers_cosvq.format.layer_spec import LayerSpec
from transformers_cosvq.format.result import QuantizationResult

LAYERS = {"layers.0.mlp.up_proj": LayerSpec(96, 64, 2.0, 32).to_dict()}


def test_defaults():
    config = CosVQConfig()
    assert (config.bits, config.effort, config.dataset, config.device) == (2.0, "standard", None, "auto")
    assert config.solver == SolverOptions()
    assert (config.head_bits, CosVQConfig(recipe="paper").head_bits) == (8, 16)
    assert CosVQConfig(recipe="paper", head_bits=8).head_bits == 8


def test_settings_and_results_round_trip_through_json():
    config = CosVQConfig(3, "max", modules_to_not_convert=("down_proj",), seed=7, solver={"sweeps": 5})
    config = build_saved_config(config, QuantizationResult(layers=LAYERS, held_out={"kl": 0.5}))
    restored = CosVQConfig.from_dict(json.loads(config.to_json_string()))
    assert vars(restored) == vars(config)
    assert restored.solver.sweeps == 5
    assert vars(copy.deepcopy(config)) == vars(config)


@pytest.mark.parametrize("dataset", [["secret text"], "secret.txt", Path("secret/notes.jsonl")])
def test_local_settings_are_not_serialized(dataset):
    config = CosVQConfig(dataset=dataset, tokenizer="secret/tokenizer", device="cuda:3")
    for text in (config.to_json_string(), repr(config), str(dict(config))):
        assert "secret" not in text and "cuda" not in text


@pytest.mark.parametrize(("bits", "expected"), [(1.5, 128), (2, 126), (2.4, 125), (3, 128), (4, 126)])
def test_group_size_is_rounded_down_to_whole_codewords(bits, expected):
    assert CosVQConfig(bits, group_size=128, solver={"mix_rates": False}).group_size == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("bits", 8),
        ("bits", 1.4),
        ("solver", {"mix_rates": 1}),
        ("solver", {"beam_width": 0}),
        ("bits", "2"),
        ("bits", float("nan")),
        ("effort", "quick"),
        ("recipe", "mine"),
        ("head_bits", 3),
        ("dataset", []),
        ("dataset", ""),
        ("dataset", iter(["text"])),
        ("modules_to_not_convert", "down_proj"),
        ("modules_to_not_convert", [""]),
        ("group_size", 5),
        ("num_samples", 0),
        ("num_samples", True),
        ("seq_len", 1),
        ("seq_len", 64.5),
        ("seed", -1),
        ("solver", {"sweep": 1}),
        ("solver", {"damping": 0}),
        ("solver", 3),
        ("seed", None),
        ("work_dir", ""),
        ("work_dir", 3),
        ("distributed", "yes"),
    ],
)
def test_an_invalid_value_raises_a_one_line_error_with_the_field_name(name, value):
    with pytest.raises(ValueError, match=name) as error:
        CosVQConfig(**{name: value})
    assert "\n" not in str(error.value)


def test_a_range_error_names_the_field_the_limits_and_the_value():
    with pytest.raises(ValueError, match=r"^seq_len must be an integer from 2 to 131072, got 1$"):
        CosVQConfig(seq_len=1)


@pytest.mark.parametrize("name", ["dataset", "tokenizer", "device", "surprise"])
def test_a_saved_config_rejects_local_and_unknown_fields(name):
    with pytest.raises(ValueError, match=name):
        CosVQConfig.from_dict(CosVQConfig().to_dict() | {"layers": LAYERS, name: "notes.txt"})


@pytest.mark.parametrize("version", [0, 3, "1", True, None])
def test_other_format_versions_are_refused(version):
    with pytest.raises(ValueError, match="format_version"):
        CosVQConfig.from_dict(CosVQConfig().to_dict() | {"format_version": version})


@pytest.mark.parametrize("settings", [{"recipe": "paper"}, {"solver": {"mix_rates": False}}])
def test_intermediate_bit_widths_require_mixed_rates(settings):
    assert CosVQConfig(2.2).bits == 2.2
    with pytest.raises(ValueError, match=r"without mixed rates, bits must be 1\.5 or"):
        CosVQConfig(2.2, **settings)
