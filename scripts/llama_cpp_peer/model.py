"""A llama.cpp model with random weights and the dimensions of a transformers config."""

import time
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter

from .ggml import build_random_weights


def _get_tensor_type(preset: str, name: str, block: int, block_count: int) -> GGMLQuantizationType:
    """Return the tensor type for `preset`, choosing in llama.cpp's favor.

    IQ2_XXS promotes some tensors to faster types, which is reproduced. The promotions of other presets are
    slower and are omitted.
    """
    if preset == "IQ2_XXS" and name == "attn_v":
        preset = "Q4_K"
    elif preset == "IQ2_XXS" and name == "ffn_down" and block < block_count // 8:
        preset = "Q2_K"
    return GGMLQuantizationType[preset]


def write_gguf(path: Path, config: Any, preset: str) -> None:
    """Write the model. The head and embeddings are Q4_K, smaller and faster than any preset's head type."""
    hidden_size, intermediate_size, block_count = (
        config.hidden_size,
        config.intermediate_size,
        config.num_hidden_layers,
    )
    query_size, key_size = (
        config.num_attention_heads * config.head_dim,
        config.num_key_value_heads * config.head_dim,
    )
    writer = GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(hidden_size)
    writer.add_feed_forward_length(intermediate_size)
    writer.add_block_count(block_count)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")

    def add_matrix(name: str, ggml_type: GGMLQuantizationType, rows: int, columns: int) -> None:
        writer.add_tensor(
            f"{name}.weight", build_random_weights(ggml_type, rows, columns), raw_dtype=ggml_type
        )

    norms = {"attn_norm": hidden_size, "ffn_norm": hidden_size}
    if config.model_type == "qwen3":
        norms |= {"attn_q_norm": config.head_dim, "attn_k_norm": config.head_dim}
    shapes = {
        "attn_q": (query_size, hidden_size),
        "attn_k": (key_size, hidden_size),
        "attn_v": (key_size, hidden_size),
        "attn_output": (hidden_size, query_size),
        "ffn_gate": (intermediate_size, hidden_size),
        "ffn_up": (intermediate_size, hidden_size),
        "ffn_down": (hidden_size, intermediate_size),
    }
    for name in ("token_embd",) if config.tie_word_embeddings else ("token_embd", "output"):
        add_matrix(name, GGMLQuantizationType.Q4_K, config.vocab_size, hidden_size)
    writer.add_tensor("output_norm.weight", np.ones(hidden_size, np.float32))
    for block in range(block_count):
        for name, size in norms.items():
            writer.add_tensor(f"blk.{block}.{name}.weight", np.ones(size, np.float32))
        for name, shape in shapes.items():
            add_matrix(f"blk.{block}.{name}", _get_tensor_type(preset, name, block, block_count), *shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Model:
    """Runs with llama.cpp's default settings. It evaluates fixed tokens, so its times exclude sampling."""

    def __init__(self, path: Path, max_length: int) -> None:
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = max(max_length, 512)
        self._context = model and llama_cpp.llama_init_from_model(model, options)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not load {path}")

    def measure_token_times(self, threads: int, prompt_tokens: int, new_tokens: int) -> list[float]:
        llama_cpp.llama_set_n_threads(self._context, threads, threads)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        start, times = time.perf_counter(), []
        for token_count in (prompt_tokens, *[1] * (new_tokens - 1)):
            tokens = (llama_cpp.llama_token * token_count)(*range(token_count))
            if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(tokens, token_count)):
                raise RuntimeError("llama.cpp could not decode")
            llama_cpp.llama_synchronize(self._context)
            times.append(time.perf_counter() - start)
        return times
