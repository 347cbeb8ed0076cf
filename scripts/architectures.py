"""Test every causal and vision-language architecture of transformers, and write docs/architectures.md.

    python -m scripts.architectures

Each is a tiny random model, which is quantized, saved, reloaded and compared with its dequantized copy.
Results are saved after each architecture, so the same command resumes. Named architectures are run again.
"""

import argparse
import io
import json
import logging
import re
import tempfile
import warnings
from collections import defaultdict
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from transformers_cosvq import CosVQConfig
from transformers_cosvq.checkpoint.files import summarize_directory, write_json
from transformers_cosvq.modeling.blocks import find_blocks

from .markdown_tables import format_markdown_table
from .scoreboard.results import ROOT
from .tiny_models import TOKENS, build_tokenizer, format_error, save_tiny_model

PAGE = ROOT / "docs" / "architectures.md"
RESULTS = ROOT / "benchmarks" / "architectures.json"
KINDS = {
    "Causal language models": (AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "Vision-language models": (
        AutoModelForImageTextToText,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ),
}
WORKS, REFUSED, NO_TINY_MODEL, BROKEN = OUTCOMES = "works", "refused", "no tiny model", "broken"
_MARKER = "<!-- The rest of this page is written by scripts/architectures.py. -->"
_TEXT = " ".join(map(str, range(0, 3000, 7)))
# The kernels round activations to 8 bits, which the dequantized model does not.
_LOGIT_TOLERANCE = 0.1

Result = dict[str, Any]


def check_architecture(model_type: str, auto_class: Any) -> Result:
    with tempfile.TemporaryDirectory() as temporary_directory:
        source, output = Path(temporary_directory, "source"), Path(temporary_directory, "output")
        try:
            save_tiny_model(model_type, auto_class, source)
        except Exception as error:
            return {"outcome": NO_TINY_MODEL, "note": format_error(error).replace(temporary_directory, "")}
        config = CosVQConfig(
            effort="fast",
            dataset=[_TEXT],
            num_samples=4,
            seq_len=16,
            device="cpu",
            solver={"beam_width": 1, "sweeps": 0, "tuning_passes": 1},
            tokenizer=build_tokenizer(),
        )
        try:
            offload_options = {
                "device_map": {"": "disk"},
                "offload_folder": Path(temporary_directory, "offload"),
            }  # as in the CLI
            with redirect_stderr(io.StringIO()):  # discards the summary
                model = auto_class.from_pretrained(source, quantization_config=config, **offload_options)
            return {"outcome": WORKS, **verify_checkpoint(model, auto_class, output)}
        except Exception as error:
            refused = isinstance(error, ValueError) and re.match(r"CosVQ cannot quantize \w+: ", str(error))
            note = (
                str(error)[refused.end() :]
                if refused
                else format_error(error).replace(temporary_directory, "")
            )
            return {"outcome": REFUSED if refused else BROKEN, "note": note}


@torch.no_grad()
def verify_checkpoint(model: Any, auto_class: Any, directory: Path) -> Result:
    model.save_pretrained(directory)
    reloaded = auto_class.from_pretrained(directory)
    actual = reloaded(input_ids=TOKENS, use_cache=False).logits
    if not torch.equal(actual, model(input_ids=TOKENS, use_cache=False).logits):
        raise ValueError("the reloaded model gives different logits")
    dequantized = auto_class.from_pretrained(directory).dequantize()
    _assert_logits_close(actual, dequantized(input_ids=TOKENS, use_cache=False).logits)
    try:
        expected = _generate_logits(dequantized)
    except Exception:  # the dense architecture cannot generate either
        expected = None
    if expected is not None:
        _assert_logits_close(_generate_logits(reloaded), expected)

    summary, blocks = summarize_directory(directory), find_blocks(dequantized)
    matrix_weight_count = sum(
        weight.numel() for block in blocks.values() for weight in block.parameters() if weight.ndim > 1
    )
    block_pattern = rf"(?:^|\.){re.escape(next(iter(blocks)).split('.')[-2])}\.\d+\.(.+)"
    dense = {
        re.sub(r"\d+(?=\.|$)(?<=\.\d)", "*", match[1])
        for name, reason in summary["skipped"].items()
        if "outside" not in reason and (match := re.search(block_pattern, name))
    }
    return {
        "share": round(summary["quantized_weights"] / matrix_weight_count, 3),
        "experts": any("experts" in layer for layer in summary["layers"].values()),
        "dense": sorted(dense),
        "generates": expected is not None,
        "tables": bool(summary["tables"]),
    }


def _generate_logits(model: Any) -> torch.Tensor:
    """Return the logits of decoding fixed tokens with a KV cache, a separate code path in some models."""
    output = model.generate(
        input_ids=TOKENS,
        attention_mask=torch.ones_like(TOKENS),
        max_new_tokens=3,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda *_: [9],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits[1:])


def _assert_logits_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    allowed = expected > -1e4  # some architectures mask tokens with the minimum float
    actual, expected = (logits.where(allowed, 0) for logits in (actual, expected))
    # The median token, since rounding can route a token to another expert.
    difference = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
    if not difference < _LOGIT_TOLERANCE:
        raise ValueError(
            f"the logits differ from the dequantized model's by {difference:.0%}; "
            f"the limit is {_LOGIT_TOLERANCE:.0%}"
        )


def format_report(results: dict[str, dict[str, Result]]) -> str:
    """Return the generated part of the page: counts, then the model types grouped by outcome."""
    counts = [
        [kind, *(sum(result["outcome"] == outcome for result in by_type.values()) for outcome in OUTCOMES)]
        for kind, by_type in results.items()
    ]
    versions = {result["transformers"] for by_type in results.values() for result in by_type.values()}
    sections = [
        f"Results with transformers {' and '.join(sorted(versions))}:",
        format_markdown_table(["Kind", *OUTCOMES], "l" + "r" * len(OUTCOMES), counts),
    ]
    for kind, by_type in results.items():
        groups = defaultdict(list)
        for name, result in sorted(by_type.items()):
            groups[OUTCOMES.index(result["outcome"]), _describe_outcome(result)].append(f"`{name}`")
        rows = [(description, ", ".join(names)) for (_, description), names in sorted(groups.items())]
        if pending := [f"`{name}`" for name in KINDS[kind][1] if name not in by_type]:
            rows.append(("no result", ", ".join(pending)))
        sections += [f"### {kind}", format_markdown_table(["Outcome", "`model_type`"], "ll", rows)]
    return "\n\n".join(sections)


def _describe_outcome(result: Result) -> str:
    if result["outcome"] == WORKS:
        return f"{WORKS}, with experts" if result["experts"] else WORKS
    if result["outcome"] == NO_TINY_MODEL:
        return NO_TINY_MODEL
    reason = result["note"].partition("; to quantize the rest")[0]
    reason = re.sub(r"in modules like \S+ \(.*\)", "in unsupported modules", reason)
    return f"{result['outcome']}: {re.sub(r'[`|]', '', reason)}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types or outcomes (default: all without a result)")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--page", type=Path, default=PAGE)
    options = parser.parse_args(argv)
    if unknown := set(options.names).difference(OUTCOMES, *(names for _, names in KINDS.values())):
        parser.error(f"no such architecture: {min(unknown)}")

    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for kind, (auto_class, model_types) in KINDS.items():
        by_type = results.setdefault(kind, {})
        for name in model_types:
            outcome = by_type.get(name, {}).get("outcome")
            if {name, outcome} & set(options.names) if options.names else outcome is None:
                by_type[name] = check_architecture(name, auto_class) | {
                    "transformers": transformers.__version__
                }
                print(name, _describe_outcome(by_type[name]), flush=True)
                write_json(options.results, results)
    introduction = options.page.read_text(encoding="utf-8").partition(_MARKER)[0]
    options.page.write_text(f"{introduction}{_MARKER}\n\n{format_report(results)}\n", encoding="utf-8")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    main()
