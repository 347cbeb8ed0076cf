import inspect
import io
import json
import os
import re
import stat
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from checkpoints import assert_same_tensors, edit_config, make_fast_config, save_random_checkpoint
from cosvq_kernels import get_kernel_name
from tiny import CHAT_TEMPLATE, make_tiny_texts, save_tiny_model
from transformers_cosvq import CosVQConfig, SolverOptions
from transformers_cosvq.cli import build_parser, main
from transformers_cosvq.cli.settings import CONFIG_FLAGS, build_config
from transformers_cosvq.pipeline import quantize as pipeline
from transformers_cosvq.pipeline import resource_estimate
from transformers_cosvq.runtime import machine
from transformers_cosvq.runtime.terminal import escape_control_characters

FAST_FLAGS = "--effort fast --dataset data/text.txt --num-samples 4 --seq-len 32 --device cpu"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_model("source", chat=True, num_hidden_layers=1)
    Path("data").mkdir()
    Path("data/text.txt").write_text("\n\n".join(make_tiny_texts()))


def quantize(capsys, arguments):
    capsys.readouterr()
    return main(["quantize", *FAST_FLAGS.split(), *arguments.split()]), *capsys.readouterr()


def test_every_config_field_has_a_flag():
    assert {*CONFIG_FLAGS, "solver"} == set(inspect.signature(CosVQConfig).parameters)
    parse = build_parser().parse_args
    assert vars(build_config(parse(["quantize", "m", "--output", "o"]))) == vars(CosVQConfig())

    solver = {name: value or 1 for name, value in asdict(SolverOptions()).items()}
    solver |= {"codebook": "chained", "beam_width": 8}
    del solver["output_aware"], solver["mix_rates"]
    flags = [f"--solver-{name.replace('_', '-')}={value}" for name, value in solver.items()]
    solver |= {"output_aware": True, "mix_rates": False}
    flags += ["--solver-output-aware", "--no-solver-mix-rates"]
    flags += [
        "--bits",
        "3",
        "--dataset",
        "a",
        "b",
        "--modules-to-not-convert",
        "c",
        "d",
        "--group-size",
        "16",
        "--seed",
        "5",
    ]
    expected = CosVQConfig(
        3,
        dataset=[Path("a"), Path("b")],
        modules_to_not_convert=["c", "d"],
        group_size=16,
        seed=5,
        solver=solver,
    )
    assert vars(build_config(parse(["quantize", "m", "--output", "o", *flags]))) == vars(expected)


def test_the_output_is_complete_and_equals_from_pretrained(capsys, tmp_path):
    with edit_config(Path("source"), "generation_config.json") as generation:
        generation.update(temperature=0.5, _from_model_config=False)  # transformers 5.17 will not save it
    umask = os.umask(0o027)
    try:
        status, out, err = quantize(capsys, "--output new/out --dtype bfloat16 --prompt why? source")
    finally:
        os.umask(umask)
    assert status == 0, err

    directory = Path("new/out")
    saved = AutoModelForCausalLM.from_pretrained(directory)
    config = make_fast_config(dataset="data/text.txt")
    direct = AutoModelForCausalLM.from_pretrained("source", quantization_config=config, dtype=torch.bfloat16)
    assert_same_tensors(saved.state_dict(), direct.state_dict())
    assert saved.generation_config.temperature == 0.5
    assert AutoTokenizer.from_pretrained(directory).chat_template == CHAT_TEMPLATE
    assert stat.S_IMODE(directory.stat().st_mode) == 0o750
    assert {stat.S_IMODE(file.stat().st_mode) for file in directory.iterdir()} == {0o640}
    assert {path.name for path in tmp_path.iterdir()} == {"data", "new", "source"}
    for file in directory.glob("*.json"):
        assert not re.search(f"text.txt|{re.escape(str(tmp_path))}", file.read_text()), file

    assert (out + err).count("7 layers,") == out.count("7 layers,") == 1
    held_out = json.loads((directory / "config.json").read_text())["quantization_config"]["held_out"]
    assert f"KL {held_out['kl']:.3f}" in out
    assert f"tokens/s; kernel: {get_kernel_name(saved.model.layers[0].mlp.up_proj.matrix)}" in out
    tokenizer = AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer("<user>why?<end><assistant>", return_tensors="pt").input_ids
    answer = saved.generate(inputs, max_new_tokens=64, do_sample=False)[0, inputs.shape[1] :]
    lines = tokenizer.decode(answer, skip_special_tokens=True).split("\n")
    assert "\n".join(["> why?", *map(escape_control_characters, lines)]) in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--output out --bits 7 source", "bits must be"),
        ("--output out --solver-damping 0 source", "solver.damping"),
        ("--output out ./absent", "does not exist"),
        ("--output out mistyped", "cannot load the model mistyped"),
        ("--output out --prompt= source", "prompt is empty"),
        ("--dataset empty.txt --output out source", "empty.txt"),
        ("--output out --tokenizer data source", "no usable tokenizer"),
        ("--output out quantized", "already quantized"),
        ("--output quantized source", "pass --overwrite"),
        (f"--output out --prompt {'x' * 200} source", "fill the model's context of 128"),
        ("--output source --overwrite source", "neither empty nor"),
        ("--output data --overwrite source", "neither empty nor"),
        ("--output out --work-dir out/work source", "inside the output"),
        ("--output out --distributed source", "needs several processes"),
        ("--output empty.txt/out source", "cannot write"),
    ],
)
def test_invalid_input_prints_one_line_before_quantizing(capsys, monkeypatch, tmp_path, arguments, message):
    monkeypatch.setattr(pipeline, "quantize_model", lambda *_: pytest.fail("quantization started"))
    save_random_checkpoint("quantized", num_hidden_layers=1)
    Path("empty.txt").touch()
    before = sorted(tmp_path.rglob("*"))
    status, out, err = quantize(capsys, arguments)
    assert (status, out) == (1, "")
    assert err.startswith("cosvq: error: ") and message in err and err.count("\n") == 1
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("is_one_disk", [True, False])
def test_insufficient_disk_space_is_refused_before_quantizing(capsys, monkeypatch, is_one_disk):
    save_tiny_model("source", vocab_size=40_000, num_hidden_layers=1)  # 20 MB stay dense
    monkeypatch.setattr(machine, "get_free_disk", lambda _: 15_000_000)
    monkeypatch.setattr(machine, "is_same_filesystem", lambda *_: is_one_disk)
    monkeypatch.setattr(pipeline, "SequentialQuantizer", lambda *_: pytest.fail("quantization started"))
    status, _, err = quantize(capsys, "--output out --head-bits 16 source")
    assert status == 1 and f"{'work directory' if is_one_disk else 'output'} on another disk" in err


