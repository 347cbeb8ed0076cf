import json

import pytest
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file

from checkpoints import edit_config, edit_tensors, save_random_checkpoint
from local_hub import READ_TOKEN, local_hub
from tiny import make_tiny_model
from transformers_cosvq.cli import main


@pytest.fixture
def saved_checkpoint(tmp_path):
    save_random_checkpoint(tmp_path)
    return tmp_path


def run_inspect(capsys, name, *flags):
    capsys.readouterr()
    return main(["inspect", str(name), *flags]), *capsys.readouterr()


def test_sizes_are_those_of_the_files_with_tied_weights_once(tmp_path, capsys):
    options = {"tie_word_embeddings": True, "num_hidden_layers": 11}
    save_random_checkpoint(tmp_path, max_shard_size="50KB", **options)
    tensors = {
        name: tensor for file in tmp_path.glob("*.safetensors") for name, tensor in load_file(file).items()
    }
    dense = dict(make_tiny_model(**options).named_parameters())
    packed = sum(tensor.nbytes for name, tensor in tensors.items() if "_proj." in name)
    weights = sum(tensor.numel() for name, tensor in dense.items() if "_proj." in name)

    summary = json.loads(run_inspect(capsys, tmp_path, "--json")[1])
    assert summary["bytes_before"] == sum(tensor.nbytes for tensor in dense.values())
    assert summary["bytes_after"] == sum(tensor.nbytes for tensor in tensors.values())
    assert summary["bits_per_weight"] == 8 * packed / weights
    assert [int(name.split(".")[1]) for name in summary["layers"]] == [index // 7 for index in range(77)]


def test_table_and_summary(saved_checkpoint, capsys):
    with edit_config(saved_checkpoint) as config:
        stored = config["quantization_config"]
        stored["skipped"] |= {f"layers.{index}.gate": "a router" for index in range(30)}
        stored["skipped"] |= dict.fromkeys("abcdef", "never called")
        stored["calibration"] = {"source": "self", "sequences": 4, "seq_len": 32}
        stored["held_out"] = {"kl": 0.25, "top1": 0.5, "tokens": 1200}
    lines = [" ".join(line.split()) for line in run_inspect(capsys, saved_checkpoint)[1].splitlines()]
    assert {
        "layers.1.mlp.up_proj 96 x 64 3.042 0.1250 2.3 kB",  # 1728 + 288 + 192 + 128 bytes
        "Quantized 14 layers, 61,440 weights",
        "Indices 2 bits in 14 layers",
        "Skipped lm_head: the output head",
        "Skipped layers.*.gate (x30): a router",
        "Skipped a, b, c, d and 2 more: never called",
        "Calibration self, 4 x 32 tokens",
        "Held out KL 0.250 from the original, top-1 agreement 50.0%, on 1,200 tokens",
    } <= set(lines)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_control_characters_do_not_reach_the_terminal(saved_checkpoint, capsys, flags):
    text = "\x1b[2J\x9b\r\u202eword"
    with edit_config(saved_checkpoint) as config:
        stored = config["quantization_config"]
        stored["layers"][text] = stored["layers"].pop("layers.0.mlp.up_proj")
        stored["skipped"] = {text: text}
        stored["calibration"] = dict.fromkeys(["source", "sequences", "seq_len"], text)
    status, out, _ = run_inspect(capsys, saved_checkpoint, *flags)
    assert status == 0 and "word" in out
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.pop("quantization_config"), "does not hold a CoS-VQ model"),
        (lambda config: config.update(dtype=["\x1b"]), "dtype"),
        (lambda config: config["quantization_config"].update(format_version=9), "format_version 9"),
        (lambda config: config["quantization_config"].update(held_out={"kl": "low"}), "kl"),
        (lambda config: config["quantization_config"].update(layers={"\x1b": []}), "spec of layer"),
    ],
)
def test_an_invalid_config_prints_one_line(saved_checkpoint, capsys, edit, message):
    with edit_config(saved_checkpoint) as config:
        edit(config)
    status, out, err = run_inspect(capsys, saved_checkpoint)
    assert (status, out) == (1, "")
    assert message in err and err.removesuffix("\n").isprintable()


def test_missing_files_and_tensors_print_one_line(saved_checkpoint, capsys):
    with edit_tensors(saved_checkpoint) as tensors:
        del tensors["model.layers.0.mlp.up_proj.cosvq_scales"]
    assert "lacks a cosvq_scales" in run_inspect(capsys, saved_checkpoint)[2]
    (saved_checkpoint / "model.safetensors").unlink()
    assert "model.safetensors" in run_inspect(capsys, saved_checkpoint)[2]
    (saved_checkpoint / "config.json").write_text("{")
    assert "config.json is not valid JSON" in run_inspect(capsys, saved_checkpoint)[2]
    assert "is not a directory" in run_inspect(capsys, saved_checkpoint / "absent")[2]


@pytest.mark.parametrize("max_shard_size", ["1GB", "1MB"])
def test_a_hub_model_gives_the_same_summary_from_its_headers_alone(tmp_path, capsys, max_shard_size):
    directory = tmp_path / "model"
    save_random_checkpoint(directory, max_shard_size=max_shard_size, vocab_size=8000, num_hidden_layers=1)
    expected = run_inspect(capsys, directory, "--json")[1]
    with local_hub(tmp_path, READ_TOKEN) as hub:
        hub.add_repo("me/tiny", "model")
        hub.branches["me/tiny", "v2"] = directory, "2" * 40
        hub.private.add("me/tiny")
        assert run_inspect(capsys, "me/tiny", "--json", "--revision", "v2")[:2] == (0, expected)
        assert hub.bytes_sent < json.loads(expected)["bytes_after"] / 10
        card = run_inspect(capsys, "me/tiny", "--card", "--revision", "v2")[1]
        assert 'from_pretrained("me/tiny", revision="v2")' in card
    assert not list((tmp_path / "home").rglob("*.safetensors"))


def test_a_cached_model_is_inspected_offline(saved_checkpoint, tmp_path_factory, capsys):
    with local_hub(tmp_path_factory.mktemp("hub")) as hub, pytest.MonkeyPatch.context() as patch:
        hub.add_repo("me/tiny", "model", directory=saved_checkpoint)
        snapshot_download("me/tiny")
        hub.requests.clear()
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert (
            run_inspect(capsys, "me/tiny")[:2] == run_inspect(capsys, saved_checkpoint)[:2]
            and not hub.requests
        )


def test_an_unreadable_hub_model_prints_one_line(saved_checkpoint, tmp_path_factory, capsys):
    with local_hub(tmp_path_factory.mktemp("hub")) as hub:
        make_tiny_model().config.save_pretrained(hub.add_repo("me/dense", "model"))
        hub.add_repo("me/cut", "model", directory=saved_checkpoint)
        (saved_checkpoint / "model.safetensors").write_bytes(b"cut")
        for name, message in {
            "me/dense": "me/dense does not hold a CoS-VQ model",
            "me/absent": "me/absent is not a directory, and cannot be read from the Hub",
            "me/cut": "cannot read the headers of the weights of me/cut",
        }.items():
            status, _, err = run_inspect(capsys, name)
            assert status == 1 and message in err.splitlines()[-1]
    assert "has no revisions" in run_inspect(capsys, saved_checkpoint, "--revision", "v2")[2]


def test_bit_widths_come_from_the_layer_specs(saved_checkpoint, capsys):
    with edit_config(saved_checkpoint) as config:
        config["quantization_config"]["bits"] = 4
    assert "2 bits in 14 layers" in run_inspect(capsys, saved_checkpoint)[1]
