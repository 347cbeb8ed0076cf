"""The scoreboard's entries: each quantizer's settings, and the run order."""

import re
from dataclasses import dataclass
from typing import Any

from transformers_cosvq.options import CPU_EFFORTS, DIMS

SMOLLM2, GPT2 = MODELS = ("HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2")
# The largest common group size that divides both models' hidden sizes.
GROUP_SIZE = 64


@dataclass(frozen=True)
class Entry:
    """Entries of one `method` are joined by a line in the plot."""

    name: str
    method: str
    driver: str
    settings: dict[str, Any]


def build_hqq_entry(bits: int) -> Entry:
    # Axis 0 is HQQ's more accurate one; its fast kernels need axis 1.
    return Entry(f"hqq-{bits}", "HQQ", "hqq", {"nbits": bits, "group_size": GROUP_SIZE, "axis": 0})


def build_llama_cpp_entry(preset: str) -> Entry:
    return Entry(f"llama.cpp-{preset}", "llama.cpp", "llama_cpp", {"preset": preset})


def build_gptq_entry(bits: int) -> Entry:
    settings = {"bits": bits, "group_size": GROUP_SIZE, "sym": False, "act_group_aware": True, "mse": 2.0}
    return Entry(f"gptq-{bits}", "GPTQ", "gptq", settings)


def build_autoround_entry(bits: int) -> Entry:
    settings = {"scheme": f"W{bits}A16", "group_size": GROUP_SIZE, "enable_alg_ext": bits == 2}
    return Entry(f"autoround-{bits}", "AutoRound", "autoround", settings | {"iters": 50, "batch_size": 1})


# Fast and informative runs come first, so that a truncated queue is still a fair comparison.
QUEUE = [
    *((model, build_hqq_entry(bits)) for bits in (2, 3) for model in MODELS),
    *((GPT2, build_llama_cpp_entry(preset)) for preset in ("IQ2_XXS", "IQ3_XXS", "Q2_K", "IQ2_XS", "IQ2_M")),
    *(
        (SMOLLM2, build_entry(bits))
        for bits in (2, 3)
        for build_entry in (build_gptq_entry, build_autoround_entry)
    ),
    *((model, build_hqq_entry(4)) for model in MODELS),
    (GPT2, build_llama_cpp_entry("IQ4_XS")),
    *(
        (GPT2, build_entry(bits))
        for bits in (2, 3)
        for build_entry in (build_gptq_entry, build_autoround_entry)
    ),
    *(
        (model, build_entry(4))
        for build_entry in (build_gptq_entry, build_autoround_entry)
        for model in MODELS
    ),
]


def parse_cosvq_entry(name: str) -> Entry:
    """Parse `cosvq-EFFORT-BITS`, or `cosvq-paper-BITS` for the published recipe."""
    kinds = "|".join([*CPU_EFFORTS, "paper"])
    match = re.fullmatch(rf"cosvq-({kinds})-(\d\.\d+)", name)
    if not match or not min(DIMS) <= float(match[2]) <= max(DIMS):
        raise ValueError(
            f"unknown entry {name!r}; CoS-VQ entries are cosvq-({kinds})-BITS, such as cosvq-fast-2.0"
        )
    kind, bits = match[1], float(match[2])
    effort, recipe = ("standard", "paper") if kind == "paper" else (kind, "default")
    return Entry(name, f"CoS-VQ {kind}", "cosvq", {"bits": bits, "effort": effort, "recipe": recipe})


def select_runs(names: list[str], models: list[str]) -> list[tuple[str, Entry]]:
    """Return the (model, entry) pairs for `names` on `models`. Empty `names` selects all the peers."""
    peers = [(model, entry) for model, entry in QUEUE if model in models]
    runs = [] if names else peers
    for name in names:
        if any(entry.name == name for _, entry in QUEUE):
            runs += [(model, entry) for model, entry in peers if entry.name == name]
        else:
            runs += [(model, parse_cosvq_entry(name)) for model in models]
    if not runs:
        raise ValueError(f"none of these entries runs on {' or '.join(models)}")
    return runs
