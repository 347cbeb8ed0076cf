"""Create, compare and corrupt quantized checkpoints of tiny models."""

import json
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file

from matrices import make_random_matrix
from problems import make_settings
from tiny import make_tiny_model, make_tiny_texts, make_tiny_tokenizer
from transformers_cosvq import CosVQConfig
from transformers_cosvq.config import build_saved_config
from transformers_cosvq.format.layer_spec import LayerSpec
from transformers_cosvq.format.result import QuantizationResult
from transformers_cosvq.nn.dense import get_dense_weight, is_dense_layer, to_quantized
from transformers_cosvq.sequential.embedding_tables import compress_head

TOKENS = torch.arange(3, 243, 10).view(2, 12)


def make_fast_config(**overrides):
    """Return the cheapest config that still runs the whole pipeline."""
    defaults = {
        "effort": "fast",
        "dataset": make_tiny_texts(),
        "num_samples": 4,
        "seq_len": 32,
        "device": "cpu",
    }
    return CosVQConfig(**defaults | overrides)


def save_random_checkpoint(directory, model_type="llama", max_shard_size="1GB", head_bits=16, **options):
    """Save a model with random packed matrices to `directory`, without running the solver, and return it."""
    model, config = make_tiny_model(model_type, **options), CosVQConfig(head_bits=head_bits)
    result = QuantizationResult()
    for seed, (name, layer) in enumerate(list(model.base_model.named_modules())):
        if is_dense_layer(layer):
            spec = LayerSpec(*get_dense_weight(layer).shape, bits=2.0, rotation=32, error=0.125)
            matrix = make_random_matrix(spec.rows, spec.columns, seed=seed)
            model.base_model.set_submodule(name, to_quantized(layer, spec, matrix))
            result.layers[name] = spec.to_dict()
    result.skipped = {"lm_head": "the output head"}
    if head_bits != 16:
        head = compress_head(model, config, make_settings(), torch.device("cpu"))
        head.install()
        head.update_result(result)
    model.config.quantization_config = build_saved_config(config, result)
    model.save_pretrained(directory, max_shard_size=max_shard_size)
    make_tiny_tokenizer().save_pretrained(directory)
    return model


@torch.no_grad()
def compute_logits(model):
    return model(TOKENS).logits


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name], tensor), name


@contextmanager
def edit_tensors(directory):
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    yield tensors
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})


@contextmanager
def edit_config(directory, name="config.json"):
    config = json.loads((directory / name).read_text())
    yield config
    (directory / name).write_text(json.dumps(config))
