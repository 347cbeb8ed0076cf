import json
import shutil

import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from checkpoints import assert_same_tensors, compute_logits, edit_config, edit_tensors, save_random_checkpoint
from transformers_cosvq.checkpoint.checksums import FILE_KEY, SPECS_KEY, verify_files

load = AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def saved_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checksums")
    save_random_checkpoint(directory, head_bits=8)
    load(directory).save_pretrained(directory)
    return directory


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def test_the_checksums_are_those_of_the_specification(saved_checkpoint):
    data, metadata = (
        (saved_checkpoint / "model.safetensors").read_bytes(),
        read_metadata(saved_checkpoint / "model.safetensors"),
    )
    assert metadata[FILE_KEY] == xxhash.xxh3_128_hexdigest(
        data.replace(metadata[FILE_KEY].encode(), b"0" * 32)
    )
    stored = json.loads((saved_checkpoint / "config.json").read_text(), parse_int=float)[
        "quantization_config"
    ]
    specs = json.dumps(
        {key: stored[key] for key in ("layers", "tables")}, sort_keys=True, separators=(",", ":")
    )
    assert metadata[SPECS_KEY] == xxhash.xxh3_128_hexdigest(specs.encode())


@settings(max_examples=50)
@given(st.data())
def test_any_flipped_bit_of_the_tensors_is_detected(saved_checkpoint, data):
    content = bytearray((saved_checkpoint / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    content[data.draw(st.integers(start, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    (damaged := saved_checkpoint.with_suffix(".safetensors")).write_bytes(content)
    with pytest.raises(ValueError, match="is damaged"):
        verify_files([damaged], read_metadata(damaged)[SPECS_KEY])


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_zeroed_tail_is_refused_unless_verification_is_off(checkpoint_copy, shard_size, monkeypatch):
    load(checkpoint_copy).save_pretrained(checkpoint_copy, max_shard_size=shard_size)
    file = max(checkpoint_copy.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-500] + bytes(500))
    with pytest.raises(ValueError, match=f"{file.name} is damaged"):
        load(checkpoint_copy)
    monkeypatch.setenv("COSVQ_VERIFY_CHECKSUMS", "0")
    assert compute_logits(load(checkpoint_copy)).isfinite().all()


def test_a_spec_that_keeps_the_shapes_but_decodes_differently_is_refused(checkpoint_copy):
    with edit_config(checkpoint_copy) as config:
        config["quantization_config"]["layers"]["layers.0.mlp.up_proj"]["rotation"] = 16
    with pytest.raises(ValueError, match="other layers or tables"):
        load(checkpoint_copy)


def test_other_edits_and_files_without_checksums_load(checkpoint_copy):
    expected = compute_logits(load(checkpoint_copy))
    with edit_config(checkpoint_copy) as config:
        config["max_position_embeddings"] = 64
        config["quantization_config"]["layers"]["layers.0.mlp.up_proj"]["bits"] = 2
    assert torch.equal(compute_logits(load(checkpoint_copy)), expected)
    with edit_tensors(checkpoint_copy):
        pass
    assert FILE_KEY not in read_metadata(checkpoint_copy / "model.safetensors")
    assert torch.equal(compute_logits(load(checkpoint_copy)), expected)


def test_a_changed_model_gets_new_checksums(checkpoint_copy, tmp_path):
    model = load(checkpoint_copy).half()
    shutil.rmtree(checkpoint_copy)
    model.save_pretrained(tmp_path / "half")
    assert_same_tensors(load(tmp_path / "half").state_dict(), model.state_dict())
