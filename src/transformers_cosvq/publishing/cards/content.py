"""Build a checkpoint's card from its `config.json` and its safetensors headers."""

import inspect
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import ModelCard, ModelCardData
from transformers.models.auto import modeling_auto
from transformers.utils import CONFIG_NAME

from ...checkpoint.files import read_json
from ...checkpoint.summary import Summary, format_storage_rows
from ...config import CosVQConfig, SavedConfig
from ..origin import HUB_URL, INHERITED_KEYS
from .markdown import escape_markdown, format_commands, format_table
from .readme import build_signed_card
from .results import build_eval_results, build_quality_sections

TAGS = ["cosvq", "quantized", "vector-quantization"]
# Auto class name -> (its architectures, the Hub's pipeline tag), for generative models.
_GENERATORS = {
    "AutoModelForImageTextToText": (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        "image-text-to-text",
    ),
    "AutoModelForCausalLM": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "text-generation"),
}
_LOCAL_NAME = "path/to/this/model"
_INSTALL = """\
Install the transformers-cosvq package: in a clone of its source, run `pip install .`. It needs no import."""
_WITHOUT_PACKAGE = """\
Without the package, transformers raises an error about mismatched sizes. Do not pass
`ignore_mismatched_sizes=True` as that error suggests: it gives a model with random weights."""
_LIMITS = """\
- Quantizing changes the model's outputs. Anything that is not on this card has not been measured.
- Safety, bias and privacy have not been evaluated, and quantizing may change all three.
- The original model's licence, terms of use and limits still apply."""


def build_card(
    directory: Path, summary: Summary, repo_id: str | None = None, revision: str | None = None
) -> ModelCard:
    """Return the card of the checkpoint in `directory`. Its examples name `repo_id`, never a local path."""
    model_config = read_json(directory / CONFIG_NAME)
    config = SavedConfig.from_dict(model_config["quantization_config"])
    try:
        auto_class, task = _get_auto_class_and_task(model_config["architectures"])
        if not task:  # the metrics were measured with the language modelling head
            config.held_out, config.evaluations = {}, {}
        title = repo_id or f"{config.base_model.get('id', 'Model')}-CosVQ"
        title, name = title.rpartition("/")[2], repo_id or _LOCAL_NAME
        sections = [
            f"# {escape_markdown(title)}",
            _format_introduction(config, summary),
            "## Use",
            _INSTALL,
            _format_example(name, revision, auto_class),
            _WITHOUT_PACKAGE,
            "## Size",
            format_table(["Part", "Stored"], format_storage_rows(summary)),
        ]
        if task:
            model = [name, "--revision", revision] if revision else [name]
            sections += ["## Quality", *build_quality_sections(config, model)]
        sections += ["## How it was made", *_build_provenance_sections(config), "## Limits", _LIMITS]
        return build_signed_card(_build_metadata(config, title, task), "\n\n".join(sections))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{CONFIG_NAME} holds a malformed result: {error!r}") from error


def _get_auto_class_and_task(architectures: list[str]) -> tuple[str, str | None]:
    for auto_class, (names, task) in _GENERATORS.items():
        if set(architectures) <= set(names.values()):
            return auto_class, task
    return "AutoModel", None


def _build_metadata(config: SavedConfig, title: str, task: str | None) -> ModelCardData:
    origin, results = config.base_model, build_eval_results(config)
    inherited: dict[str, Any] = {key: origin.get(key) for key in INHERITED_KEYS}
    return ModelCardData(
        base_model=origin.get("id"),
        base_model_relation="quantized" if "id" in origin else None,
        library_name="transformers",
        pipeline_tag=task,
        tags=TAGS,
        model_name=title if results else None,
        eval_results=results or None,
        **inherited,
    )


def _format_introduction(config: SavedConfig, summary: Summary) -> str:
    origin = config.base_model.get("id")
    subject = f"[{escape_markdown(origin)}]({HUB_URL}/{quote(origin)})" if origin else "A language model"
    return (
        f"{subject}, quantized to {summary['bits_per_weight']:.2f} bits per weight in its linear layers with "
        "CoS-VQ (Xu et al., arXiv:2610.37336): vector quantization whose indices and shared scales are "
        "solved jointly."
    )


def _format_example(name: str, revision: str | None, auto_class: str) -> str:
    arguments = json.dumps(name) + (f", revision={json.dumps(revision)}" if revision else "")
    lines = [
        f"from transformers import {auto_class}, AutoTokenizer",
        "",
        f"tokenizer = AutoTokenizer.from_pretrained({arguments})",
        f"model = {auto_class}.from_pretrained({arguments})",
    ]
    if auto_class in _GENERATORS:
        lines += [
            'inputs = tokenizer("A river is", return_tensors="pt")',
            "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=32)[0]))",
        ]
    return "\n".join(["```python", *lines, "```"])


def _build_provenance_sections(config: SavedConfig) -> list[str]:
    origin, calibration = config.base_model, config.calibration
    if "id" in origin and "subfolder" not in origin:
        source = [origin["id"], *(["--revision", origin["revision"]] if "revision" in origin else [])]
    else:
        source = ["ORIGINAL"]
    command = ["cosvq", "quantize", *source, "--output", "OUTPUT", *_build_setting_flags(config)]
    if not calibration:
        return [format_commands(command)]
    text, dataset = _describe_calibration_source(calibration)
    sample_size = f"{calibration['sequences']:,} sequences of {calibration['seq_len']:,} tokens"
    sentence = f"It was calibrated on {sample_size} of {text}"
    if chats := calibration.get("written_chats"):
        sentence += f"; {chats:,} of them are conversations that the model wrote"
    return [
        f"{escape_markdown(sentence)}. This command has its settings:",
        format_commands([*command, "--dataset", dataset]),
    ]


def _describe_calibration_source(calibration: dict[str, Any]) -> tuple[str, str]:
    """Return a description of the calibration source, and the matching value of `--dataset`."""
    source = calibration["source"]
    if source == "self":
        is_fallback = "RedPajama" in calibration.get("note", "")
        return "the model's own text" + ", because RedPajama could not be read" * is_fallback, source
    if source == "redpajama":
        return f"RedPajama, read from {calibration['dataset']}", source
    if source == "hub":
        name = ":".join(calibration[key] for key in ("dataset", "subset") if key in calibration)
        return f"the dataset {name}", name
    return "text that the author supplied, which is not included", "TEXT"


def _build_setting_flags(config: SavedConfig) -> list[Any]:
    """Return the flags for `bits`, `effort` and every other setting that differs from its default."""

    def flatten_settings(settings: CosVQConfig) -> dict[str, Any]:
        names = inspect.signature(CosVQConfig).parameters.keys() - {"solver"}
        solver = {f"solver_{name}": value for name, value in asdict(settings.solver).items()}
        return {name: value for name, value in settings.to_dict().items() if name in names} | solver

    defaults = flatten_settings(CosVQConfig(recipe=config.recipe))
    defaults |= {"bits": None, "effort": None, "recipe": "default"}
    changed = {name: value for name, value in flatten_settings(config).items() if value != defaults[name]}
    return [
        argument
        for name, value in changed.items()
        for argument in _format_flag(name.replace("_", "-"), value)
    ]


def _format_flag(name: str, value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    return [f"--{name}", *(value if isinstance(value, list) else [value])]
