"""Run the paper's ablations or, with `--recipe default`, those of the default recipe, and print a table.

    python -m scripts.ablations MODEL --data DATA --text wiki.test.raw --output ablations.json

Each row is a full run on the same calibration tokens; distillation holds some out for early stopping.
Finished rows are saved in the output file, so the same command resumes.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import AutoModelForCausalLM

from cosvq_kernels.layout import CODEWORDS, INDEX_BITS
from transformers_cosvq import CosVQConfig
from transformers_cosvq.checkpoint.files import read_json, summarize_directory, write_json
from transformers_cosvq.evaluation.corpora import read_file
from transformers_cosvq.evaluation.subject import Subject
from transformers_cosvq.evaluation.text import evaluate_text
from transformers_cosvq.nn import CosVQLinear
from transformers_cosvq.nn.dense import find_quantized_layers
from transformers_cosvq.options import DIMS
from transformers_cosvq.sequential import recipes
from transformers_cosvq.solver.paper_recipe import learn_codebook

from .markdown_tables import format_markdown_table
from .scoreboard.drivers.job import get_versions

PAPER_ROWS: dict[str, dict[str, Any]] = {
    "start": {"sweeps": 0},
    "scales only": {"pool_size": 1, "slack": 0},
    "joint": {},
    "joint, tuned scales": {"tuning_passes": 1},
    "joint, tight curvature": {"slack": 0},
    "joint, tight curvature, m = 4": {"slack": 0, "mutable_positions": 4},
    "joint, tight curvature, m = 16": {"slack": 0, "mutable_positions": 16},
    "joint, d = 5, K = 1024": {"dim": 5},
    "joint, d = 4, K = 256": {"dim": 4},
}
DEFAULT_ROWS: dict[str, dict[str, Any]] = {
    "default": {},
    "without distillation": {"tuning_passes": 0},
    "without the joint solver": {"sweeps": 0},
    "without beams": {"beam_width": 1},
    "without the output metric": {"output_aware": False},
    "without mixed rates": {"mix_rates": False},
    "without aiming at the original": {"correction": 0},
}
ROWS = PAPER_ROWS | DEFAULT_ROWS
_INDEX_BITS_PER_WEIGHT = 2


def run_ablation(name: str, reference: Subject, options: argparse.Namespace) -> dict[str, Any]:
    """Quantize and score the model with the settings `ROWS[name]`.

    The format has only 12-bit indices. A shorter codeword gets a codebook with fewer distinct entries, and
    `bits_per_weight` excludes the unused index bits and entries.
    """
    solver = dict(ROWS[name])
    dim = solver.pop("dim", DIMS[_INDEX_BITS_PER_WEIGHT])
    index_bits = _INDEX_BITS_PER_WEIGHT * dim
    config = CosVQConfig(
        bits=INDEX_BITS / dim,
        recipe="paper" if name in PAPER_ROWS else "default",
        head_bits=16,
        dataset=options.data,
        num_samples=options.num_samples,
        seq_len=options.seq_len,
        solver=solver,
    )
    small_codebooks = patch.object(recipes, "learn_codebook", partial(learn_codebook, size=1 << index_bits))
    with tempfile.TemporaryDirectory() as directory, small_codebooks:
        model = AutoModelForCausalLM.from_pretrained(options.model, quantization_config=config)
        model.save_pretrained(directory)
        summary = summarize_directory(Path(directory))
        subject = Subject(directory)
        unused_bit_count = sum(
            count_unused_bits(layer, index_bits) for layer in find_quantized_layers(subject.model).values()
        )
        scores = evaluate_text(
            subject,
            read_file(options.text),
            reference=reference,
            seq_len=options.window_len,
            windows=options.windows,
        )
    return {
        "bits_per_weight": summary["bits_per_weight"] - unused_bit_count / summary["quantized_weights"],
        "stored_bits_per_weight": summary["bits_per_weight"],
        "calibration": summary["calibration"],
        "solver": solver,
        "versions": get_versions("transformers-cosvq"),
        "scores": scores,
    }


def count_unused_bits(layer: CosVQLinear, index_bits: int) -> int:
    if index_bits == INDEX_BITS:
        return 0
    layout, size = layer.layout, 1 << index_bits
    if len(layer.matrix.codebook.unique(dim=0)) > size:
        raise ValueError(f"a codebook has more than the {size} distinct entries that {index_bits} bits index")
    entry_bits = 16 * (CODEWORDS - size) * layout.dim if layer.spec.codebook_from is None else 0
    return layout.padded_rows * layout.position_count * (INDEX_BITS - index_bits) + entry_bits


def format_ablation_table(rows: dict[str, Any]) -> str:
    lines = []
    for name in filter(rows.__contains__, ROWS):
        bits, scores = rows[name]["bits_per_weight"], rows[name]["scores"]
        interval = "{:.3f} to {:.3f}".format(*scores["kl_interval"])
        lines.append([name, f"{bits:.3f}", f"{scores['kl']:.3f}", interval, f"{scores['perplexity']:.1f}"])
    return format_markdown_table(["Run", "Bits", "KL", "95% interval", "Perplexity"], "lrrrr", lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", required=True, help="calibration text, as for `cosvq quantize --dataset`")
    parser.add_argument("--text", type=Path, required=True, help="evaluation text")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument(
        "--recipe", choices=["paper", "default"], default="paper", help="the recipe to ablate"
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, metavar="NAME", help="run only these rows")
    parser.add_argument("--num-samples", type=int, help="default: the recipe's")
    parser.add_argument("--seq-len", type=int)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window-len", type=int, default=1024)
    options = parser.parse_args(argv)

    if options.windows < 2:
        parser.error(f"--windows is {options.windows}; a confidence interval needs at least 2")
    read_file(options.text)
    settings = {key: getattr(options, key) for key in ("num_samples", "seq_len", "windows", "window_len")}
    settings |= {key: Path(getattr(options, key)).name for key in ("model", "data", "text")}
    results = read_json(options.output) if options.output.exists() else {"settings": settings, "rows": {}}
    if results.get("settings") != settings:
        parser.error(f"{options.output} holds results for other settings")
    reference = Subject(options.model)
    for name in options.rows or (PAPER_ROWS if options.recipe == "paper" else DEFAULT_ROWS):
        if name not in results["rows"]:
            results["rows"][name] = run_ablation(name, reference, options)
            write_json(options.output, results)
    print(format_ablation_table(results["rows"]))


if __name__ == "__main__":
    main()
