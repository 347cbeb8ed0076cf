"""The size and quality statistics that `cosvq quantize` and `cosvq inspect` print."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..config import SavedConfig
from ..format.layer_spec import MatrixSpec, check_metric, parse_layer_specs
from ..format.table_spec import TIED, parse_table_specs
from ..runtime.terminal import escape_control_characters, format_size, format_table
from .quality import get_quality_error

Summary = dict[str, Any]
MAX_NAMES = 4
MAX_FILE_NAMES = 24


def build_summary(config: SavedConfig, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Summary:
    """Return JSON-serializable statistics of the stored `tensors`, which may be on the meta device.

    Tied tensors must appear once. `bytes_before` is the size of the same model with dense weights of `dtype`.
    """
    specs, tables = parse_layer_specs(config.layers), parse_table_specs(config.tables)
    matrices = [*specs.values(), *tables.values()]
    _check_stored_tensors(matrices, tensors)
    for name, value in config.held_out.items():
        check_metric(f"held_out[{name!r}]", value, -math.inf)
    for name, size in config.dropped_tensors.items():
        check_metric(f"dropped_tensors[{name!r}]", size, 0)
    weight_count = sum(spec.weight_count for spec in specs.values())
    stored_bytes = sum(spec.stored_bytes for spec in specs.values())
    bytes_after = sum(tensor.nbytes for tensor in tensors.values())
    return {
        "bits_per_weight": 8 * stored_bytes / weight_count,
        "quantized_weights": weight_count,
        "quantized_bytes": stored_bytes,
        "bytes_before": bytes_after
        + sum(spec.weight_count * dtype.itemsize - spec.stored_bytes for spec in matrices),
        "bytes_after": bytes_after,
        "dtype": str(dtype).removeprefix("torch."),
        "effort": config.effort,
        "base_model": config.base_model,
        "calibration": config.calibration,
        "held_out": config.held_out,
        "evaluations": config.evaluations,
        "skipped": config.skipped,
        "dropped_tensors": config.dropped_tensors,
        "layers": {name: _describe_spec(spec) for name, spec in specs.items()},
        "tables": {role: _describe_spec(spec) for role, spec in tables.items()},
    }


def _describe_spec(spec: MatrixSpec) -> dict[str, Any]:
    stored_bytes = spec.stored_bytes
    return spec.to_dict() | {"bytes": stored_bytes, "bits_per_weight": 8 * stored_bytes / spec.weight_count}


def _check_stored_tensors(specs: Iterable[MatrixSpec], tensors: Mapping[str, Tensor]) -> None:
    """Check that `tensors` match `specs`, ignoring module names, which saving may change."""
    actual = Counter(
        (key.rpartition(".")[2], tuple(tensor.shape), tensor.dtype) for key, tensor in tensors.items()
    )
    expected = Counter((name, *header) for spec in specs for name, header in spec.tensors.items())
    for name, shape, dtype in expected - actual:
        raise ValueError(
            f"the checkpoint lacks a {name} tensor of {dtype} {list(shape)} that its config lists"
        )
    for name, shape, dtype in actual - expected:
        if name.startswith("cosvq_"):
            raise ValueError(
                f"the checkpoint holds a {name} tensor of {dtype} {list(shape)} that its config does not list"
            )


def format_storage_rows(summary: Summary) -> list[tuple[str, str]]:
    """Return (label, text) rows that describe the stored tensors."""
    bytes_before, bytes_after = summary["bytes_before"], summary["bytes_after"]
    weight_count, stored_bytes = summary["quantized_weights"], summary["quantized_bytes"]
    table_bytes = sum(table["bytes"] for table in summary["tables"].values())
    parts = {
        "quantized": stored_bytes,
        "head and embeddings": table_bytes,
        "dense": bytes_after - stored_bytes - table_bytes,
    }
    rates = sorted(Counter(layer["bits"] for layer in summary["layers"].values()).items())
    stack_count = sum("experts" in layer for layer in summary["layers"].values())
    stack_note = f" ({stack_count} are stacks of experts)" if stack_count else ""
    return [
        ("Quantized", f"{len(summary['layers'])} layers{stack_note}, {weight_count:,} weights"),
        *(("Skipped", line) for line in _format_skipped_layers(summary["skipped"]) or ["nothing"]),
        *_format_dropped_tensors(summary["dropped_tensors"]),
        ("Indices", ", ".join(f"{bits:g} bits in {count} layer{'s' * (count > 1)}" for bits, count in rates)),
        (
            "Bits",
            f"{summary['bits_per_weight']:.3f} per quantized weight, with scales, codebooks and padding",
        ),
        *(_format_table_spec(role, table) for role, table in summary["tables"].items()),
        (
            "Size",
            f"{format_size(bytes_before)} in {summary['dtype']} -> {format_size(bytes_after)} "
            f"({', '.join(f'{format_size(size)} {part}' for part, size in parts.items() if size)})",
        ),
    ]


def format_summary(summary: Summary, dropped_files: Sequence[str] = ()) -> str:
    """`dropped_files` are not in `summary`, because a checkpoint stores no name of a local file."""
    rows, calibration = format_storage_rows(summary), summary["calibration"]
    if dropped_files:
        rows.append(("Not copied", _join_names(dropped_files, MAX_FILE_NAMES)))
    rows.append(("Effort", summary["effort"]))
    if calibration.keys() >= {"source", "sequences", "seq_len"}:
        text = "{source}, {sequences} x {seq_len} tokens".format_map(calibration)
        if "files" in calibration:
            text += f"; files used: {calibration['files']}, skipped: {calibration.get('skipped_files', 0)}"
        rows.append(("Calibration", text))
    if summary["held_out"].keys() >= {"kl", "top1", "tokens"}:
        quality = "KL {kl:.3f} from the original, top-1 agreement {top1:.1%}, on {tokens:,} tokens"
        rows.append(("Held out", quality.format_map(summary["held_out"])))
    if message := get_quality_error(summary["held_out"]):
        rows.append(("WARNING", message))
    return "\n".join(f"{label:<13}{escape_control_characters(text)}" for label, text in rows)


def _format_table_spec(role: str, table: dict[str, Any]) -> tuple[str, str]:
    text = "{rows:,} x {columns:,} at {bits_per_weight:.3f} bits per weight".format_map(table)
    return ("Head", f"{text}, shared with the embeddings") if role == TIED else (role.capitalize(), text)


def _format_skipped_layers(skipped: dict[str, str]) -> list[str]:
    """Return one line for each reason."""
    by_reason = defaultdict(list)
    for name, reason in skipped.items():
        by_reason[str(reason)].append(name)
    return [
        f"{_join_names(names, MAX_NAMES)}: {reason}"
        for reason, names in sorted(by_reason.items(), key=lambda item: min(item[1]))
    ]


def _format_dropped_tensors(sizes: dict[str, int]) -> list[tuple[str, str]]:
    total = format_size(sum(sizes.values()))
    text = f"{_join_names(sizes, MAX_NAMES)}: {total} that the model class does not load"
    return [("Dropped", text)] if sizes else []


def _join_names(names: Iterable[str], limit: int) -> str:
    """Join at most `limit` entries. Names that differ only in a block's index are one entry."""
    groups = defaultdict(list)
    for name in sorted(names):
        groups[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)].append(name)
    entries = [
        group[0] if len(group) == 1 else f"{pattern} (x{len(group)})" for pattern, group in groups.items()
    ]
    hidden_count = sum(map(len, list(groups.values())[limit:]))
    return ", ".join(entries[:limit]) + (f" and {hidden_count} more" if hidden_count else "")


def format_layer_table(summary: Summary) -> str:
    rows = [("Layer", "Shape", "Bits", "Error", "Size")]
    for name, layer in summary["layers"].items():
        error = "-" if layer["error"] is None else f"{layer['error']:.4f}"
        shape = " x ".join(str(layer[size]) for size in ("experts", "rows", "columns") if size in layer)
        bits = f"{layer['bits_per_weight']:.3f}"
        rows.append((escape_control_characters(name), shape, bits, error, format_size(layer["bytes"])))
    return format_table(rows, "lrrrr")
