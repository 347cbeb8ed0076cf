"""A flag for each field of `CosVQConfig` and of `SolverOptions`."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..options import CPU_EFFORTS, DIMS, SolverOptions
from . import processes

if TYPE_CHECKING:
    from ..config import CosVQConfig

# An omitted flag takes its default from `CosVQConfig`.
CONFIG_FLAGS: dict[str, dict[str, Any]] = {
    "bits": {
        "type": float,
        "help": f"mean index bits per weight, {min(DIMS)} to {max(DIMS)} (default: 2)",
    },
    "effort": {
        "choices": list(CPU_EFFORTS),
        "help": "the trade-off between time and quality (default: standard)",
    },
    "dataset": {
        "nargs": "+",
        "action": "extend",
        "help": "redpajama, self, a Hub dataset id, or .txt or .jsonl files "
        "(default: redpajama, or self where the Hub does not serve it)",
    },
    "recipe": {"help": "default, or paper for the method as published"},
    "head_bits": {
        "type": int,
        "metavar": "N",
        "help": "bits for the output head and the embeddings: 4, 8, or 16 to keep them dense (default: 8)",
    },
    "device": {"help": "the compute device (default: a GPU, if available)"},
    "modules_to_not_convert": {
        "nargs": "+",
        "action": "extend",
        "metavar": "NAME",
        "help": "layers to leave dense, such as down_proj or layers.0",
    },
    "group_size": {"type": int, "metavar": "N", "help": "columns that share a scale (default: a whole row)"},
    "num_samples": {"type": int, "metavar": "N", "help": "calibration sequences (default: by effort)"},
    "seq_len": {"type": int, "metavar": "N", "help": "tokens in each sequence (default: by effort)"},
    "seed": {
        "type": int,
        "metavar": "N",
        "help": "seeds the calibration sample and the rotation (default: 0)",
    },
    "tokenizer": {"help": "the tokenizer's directory or Hub id (default: the model's)"},
    "work_dir": {
        "metavar": "DIR",
        "help": "stores activations and finished blocks (default: OUTPUT.partial)",
    },
    "distributed": {
        "action": argparse.BooleanOptionalAction,
        "help": "shard the run over the launcher's processes (default: if there are several)",
    },
}


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    settings = parser.add_argument_group("quantization")
    for name, options in CONFIG_FLAGS.items():
        settings.add_argument(_format_flag(name), **options)
    solver = parser.add_argument_group("solver", "Expert settings: the fields of SolverOptions.")
    for field in fields(SolverOptions):
        value_options: dict[str, Any] = {
            "type": str if field.type is str else float if field.type in (float, float | None) else int,
            "metavar": "NAME" if field.type is str else "N",
        }
        solver.add_argument(
            _format_flag(f"solver_{field.name}"),
            help=f"default: {'by effort or recipe' if field.default is None else field.default}",
            **{"action": argparse.BooleanOptionalAction} if field.type == bool | None else value_options,
        )


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def build_config(arguments: argparse.Namespace) -> "CosVQConfig":
    from ..config import CosVQConfig

    provided = {name: value for name, value in vars(arguments).items() if value is not None}
    settings = {name: provided[name] for name in CONFIG_FLAGS if name in provided}
    solver = {name.removeprefix("solver_"): provided[name] for name in provided if name.startswith("solver_")}
    if datasets := arguments.dataset:
        # `CosVQConfig` treats a string in a list as literal text, so several values become paths.
        settings["dataset"] = datasets[0] if len(datasets) == 1 else [Path(name) for name in datasets]
    settings.setdefault("distributed", processes.is_launched())
    return CosVQConfig(**settings, solver=solver)
