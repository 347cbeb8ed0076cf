"""Registration with transformers. A subprocess takes seconds to start, so each script has several checks."""

import site
import subprocess
import sys
import zipfile
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from hatchling.build import build_editable, build_wheel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import cosvq_kernels
import transformers_cosvq
from checkpoints import TOKENS, compute_logits, make_fast_config
from tiny import save_tiny_model
from transformers_cosvq.cli import main
from transformers_cosvq.name import VERSION

RELOAD = """
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

assert "transformers_cosvq.integrations.transformers.quantizer" not in sys.modules
for directory in sys.argv[1:]:
    expected = load_file(directory + ".expected")
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(directory)(expected["tokens"]).logits
    assert torch.equal(logits, expected["logits"]), directory
"""
EXPECT_LOAD_ERROR = """
from transformers import AutoModelForCausalLM

for directory in sys.argv[1:]:
    try:
        AutoModelForCausalLM.from_pretrained(directory)
    except RuntimeError as error:
        assert "mismatched" in str(error)
    else:
        sys.exit(f"{directory} loaded without the package")
assert "transformers_cosvq" not in sys.modules
"""
COUNT_HOOKS = """
import site, sys

site.addsitedir(sys.argv[1])
print(sum(type(finder).__name__ == "RegistryImportHook" for finder in sys.meta_path))
"""


def run_script(script, *arguments, startup_files):
    # Under -S, Python reads no .pth or .start file, so sys.path is set explicitly.
    roots = [f"{package.__path__[0]}/.." for package in (transformers_cosvq, cosvq_kernels)]
    setup = "" if startup_files else f"sys.path += {[*sys.path, *site.getsitepackages(), *roots]!r}"
    flags = [] if startup_files else ["-S"]
    command = [sys.executable, *flags, "-c", f"import sys\n{setup}\n{script}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def checkpoint_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("hook")
    for model_type in ("llama", "gpt2"):
        source = save_tiny_model(root / "source" / model_type, model_type, attention_bias=True)
        model = AutoModelForCausalLM.from_pretrained(source, quantization_config=make_fast_config())
        save_file({"tokens": TOKENS, "logits": compute_logits(model)}, root / f"{model_type}.expected")
        model.save_pretrained(root / model_type)
    return root / "llama", root / "gpt2"


def test_logits_reload_bit_for_bit_in_a_program_that_never_imports_the_package(checkpoint_directories):
    run_script(
        f"import torch; torch.set_num_threads({torch.get_num_threads()})" + RELOAD,
        *checkpoint_directories,
        startup_files=True,
    )


def test_loading_raises_without_the_package_and_works_once_it_is_imported(checkpoint_directories):
    threads = f"torch.set_num_threads({torch.get_num_threads()})"
    run_script(
        f"{EXPECT_LOAD_ERROR}import torch, transformers_cosvq; {threads}{RELOAD}",
        *checkpoint_directories,
        startup_files=False,
    )


def test_import_is_lazy_and_registers_without_startup_files():
    script = """
import contextlib, transformers_cosvq
from transformers_cosvq import SolverOptions
from transformers_cosvq.cli import main

for command in ([], ["quantize"], ["inspect"], ["eval"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert not {"torch", "transformers", "numpy"} & sys.modules.keys()

from transformers.quantizers import auto

config = auto.AutoQuantizationConfig.from_dict({"quant_method": "cosvq", "bits": 3})
assert config.bits == 3
assert auto.AUTO_QUANTIZATION_CONFIG_MAPPING["cosvq"] is transformers_cosvq.CosVQConfig
assert issubclass(auto.AUTO_QUANTIZER_MAPPING["cosvq"], auto.HfQuantizer)
"""
    run_script(script, startup_files=False)


@pytest.mark.parametrize("build", [build_wheel, build_editable])
def test_an_installed_wheel_installs_the_hook_once_at_startup(build, tmp_path):
    site_packages = tmp_path / "site-packages"
    with chdir(Path(__file__).parents[2]), zipfile.ZipFile(tmp_path / build(str(tmp_path))) as wheel:
        wheel.extractall(site_packages)

    def count_hooks():
        command = [sys.executable, "-I", "-S", "-c", COUNT_HOOKS, site_packages]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert not result.stderr  # site prints the errors of a startup file and continues
        return int(result.stdout)

    assert count_hooks() == 1
    (site_packages / "transformers_cosvq.pth").unlink()
    assert count_hooks() == (1 if sys.version_info >= (3, 15) else 0)
    (site_packages / "transformers_cosvq.start").unlink()
    assert count_hooks() == 0


def test_version_flag_prints_the_version(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"cosvq {VERSION}\n"


def test_public_names():
    assert [getattr(transformers_cosvq, name).__name__ for name in transformers_cosvq.__all__] == [
        "CosVQConfig",
        "CosVQLinear",
        "SolverOptions",
    ]
    assert not hasattr(transformers_cosvq, "CosVQ")
