"""Find a model's decoder blocks, and run them and the modules around them separately."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..nn.dense import is_dense_layer
from ..runtime.copies import remove_hooks, use_compute_copies, use_tensor_copies
from ..runtime.mapped_weights import MappedWeights
from ..runtime.numerics import check_module_outputs, get_compute_dtype, make_non_finite_error
from .block_arguments import BlockArguments
from .forward_overrides import StopForward, replace_forwards

PROBE_TOKENS = 7
# The most logits in one chunk. A CPU is fastest when they fit its cache.
_CPU_CHUNK_LOGITS, _GPU_CHUNK_LOGITS = 1 << 23, 1 << 26


def make_unsupported_error(model: nn.Module, reason: str) -> ValueError:
    return ValueError(f"CosVQ cannot quantize {type(model).__name__}: {reason}")


def find_encoder_modules(model: nn.Module, decoder_module: nn.Module) -> set[nn.Module]:
    """Return the modules of every submodel, such as a vision encoder, that lacks `decoder_module`."""
    submodels = (set(module.modules()) for module in model.modules() if isinstance(module, PreTrainedModel))
    return {module for modules in submodels if decoder_module not in modules for module in modules}


def find_blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the decoder blocks by name: the largest `ModuleList` with `num_hidden_layers` entries."""
    if model.config.is_encoder_decoder:
        raise make_unsupported_error(model, "it is an encoder-decoder")
    block_count = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    candidates = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and len(module) == block_count
        and any(map(is_dense_layer, module.modules()))
    }
    if not candidates:
        raise make_unsupported_error(model, "found no list of decoder blocks with linear layers")
    # A vision encoder may have as many blocks, and more parameters.
    encoder_modules = find_encoder_modules(model, model.get_input_embeddings())

    def rank_candidate(name: str) -> tuple[bool, int]:
        blocks = candidates[name]
        return blocks not in encoder_modules, sum(parameter.numel() for parameter in blocks.parameters())

    list_name = max(candidates, key=rank_candidate)
    return {f"{list_name}.{index}": block for index, block in enumerate(candidates[list_name])}


class BlockInputs(NamedTuple):
    hidden: Tensor
    arguments: BlockArguments


