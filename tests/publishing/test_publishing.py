"""Saving and pushing, with the real Hub client against a local mock server."""

import copy
import inspect
import json
import pickle
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from checkpoints import compute_logits, edit_config, make_fast_config
from local_hub import COMMIT, READ_TOKEN, WRITE_TOKEN, local_hub
from tiny import CHAT_TEMPLATE, make_tiny_texts, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq.checkpoint.location import locate_model
from transformers_cosvq.cli import build_parser, main
from transformers_cosvq.cli.settings import build_config
from transformers_cosvq.integrations.transformers import saving
from transformers_cosvq.pipeline import quantize as pipeline
from transformers_cosvq.publishing.hub import Repository
from transformers_cosvq.publishing.origin import describe_origin

load = AutoModelForCausalLM.from_pretrained
BASE_CARD = (
    "---\nlicense: other\nlicense_name: river-1.0\nlicense_link: LICENSE\nlanguage: [en]\n---\n# Base\n"
)
FAST_FLAGS = "--effort fast --dataset secret-notes.txt --num-samples 4 --seq-len 32 --device cpu"
USER_CARD = "# Mine\r\n\r\nI wrote this.\r\n"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = save_tiny_model(tmp_path_factory.mktemp("secret-client"), chat=True, num_hidden_layers=1)
    (directory / "README.md").write_text(BASE_CARD)
    return directory


@pytest.fixture(scope="module")
def model(original, tmp_path_factory):
    with local_hub(tmp_path_factory.mktemp("hub")) as hub:
        hub.add_repo("acme/base", "model", directory=original)
        solver = {"damping": 0.05, "output_aware": False, "mix_rates": True}
        config = make_fast_config(modules_to_not_convert=["o_proj"], seed=3, solver=solver)
        return load("acme/base", quantization_config=config)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("secret-notes.txt").write_text("\n\n".join(make_tiny_texts()))
    with local_hub(tmp_path / "hub", WRITE_TOKEN) as hub:
        yield hub


@pytest.fixture
def cosvq(capsys):
    def run(line, status=0):
        capsys.readouterr()
        actual_status, output = main(shlex.split(line)), capsys.readouterr()
        assert actual_status == status, output.err
        return output

    return run


def load_card(directory):
    return ModelCard.load(Path(directory, "README.md"))


def find_command(card, name):
    return next(line for line in card.text.splitlines() if line.startswith(f"cosvq {name}"))


def assert_nothing_private(directory, hub):
    assert (directory / "config.json").exists()
    for file in directory.iterdir():
        for private in ("secret", "pytest-", hub.url, WRITE_TOKEN, make_tiny_texts()[0][:30]):
            assert private.encode() not in file.read_bytes(), (file.name, private)


def test_the_cards_example_loads_the_pushed_model(model, hub):
    model.push_to_hub("tiny-2bit", tags="rivers")
    directory = hub.get_directory("me/tiny-2bit")
    card = load_card(directory)
    assert card.data.to_dict() | {"model-index": None} == {
        "base_model": "acme/base",
        "base_model_relation": "quantized",
        "language": ["en"],
        "library_name": "transformers",
        "license": "other",
        "license_name": "river-1.0",
        "license_link": f"https://huggingface.co/acme/base/blob/{COMMIT}/LICENSE",
        "pipeline_tag": "text-generation",
        "tags": ["cosvq", "quantized", "vector-quantization", "rivers"],
        "model-index": None,
    }
    held_out = model.config.quantization_config.held_out
    results = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert results == {"kl": held_out["kl"], "top1": held_out["top1"]}
    assert "Perplexity has not been measured" in card.text and "Safety, bias and privacy" in card.text
    layers = [
        module for module in model.modules() if hasattr(module, "cosvq_scales") and hasattr(module, "weight")
    ]
    stored = sum(tensor.nbytes for layer in layers for tensor in layer.state_dict().values())
    assert (
        f"{8 * stored / sum(module.in_features * module.out_features for module in layers):.2f} bits"
        in card.text
    )
    assert_nothing_private(directory, hub)

    example = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], example)
    assert torch.equal(compute_logits(example["model"]), compute_logits(model))
    assert example["tokenizer"].chat_template == CHAT_TEMPLATE

    arguments = build_parser().parse_args(shlex.split(find_command(card, "quantize"))[1:])
    assert (arguments.model, arguments.revision, arguments.dataset) == ("acme/base", COMMIT, ["TEXT"])
    settings = {
        name: value for name, value in build_config(arguments).to_dict().items() if value not in ({}, [])
    }
    assert settings.items() <= model.config.quantization_config.to_dict().items()


