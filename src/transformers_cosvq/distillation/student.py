"""The quantized model on the compute device, with trainable scales, norms and biases."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..modeling.blocks import Decoder, find_encoder_modules
from ..modeling.forward_overrides import replace_forwards
from ..modeling.moe import find_routers
from ..modeling.selection import get_relative_name, matches_name
from ..nn import CosVQLinear, CosVQStack
from ..nn.dense import find_quantized_layers
from ..runtime.context import RunContext
from ..runtime.copies import substitute_parameters, use_compute_copies, use_tensor_copies
from ..runtime.numerics import get_compute_dtype
from ..solver.scales import FP16_MAX, round_to_fp16
from .student_layer import StudentLayer
from .trainable_tensor import TrainableTensor

# All blocks, their decoded weights and a step's activations stay on the device if they fit in this fraction
# of `RunContext.free_bytes`. That saves time, and changes no result.
_MEMORY_FRACTION = 0.5
ACTIVATION_COPIES = 3  # of each layer's input and output, saved for the backward pass

type ParameterKey = tuple[nn.Module, str]


class Student:
    """The decoder's model under distillation. The teacher is the original's last hidden states and head.

    Attributes:
        trainables: All tensors that the optimizer updates.
        expert_trainables: Those of experts.
    """

    def __init__(
        self,
        decoder: Decoder,
        compressed_modules: Mapping[str, nn.Module],
        input_groups: Sequence[Sequence[str]],
        scales_only: bool,
        context: RunContext,
    ) -> None:
        """`compressed_modules` are the head and the embeddings, by name in the model, and not yet installed.

        The layers of each of the `input_groups`, named relative to the base model, keep equal column scales.
        With `scales_only`, column scales, norms and biases are frozen.
        """
        self.decoder, self._context = decoder, context
        model, device = decoder.model, context.device
        self._compressed_modules: dict[Any, Any] = {
            model.get_submodule(name): module for name, module in compressed_modules.items()
        }
        self._layer_scales: dict[CosVQLinear | CosVQStack, tuple[TrainableTensor, TrainableTensor]] = {}
        self._vectors: dict[ParameterKey, TrainableTensor] = {}
        self.expert_trainables: set[TrainableTensor] = set()

        group_keys = {name: group[0] for group in input_groups for name in group}
        column_scales: dict[str, TrainableTensor] = {}
        for name, layer in find_quantized_layers(model).items():
            scales, column_scale = layer.matrix.scales, layer.matrix.column_scale
            relative_name = get_relative_name(model, name)
            key = group_keys.get(relative_name, relative_name)
            if key in column_scales:
                column_scales[key].targets.append(column_scale)
            else:
                column_scales[key] = TrainableTensor(column_scale, device, column_scale.abs(), _clamp_to_fp16)
            self._layer_scales[layer] = (
                TrainableTensor(scales, device, scales, round_to_fp16),
                column_scales[key],
            )
            if matches_name(name, ["experts"]):
                self.expert_trainables.update(self._layer_scales[layer])
        self.trainables = [scales for scales, _ in self._layer_scales.values()]
        if not scales_only:
            self.trainables += [*column_scales.values(), *self._register_vectors()]

    @property
    def scale_error(self) -> float:
        """The typical relative error of a scale: that of one weight, averaged over a row or a column."""
        specs = [layer.spec for layer in self._layer_scales]
        return median(2**-spec.bits / min(spec.rows, spec.columns) ** 0.5 for spec in specs)

    def _register_vectors(self) -> list[TrainableTensor]:
        """Make the norms and biases trainable, except those of routers and of non-text encoders."""
        model, device = self.decoder.model, self._context.device
        trainables: dict[int, TrainableTensor] = {}  # tied parameters share one
        frozen_modules = find_routers(model) | find_encoder_modules(model, self.decoder.blocks[0])
        for module in (module for module in model.modules() if module not in frozen_modules):
            for name, vector in module.named_parameters(recurse=False):
                if vector.ndim == 1 and vector.is_floating_point():
                    step_scale = (vector.abs() + vector.abs().median()) / 2
                    round_values = partial(Tensor.to, dtype=vector.dtype)
                    trainable = TrainableTensor(vector, device, step_scale, round_values)
                    if get_compute_dtype(device) is None:  # the model runs in its own dtypes
                        trainable.value = trainable.value.to(vector.dtype)
                    self._vectors[module, name] = trainables.setdefault(id(vector), trainable)
        return list(trainables.values())

    def _fits_on_device(self, batch_tokens: int) -> bool:
        float_count = sum(
            parameter.numel() for block in self.decoder.blocks for parameter in block.parameters()
        )
        for spec in (layer.spec for layer in self._layer_scales):
            # An upper bound: every token is counted for every expert.
            activation_count = batch_tokens * (
                spec.weight_count // spec.rows + spec.weight_count // spec.columns
            )
            float_count += spec.weight_count + ACTIVATION_COPIES * activation_count
        return 4 * float_count <= _MEMORY_FRACTION * self._context.free_bytes

    @contextmanager
    def activate(self, batch_tokens: int) -> Iterator[None]:
        """Run the decoder's model as the student, on batches of `batch_tokens`, and restore it on exit."""
        decoder, device = self.decoder, self._context.device
        is_resident = self._fits_on_device(batch_tokens)
        forwards: dict[nn.Module, Any] = {
            layer: StudentLayer(layer, scales.value, column_scale.value, caches_weights=is_resident)
            for layer, (scales, column_scale) in self._layer_scales.items()
        }
        with ExitStack() as stack:
            for block in decoder.blocks:
                if is_resident:
                    stack.enter_context(self._load_block(block))
                else:
                    forwards[block] = partial(self._run_checkpointed, block, block.forward)
            compressed_modules = dict(self._compressed_modules)
            embeddings = decoder.untied_embeddings
            if embeddings is not None and embeddings in compressed_modules:
                # The compressed module's weight is empty, so the dense one stays off the device.
                compressed = compressed_modules.pop(embeddings)
                stack.enter_context(use_tensor_copies([compressed.table], device))
                stack.enter_context(substitute_parameters({(embeddings, "weight"): compressed.weight}))
                forwards[embeddings] = compressed.forward
            stack.enter_context(decoder.use_non_block_copies(device))
            parameters = self._get_vectors(decoder.non_block_modules) | self._decode_tables(
                compressed_modules
            )
            self._teacher_parameters = {
                (module, name): module._parameters[name] for module, name in parameters
            }
            stack.enter_context(substitute_parameters(parameters))
            stack.enter_context(replace_forwards(forwards))
            yield

    @contextmanager
    def _load_block(self, block: nn.Module) -> Iterator[None]:
        with (
            use_compute_copies(block.modules(), self._context.device),
            substitute_parameters(self._get_vectors(block.modules())),
        ):
            yield

    def _run_checkpointed(
        self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run `block` with gradient checkpointing. It is on the device only while it runs."""

        def run_block(*args: Any) -> Any:
            try:
                with self._load_block(block):
                    return forward(*args, **kwargs)
            finally:
                self._context.mapped_weights.release(block)

        return checkpoint(run_block, *args, use_reentrant=False)

    def _get_vectors(self, modules: Iterable[nn.Module]) -> dict[ParameterKey, Tensor]:
        keys = ((module, name) for module in modules for name in module._parameters)
        return {key: self._vectors[key].value for key in keys if key in self._vectors}

    def _decode_tables(self, compressed_modules: dict[Any, Any]) -> dict[ParameterKey, Tensor]:
        """Return the dequantized weight for each dense module. A tied table is decoded once."""
        tables = {dense: compressed.table for dense, compressed in compressed_modules.items()}
        dtypes = {table: dense.weight.dtype for dense, table in tables.items()}
        with use_tensor_copies(dtypes, self._context.device):
            weights = {table: table.dequantize(dtype) for table, dtype in dtypes.items()}
        return {(dense, "weight"): weights[table] for dense, table in tables.items()}

    def save(self) -> None:
        """Write the trained values to the model's tensors. Call it outside `activate`."""
        for trainable in self.trainables:
            trainable.save()

    @torch.no_grad()
    def compute_teacher_logits(self, tokens: Tensor, last_hidden: Tensor) -> Tensor:
        with substitute_parameters(self._teacher_parameters):
            return self.decoder.compute_logits(tokens, last_hidden.to(self._context.device))


def _clamp_to_fp16(values: Tensor) -> Tensor:
    return values.clamp(-FP16_MAX, FP16_MAX).half()
