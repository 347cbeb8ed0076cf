import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tiny import make_tiny_model, make_tiny_texts, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq.cli import main

TEXT = "\n".join(make_tiny_texts(3)) + "\nça va\n"


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    input_directory = tmp_path_factory.mktemp("eval")
    save_tiny_model(input_directory / "model")
    save_tiny_model(input_directory / "other", initializer_range=0.09)
    for name, sizes in {"model": {}, "wide": {"vocab_size": 300}}.items():
        make_tiny_model(**sizes).config.save_pretrained(input_directory / f"weightless-{name}")
        make_tiny_tokenizer().save_pretrained(input_directory / f"weightless-{name}")
    shutil.copytree(input_directory / "weightless-model", input_directory / "renamed")
    tokenizer = input_directory / "renamed" / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text("utf-8").replace('"a":', '"aa":'), "utf-8")
    make_tiny_model("gpt2").config.save_pretrained(input_directory / "untokenized")
    files = {
        "text": TEXT.encode(),
        "windows": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        "blank": b"\xef\xbb\xbf \n",
        "wide": "Plain letters make valid UTF-8.".encode("utf-16-le"),
        "short": b"five.",
        "rows.jsonl": json.dumps({"id": 1, "text": TEXT}).encode(),
        "chats.jsonl": b'{"messages": [{"role": "user", "content": "a"}]}',
        "invalid.jsonl": (json.dumps({"text": TEXT}) + "\n").encode() * 50 + b"{",
        "latin": TEXT.encode() * 50 + "é".encode("latin-1"),
    }
    for name, content in files.items():
        (input_directory / name).write_bytes(content)
    return input_directory


@pytest.fixture
def run_eval(input_directory, monkeypatch, capsys):
    monkeypatch.chdir(input_directory)

    def run_command(command_line, expected_status=0):
        capsys.readouterr()
        assert main(["eval", *command_line.split()]) == expected_status
        return capsys.readouterr()

    return run_command


def test_perplexity_agrees_with_an_independent_computation(run_eval):
    tokens = make_tiny_tokenizer()(TEXT, return_tensors="pt").input_ids[0]
    windows = tokens[: len(tokens) // 128 * 128].view(-1, 128)
    expected = make_tiny_model()(windows, labels=windows).loss.exp().item()

    report = json.loads(run_eval("model --text text --json").out)
    assert report["perplexity"] == pytest.approx(expected, rel=1e-5)
    assert (report["seq_len"], report["tokens"]) == (128, len(windows) * 127)
    assert "kl" not in report


def test_table_and_json_report_the_same_values(run_eval):
    command_line = "model --reference other --text text --seq-len 32 --windows 5"
    report, table = json.loads(run_eval(command_line + " --json").out), run_eval(command_line).out
    low, high = report["kl_interval"]
    assert 0 < low < report["kl"] < high < report["kl_p99"]
    assert f"KL, mean {report['kl']:.4f} {low:.4f} to {high:.4f}" in " ".join(table.split())
    assert f"{report['reference_perplexity']:.3f}" in table
    assert "155 tokens scored; windows: 5 x 32" in table


def test_one_window_has_no_interval(run_eval):
    assert json.loads(run_eval("model --text text --windows 1 --json").out)["perplexity_interval"] is None
    assert " to " not in run_eval("model --text text --windows 1").out


@pytest.mark.parametrize("name", ["windows", "rows.jsonl"])
def test_bom_crlf_and_json_syntax_do_not_change_the_scores(run_eval, name):
    assert run_eval(f"model --text {name}").out == run_eval("model --text text").out


@pytest.mark.parametrize(("flag", "dtype"), [("", "float32"), ("--dtype float16", "float16")])
def test_default_cpu_dtype_is_float32(run_eval, tmp_path, flag, dtype):
    save_tiny_model(tmp_path, dtype=torch.bfloat16)
    assert json.loads(run_eval(f"{tmp_path} --text text --device cpu --json {flag}").out)["dtype"] == dtype


# The models have no weights, so these errors must be raised before weights are loaded.
@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("weightless-model --text absent", "absent is not a file"),
        ("weightless-model --text blank", "contains no text"),
        ("weightless-model --text short", "5 tokens, fewer than one window of 128"),
        ("weightless-model --text latin --windows 1", "not UTF-8"),
        ("weightless-model --text invalid.jsonl --windows 1", "line 51: not valid JSON Lines"),
        ("weightless-model --text chats.jsonl", "no chat template"),
        ("weightless-model --text wide", "as UTF-16 does"),
        ("weightless-model --text text --seq-len 129", "from 2 to 128"),
        ("weightless-model --text text --reference weightless-wide", "different vocabularies"),
        ("weightless-model --text text --reference renamed", "different vocabularies"),
        ("weightless-model --text text --device cuda:99", "cannot work on device 'cuda:99'"),
        ("weightless-model --text text --device hpu", "cannot work on device 'hpu'"),
        ("mistyped --text text", "cannot load the model mistyped"),
        ("weightless-model --text text --limit 5", "use --windows"),
        ("weightless-model --tasks piqa --windows 5", "use --limit"),
        ("weightless-model", "cannot read Salesforce/wikitext from the Hub"),
        ("untokenized --text text", "no usable tokenizer"),
        ("./absent --text text", "does not exist"),
    ],
)
def test_invalid_arguments_give_a_one_line_error(run_eval, command_line, expected_message):
    output = run_eval(command_line, expected_status=1)
    assert output.out == ""
    assert expected_message in output.err
    assert output.err.count("\n") == 1


def test_missing_tensor_is_rejected(run_eval, tmp_path):
    weights = save_tiny_model(tmp_path) / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(weights).items() if "lm_head" not in name}, weights)
    assert "such as lm_head.weight" in run_eval(f"{tmp_path} --text text", expected_status=1).err


def test_tasks_without_lm_eval_give_the_install_command(run_eval, monkeypatch):
    monkeypatch.setattr("transformers_cosvq.evaluation.tasks.find_spec", lambda _: None)
    assert "pip install 'lm-eval[hf]'" in run_eval("weightless-model --tasks piqa", expected_status=1).err
