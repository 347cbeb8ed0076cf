"""The package structure: import direction, package sizes and import side effects."""

import ast
import json
import os
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from checkpoints import save_random_checkpoint

PACKAGE = "transformers_cosvq"
SOURCE_ROOT = Path(__file__).parents[1] / "src" / PACKAGE
SOURCE_FILES = sorted(SOURCE_ROOT.rglob("*.py"))
MAX_FILE_COUNT = 15
# A package or top-level module may import only those after it.
LAYERS = [
    "cli",
    "__init__",
    "integrations",
    "publishing",
    "evaluation",
    "pipeline",
    "distillation",
    "sequential",
    "modeling",
    "checkpoint",
    "config",
    "nn",
    "solver",
    "format",
    "runtime",
    "name",
]

INFERENCE_PROGRAM = """
import json, sys
import torch
from transformers import AttentionInterface, AutoModelForCausalLM

sdpa = AttentionInterface()["sdpa"]
import transformers_cosvq.integrations.transformers.quantizer
report = {"sdpa_unchanged_by_import": AttentionInterface()["sdpa"] is sdpa}

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokens = model.generate(torch.tensor([[1, 2]]), max_new_tokens=2, eos_token_id=None)
report["sdpa_unchanged_by_loading"] = AttentionInterface()["sdpa"] is sdpa
print(json.dumps(report | {"token_count": tokens.numel(), "modules": list(sys.modules)}))
"""


def get_module_name(path):
    return ".".join(path.relative_to(SOURCE_ROOT).with_suffix("").parts)


def iterate_imports(path):
    """Yield the absolute name of every module that `path` imports, also inside functions."""
    package = ".".join(path.parent.relative_to(SOURCE_ROOT.parent).parts)
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names) if module == PACKAGE else [module]


def get_layer_index(module_name):
    name = module_name.partition(".")[0]
    return LAYERS.index("format" if name == "options" else name)  # `options` holds the format's bit widths


def test_imports_point_down_the_layers():
    imports = {
        (get_module_name(path), module.removeprefix(f"{PACKAGE}."))
        for path in SOURCE_FILES
        for module in iterate_imports(path)
        if module.startswith(f"{PACKAGE}.")
    }
    assert ("cli.quantize", "checkpoint.summary") in imports  # an import inside a function
    upward = {
        (source, target) for source, target in imports if get_layer_index(target) < get_layer_index(source)
    }
    assert upward == set()


def test_no_package_exceeds_the_file_limit():
    file_counts = Counter(path.parent.relative_to(SOURCE_ROOT).as_posix() for path in SOURCE_FILES)
    del file_counts["pipeline/text"]
    assert max(file_counts.values()) <= MAX_FILE_COUNT, file_counts


def test_format_does_not_import_transformers():
    paths = (SOURCE_ROOT / "format").rglob("*.py")
    libraries = {module.partition(".")[0] for path in paths for module in iterate_imports(path)}
    assert "torch" in libraries and "transformers" not in libraries


@pytest.fixture(scope="module")
def inference_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoint")
    save_random_checkpoint(directory, head_bits=8, num_hidden_layers=1)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", INFERENCE_PROGRAM, directory]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def test_inference_imports_no_quantization_code(inference_report):
    modules = inference_report["modules"]
    packages = {name.split(".")[1] for name in modules if name.startswith(f"{PACKAGE}.")}
    assert inference_report["token_count"] == 4 and "nn" in packages
    assert packages & {"pipeline", "sequential", "distillation"} == set()


def test_sdpa_is_wrapped_on_loading_and_not_on_import(inference_report):
    assert inference_report["sdpa_unchanged_by_import"]
    assert not inference_report["sdpa_unchanged_by_loading"]
