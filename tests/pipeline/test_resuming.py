import shutil
import stat

import pytest
import torch
from safetensors.torch import save_file

from checkpoints import assert_same_tensors
from quantization_runs import assert_same_model, quantize_source, record_calls, run_until_saved
from tiny import SHARED_KEYS, make_tiny_texts, save_tiny_model
from transformers_cosvq.distillation import trainer
from transformers_cosvq.pipeline import run_plan
from transformers_cosvq.runtime import store
from transformers_cosvq.runtime.store import open_disk_store
from transformers_cosvq.sequential.sequential_quantizer import SequentialQuantizer

WITH_DISTILLATION = {"num_samples": 8, "solver": {"tuning_passes": 2}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("source"), dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def uninterrupted_model(source):
    return quantize_source(source)


@pytest.fixture(scope="module")
def interrupted_work_dir(source, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("work")
    run_until_saved(source, "blocks/0", work_dir=work_dir)
    return work_dir


@pytest.fixture
def get_quantized_indices(monkeypatch):
    """A function that returns the indices of the blocks that have been quantized, not restored."""
    calls = record_calls(monkeypatch, SequentialQuantizer, "quantize_block")
    return lambda: [index for _, index, *_ in calls]


def test_a_run_interrupted_in_every_phase_repeats_nothing_and_gives_the_same_model(
    source, tmp_path, monkeypatch
):
    steps = record_calls(monkeypatch, trainer, "_accumulate_gradients")
    expected, step_count = quantize_source(source, **WITH_DISTILLATION), len(steps)
    block_calls = record_calls(monkeypatch, SequentialQuantizer, "quantize_block")
    keys = ["calibration", "inputs/1/0", "costs", "blocks/0", "streams/2/original-1", "blocks/1"]
    for key in [*keys, "distillation", "distillation"]:
        run_until_saved(source, key, work_dir=tmp_path, **WITH_DISTILLATION)
    assert_same_model(quantize_source(source, work_dir=tmp_path, **WITH_DISTILLATION), expected)
    assert [index for _, index, *_ in block_calls] == [0, 1, 1]
    assert len(steps) == 2 * step_count
    assert [path.name for path in (tmp_path / "cosvq-work-0" / "streams").iterdir()] == ["2"]


@pytest.mark.parametrize(
    ("architecture", "model_options", "settings", "block_index"),
    [("gemma4_text", SHARED_KEYS, {}, 1), ("llama", {}, {"recipe": "paper", "bits": 4}, 0)],
    ids=["shared keys", "shared codebook"],
)
def test_state_shared_between_blocks_is_restored(
    tmp_path, architecture, model_options, settings, block_index
):
    source = save_tiny_model(tmp_path / "source", architecture, **model_options)
    run_until_saved(source, f"blocks/{block_index}", work_dir=tmp_path, **settings)
    resumed = quantize_source(source, work_dir=tmp_path, **settings)
    assert_same_model(resumed, quantize_source(source, **settings))


def test_generated_text_is_not_generated_again(source, tmp_path, monkeypatch):
    run_until_saved(source, "calibration", dataset="self", work_dir=tmp_path)
    monkeypatch.setattr(run_plan, "prepare_calibration", lambda *_, **__: pytest.fail("generated again"))
    model = quantize_source(source, dataset="self", work_dir=tmp_path)
    assert model.config.quantization_config.calibration["source"] == "self"


def test_a_full_disk_is_reported_and_the_run_resumes(source, uninterrupted_model, tmp_path):
    def save_until_full(tensors, file, metadata):
        if (file.parent / "blocks").exists():
            file.write_bytes(b"truncated")
            raise store.SafetensorError("No space left on device")
        save_file(tensors, file, metadata)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match=r"work directory .*No space"):
        patch.setattr(store, "save_file", save_until_full)
        quantize_source(source, work_dir=tmp_path)
    assert_same_model(quantize_source(source, work_dir=tmp_path), uninterrupted_model)


@pytest.mark.parametrize(
    ("change", "identity_key"),
    [
        ({"bits": 3}, "bits"),
        ({"seed": 1}, "seed"),
        ({"solver": {"damping": 0.1}}, "solver settings"),
        ({"dataset": make_tiny_texts(seed=1)}, "dataset"),
        ({"dataset": "self"}, "dataset"),
        ({"loading_options": {"dtype": torch.float32}}, "dtype"),
    ],
)
def test_a_different_run_is_refused_and_the_store_is_kept(source, interrupted_work_dir, change, identity_key):
    paths = sorted(interrupted_work_dir.rglob("*"))
    with pytest.raises(ValueError, match=f"differs in its {identity_key}"):
        quantize_source(source, work_dir=interrupted_work_dir, **change)
    assert sorted(interrupted_work_dir.rglob("*")) == paths


def test_a_source_is_identified_by_its_weights_and_not_its_path(
    source, uninterrupted_model, interrupted_work_dir, tmp_path, get_quantized_indices
):
    moved, modified = (shutil.copytree(source, tmp_path / name) for name in ("moved", "modified"))
    content = bytearray((modified / "model.safetensors").read_bytes())
    content[-5000] ^= 1
    (modified / "model.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match="differs in its source weights"):
        quantize_source(modified, work_dir=interrupted_work_dir)
    resumed = quantize_source(moved, work_dir=shutil.copytree(interrupted_work_dir, tmp_path / "work"))
    assert get_quantized_indices() == [1]
    assert_same_tensors(resumed.state_dict(), uninterrupted_model.state_dict())


def test_a_run_in_another_dtype_resumes_with_the_source_offloaded(source, tmp_path, get_quantized_indices):
    in_float16 = {"dtype": torch.float16}
    run_until_saved(source, "blocks/0", in_float16, work_dir=tmp_path)
    resumed = quantize_source(source, in_float16 | {"device_map": {"": "disk"}}, work_dir=tmp_path)
    assert get_quantized_indices() == [0, 1]
    assert_same_model(resumed, quantize_source(source, in_float16))


def test_a_store_without_a_finished_block_is_replaced(source, uninterrupted_model, tmp_path):
    run_until_saved(source, "costs", work_dir=tmp_path, dataset=make_tiny_texts(seed=1))
    assert_same_model(quantize_source(source, work_dir=tmp_path), uninterrupted_model)


def test_a_partly_removed_store_is_not_resumed(source, interrupted_work_dir, tmp_path):
    shutil.copytree(interrupted_work_dir, tmp_path, dirs_exist_ok=True)
    (tmp_path / "cosvq-work-0/identity.safetensors").unlink()
    assert_same_model(quantize_source(source, work_dir=tmp_path, bits=4), quantize_source(source, bits=4))


def test_distillation_restarts_if_any_block_is_repeated(source, tmp_path):
    quantize_source(source, work_dir=tmp_path, **WITH_DISTILLATION)
    stale_files = [tmp_path / f"cosvq-work-0/{key}.safetensors" for key in ("distillation", "blocks/1")]
    assert all(file.exists() for file in stale_files)
    (tmp_path / "cosvq-work-0/blocks/0.safetensors").unlink()
    run_until_saved(source, "blocks/0", work_dir=tmp_path, **WITH_DISTILLATION)
    assert not any(file.exists() for file in stale_files)


def test_a_block_that_fails_its_check_is_not_committed(source, tmp_path, monkeypatch):
    def fail_check(self, index, expected):
        raise ValueError(f"block {index} is wrong")

    monkeypatch.setattr(SequentialQuantizer, "check_installed_block", fail_check)
    for _ in range(2):
        with pytest.raises(ValueError, match="block 0 is wrong"):
            quantize_source(source, work_dir=tmp_path)


def test_a_corrupt_store_is_reported(source, interrupted_work_dir, tmp_path):
    work_dir = shutil.copytree(interrupted_work_dir, tmp_path / "work")
    (work_dir / "cosvq-work-0/blocks/0.safetensors").write_bytes(b"truncated")
    with pytest.raises(ValueError, match=r"corrupt at blocks/0.*remove it"):
        quantize_source(source, work_dir=work_dir)


def test_two_runs_cannot_share_a_work_directory(source, tmp_path):
    with open_disk_store(tmp_path / "cosvq-work-0", {}), pytest.raises(OSError, match="another run is using"):
        quantize_source(source, work_dir=tmp_path)


def test_only_the_owner_can_read_the_store(interrupted_work_dir):
    assert stat.S_IMODE((interrupted_work_dir / "cosvq-work-0").stat().st_mode) == 0o700