class Decoder:
    """A model split into its blocks and its non-block modules: the embeddings, the final norm and the head.

    Attributes:
        probe_inputs: What every block received for the probe, a sequence of `probe_length` tokens.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        probe_length: int = PROBE_TOKENS,
        mapped_weights: MappedWeights | None = None,
    ) -> None:
        """Run the probe in the model's dtype, to check that it is finite and the blocks form a chain."""
        blocks = find_blocks(model)
        self.model, self.block_names, self.blocks = model, list(blocks), list(blocks.values())
        self.probe_length = probe_length
        self.probe_inputs: list[BlockInputs] = []
        self._mapped_weights = mapped_weights or MappedWeights()
        self._cached_arguments: list[BlockArguments] = []
        self._output_lengths: list[int] = []  # of the tuple that each block returns; 0 for a tensor

        def record_call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            hidden, arguments = BlockArguments.split_call(args, kwargs)
            self.probe_inputs.append(BlockInputs(hidden.clone(), arguments))
            output = forward(*args, **kwargs)
            self._output_lengths.append(len(output) if isinstance(output, tuple | list) else 0)
            return output

        tokens, versions = torch.arange(probe_length)[None], self._get_parameter_versions()
        forwards = {block: partial(record_call, block.forward) for block in self.blocks}
        with replace_forwards(forwards), self.release_after_blocks():
            output = self.run_model(tokens)[0]
        if len(self.probe_inputs) != len(blocks):
            raise make_unsupported_error(model, "it does not run each block exactly once")
        if versions != self._get_parameter_versions():
            raise make_unsupported_error(model, "it rewrites its weights when it runs")
        if not output.amax(-1).isfinite().all():  # a logit of -inf only rules a token out
            with check_module_outputs(model, "original"), self.release_after_blocks():
                self.run_model(tokens)
            raise make_non_finite_error("the original model's outputs", model.dtype)
        # Any other value that one block passes to the next would be stale when a block runs alone.
        _, captured = self.capture_block_inputs(tokens)
        if not all(map(BlockArguments.equals, captured, (inputs.arguments for inputs in self.probe_inputs))):
            raise make_unsupported_error(model, "its blocks pass more than hidden states to one another")

    @property
    def non_block_modules(self) -> list[nn.Module]:
        block_modules = {module for block in self.blocks for module in block.modules()}
        return [module for module in self.model.modules() if module not in block_modules]

    @property
    def untied_embeddings(self) -> nn.Module | None:
        """The input embeddings, if they are a plain `nn.Embedding` whose weight the head does not share."""
        embeddings, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if type(embeddings) is not nn.Embedding or head is None:
            return None
        return None if any(parameter is embeddings.weight for parameter in head.parameters()) else embeddings

    @contextmanager
    def release_after_blocks(self) -> Iterator[None]:
        """Release every block's mapped weights once it has run, and the whole model's on exit."""
        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(
                    block.register_forward_hook(lambda module, *_: self._mapped_weights.release(module))
                )
            yield
        self._mapped_weights.release(self.model)

    @contextmanager
    def use_non_block_copies(self, device: torch.device) -> Iterator[None]:
        """`use_compute_copies` of the non-block modules. Untied embeddings convert only their output rows."""
        embeddings, dtype = self.untied_embeddings, get_compute_dtype(device)
        modules = [module for module in self.non_block_modules if module is not embeddings]
        originals = nn.ParameterList(
            parameter for module in modules for parameter in module.parameters(recurse=False)
        )
        with ExitStack() as stack:
            stack.enter_context(use_compute_copies(modules, device))
            self._mapped_weights.release(originals)  # before a view of the embeddings pins their file's pages
            if embeddings is not None:
                stack.enter_context(use_tensor_copies([embeddings], device))
                stack.enter_context(
                    embeddings.register_forward_hook(lambda module, inputs, rows: rows.to(dtype=dtype))
                )
            yield

    def copy_block(self, index: int, device: torch.device) -> nn.Module:
        """Return a frozen copy of block `index` on `device`, in the compute dtype."""
        # Share the config, which holds the user's tokenizer and texts.
        attributes = (value for module in self.blocks[index].modules() for value in vars(module).values())
        memo = {id(value): value for value in attributes if isinstance(value, PreTrainedConfig)}
        block = copy.deepcopy(self.blocks[index], memo)
        remove_hooks(block)
        self._mapped_weights.release(self.blocks[index])
        return block.requires_grad_(False).to(device, get_compute_dtype(device))

    def capture_block_inputs(self, tokens: Tensor) -> tuple[Tensor, list[BlockArguments]]:
        """Return the first block's hidden states and every block's other arguments. No block runs."""
        captured: list[BlockInputs] = []

        def capture_call(index: int, *args: Any, **kwargs: Any) -> Any:
            hidden, arguments = BlockArguments.split_call(args, kwargs)
            if captured and not torch.equal(hidden, captured[0].hidden.to(hidden.device)):
                raise make_unsupported_error(self.model, "it changes the hidden states between blocks")
            captured.append(BlockInputs(hidden, arguments))
            if index == len(self.blocks) - 1:
                raise StopForward
            return self._wrap_output(index, hidden)

        with self._stub_blocks(capture_call), suppress(StopForward):
            self.run_model(tokens)
        # Masks and positions mostly repeat from batch to batch; keep one copy.
        arguments, cached = [inputs.arguments for inputs in captured], self._cached_arguments
        if not cached or not all(map(BlockArguments.equals, arguments, cached)):
            self._cached_arguments = arguments
        return captured[0].hidden, self._cached_arguments

    def compute_logits(self, tokens: Tensor, last_hidden: Tensor) -> Tensor:
        """Return the logits for `last_hidden`, the output of the last block. No block runs."""

        def return_last_hidden(index: int, *args: Any, **kwargs: Any) -> Any:
            return self._wrap_output(index, last_hidden.to(BlockArguments.split_call(args, kwargs)[0]))

        with self._stub_blocks(return_last_hidden):
            return self.run_model(tokens).logits

    def split_positions(self, tokens: Tensor, last_hidden: Tensor) -> list[slice]:
        """Split the sequence dimension into chunks whose logits fit in memory."""
        if last_hidden.shape[-3:-1] != tokens.shape:
            return [slice(None)]
        vocab_size = self.model.config.get_text_config(decoder=True).vocab_size
        max_logits = _CPU_CHUNK_LOGITS if last_hidden.is_cpu else _GPU_CHUNK_LOGITS
        length = max(1, max_logits // (vocab_size * len(tokens)))
        return [slice(start, start + length) for start in range(0, tokens.shape[1], length)]

    def compute_hidden_gradient(
        self, tokens: Tensor, last_hidden: Tensor, compute_logit_gradient: Callable[[slice, Tensor], Tensor]
    ) -> Tensor:
        """Backpropagate `compute_logit_gradient(positions, logits)` to `last_hidden`, in chunks."""
        gradients = []
        for positions in self.split_positions(tokens, last_hidden):
            hidden = last_hidden[..., positions, :].detach().requires_grad_()
            with torch.enable_grad():
                logits = self.compute_logits(tokens[:, positions], hidden)
            logits.backward(compute_logit_gradient(positions, logits.detach()).to(logits.dtype))
            assert hidden.grad is not None
            gradients.append(hidden.grad)
        return torch.cat(gradients, -2)

    def compute_last_hidden(self, tokens: Tensor) -> Tensor:
        """Run the model up to the last block, and return that block's output."""
        outputs = []

        def capture_output(module: nn.Module, inputs: Any, output: Any) -> None:
            outputs.append(output[0] if self._output_lengths[-1] else output)
            raise StopForward

        with self.blocks[-1].register_forward_hook(capture_output), suppress(StopForward):
            self.run_model(tokens)
        return outputs[0]

    def run_model(self, tokens: Tensor) -> Any:
        options: dict[str, Any] = {"use_cache": False, "return_dict": True}
        if getattr(self.model.config.get_text_config(decoder=True), "output_router_logits", False):
            options["output_router_logits"] = False  # a stubbed block has none
        device: Any = self.model.get_input_embeddings().weight.device
        return self.model(input_ids=tokens.to(device), **options)

    def _stub_blocks(self, stub: Callable[..., Any]) -> AbstractContextManager[None]:
        return replace_forwards({block: partial(stub, index) for index, block in enumerate(self.blocks)})

    def _wrap_output(self, index: int, hidden: Tensor) -> Any:
        length = self._output_lengths[index]
        return (hidden, *[None] * (length - 1)) if length else hidden

    def _get_parameter_versions(self) -> list[int]:
        parameters = (parameter for block in self.blocks for parameter in block.parameters())
        return [parameter._version for parameter in parameters if not parameter.is_inference()]
