"""What a save may replace in its destination, and what a failed one leaves."""

import gc
import json
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, modeling_utils

from checkpoints import assert_same_tensors, compute_logits, save_random_checkpoint
from local_hub import WRITE_TOKEN, local_hub
from tiny import CHAT_TEMPLATE, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq.checkpoint.assets import Assets
from transformers_cosvq.checkpoint.file_names import MANIFEST_NAME
from transformers_cosvq.cli import main

load = AutoModelForCausalLM.from_pretrained


def make_reversed_tokenizer():
    state = json.loads(make_tiny_tokenizer().backend_tokenizer.to_str())
    state["model"]["vocab"] = {token: 255 - index for token, index in state["model"]["vocab"].items()}
    backend = type(make_tiny_tokenizer().backend_tokenizer).from_str(json.dumps(state))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A chat model with a licence, and a model with other token ids. Neither has a manifest."""
    root = tmp_path_factory.mktemp("checkpoints")
    save_random_checkpoint(root / "chat", num_hidden_layers=1)
    make_tiny_tokenizer(chat=True).save_pretrained(root / "chat")
    (root / "chat" / "LICENSE").write_text("chat terms")
    save_random_checkpoint(root / "other")
    make_reversed_tokenizer().save_pretrained(root / "other")
    return root


@pytest.fixture
def chat_model(checkpoints):
    return load(checkpoints / "chat")


@pytest.fixture
def other_model(checkpoints):
    return load(checkpoints / "other")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_saving_over_another_checkpoint_equals_a_fresh_save_and_keeps_user_files(chat_model, other_model):
    chat_model.save_pretrained("out", max_shard_size="20KB")
    user_files = {"notes.txt": b"results", "model-notes.json": b"{}", "NOTICE": b"mine"}
    for name, content in user_files.items():
        Path("out", name).write_bytes(content)
    other_model.save_pretrained("out")
    other_model.save_pretrained("fresh")
    assert read_files("out") == read_files("fresh") | user_files
    assert AutoTokenizer.from_pretrained("out").get_vocab() == make_reversed_tokenizer().get_vocab()


def test_the_tokenizer_of_a_checkpoint_without_a_manifest_is_replaced(chat_model, other_model):
    chat_model.save_pretrained("out")
    Path("out", MANIFEST_NAME).unlink()
    other_model.save_pretrained("out")
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert (tokenizer.get_vocab(), tokenizer.chat_template) == (make_reversed_tokenizer().get_vocab(), None)


def test_an_edited_tokenizer_is_kept_if_compatible_and_otherwise_refused(chat_model, other_model):
    chat_model.save_pretrained("out")
    Path("out/chat_template.jinja").write_text("edited")
    Path("out/LICENSE").write_text("edited")
    chat_model.save_pretrained("out")
    assert AutoTokenizer.from_pretrained("out").chat_template == Path("out/LICENSE").read_text() == "edited"
    expected = read_files("out")
    with pytest.raises(FileExistsError, match=r"holds chat_template\.jinja, which this package"):
        other_model.save_pretrained("out")
    assert read_files("out") == expected


def test_a_tokenizer_with_the_same_ids_but_no_template_is_replaced_with_its_checkpoint(chat_model):
    save_random_checkpoint("base")
    chat_model.save_pretrained("base")  # without a manifest
    assert AutoTokenizer.from_pretrained("base").chat_template == CHAT_TEMPLATE

    save_random_checkpoint("edited")
    load("edited").save_pretrained("edited")
    tokenizer = make_tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained("edited")
    with pytest.raises(FileExistsError, match="did not write"):
        chat_model.save_pretrained("edited")


def test_a_tokenizer_that_was_saved_first_is_kept_if_compatible(chat_model, other_model):
    make_tiny_tokenizer().save_pretrained("out")
    with pytest.raises(FileExistsError, match="did not write"):
        other_model.save_pretrained("out")
    for _ in range(2):
        chat_model.save_pretrained("out")
        assert AutoTokenizer.from_pretrained("out").chat_template is None


def test_a_licence_goes_beside_the_users_and_the_users_is_never_adopted(chat_model, other_model):
    Path("out").mkdir()
    Path("out/LICENSE").write_text("my terms")
    for _ in range(2):
        chat_model.save_pretrained("out")
        assert Path("out/ORIGINAL_LICENSE").read_text() == "chat terms"
    load("out").save_pretrained("out")
    other_model.save_pretrained("out")
    assert {path.name: path.read_text() for path in Path("out").glob("*LICENSE")} == {"LICENSE": "my terms"}


def test_a_push_sends_no_private_file_and_omits_user_files_from_the_manifest(
    chat_model, other_model, tmp_path
):
    chat_model.save_pretrained("out")
    for name in ("NOTICE", "DRIVERS_LICENSE.jpg", "EVICTION_NOTICE.pdf"):
        Path("out", name).write_text("mine")
    with local_hub(tmp_path / "hub", WRITE_TOKEN) as hub:
        assert main(["push", "out", "me/tiny"]) == 0
        other_model.push_to_hub("me/tiny")
        uploaded = read_files(hub.get_directory("me/tiny"))
    assert {name for name in uploaded if name[0].isupper()} == {"NOTICE", "README.md"}


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_config.json"])
def test_a_push_refuses_a_dense_model_or_an_adapter(chat_model, tmp_path, name):
    with local_hub(tmp_path / "hub", WRITE_TOKEN) as hub:
        for file in ("config.json", name):
            (hub.add_repo("me/base", "model") / file).write_text("{}")
        with pytest.raises(FileExistsError, match="me/base holds an"):
            chat_model.push_to_hub("me/base")
        with pytest.raises(FileExistsError, match="me/base holds an"):
            chat_model.dequantize().push_to_hub("me/base")


def test_a_model_keeps_its_tokenizer_after_its_directory_is_overwritten(chat_model, other_model):
    chat_model.save_pretrained("out")
    reloaded = load("out")
    other_model.save_pretrained("out")
    reloaded.save_pretrained("again")
    assert AutoTokenizer.from_pretrained("again").chat_template == CHAT_TEMPLATE
    assert torch.equal(compute_logits(load("again")), compute_logits(chat_model))


@pytest.mark.parametrize("options", [{}, {"variant": "small"}], ids=["default", "variant"])
@pytest.mark.parametrize("is_dequantized", [False, True])
def test_a_dense_model_is_never_replaced(chat_model, is_dequantized, options):
    expected = read_files(save_tiny_model("source"))
    with pytest.raises(FileExistsError, match="holds another model"):
        (chat_model.dequantize() if is_dequantized else chat_model).save_pretrained("source", **options)
    assert read_files("source") == expected


def test_a_dequantized_save_replaces_only_its_own_unchanged_weights(chat_model, other_model):
    dense = chat_model.dequantize()
    for _ in range(2):
        dense.save_pretrained("dense")
    with pytest.raises(FileExistsError, match="holds another model"):
        other_model.save_pretrained("dense")
    save_tiny_model("dense")
    with pytest.raises(FileExistsError, match="holds another model"):
        dense.save_pretrained("dense")


def test_a_dequantized_model_has_its_tokenizer_and_no_quantized_card(chat_model):
    chat_model.save_pretrained("out")
    chat_model.dequantize().save_pretrained("out")
    assert not Path("out/README.md").exists() and "cosvq" not in Path("out/config.json").read_text()
    assert AutoTokenizer.from_pretrained("out").chat_template == CHAT_TEMPLATE
    assert torch.equal(compute_logits(load("out")), compute_logits(chat_model))


def test_a_variant_or_an_adapter_of_another_model_stops_the_save(chat_model, other_model):
    chat_model.save_pretrained("out")
    chat_model.half().save_pretrained("out", variant="fp16")
    assert_same_tensors(load("out", variant="fp16").state_dict(), chat_model.state_dict())
    with pytest.raises(FileExistsError, match=r"model\.fp16\.safetensors"):
        other_model.save_pretrained("out")
    Path("out/adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        chat_model.save_pretrained("out")


@pytest.mark.parametrize(
    ("owner", "name", "error", "raised"),
    [
        (modeling_utils, "safe_save_file", SafetensorError("No space left on device"), OSError),
        (Assets, "write", OSError("No space left on device"), OSError),
        (Assets, "write", KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_save_changes_nothing(chat_model, other_model, monkeypatch, owner, name, error, raised):
    def fail(*arguments, **options):
        raise error

    chat_model.save_pretrained("out")
    expected = read_files("out")
    monkeypatch.setattr(owner, name, fail)
    for directory in ("out", "new"):
        with pytest.raises(raised):
            other_model.save_pretrained(directory)
    assert read_files("out") == expected and [path.name for path in Path().iterdir()] == ["out"]


def test_a_forged_manifest_reaches_no_file_outside_the_directory(chat_model, tmp_path):
    chat_model.save_pretrained("out")
    Path("secret.txt").write_bytes(Path("out/LICENSE").read_bytes())
    manifest = json.loads(Path("out", MANIFEST_NAME).read_text())
    manifest["written"]["../secret.txt"] = manifest["written"]["LICENSE"]
    Path("out", MANIFEST_NAME).write_text(json.dumps(manifest))
    chat_model.save_pretrained("out")
    assert Path("secret.txt").exists()


def test_pushing_over_another_model_replaces_its_files(chat_model, other_model, tmp_path):
    with local_hub(tmp_path / "hub", WRITE_TOKEN) as hub:
        chat_model.push_to_hub("me/tiny")
        (hub.get_directory("me/tiny") / "notes.txt").write_text("mine")
        other_model.push_to_hub("me/tiny")
        other_model.push_to_hub("me/fresh")
        actual, expected = (
            read_files(hub.get_directory(name)) | {"README.md": b""} for name in ("me/tiny", "me/fresh")
        )
        assert actual == expected | {"notes.txt": b"mine"}
        other_model.dequantize().push_to_hub("me/tiny")
        assert read_files(hub.get_directory("me/tiny")).keys() == actual.keys() - {"README.md"}


def test_a_token_reaches_the_tokenizer_of_a_private_checkpoint_but_no_pickle(chat_model, tmp_path):
    with local_hub(tmp_path / "hub"):
        chat_model.push_to_hub("me/tiny", private=True, token=WRITE_TOKEN)
        model = load("me/tiny", token=WRITE_TOKEN)
        model.save_pretrained("out")
    assert AutoTokenizer.from_pretrained("out").chat_template == CHAT_TEMPLATE
    assert WRITE_TOKEN.encode() not in pickle.dumps(model)


def test_a_model_is_freed_without_the_garbage_collector(checkpoints):
    model = load(checkpoints / "chat")
    gc.collect()  # transformers' loader leaves cycles of its own
    model.save_pretrained("out")
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()
