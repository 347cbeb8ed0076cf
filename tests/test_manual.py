"""Runs the examples of the README and of every page in `docs/`, in order, on tiny models."""

import argparse
import json
import re
import runpy
import shlex
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pytest
import torch
from markdown_it import MarkdownIt
from pyarrow import parquet
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from checkpoints import make_fast_config
from local_hub import COMMIT, WRITE_TOKEN, local_hub
from tiny import make_tiny_model, make_tiny_texts, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq import options
from transformers_cosvq.cli import bench, build_parser, main
from transformers_cosvq.cli.settings import build_config
from transformers_cosvq.evaluation import tasks
from transformers_cosvq.evaluation.corpora import CORPORA
from transformers_cosvq.pipeline.text import redpajama

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

# Example prefix -> the reason why it is not run. The project's scripts still parse their arguments.
SKIPPED_EXAMPLES = {
    "python3 -m venv": "installs",
    "pip install": "installs",
    "python -m pytest": "is this suite",
    "pytest": "is this suite",
    "ruff": "runs in .ci/run",
    "mypy": "runs in .ci/run",
    ".ci/run": "runs this suite",
    "scripts/check_gpu.sh": "needs a GPU",
    "scripts/check_arm.sh": "needs an emulator",
    "accelerate launch": "needs GPUs; test_distributed.py starts two processes on the CPU",
    "transformers serve": "is a server; test_serving.py starts one",
    "from openai import": "needs that server",
    "lm_eval": "reads its tasks from the Hub; test_evaluate_tasks.py runs it on local ones",
    "python examples/lora.py": "trains for long; test_fine_tuning.py runs fewer steps",
    "python scripts/chat_check.py": "writes long answers; test_chat_check.py runs shorter ones",
    "python scripts/paper_protocol.py": "is a benchmark on real data",
    "python -m scripts.ablations": "is a benchmark on real data",
    "python -m scripts.scoreboard.run": "is a benchmark on real data, and installs its peers",
    "python -m scripts.scoreboard.report": "rewrites the manual",
    "python -m scripts.architectures": "takes minutes, and rewrites the manual",
    "python -m scripts.benchmark_generate": "is a benchmark at real sizes",
    "python -m scripts.benchmark_linear": "is a benchmark at real sizes",
    "python -m scripts.large_runs": "is a benchmark at real sizes",
    "python -m scripts.fuzz_checkpoints": "takes minutes; test_fuzz_checkpoints.py runs fewer cases",
}

# Substring of an example -> the setup code that its surrounding text assumes.
SETUP_CODE = {
    "AutoModelForImageTextToText.from_pretrained(name": """
from transformers import AutoModelForImageTextToText
from transformers_cosvq import CosVQConfig
name = "vision"
""",
    "quantizer.quantize_model(model, tokenizer)": """
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained("original"), AutoTokenizer.from_pretrained("original")
""",
    "model.generate(**inputs": """
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained("smol-cosvq")
inputs = AutoTokenizer.from_pretrained("smol-cosvq")("A river is", return_tensors="pt")
""",
}
PLACEHOLDERS = {"EFFORT": "standard"}
QUANTIZED = ("smol-cosvq", "smollm2-cosvq", "my-2bit")
TEXTS = ("notes.txt", "train.txt", "wiki.test.raw", "DATA/text.txt")
TASKS = ("arc_easy", "piqa")


def parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def iterate_examples(page):
    """Yield (language, example) pairs. An example is a Python block or one shell command."""
    for block in parse_markdown(page):
        if block.type != "fence" or block.info in ("json", "text"):
            continue
        assert block.info in ("python", "sh", "bash"), f"mark line {block.map[0] + 1} as python, sh or text"
        if block.info == "python":
            yield "python", block.content
            continue
        for line in re.split(r"\n|&&", block.content.replace("\\\n", " ")):
            for command in expand_alternatives(line.strip().removeprefix(".venv/bin/")):
                if tokens := shlex.split(command, comments=True):
                    yield "sh", shlex.join(PLACEHOLDERS.get(token, token) for token in tokens)


def expand_alternatives(line):
    """Expand `a [--b | --c]` to `a`, `a --b` and `a --c`."""
    match = re.search(r" \[(--.*?)\]", line)
    choices = ["", *match[1].split("|")] if match else []
    return [line.replace(match[0], f" {choice}") for choice in choices] or [line]


