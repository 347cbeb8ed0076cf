"""Measure how much the original model's predictions depend on each layer and row.

To second order, an error E [rows, columns] in a layer's weight costs a KL divergence of `½ · mean (gᵀ E x)²`.
Here x [columns] is the layer's input, and g [rows] the gradient at its output of a random logit direction
whose covariance is the Fisher information.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..modeling.blocks import Decoder
from ..modeling.tracing import BlockTrace
from ..runtime.context import RunContext
from ..runtime.numerics import check_finite, to_compute_device
from .activations import ActivationStream
from .gradient_collector import GradientCollector, NoiseGainFunction, Sensitivity

_BLOCK_INPUTS = "inputs"
MAX_BLOCK_INPUT_BYTES = 6 << 30  # for all blocks together; batches beyond it are not measured


def measure_sensitivity(
    decoder: Decoder,
    traces: list[BlockTrace],
    batches: list[Tensor],
    compute_noise_gain: NoiseGainFunction,
    seed: int,
    context: RunContext,
) -> Iterator[tuple[str, Sensitivity]]:
    """Yield every layer's name in the model and its sensitivity, with one block on the device at a time."""
    device = context.device
    batch_bytes = to_compute_device(decoder.capture_block_inputs(batches[0])[0], device).nbytes * len(traces)
    streams = _run_forward(decoder, traces, batches[: max(1, MAX_BLOCK_INPUT_BYTES // batch_bytes)], context)
    generator = torch.Generator().manual_seed(seed + context.distributed.rank)
    with decoder.use_non_block_copies(device):
        gradients = [
            _sample_gradient(decoder, stream.tokens, stream.load_last_hidden().to(device), generator)
            for stream in streams
        ]
    context.mapped_weights.release(decoder.model)

    for index in tqdm(range(len(traces))[::-1], desc="Measuring sensitivity", unit="block"):
        context.store.discard(f"{_BLOCK_INPUTS}/{index + 1}")
        collector = GradientCollector(decoder.copy_block(index, device), traces[index])
        for batch_index, stream in enumerate(streams):
            gradients[batch_index] = collector.add_batch(
                stream.load_hidden(index).to(device),
                stream.block_arguments[index],
                gradients[batch_index],
                stream.tokens.numel(),
            ).cpu()
        block_name = decoder.block_names[index]
        yield from collector.compute_sensitivities(compute_noise_gain, block_name, context.distributed)
        del collector  # before the next block is copied
    context.store.discard(_BLOCK_INPUTS)


def _run_forward(
    decoder: Decoder, traces: list[BlockTrace], batches: list[Tensor], context: RunContext
) -> list[ActivationStream]:
    """Store the input of every block, and the last block's output, for every batch."""
    streams = []
    for batch_index, tokens in enumerate(batches):
        hidden, block_arguments = decoder.capture_block_inputs(tokens)
        streams.append(
            ActivationStream(context.store, _BLOCK_INPUTS, str(batch_index), tokens, block_arguments)
        )
        streams[-1].save_hidden(0, to_compute_device(hidden, context.device))
    for index, (block_name, trace) in enumerate(zip(decoder.block_names, traces, strict=True)):
        block = decoder.copy_block(index, context.device)
        for group in trace.input_groups:
            hook = partial(_check_input, f"the calibration activations at {block_name}.{group.first_name}")
            block.get_submodule(group.first_name).register_forward_pre_hook(hook)
        for stream in streams:
            hidden = stream.load_hidden(index).to(context.device)
            output = stream.block_arguments[index].run_block(block, hidden)
            check_finite(f"the outputs of {block_name}", output, model_dtype=output.dtype)
            stream.save_hidden(index + 1, output)
        del block  # before the next one is copied
    return streams


def _check_input(description: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    check_finite(description, inputs[0], model_dtype=inputs[0].dtype)


def _sample_gradient(decoder: Decoder, tokens: Tensor, hidden: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random gradient for `hidden`, the last block's output, on the CPU."""

    def sample_signs(*shape: int) -> Tensor:
        return (torch.randint(2, shape, generator=generator) * 2.0 - 1).to(hidden.device)

    def sample_logit_gradient(positions: slice, logits: Tensor) -> Tensor:
        # Its covariance is diag(p) − p pᵀ, as for a sampled label, but its norm has far less variance.
        p, vocab_size = logits.float().softmax(-1), logits.shape[-1]
        offsets = torch.randint(vocab_size, logits.shape[:-1], generator=generator).to(hidden.device)
        noise = sample_signs(2 * vocab_size).unfold(0, vocab_size, 1)[offsets].mul_(p.sqrt())
        return noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)

    if not decoder.model.can_generate():  # without logits, all normalized features have equal weight
        norms = hidden.float().norm(dim=-1, keepdim=True).clamp(min=torch.finfo().tiny)
        return (sample_signs(*hidden.shape) / norms).to(hidden.dtype).cpu()
    return decoder.compute_hidden_gradient(tokens, hidden, sample_logit_gradient).cpu()
