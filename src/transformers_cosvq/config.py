"""`CosVQConfig`, the input of a run, and `SavedConfig`, which a quantized model carries."""

import copy
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_origin

from transformers.utils.quantization_config import QuantizationConfigMixin

from .format.fields import check_number, choice_field, constrained_field, range_field, validate_fields
from .format.result import QuantizationResult
from .name import QUANT_METHOD
from .options import CPU_EFFORTS, DIMS, PAPER_GROUP_SIZE, SolverOptions

# A checkpoint gets the lowest version that can express it.
FORMAT_VERSIONS = BASE_VERSION, CHAINED_VERSION = (1, 2)
MAX_SEQ_LEN = 1 << 17
MAX_SAMPLES = 1 << 16
MAX_NESTING = 16

Conversation = Sequence[dict[str, Any]]
Dataset = str | os.PathLike[str] | Sequence[str | os.PathLike[str] | Conversation]


def _is_name_list(names: Any) -> bool:
    return isinstance(names, list | tuple) and all(isinstance(name, str) and name for name in names)


@dataclass(frozen=True)
class _Arguments:
    """The arguments of `CosVQConfig` whose limits do not depend on another argument."""

    bits: float = range_field(min(DIMS), max(DIMS))
    effort: str = choice_field(CPU_EFFORTS)
    recipe: str = choice_field(["default", "paper"])
    head_bits: float = choice_field([4, 8, 16])
    modules_to_not_convert: object = constrained_field("a list of module names", _is_name_list)
    num_samples: int | None = range_field(1, MAX_SAMPLES)
    seq_len: int | None = range_field(2, MAX_SEQ_LEN)
    seed: int = range_field(0, 2**32 - 1)
    work_dir: object = constrained_field(
        "a directory path", lambda path: isinstance(path, str | os.PathLike) and path != ""
    )
    distributed: bool = constrained_field("True or False")


