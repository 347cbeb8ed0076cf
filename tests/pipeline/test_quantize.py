import pytest
import torch

from checkpoints import assert_same_tensors
from quantization_runs import build_listed_moe, build_mixtral, run_moe_pipeline, run_pipeline
from tiny import make_tiny_model
from transformers_cosvq.nn.dense import find_quantized_layers


def assert_equal_column_scales(model, input_groups):
    """Exactly the layers of one group have equal column scales."""
    names_by_scale = {}
    for name, layer in find_quantized_layers(model.base_model).items():
        names_by_scale.setdefault(layer.cosvq_column_scale.numpy().tobytes(), []).append(name)
    assert sorted(names for names in names_by_scale.values() if len(names) > 1) == sorted(input_groups)


ATTENTION_GROUP = [f"layers.0.self_attn.{letter}_proj" for letter in "qkv"]


@pytest.mark.parametrize(
    ("build", "settings", "mlp_names"),
    [
        (lambda: make_tiny_model(num_hidden_layers=1), {}, ["mlp"]),
        (lambda: make_tiny_model(num_hidden_layers=1), {"modules_to_not_convert": ["up_proj"]}, []),
        (build_mixtral, {}, []),
        (build_listed_moe, {}, ["mlp.shared", *(f"mlp.experts.{index}" for index in range(4))]),
    ],
    ids=["dense", "group of one", "fused experts", "listed experts"],
)
def test_input_groups_list_the_layers_that_share_column_scales(build, settings, mlp_names):
    model = build()
    result = run_moe_pipeline(model, solver={"tuning_passes": 1}, **settings)
    mlp_groups = [[f"layers.0.{name}.gate_proj", f"layers.0.{name}.up_proj"] for name in mlp_names]
    assert result.input_groups == [ATTENTION_GROUP, *mlp_groups]
    assert_equal_column_scales(model, result.input_groups)


def test_the_paper_recipe_has_no_input_groups():
    model = make_tiny_model(num_hidden_layers=1)
    result = run_pipeline(model, recipe="paper", modules_to_not_convert=["mlp"], solver={"sweeps": 0})
    assert result.input_groups == []
    assert_equal_column_scales(model, [])


def test_the_callers_torch_settings_change_no_tensor():
    expected, model = make_tiny_model(), make_tiny_model()
    run_pipeline(expected)
    try:
        torch.set_default_dtype(torch.bfloat16)
        torch.set_float32_matmul_precision("medium")
        with torch.autocast("cpu"), torch.inference_mode():
            run_pipeline(model)
        assert (torch.get_default_dtype(), torch.get_float32_matmul_precision()) == (torch.bfloat16, "medium")
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
    assert_same_tensors(model.state_dict(), expected.state_dict())


def test_a_model_loaded_in_inference_mode_gives_the_same_tensors():
    expected = make_tiny_model()
    run_pipeline(expected, effort="standard")
    with torch.inference_mode():
        model = make_tiny_model()
        run_pipeline(model, effort="standard")
    assert_same_tensors(model.state_dict(), expected.state_dict())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_quantizes_a_model_that_stays_on_the_cpu():
    model = make_tiny_model()
    cpu_result, gpu_result = run_pipeline(make_tiny_model(), device="cpu"), run_pipeline(model, device="cuda")
    assert gpu_result.held_out["kl"] == pytest.approx(cpu_result.held_out["kl"], rel=0.25)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"cpu"}
