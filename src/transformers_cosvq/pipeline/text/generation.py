"""Batched generation of calibration sequences by the model itself."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList
from transformers.utils.logging import tqdm

from ...runtime.machine import get_free_memory
from .encoding import Encoder, check_token_ids
from .kv_cache import build_cache_arguments, estimate_cache_values_per_token
from .placement import prepare_for_inference
from .prompt_scheduler import PromptScheduler, Stream
from .template import ChatFormat

Rows = list[list[int]]

# Each decoding step reads all the weights, so small batches are slow. If the KV cache of this many rows does
# not fit in memory, each row longer than `_MAX_UNSPLIT_LENGTH` is concatenated from several shorter streams.
_MIN_BATCH_SIZE = 32
_MAX_UNSPLIT_LENGTH = 256
_MAX_BATCH_SIZE = 1024
_CPU_BATCH_BYTES = 5 << 28


def generate_rows(
    model: Any,
    encoder: Encoder,
    text_count: int,
    contexts: Rows,
    formats: list[ChatFormat],
    length: int,
    seed: int,
    device: torch.device,
) -> tuple[Rows, Rows]:
    """Return `text_count` rows of documents and one conversation per context, of at least `length` tokens.

    A conversation's prompts may quote its entry of `contexts`.
    """
    row_count = text_count + len(contexts)
    with prepare_for_inference(model, device) as device:
        preamble_length = max((len(encoder.encode_text(chat.preamble)) for chat in formats), default=0)
        max_length = _MemoryBudget(model, device).get_max_length(min(row_count, _MIN_BATCH_SIZE))
        streams_per_row = math.ceil(length / max(max_length, _MAX_UNSPLIT_LENGTH, 4 * preamble_length))
        stream_length, text_stream_count = math.ceil(length / streams_per_row), text_count * streams_per_row

        scheduler = PromptScheduler(model, encoder, stream_length)
        streams = [
            scheduler.create_text_stream(index, random.Random(f"{seed}/text/{index}"))
            for index in range(text_stream_count)
        ]
        for index in range(len(contexts) * streams_per_row):
            rng, (row_index, part_index) = (
                random.Random(f"{seed}/chat/{index}"),
                divmod(index, streams_per_row),
            )
            context = contexts[row_index][part_index * stream_length :][:stream_length]
            streams.append(scheduler.create_chat_stream(rng.choice(formats), context, rng))
        outputs = _generate_streams(model, streams, stream_length, len(encoder.tokenizer), device)

    rows: Rows = [[] for _ in range(row_count)]
    for index, tokens in enumerate(outputs):
        row = rows[index // streams_per_row]
        # Conversations get no separator: EOS would end an answer that the model has not finished.
        row += (encoder.get_separator(row, tokens) if index < text_stream_count else []) + tokens
    return rows[:text_count], rows[text_count:]


class _MemoryBudget:
    """The memory available for the KV cache and logits of one batch."""

    def __init__(self, model: Any, device: torch.device) -> None:
        if device.type == "cpu":
            self.total_bytes, value_bytes = max(_CPU_BATCH_BYTES, model.get_memory_footprint() // 4), 4
        else:
            self.total_bytes, value_bytes = get_free_memory(device) // 2, model.dtype.itemsize
        self.logit_bytes = 16 * model.get_input_embeddings().weight.shape[0]
        self.token_bytes = estimate_cache_values_per_token(model) * value_bytes

    def get_max_length(self, batch_size: int) -> int:
        return (self.total_bytes // batch_size - self.logit_bytes) // self.token_bytes

    def get_max_batch_size(self, length: int) -> int:
        return max(
            1, min(_MAX_BATCH_SIZE, self.total_bytes // (length * self.token_bytes + self.logit_bytes))
        )


def _generate_streams(
    model: Any, streams: list[Stream], length: int, vocab_size: int, device: torch.device
) -> Rows:
    batch_count = math.ceil(len(streams) / _MemoryBudget(model, device).get_max_batch_size(length))
    batch_size, token_count = math.ceil(len(streams) / batch_count), len(streams) * length
    outputs: Rows = []
    with (
        _use_default_generation_config(model),
        tqdm(desc="Writing calibration text", total=token_count, unit="token", leave=False) as progress,
    ):
        for start in range(0, len(streams), batch_size):
            sampler = _StreamSampler(streams[start : start + batch_size], model, vocab_size, progress)
            outputs += _generate_batch(model, sampler, length, device)
    return outputs


class _StreamSampler(LogitsProcessor):
    """Samples with each stream's RNG, and sets the logit of the stream's next token to infinity."""

    def __init__(self, streams: list[Stream], model: Any, vocab_size: int, progress: Any) -> None:
        self.streams, self.model, self.vocab_size, self.progress = streams, model, vocab_size, progress

    def emit_tokens(self, tokens: list[int]) -> Tensor:
        """Validate and count the next token of each stream, and return them as [streams, 1]."""
        token_ids = torch.tensor(tokens)[:, None]
        check_token_ids(token_ids, self.model)
        self.progress.update(len(tokens))
        return token_ids

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        # `generate` passes a copy, so it is modified in place: another copy costs more than the arithmetic.
        logits = scores[:, : self.vocab_size]
        max_logits = logits.amax(-1, keepdim=True)
        if not max_logits.isfinite().all():
            raise ValueError("the model's logits are not finite, so it cannot generate calibration text")
        thresholds = max_logits + max_logits.new_tensor([[math.log(stream.min_p)] for stream in self.streams])
        cumulative = torch.threshold_(logits.sub_(thresholds).exp_(), 1, 0).cumsum_(-1).contiguous()
        # Uniform in (0, 1], so that a token of weight zero is never selected.
        uniform = cumulative.new_tensor([[1 - stream.rng.random()] for stream in self.streams])
        sampled = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).flatten().tolist()
        tokens = [stream.generator.send(token) for stream, token in zip(self.streams, sampled, strict=True)]
        return scores.scatter_(1, self.emit_tokens(tokens).to(scores.device), math.inf)


def _generate_batch(model: Any, sampler: _StreamSampler, length: int, device: torch.device) -> Rows:
    # Prompts are forced one token per step, so the batch needs no padding.
    input_ids = sampler.emit_tokens([next(stream.generator) for stream in sampler.streams]).to(device)
    return model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        generation_config=GenerationConfig(max_length=length, do_sample=False, use_cache=True),
        logits_processor=LogitsProcessorList([sampler]),
        **build_cache_arguments(model, length),
    ).tolist()


@contextmanager
def _use_default_generation_config(model: Any) -> Iterator[None]:
    """Disable the model's repetition penalty, stop tokens and beam search."""
    original, model.generation_config = model.generation_config, GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = original
