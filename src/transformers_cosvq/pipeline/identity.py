"""The identity of a run: all that its result depends on. A run resumes only from an equal identity."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..config import CosVQConfig
from ..name import VERSION
from .effort import ResolvedEffort

_CONFIG_FIELDS = ("bits", "effort", "recipe", "head_bits", "modules_to_not_convert", "group_size", "seed")
# These config keys do not affect what the model computes.
_METADATA_KEYS = ("_name_or_path", "_commit_hash", "transformers_version", "quantization_config")


def describe_run(
    model: PreTrainedModel,
    config: CosVQConfig,
    effort: ResolvedEffort,
    tokenizer: Any,
    device: torch.device,
    world_size: int,
) -> dict[str, Any]:
    """Return the identity without the dataset and the weights. Error messages show its keys."""
    return {
        **{name: getattr(config, name) for name in _CONFIG_FIELDS},
        "kind of device": device.type,
        "num_samples": effort.num_samples,
        "seq_len": effort.seq_len,
        "solver settings": asdict(effort.solver_settings),
        "number of processes": world_size,
        "release of transformers-cosvq": VERSION,
        "dtype": str(model.dtype),
        "model config": _hash_json([type(model).__name__, _remove_metadata(model.config.to_dict())]),
        "tokenizer": _hash_json([tokenizer.get_vocab(), tokenizer.chat_template]),
    }


def hash_weights(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Hash the values, since a file's path and mtime change with every download."""
    digest = hashlib.sha256()
    for name, tensor in tensors:
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _remove_metadata(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(key): _remove_metadata(item) for key, item in value.items() if key not in _METADATA_KEYS}


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