def test_private_repositories_branches_and_tokens(model, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    model.push_to_hub("me/tiny", private=True, revision="v2", token=WRITE_TOKEN)
    assert hub.private == {"me/tiny"} and not any(hub.get_directory("me/tiny").iterdir())
    assert 'from_pretrained("me/tiny", revision="v2")' in load_card(hub.get_directory("me/tiny", "v2")).text
    with pytest.raises(OSError, match="me/tiny"):
        load("me/tiny", revision="v2")
    assert torch.equal(
        compute_logits(load("me/tiny", revision="v2", token=READ_TOKEN)), compute_logits(model)
    )

    hub.add_repo("acme/theirs", "model")
    model.push_to_hub("acme/theirs", create_pr=True, token=WRITE_TOKEN)
    assert load_card(hub.get_directory("acme/theirs", "refs/pr/1")).data.base_model == "acme/base"


def test_new_shards_replace_old_weights_and_an_edited_tokenizer_stays(model, hub):
    make_tiny_tokenizer().push_to_hub("me/tiny")  # with transformers' empty card
    model.push_to_hub("me/tiny")
    model.push_to_hub("me/tiny", max_shard_size="30KB")
    assert not (hub.get_directory("me/tiny") / "model.safetensors").exists()
    assert load_card(hub.get_directory("me/tiny")).data.base_model == "acme/base"
    assert AutoTokenizer.from_pretrained("me/tiny").chat_template is None
    assert torch.equal(compute_logits(load("me/tiny")), compute_logits(model))


def test_saving_with_a_push_sends_only_the_model(model, hub):
    Path("out").mkdir()
    shutil.copy("secret-notes.txt", "out")
    model.save_pretrained("out", push_to_hub=True, repo_id="me/tiny", private=True)
    uploaded = {file.name for file in hub.get_directory("me/tiny").iterdir()}
    assert uploaded == {file.name for file in Path("out").iterdir()} - {"secret-notes.txt"}
    assert {"README.md", "tokenizer.json", "model.safetensors"} <= uploaded and hub.private == {"me/tiny"}


@pytest.mark.parametrize("user_card", [USER_CARD, "---\nmodel-index: [{}]\n---\n", "edited"])
def test_a_user_written_card_is_kept(model, hub, user_card):
    if user_card == "edited":
        model.save_pretrained("out")
        user_card = Path("out/README.md").read_text().replace("## Limits", "Good at rivers.\n\n## Limits")
    for directory in (Path("out"), hub.add_repo("me/theirs", "model")):
        directory.mkdir(exist_ok=True)
        (directory / "README.md").write_bytes(user_card.encode())
    model.push_to_hub("me/theirs")
    model.save_pretrained("out", push_to_hub=True)
    for directory in (Path("out"), hub.get_directory("me/theirs"), hub.get_directory("me/out")):
        assert (directory / "README.md").read_bytes() == user_card.encode()


def test_a_generated_card_is_regenerated_but_keeps_edited_metadata(model, hub):
    model.push_to_hub("me/tiny")
    card = load_card(hub.get_directory("me/tiny"))
    card.data.license, card.data["inference"] = "mit", False
    card.save(hub.get_directory("me/tiny") / "README.md")
    other = copy.deepcopy(model)
    other.config.quantization_config.held_out["kl"] = 0.5
    other.config.quantization_config.base_model = {}
    for _ in range(2):
        other.push_to_hub("me/tiny")
        card = load_card(hub.get_directory("me/tiny"))
        assert (card.data.license, card.data["inference"], card.data.base_model) == ("mit", False, None)
        assert card.data.eval_results[0].metric_value == 0.5 and "| 0.5000 |" in card.text


def test_copies_and_reloaded_models_save_the_same_card_and_dense_ones_none(model):
    model.save_pretrained("first")
    for name, other in {"pickled": pickle.loads(pickle.dumps(model)), "reloaded": load("first")}.items():
        other.save_pretrained(name)
        assert load_card(name).content == load_card("first").content
        assert AutoTokenizer.from_pretrained(name).chat_template == CHAT_TEMPLATE
    other.dequantize().save_pretrained("dense")
    assert not Path("dense/README.md").exists()
    AutoModel.from_pretrained("first").save_pretrained("headless")
    assert "KL" not in load_card("headless").content


def test_patched_methods_accept_all_parameters_of_transformers():
    def list_parameter_names(*functions):
        return [name for function in functions for name in inspect.signature(function).parameters]

    assert set(list_parameter_names(PreTrainedModel.push_to_hub)) <= set(
        list_parameter_names(saving.push_to_hub, Repository.__init__)
    )
    assert (
        list_parameter_names(saving.save_pretrained)[1:8]
        == list_parameter_names(PreTrainedModel.save_pretrained)[1:8]
    )


def test_a_missing_relative_directory_is_not_treated_as_a_hub_id():
    assert describe_origin(locate_model("clients/acme")) == {}
    assert describe_origin(locate_model("clients/acme", ["clients/acme/model"])) == {}


def test_the_card_reports_the_fallback_from_redpajama(original):
    load(original, quantization_config=make_fast_config(dataset=None)).save_pretrained("out")
    card = load_card("out")
    assert "own text, because RedPajama could not be read" in card.text
    assert find_command(card, "quantize").endswith("--dataset self")


def test_eval_adds_results_that_the_cards_command_reproduces(model, original, hub, cosvq):
    model.save_pretrained("out")
    name = "a | b <img src=x> [link](https://example.com) *c* `d` _e_ $f$"
    line = f"eval out --reference {original} --text secret-notes.txt --seq-len 32 --update-card"
    cosvq(f"{line} --windows 2")
    cosvq(f"{line} --windows 3 --text-name {shlex.quote(name)}")
    load("out").push_to_hub("me/tiny")
    assert_nothing_private(hub.get_directory("me/tiny"), hub)

    card = load_card(hub.get_directory("me/tiny"))
    command = (
        find_command(card, "eval").replace("REFERENCE", str(original)).replace("TEXT", "secret-notes.txt")
    )
    report = json.loads(cosvq(command.removeprefix("cosvq") + " --json").out)
    results = {
        result.metric_type: result.metric_value
        for result in card.data.eval_results
        if result.dataset_name == name
    }
    assert results == {key: round(report[key], 5) for key in ("kl", "top1", "perplexity")}
    assert report["windows"] == 3 and card.text.count("cosvq eval") == 1
    assert f"| perplexity | {report['perplexity']:.3f} |" in card.text
    assert f"<h3>{name.replace('<', '&lt;').replace('>', '&gt;')}</h3>" in MarkdownIt().render(card.text)

    assert "does not hold a CoS-VQ" in cosvq(f"eval {original} --text secret-notes.txt --update-card", 1).err
    assert "needs a directory" in cosvq("eval me/tiny --text secret-notes.txt --update-card", 1).err


def test_malformed_results_fail_the_card_but_not_the_save(model, cosvq):
    model.save_pretrained("out")
    with edit_config(Path("out")) as config:
        config["quantization_config"]["evaluations"] = {"text:x": {"scores": 3}}
    assert "malformed" in cosvq("inspect out --card", 1).err
    load("out").save_pretrained("again")
    assert torch.equal(compute_logits(load("again")), compute_logits(model))


def test_the_command_keeps_its_result_when_the_upload_fails(original, hub, cosvq):
    hub.commit_status = 503
    error = cosvq(
        f"quantize {original} --output out {FAST_FLAGS} --push-to-hub tiny --private --branch v1", 1
    ).err
    hub.commit_status = None
    shutil.copy("secret-notes.txt", "out")
    Path("out/LICENSE").write_text("terms")
    assert "Uploaded to" in cosvq(re.search("`cosvq (push .*?)`", error)[1]).out

    directory = hub.get_directory("me/tiny", "v1")
    assert {file.name for file in directory.iterdir()} == {path.name for path in Path("out").glob("[!s]*")}
    assert hub.private == {"me/tiny"}
    assert_nothing_private(directory, hub)
    data = load_card(directory).data
    assert (data.license, data.license_link, data.base_model) == ("other", None, None)
    assert torch.equal(compute_logits(load("me/tiny", revision="v1")), compute_logits(load("out")))


def test_the_command_pushes_and_overwrite_keeps_a_written_card(model, original, hub, cosvq):
    model.save_pretrained("out")
    Path("out/README.md").write_bytes(USER_CARD.encode())
    cosvq(f"quantize {original} --output out --overwrite {FAST_FLAGS} --push-to-hub me/tiny")
    assert (hub.get_directory("me/tiny") / "README.md").read_bytes() == USER_CARD.encode()
    assert torch.equal(compute_logits(load("me/tiny")), compute_logits(load("out")))


@pytest.mark.parametrize(
    ("token", "arguments", "message"),
    [
        ("", "--push-to-hub me/new", "hf auth login"),
        ("hf_expired", "--push-to-hub me/new", "401"),
        (READ_TOKEN, "--push-to-hub me/public", "403"),
        (WRITE_TOKEN, "--push-to-hub acme/new", "403"),
        (WRITE_TOKEN, "--push-to-hub me/public --private", "exists and is public"),
        (WRITE_TOKEN, "--push-to-hub base", "holds another model"),
        (WRITE_TOKEN, "--push-to-hub a/b/c", "Repo id must be"),
        (WRITE_TOKEN, "--push-to-hub me/new --dataset absent.txt", "absent.txt"),
        (WRITE_TOKEN, "--private", "need --push-to-hub"),
    ],
)
def test_access_is_checked_before_quantizing(original, hub, cosvq, monkeypatch, token, arguments, message):
    monkeypatch.setattr(pipeline, "quantize_model", lambda *_: pytest.fail("quantization started"))
    monkeypatch.setenv("HF_TOKEN", token)
    hub.add_repo("me/base", "model", directory=original)
    hub.add_repo("me/public", "model")
    assert message in cosvq(f"quantize me/base --output out {FAST_FLAGS} {arguments}", 1).err.splitlines()[-1]
    assert not Path("out").exists() and len(hub.repos) == 2


def test_a_model_above_the_kl_limit_is_saved_with_a_warning_and_never_uploaded(
    original, cosvq, hub, monkeypatch
):
    quantize_model, held_out = pipeline.quantize_model, {"kl": 7.5, "top1": 0.01, "tokens": 99}
    monkeypatch.setattr(
        pipeline, "quantize_model", lambda *args: replace(quantize_model(*args), held_out=held_out)
    )
    out, err = cosvq(f"quantize {original} --output out {FAST_FLAGS} --push-to-hub me/tiny", status=1)
    assert "above the limit" in out and "held-out KL is 7.5" in err
    assert "**Warning: held-out KL is 7.5" in Path("out/README.md").read_text()
    assert "nothing is uploaded" in cosvq("push out me/tiny", status=1).err
    with pytest.raises(ValueError, match="nothing is uploaded"):
        load("out").push_to_hub("me/tiny")
    assert not any(name.endswith(".safetensors") for name in Repository("me/tiny").list_files())
