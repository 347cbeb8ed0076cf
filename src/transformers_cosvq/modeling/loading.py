"""Load a model or its config for quantization or evaluation, with one-line errors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

_GENERATOR_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def load_config(name: str, **options: Any) -> PreTrainedConfig:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise FileNotFoundError(f"the model directory {name} does not exist")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
    except OSError as error:  # offline, transformers does not say what it was looking for
        raise OSError(f"cannot load the model {name}: {error}") from error
    except StrictDataclassError as error:
        raise ValueError(f"the config of {name} is invalid: {' '.join(str(error).split())}") from error


def get_auto_class(config: PreTrainedConfig) -> Any:
    """Return the auto class for `config`. `AutoModelForCausalLM` would reject or drop a vision encoder."""
    is_multimodal = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def get_source_class(config: PreTrainedConfig) -> Any:
    """Return the class that `config.architectures` names, so that a head of any task is loaded."""
    for name in config.architectures or ():
        model_class = getattr(transformers, name, None)
        if isinstance(model_class, type) and issubclass(model_class, PreTrainedModel):
            return (
                model_class if isinstance(config, model_class.config_class or ()) else get_auto_class(config)
            )
        if not name.endswith(_GENERATOR_SUFFIXES):
            raise ValueError(
                f"the source's architecture {name!r} is not a class of transformers; quantize it from "
                "Python, with its own class or trust_remote_code=True"
            )
    return get_auto_class(config)


def load_model(
    name: str, select_class: Callable[[PreTrainedConfig], Any] = get_auto_class, **options: Any
) -> Any:
    loader = select_class(load_config(name, revision=options.get("revision")))
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except SafetensorError as error:
        raise ValueError(f"the weights of {name} are damaged: {error}") from error
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        raise ValueError(f"the weights of {name} do not have the shapes that its config gives") from error
