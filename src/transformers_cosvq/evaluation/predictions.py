"""Compute next-token log-probabilities in chunks of positions, to bound memory."""

from collections.abc import Iterator

from torch import Tensor, nn
from transformers import PreTrainedModel

# 64 MB in FP32. A whole 2,048-token window of a 150,000-token vocabulary takes 1.2 GB.
_LOGITS_PER_CHUNK = 2**24


def get_chunk_size(model: PreTrainedModel) -> int:
    return max(1, _LOGITS_PER_CHUNK // model.config.get_text_config().vocab_size)


def iterate_log_probs(model: PreTrainedModel, tokens: Tensor, chunk_size: int) -> Iterator[Tensor]:
    """Yield the FP32 next-token log-probabilities for `tokens` [t], as chunks [chunk_size, vocab_size].

    One forward pass captures the input of the output head. Each chunk of it then replaces the head's input
    in a one-token pass, so that the model's logit post-processing (scaling, soft-capping) still applies.
    """
    tokens = tokens[None].to(model.device)
    head = model.get_output_embeddings()
    head_inputs: list[Tensor] = []

    def capture_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        head_inputs.append(inputs[0])
        return inputs[0][:, :1]

    with head.register_forward_pre_hook(capture_input):
        logits = model(tokens, use_cache=False).logits
    for start in range(0, tokens.shape[1], chunk_size):
        span = slice(start, start + chunk_size)
        if head_inputs:
            with head.register_forward_pre_hook(lambda *_, span=span: head_inputs[0][:, span]):
                chunk = model(tokens[:, :1], use_cache=False).logits[0]
        else:  # the model uses its head's weight without calling the head
            chunk = logits[0, span]
        yield chunk.float().log_softmax(-1)
