import subprocess
import sys
from dataclasses import FrozenInstanceError

import pytest

from transformers_cosvq.format.layer_spec import StackSpec
from transformers_cosvq.format.table_spec import TableSpec
from transformers_cosvq.options import SolverOptions


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("beam_width", 257, "an integer from 1 to 256"),
        ("beam_width", 4.0, "an integer from 1 to 256"),
        ("beam_width", True, "an integer from 1 to 256"),
        ("pool_size", None, "an integer from 1 to 16"),
        ("slack", float("nan"), "a number from 0 to 1"),
        ("slack", "1", "a number from 0 to 1"),
        ("correction", False, "a number from 0 to 1"),
        ("mix_rates", 1, "True or False"),
    ],
)
def test_solver_option_error_names_the_field_limit_and_value(name, value, expected):
    with pytest.raises(ValueError) as error:
        SolverOptions(**{name: value})
    assert str(error.value) == f"solver.{name} must be {expected}, got {value!r}"


def test_options_accept_integers_as_floats_and_are_immutable():
    options = SolverOptions(slack=1, correction=0, mix_rates=False)
    assert (options.slack, options.correction, options.mix_rates) == (1, 0, False)
    with pytest.raises(FrozenInstanceError):
        options.slack = 0


def test_spec_subclasses_validate_inherited_and_added_fields():
    with pytest.raises(ValueError, match="experts must be an integer from 1 to 16777216, got 0"):
        StackSpec(40, 64, 2.0, 32, experts=0)
    with pytest.raises(ValueError, match="rows must be an integer from 1 to 16777216, got 0"):
        TableSpec(0, 64, 8, 32)
    with pytest.raises(ValueError, match=r"bits must be one of \[8, 4\], got 2"):
        TableSpec(40, 64, 2, 32)


def test_importing_options_loads_no_slow_library():
    code = "import sys, transformers_cosvq.options; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "transformers_cosvq.options" in modules
    assert not {"torch", "transformers", "huggingface_hub"} & set(modules)
