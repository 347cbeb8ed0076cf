"""A model under evaluation. Its weights load lazily, so that invalid arguments fail early."""

from functools import cached_property
from pathlib import Path

from transformers import PreTrainedModel

from ..checkpoint.tokenizer import load_tokenizer
from ..modeling.loading import get_auto_class, load_config, load_model
from ..runtime.device import resolve_device


class Subject:
    """A causal language model, named by its directory or Hub id.

    Args:
        device: A torch device. `"auto"` is CUDA if available, else the CPU.
        dtype: `"auto"` is FP32 on the CPU, where 16-bit matmuls are slow, and the stored dtype elsewhere.
            `None` is the stored dtype on every device.
    """

    def __init__(
        self,
        name: str | Path,
        *,
        revision: str | None = None,
        device: str = "auto",
        dtype: str | None = "auto",
        needs_tokenizer: bool = True,
    ) -> None:
        self.name, self.revision = str(name), revision
        self.device = resolve_device(device)
        self.dtype = "float32" if dtype == "auto" and self.device.type == "cpu" else dtype or "auto"
        self._full_config = load_config(self.name, revision=revision)
        self.config = self._full_config.get_text_config()
        if needs_tokenizer:
            self.tokenizer = load_tokenizer(name, "save one into it", revision=revision)

    def import_architecture(self) -> None:
        get_auto_class(self._full_config)._model_mapping.get(type(self._full_config), None)

    @cached_property
    def model(self) -> PreTrainedModel:
        model, loading_info = load_model(
            self.name,
            revision=self.revision,
            dtype=self.dtype,
            device_map=self.device,
            output_loading_info=True,
        )
        if missing_keys := loading_info["missing_keys"]:  # transformers has initialized them randomly
            raise ValueError(f"{self.name} lacks {len(missing_keys)} tensors, such as {min(missing_keys)}")
        return model

    @property
    def context_length(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    def check_same_vocabulary(self, other: "Subject") -> None:
        sizes = self.config.vocab_size, other.config.vocab_size
        if sizes[0] != sizes[1] or self.tokenizer.get_vocab() != other.tokenizer.get_vocab():
            raise ValueError(
                f"{self.name} and {other.name} have different vocabularies ({sizes[0]} and {sizes[1]} "
                "tokens), so their predictions cannot be compared"
            )