class CosVQConfig(QuantizationConfigMixin):
    """Pass as `quantization_config` to `from_pretrained` to quantize a model while it loads.

    Args:
        bits: Index bits per weight, from 1.5 to 4, as a mean over the layers. Each layer gets 1.5, 2,
            2.4, 3 or 4, according to its sensitivity.
        effort: `"fast"`, `"standard"` or `"max"`: the trade-off between time and quality.
        dataset: Calibration text: `"redpajama"`, `"self"` (the model writes it), a Hub dataset id,
            `.txt` or `.jsonl` paths, or a list of texts or chat conversations. `None` means
            RedPajama or, where the Hub does not serve it, `"self"`. For a chat model, a quarter is
            replaced by conversations that it writes. Never saved.
        recipe: `"default"`, or `"paper"` for the method as published.
        head_bits: Bits for the output head and the embeddings: 8, 4, or 16 to keep them dense.
            `None` means 8, or 16 with the paper's recipe.
        device: The compute device. `"auto"` selects a GPU if one is available.
        modules_to_not_convert: Layers to leave dense, each a module's full name or consecutive
            components of it, such as `"down_proj"` or `"layers.0"`.
        group_size: Columns that share a scale, rounded down to whole codewords. `None` gives each row
            one scale, the best use of the bits; with the paper's recipe it means 128.
        num_samples: The number of calibration sequences. `None` selects the effort's default.
        seq_len: Tokens per sequence. `None` selects the effort's default.
        seed: Seeds the calibration sample and the rotation's signs.
        solver: Expert settings, as `SolverOptions` or a dict of its fields.
        tokenizer: A tokenizer, or its Hub id or directory, if the model has none. Never saved.
        work_dir: A directory for activations and finished blocks. Repeating the call resumes an
            interrupted run. Never saved.
        distributed: Shard the run over torch.distributed's processes, which must all make this call.
    """

    quant_method = QUANT_METHOD  # type: ignore[assignment]
    # Set by a caller that saves the model and prints the summary. The disk check then counts the output.
    output_directory: Path | None = None

    def __init__(
        self,
        bits: float = 2.0,
        effort: str = "standard",
        dataset: Dataset | None = None,
        *,
        recipe: str = "default",
        head_bits: int | None = None,
        device: str = "auto",
        modules_to_not_convert: Sequence[str] | None = None,
        group_size: int | None = None,
        num_samples: int | None = None,
        seq_len: int | None = None,
        seed: int = 0,
        solver: SolverOptions | dict[str, Any] | None = None,
        tokenizer: Any = None,
        work_dir: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> None:
        if head_bits is None:
            head_bits = 16 if recipe == "paper" else 8
        validate_fields(
            _Arguments(
                bits,
                effort,
                recipe,
                head_bits,
                modules_to_not_convert,
                num_samples,
                seq_len,
                seed,
                work_dir,
                distributed,
            )
        )
        self.bits, self.effort, self.recipe, self.head_bits = float(bits), effort, recipe, int(head_bits)
        self.dataset = _validate_dataset(dataset)
        self.device = str(device)
        self.tokenizer = tokenizer
        self.work_dir, self.distributed = work_dir, distributed
        self.modules_to_not_convert = list(modules_to_not_convert or ())
        self.solver = _parse_solver_options(solver)

        has_mixed_rates = self.recipe == "default" and self.solver.mix_rates is not False
        if not has_mixed_rates and self.bits not in DIMS:
            raise ValueError(f"without mixed rates, bits must be {' or '.join(map(str, DIMS))}, got {bits!r}")
        if self.recipe == "paper" and (self.solver.mix_rates or self.solver.output_aware):
            raise ValueError("solver.mix_rates and solver.output_aware are not part of the paper's recipe")
        if self.recipe == "paper" and self.solver.codebook != "signed":
            raise ValueError(f"solver.codebook={self.solver.codebook!r} is not part of the paper's recipe")
        if group_size is None and self.recipe == "paper":
            group_size = PAPER_GROUP_SIZE
        if group_size is not None:
            dim = max(DIMS.values()) if has_mixed_rates else DIMS[self.bits]
            check_number("group_size", group_size, dim, 1 << 24, integer=True)
            if not has_mixed_rates:  # otherwise it is rounded per layer
                group_size -= group_size % dim
        self.group_size, self.num_samples, self.seq_len, self.seed = group_size, num_samples, seq_len, seed

    @property
    def format_version(self) -> int:
        return CHAINED_VERSION if self.solver.codebook == "chained" else BASE_VERSION

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that are saved: never the dataset, tokenizer, device or any path."""
        settings = copy.deepcopy({name: getattr(self, name) for name in _SAVED_SETTINGS})
        header = {"quant_method": QUANT_METHOD, "format_version": self.format_version}
        return settings | header | {"solver": asdict(self.solver)}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        yield from self.to_dict().items()

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """Return a `SavedConfig` if `config_dict` lists quantized layers, and otherwise a `CosVQConfig`."""
        values = dict(config_dict)
        values.pop("quant_method", None)
        is_saved = bool(values.get("layers")) or issubclass(cls, SavedConfig)
        version = values.pop("format_version", None if is_saved else BASE_VERSION)
        if type(version) is not int or version not in FORMAT_VERSIONS:
            raise ValueError(
                f"this checkpoint has format_version {version!r}, but this release of transformers-cosvq "
                f"reads versions up to {max(FORMAT_VERSIONS)}; a newer release may read it"
            )
        results = {name: _validate_result(name, values.pop(name)) for name in _RESULT_TYPES if name in values}
        # A checkpoint must not be able to name files or datasets to open.
        allowed_names = _SAVED_SETTINGS if is_saved else (*_SAVED_SETTINGS, *_LOCAL_SETTINGS)
        if unknown := [name for name in values if name not in allowed_names]:
            raise ValueError(f"unknown CosVQ setting {unknown[0]!r}")
        values |= {name: kwargs.pop(name) for name in allowed_names if name in kwargs}
        config = SavedConfig(results, **values) if is_saved else cls(**values)
        if is_saved and version < config.format_version:
            raise ValueError(f"the chained codebook needs format_version {CHAINED_VERSION}, got {version}")
        return (config, kwargs) if return_unused_kwargs else config


class SavedConfig(CosVQConfig):
    """The `quantization_config` of a quantized model: its settings and the fields of `QuantizationResult`.

    Attributes:
        base_model: The Hub id and licence of the source, for the card.
        dropped_tensors: Sizes in bytes of the source tensors that the model class does not load.
        evaluations: Results of `cosvq eval --update-card`.
    """

    layers: dict[str, dict[str, Any]]
    tables: dict[str, dict[str, Any]]
    input_groups: list[list[str]]
    skipped: dict[str, str]
    calibration: dict[str, Any]
    held_out: dict[str, float]
    base_model: dict[str, Any]
    dropped_tensors: dict[str, int]
    evaluations: dict[str, dict[str, Any]]

    def __init__(self, results: Mapping[str, Any], **settings: Any) -> None:
        super().__init__(**settings)
        vars(self).update(
            {name: results.get(name, result_type()) for name, result_type in _RESULT_TYPES.items()}
        )

    @property
    def format_version(self) -> int:
        codebooks = [spec.get("codebook") for spec in self.layers.values() if isinstance(spec, dict)]
        return CHAINED_VERSION if "chained" in codebooks else super().format_version

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | copy.deepcopy({name: getattr(self, name) for name in _RESULT_TYPES})


def build_saved_config(config: CosVQConfig, result: QuantizationResult, **provenance: Any) -> SavedConfig:
    """Combine the input and output of a run. `provenance` holds `base_model` and `dropped_tensors`."""
    return SavedConfig(
        asdict(result) | provenance, **{name: getattr(config, name) for name in _SAVED_SETTINGS}
    )


_SAVED_SETTINGS = (
    "bits",
    "effort",
    "recipe",
    "head_bits",
    "modules_to_not_convert",
    "group_size",
    "num_samples",
    "seq_len",
    "seed",
    "solver",
)
_LOCAL_SETTINGS = ("dataset", "device", "tokenizer", "work_dir", "distributed")
_RESULT_TYPES: dict[str, Any] = {
    name: get_origin(hint) for name, hint in inspect.get_annotations(SavedConfig).items()
}


def _validate_result(name: str, value: Any) -> Any:
    if not isinstance(value, _RESULT_TYPES[name]):
        expected = "object" if _RESULT_TYPES[name] is dict else "array"
        raise ValueError(f"{name} must be a JSON {expected}, got {type(value).__name__}")
    if _exceeds_depth(value, MAX_NESTING):  # copying or printing it would exhaust the stack
        raise ValueError(f"{name} is nested more than {MAX_NESTING} levels deep")
    return value


def _exceeds_depth(value: Any, max_depth: int) -> bool:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(not max_depth or _exceeds_depth(child, max_depth - 1) for child in children)


def _validate_dataset(dataset: Any) -> Dataset | None:
    if dataset is None or isinstance(dataset, os.PathLike):
        return dataset
    if not isinstance(dataset, Sequence) or isinstance(dataset, bytes):
        raise ValueError(f"dataset must be a name, a path or a list, got {type(dataset).__name__}")
    if not dataset:
        raise ValueError("dataset is empty")
    return dataset


def _parse_solver_options(solver: Any) -> SolverOptions:
    if isinstance(solver, SolverOptions):
        return solver
    if not isinstance(solver, dict | None):
        raise ValueError(f"solver must be SolverOptions or a dict, got {type(solver).__name__}")
    names = [field.name for field in fields(SolverOptions)]
    if unknown := [name for name in solver or {} if name not in names]:
        raise ValueError(f"unknown solver option {unknown[0]!r}; the options are {', '.join(names)}")
    return SolverOptions(**solver or {})
