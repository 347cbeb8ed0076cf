"""optimum's quantizer interfaces, for a model that is already loaded."""

import os
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedModel

from ..checkpoint.assets import Assets
from ..checkpoint.output_directory import check_save
from ..modeling.loading import get_source_class, load_model
from ..modeling.source import check_loaded
from .peft import AdapterSource, find_adapter, load_adapter_tokenizer, load_merged_model
from .transformers.quantizer import CosVQConfig, CosVQHfQuantizer

try:
    from optimum.quantization_base import OptimumQuantizer
except ImportError as error:
    raise ImportError("CosVQQuantizer needs optimum: pip install optimum") from error


class CosVQQuantizer(OptimumQuantizer):
    """An optimum quantizer that takes the arguments of `CosVQConfig`.

    Use it as optimum's `GPTQQuantizer`, with `quantize_model` and `save`, or as its other quantizers, with
    `from_pretrained` and `quantize`.
    """

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        self.config = CosVQConfig(*arguments, **settings)
        self.model: Any = None
        self._adapter: AdapterSource | None = None  # already merged into `model`

    def quantize_model(self, model: PreTrainedModel, tokenizer: Any = None) -> PreTrainedModel:
        """Quantize `model` in place, and return it in evaluation mode."""
        adapter = self._adapter.location if self._adapter and model is self.model else None
        CosVQHfQuantizer(self.config, pre_quantized=False).quantize_loaded(model, tokenizer, adapter)
        return model

    def save(self, model: PreTrainedModel, save_dir: str | os.PathLike[str], **options: Any) -> None:
        """Write the model, its tokenizer and its card. `options` are those of `save_pretrained`."""
        model.save_pretrained(save_dir, **options)

    @classmethod
    def from_pretrained(
        cls, model_or_path: PreTrainedModel | str | Path, file_name: str | None = None, **settings: Any
    ) -> Self:
        if file_name is not None:
            raise ValueError("file_name is not supported: a transformers checkpoint's files have fixed names")
        quantizer = cls(**settings)
        if not isinstance(model_or_path, str | os.PathLike):
            quantizer.model = model_or_path
        elif adapter := find_adapter(str(model_or_path)):
            config = quantizer.config
            config.tokenizer = load_adapter_tokenizer(adapter, config.tokenizer)
            quantizer.model, quantizer._adapter = load_merged_model(adapter), adapter
        else:
            quantizer.model = load_model(str(model_or_path), get_source_class)
            check_loaded(quantizer.model, {})
        return quantizer

    def quantize(self, save_dir: str | Path, file_prefix: str | None = None, **options: Any) -> Path:
        """Quantize the model that `from_pretrained` loaded, and save it to `save_dir`."""
        if self.model is None:
            raise ValueError("there is no model; use CosVQQuantizer.from_pretrained, or quantize_model")
        if file_prefix is not None:
            raise ValueError(
                "file_prefix is not supported: a transformers checkpoint's files have fixed names"
            )
        if "quantization_config" in options:
            raise ValueError(
                "quantization_config is not supported; pass its fields to CosVQQuantizer.from_pretrained"
            )
        check_save(Path(save_dir).resolve(), Assets())
        self.save(self.quantize_model(self.model), save_dir, **options)
        return Path(save_dir)