def has_prefix(example, prefix):
    return f"{example} ".startswith(f"{prefix} ")


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """Create the models and text files that the examples refer to."""
    directory = tmp_path_factory.mktemp("reader")
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 2048, "tie_word_embeddings": True}
    original = save_tiny_model(directory / "original", chat=True, **sizes)
    model = AutoModelForCausalLM.from_pretrained(original, quantization_config=make_fast_config())
    for name in QUANTIZED:
        model.save_pretrained(directory / name)

    vision_config = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    vision_config |= {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model(
        "llava", text_config=make_tiny_model(**sizes).config.to_dict(), vision_config=vision_config
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(directory / "vision")
    make_tiny_tokenizer().save_pretrained(directory / "vision")

    (directory / "DATA").mkdir()
    for name in TEXTS:
        (directory / name).write_text("\n\n".join(make_tiny_texts(32)))
    return directory


@pytest.fixture(scope="module")
def local_tasks(tmp_path_factory):
    """Define every task of `TASKS` with three items. Indexing lm-eval's built-in tasks takes seconds."""
    directory = tmp_path_factory.mktemp("tasks")
    items = [{"query": query, "choices": ["a", "the"], "gold": 0} for query in make_tiny_texts(3, 4)]
    (directory / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    definition = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(directory / "items.jsonl")},
            "cache_dir": str(directory),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    for name in TASKS:
        (directory / f"{name}.yaml").write_text(json.dumps({"task": name} | definition))
    return directory


@pytest.fixture
def hub(page, example_files, tmp_path, monkeypatch):
    """Serve the tiny model under every Hub id in the examples of `page`, and block other connections."""

    def connect_to_local_hub(self, address):
        if address != hub.server_address:
            pytest.fail(f"an example connects to {address}")
        return connect(self, address)

    connect = socket.socket.connect
    with local_hub(tmp_path / "hub", WRITE_TOKEN) as hub:
        monkeypatch.setattr(socket.socket, "connect", connect_to_local_hub)
        for name in re.findall(r"[\w.-]+/[\w.-]+", " ".join(text for _, text in iterate_examples(page))):
            if not name.startswith("me/"):
                hub.add_repo(name, "model", directory=example_files / "original")
        hub.add_repo("me/smol-cosvq", "model")
        hub.private.add("me/smol-cosvq")
        hub.branches["me/smol-cosvq", "v2"] = example_files / "smol-cosvq", COMMIT[::-1]

        wikitext = CORPORA["wikitext2"]
        rows = [{"text": text, "meta": str({"source": "c4"})} for text in make_tiny_texts(32)]
        for file in (
            hub.add_repo(wikitext.repository) / wikitext.file,
            hub.add_repo(redpajama.REPO, commit=redpajama.REVISION) / "data" / "train-00000.parquet",
        ):
            file.parent.mkdir()
            parquet.write_table(pa.Table.from_pylist(rows), file)
        yield hub


@pytest.fixture
def reduced_effort(local_tasks, monkeypatch):
    for efforts in (options.CPU_EFFORTS, options.GPU_EFFORTS):
        for name, effort in efforts.items():
            monkeypatch.setitem(efforts, name, effort._replace(num_samples=4, seq_len=32))
    monkeypatch.setattr("transformers_cosvq.pipeline.effort.PAPER_SAMPLES", 4)
    manager = tasks._get_task_manager
    monkeypatch.setattr(
        tasks, "_get_task_manager", lambda *_, **__: manager(local_tasks, include_defaults=False)
    )
    # A new process takes seconds to import torch, and Inductor takes longer still.
    monkeypatch.setattr(bench, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    yield
    torch.compiler.reset()


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```(python|sh|bash)", page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_examples(page, example_files, hub, reduced_effort, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "reader"))
    namespace = {}
    for language, example in iterate_examples(page):
        print(f"$ {example}")
        is_listed = any(has_prefix(example, prefix) for prefix in SKIPPED_EXAMPLES)
        if language == "python":
            setup_code = "".join(code for part, code in SETUP_CODE.items() if part in example)
            program = compile(setup_code + example, page.name, "exec")
            if not is_listed:
                exec(program, namespace)
        elif is_listed:
            check_command(shlex.split(example))
        else:
            run_command(shlex.split(example))


def run_command(tokens):
    assert tokens[0] == "cosvq", "this cannot run here: list it in SKIPPED_EXAMPLES, with the reason"
    arguments = build_parser().parse_args(tokens[1:])
    if getattr(arguments, "tasks", None):
        pytest.importorskip("lm_eval")
    if arguments.command == "quantize":  # pages show several ways to make the same directory
        shutil.rmtree(arguments.output, ignore_errors=True)
    assert main(tokens[1:]) == 0


def check_command(tokens):
    for token in tokens:
        if token.startswith((".ci/", "scripts/", "tests/")):
            assert (ROOT / token).exists()
    if "transformers_cosvq.cli" in tokens:
        build_config(build_parser().parse_args(tokens[tokens.index("transformers_cosvq.cli") + 1 :]))
    elif tokens[0] == "python" and tokens[1:3] != ["-m", "pytest"]:
        forwarded_arguments = getattr(parse_script_arguments(tokens[1:]), "quantize", None)
        if forwarded_arguments:
            build_config(build_parser().parse_args(["quantize", "MODEL", "--output", *forwarded_arguments]))


class ArgumentsParsed(BaseException):
    pass


def parse_script_arguments(tokens):
    """Run a script until it has parsed its arguments, and return them."""

    def parse_and_stop(*arguments):
        raise ArgumentsParsed(parse_args(*arguments))

    parse_args, is_module = argparse.ArgumentParser.parse_args, tokens[0] == "-m"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ArgumentsParsed) as stop:
        patch.syspath_prepend(ROOT)
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr("sys.argv", tokens[1:] if is_module else tokens)
        if is_module:
            runpy.run_module(tokens[1], run_name="__main__")
        else:
            runpy.run_path(str(ROOT / tokens[0]), run_name="__main__")
    return stop.value.args[0]


def test_every_skip_and_setup_entry_matches_an_example():
    examples = [example for page in PAGES for _, example in iterate_examples(page)]
    assert not [
        prefix for prefix in SKIPPED_EXAMPLES if not any(has_prefix(example, prefix) for example in examples)
    ]
    assert not [part for part in SETUP_CODE if not any(part in example for example in examples)]


def list_anchors(page):
    """Return the heading anchors of `page`, as GitHub generates them."""
    tokens, slugs = parse_markdown(page), []
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            title = "".join(
                child.content for child in heading.children if child.type in ("text", "code_inline")
            )
            slugs.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    return {*slugs, *(f"{name}-{repeat}" for name in slugs for repeat in range(1, slugs.count(name)))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for token in (child for block in parse_markdown(page) for child in block.children or ()):
        link = urlsplit(token.attrs.get("href") or token.attrs.get("src", ""))
        target = page.parent / unquote(link.path) if link.path else page
        if link.scheme:
            continue
        if not target.exists() or (link.fragment and unquote(link.fragment) not in list_anchors(target)):
            broken.append(link.geturl())
    assert not broken
