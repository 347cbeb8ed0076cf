"""A PEFT adapter as the source of a run. It is merged into its base model first, in memory."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, find_adapter_config_file

from ..checkpoint.file_names import is_tokenizer_file
from ..checkpoint.files import read_json
from ..checkpoint.location import ModelLocation, locate_model
from ..checkpoint.tokenizer import load_tokenizer
from ..modeling.loading import get_source_class, load_config, load_model
from ..modeling.source import check_loaded, check_not_quantized, find_tokenizer

_MAX_MERGE_ERROR = 0.1  # relative, in the outputs; rounding to BF16 gives a few percent
_TASK_CLASSES = {
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    "QUESTION_ANS": transformers.AutoModelForQuestionAnswering,
    "FEATURE_EXTRACTION": transformers.AutoModel,
}
_HEAD_WEIGHT = re.compile(r"\.(score|classifier(\.out_proj)?)\.weight$")


class AdapterSource(NamedTuple):
    location: ModelLocation
    base_name: str
    base_revision: str | None
    task_type: str | None


def find_adapter(name: str, revision: str | None = None) -> AdapterSource | None:
    """Return the adapter that the directory or Hub id `name` holds, if any."""
    try:
        config_file = find_adapter_config_file(name, revision=revision)
    except (OSError, ValueError):  # loading the config reports a model that cannot be reached
        return None
    location = locate_model(name, [config_file]) if config_file else None
    if config_file is None or location is None:
        return None
    config = read_json(Path(config_file))
    if Path(name, CONFIG_NAME).is_file():  # as in transformers, a model beside the adapter is its base
        return AdapterSource(location, name, None, config.get("task_type"))
    if not isinstance(base_name := config.get("base_model_name_or_path"), str) or not base_name:
        raise ValueError(f"the adapter {name} has no base_model_name_or_path")
    return AdapterSource(location, base_name, config.get("revision"), config.get("task_type"))


def load_adapter_tokenizer(adapter: AdapterSource, override: Any = None) -> Any:
    """Return the tokenizer `override`, or else the adapter's, or else the base model's."""
    if override is not None or any(map(is_tokenizer_file, adapter.location.list_files())):
        return find_tokenizer(override, adapter.location)
    return load_tokenizer(adapter.base_name, revision=adapter.base_revision)


@torch.no_grad()
def load_merged_model(adapter: AdapterSource, dtype: str = "auto") -> PreTrainedModel:
    """Return the dense base model with the adapter merged. A merge that changes the outputs is refused."""
    location, name = adapter.location, adapter.location.name
    try:
        from peft import PeftModel, load_peft_weights
    except ImportError as error:
        raise ValueError(f"{name} is an adapter, which needs peft: pip install peft") from error

    options: Any = {"revision": location.root.name} if location.repo_id else {}
    shapes = {key: tensor.shape for key, tensor in load_peft_weights(name, "cpu", **options).items()}
    base = _load_base_model(adapter, shapes, dtype)
    tokens = torch.arange(8)[None] * (len(base.get_input_embeddings().weight) // 8) + 1
    try:
        adapted = PeftModel.from_pretrained(
            base, name, torch_device="cpu", strict_adapter_check="error", **options
        )
        expected = base(tokens)[0].float()
        _untie_adapted_embeddings(base)
        merged = adapted.merge_and_unload(safe_merge=True)
    except (RuntimeError, AttributeError, NotImplementedError) as error:
        raise ValueError(f"cannot merge the adapter {name}: {' '.join(str(error).split()):.300}") from error
    if GENERATION_CONFIG_NAME in location.list_files() and merged.can_generate():
        merged.generation_config = GenerationConfig.from_pretrained(name, **location.loading_options)
    error_norm = float((merged(tokens)[0].float() - expected).norm() / expected.norm())
    if not error_norm <= _MAX_MERGE_ERROR:
        raise ValueError(
            f"merging the adapter {name} changes the outputs by {error_norm:.0%}; "
            f"the limit is {_MAX_MERGE_ERROR:.0%}"
        )
    return merged


def _load_base_model(adapter: AdapterSource, shapes: dict[str, torch.Size], dtype: str) -> Any:
    """Load the base model with the head and the vocabulary size that the adapter's tensors `shapes` imply."""
    check_not_quantized(load_config(adapter.base_name, revision=adapter.base_revision).to_dict())
    options: dict[str, Any] = {"revision": adapter.base_revision, "dtype": dtype}
    if Path(adapter.base_name).is_dir():
        # transformers would itself attach an adapter that is beside the model. It finds none under a file.
        options["adapter_kwargs"] = {"subfolder": CONFIG_NAME}
    task_class = _TASK_CLASSES.get(str(adapter.task_type))
    if task_class and (label_counts := [shapes[key][0] for key in shapes if _HEAD_WEIGHT.search(key)]):
        options["num_labels"] = min(label_counts)
    select_class = (lambda _: task_class) if task_class else get_source_class
    base = load_model(adapter.base_name, select_class, **options)
    check_loaded(base, {})
    embeddings = base.get_input_embeddings()
    module_name = next(name for name, module in base.named_modules() if module is embeddings)
    stored_weight = re.compile(rf"\.{re.escape(module_name)}(\.token_adapter)?(\.base_layer)?\.weight$")
    for key in filter(stored_weight.search, shapes):
        if shapes[key][0] != len(embeddings.weight):
            base.resize_token_embeddings(shapes[key][0], mean_resizing=False)
    return base


def _untie_adapted_embeddings(model: Any) -> None:
    """Give the head its own weight. Merging into a tied one would change both ends."""
    from peft.tuners.lora import LoraLayer

    modules = model.get_input_embeddings(), model.get_output_embeddings()
    if modules[1] is None or not any(isinstance(module, LoraLayer) for module in modules):
        return
    base_layers: Any = (
        module.get_base_layer() if isinstance(module, LoraLayer) else module for module in modules
    )
    embeddings, head = base_layers
    if head.weight is embeddings.weight:
        head.weight = torch.nn.Parameter(head.weight.clone())
        model.all_tied_weights_keys.clear()
        for config in (model.config, model.config.get_text_config(decoder=True)):
            config.tie_word_embeddings = False