def test_the_resource_estimate_predicts_the_output_size(capsys, monkeypatch):
    monkeypatch.setattr(
        resource_estimate.ResourceEstimate, "describe", lambda self, _: f"<{self.disk.checkpoint_bytes}>"
    )
    save_tiny_model("source", vocab_size=2000, num_hidden_layers=1)
    expected = int(re.search(r"<(\d+)>", quantize(capsys, "--output out source")[2])[1])
    assert Path("out/model.safetensors").stat().st_size == pytest.approx(expected, rel=0.15)


def test_gpu_out_of_memory_prints_one_line(capsys, monkeypatch):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory.\nSee the documentation.")

    monkeypatch.setattr(pipeline, "quantize_model", raise_out_of_memory)
    status, _, err = quantize(capsys, "--output out source")
    assert (status, err.splitlines()[-1]) == (1, "cosvq: error: CUDA out of memory.")


def test_an_interrupt_leaves_nothing(capsys, monkeypatch, tmp_path):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "quantize_model", raise_interrupt)
    assert quantize(capsys, "--output new/out source")[0] == 130
    assert {path.name for path in tmp_path.iterdir()} == {"data", "source"}


@pytest.mark.parametrize("work_dir", ["out.partial", "data"])
def test_repeating_the_command_resumes_and_removes_only_its_store(capsys, monkeypatch, tmp_path, work_dir):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    arguments = "--output out source" + " --work-dir data" * (work_dir == "data")
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "compress_head", raise_interrupt)
        status, _, err = quantize(capsys, arguments)
    assert status == 130 and f"kept in {tmp_path.resolve() / work_dir}" in err
    assert "differs in its bits" in quantize(capsys, f"{arguments} --bits 3")[2]
    monkeypatch.setattr(
        pipeline.SequentialQuantizer, "quantize_block", lambda *_: pytest.fail("a block was repeated")
    )
    assert quantize(capsys, arguments)[0] == 0
    assert {path.name for path in tmp_path.iterdir()} == {"data", "out", "source"}
    assert [path.name for path in Path("data").iterdir()] == ["text.txt"]


@pytest.mark.parametrize(
    "command", [f"quantize source --output out {FAST_FLAGS}", "eval source --text data/text.txt"]
)
@pytest.mark.parametrize(("damage", "message"), [("cut", "are damaged"), ("config", "that its config gives")])
def test_a_corrupt_model_prints_no_traceback(capsys, command, damage, message):
    if damage == "cut":
        os.truncate("source/model.safetensors", 50_000)
    else:
        with edit_config(Path("source")) as config:
            config["intermediate_size"] = 128
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_the_prompt_runs_on_the_compute_device_and_prints_to_an_ascii_console(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(f"quantize source --output out {FAST_FLAGS} --device auto --prompt où?".split()) == 0
    console.flush()
    assert rb"> o\xf9?" in console.buffer.getvalue()
