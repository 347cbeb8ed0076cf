"""Score the quantized model on held-out text as it will be saved: in its dtype, on its packed modules."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..distillation.scoring import DistillationBatch, score_predictions
from ..modeling.blocks import Decoder
from ..modeling.forward_overrides import replace_forwards
from ..runtime.context import RunContext
from ..runtime.copies import substitute_parameters, use_tensor_copies
from ..runtime.float32_matmul import Float32Matmul
from ..runtime.numerics import check_module_outputs, make_non_finite_error


class OriginalHead:
    """The original model's layers after the last block. Create it before distillation changes them."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._head = decoder.model.get_output_embeddings()
        self.modules: list[nn.Module] = [] if self._head is None else [self._head]
        self._vectors = {
            (module, name): parameter.detach().clone()
            for module in decoder.non_block_modules
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.ndim == 1
        }

    def compute_logits(self, device: torch.device, tokens: Tensor, last_hidden: Tensor) -> Tensor:
        """Return the original logits for `last_hidden`. `self.modules` must be on `device`."""
        installed_head = self._decoder.model.get_output_embeddings()
        forwards = {} if installed_head is self._head else {installed_head: self._head.forward}
        vectors = {key: vector.to(device) for key, vector in self._vectors.items()}
        with replace_forwards(forwards), substitute_parameters(vectors):
            return self._decoder.compute_logits(tokens, last_hidden)


def score_held_out(
    decoder: Decoder,
    original_head: OriginalHead,
    batches: Sequence[DistillationBatch],
    context: RunContext,
) -> dict[str, float]:
    """Return `QuantizationResult.held_out` for the finished model, with one block on the device at a time.

    Raises:
        ValueError: If the KL divergence is not finite. The message names the first layer at fault.
    """
    model, device = decoder.model, context.device
    compute_original_logits = partial(original_head.compute_logits, device)

    def run_block(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with use_tensor_copies(block.modules(), device):
            output = forward(*args, **kwargs)
        context.mapped_weights.release(block)
        return output

    with ExitStack() as stack:
        stack.callback(context.mapped_weights.release, model)
        stack.enter_context(use_tensor_copies([*decoder.non_block_modules, *original_head.modules], device))
        stack.enter_context(
            replace_forwards({block: partial(run_block, block, block.forward) for block in decoder.blocks})
        )
        if device.type == "cpu":
            stack.enter_context(Float32Matmul())
        scores = score_predictions(decoder, compute_original_logits, batches, context.distributed)
        if not math.isfinite(scores["kl"]):
            for tokens, load_original_hidden in batches:
                with check_module_outputs(model, "quantized"):
                    hidden = decoder.compute_last_hidden(tokens)
                original_hidden = load_original_hidden()
                for chunk in decoder.split_positions(tokens, hidden):
                    with check_module_outputs(model, "original"):
                        compute_original_logits(tokens[:, chunk], original_hidden[..., chunk, :])
                    with check_module_outputs(model, "quantized"):
                        decoder.compute_logits(tokens[:, chunk], hidden[..., chunk, :])
            raise make_non_finite_error("the logits on held-out text", model.dtype)
    return {name: round(value, 5) for name, value in scores.items()}
