"""Compress the output head and the embeddings: tables with one row per token."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..config import CosVQConfig
from ..format.result import QuantizationResult
from ..format.table_spec import EMBEDDINGS, HEAD, TIED, TableSpec
from ..modeling.blocks import PROBE_TOKENS, Decoder
from ..modeling.forward_overrides import StopForward, replace_forwards
from ..modeling.selection import get_relative_name, matches_name, plan_layer
from ..nn.head import build_compressed_modules
from ..runtime.context import RunContext
from ..runtime.numerics import check_finite, force_float32
from ..runtime.terminal import get_first_line
from ..solver.settings import SolverSettings
from .hessian import HessianAccumulator
from .table_solver import compress_table

_MAX_EMBEDDING_ERROR = 0.5  # relative; far above the error at 4 bits
_MAX_OUTPUT_DIFFERENCE = 0.01  # relative, between two runs of the same arithmetic


@dataclass
class CompressedHead:
    """The compressed head and embeddings of `model`, which keeps its dense modules until `install`."""

    model: PreTrainedModel
    specs: dict[str, TableSpec] = field(default_factory=dict)  # by role
    modules: dict[str, nn.Module] = field(default_factory=dict)  # by name in the model
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for every table that stays dense

    def install(self) -> None:
        for name, module in self.modules.items():
            self.model.set_submodule(name, module)

    @contextmanager
    def install_temporarily(self) -> Iterator[None]:
        dense_modules = {name: self.model.get_submodule(name) for name in self.modules}
        self.install()
        try:
            yield
        finally:
            for name, module in dense_modules.items():
                self.model.set_submodule(name, module)

    def update_result(self, result: QuantizationResult) -> None:
        """Set `result.tables`, and correct `result.skipped`, which must already list the other layers."""
        result.tables = {role: spec.to_dict() for role, spec in self.specs.items()}
        for name in self.modules:
            result.skipped.pop(get_relative_name(self.model, name), None)
        for name, reason in self.skipped.items():
            result.skipped[get_relative_name(self.model, name)] = reason


@torch.no_grad()
@force_float32()
def compress_head(
    model: PreTrainedModel,
    config: CosVQConfig,
    settings: SolverSettings,
    device: torch.device,
    hessian: Tensor | None = None,
) -> CompressedHead:
    """Compress the tables without changing `model`. `hessian` [hidden, hidden] is of the head's inputs."""
    result = CompressedHead(model)
    module_names = {module: name for name, module in model.named_modules()}
    for role, (embeddings, head) in _find_tables(model).items():
        dense_modules = [module for module in (embeddings, head) if module is not None]
        names = [module_names[module] for module in dense_modules]
        reason = _get_skip_reason(model, config, embeddings, head, names)
        if reason is None:
            weight = dense_modules[0].weight
            check_finite(f"the weights of {names[0]}", weight)
            spec = _plan_table(weight, config)
            table = compress_table(weight, spec, role, hessian, settings, config.seed, device)
            modules = dict(zip(names, build_compressed_modules(table, embeddings, head), strict=True))
            reason = _find_probe_failure(CompressedHead(model, modules=modules), spec.rows)
        if reason is None:
            result.specs[role] = spec
            result.modules |= modules
        else:
            result.skipped |= dict.fromkeys(names, reason)
    return result


def compute_head_hessian(
    decoder: Decoder, batches: Iterable[tuple[Tensor, Tensor]], context: RunContext
) -> Tensor | None:
    """Return the Hessian of the head's inputs. A batch is tokens and the last block's output for them."""
    head, accumulator = decoder.model.get_output_embeddings(), HessianAccumulator()

    def accumulate_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        accumulator.add(inputs[0].to(context.device, torch.float32).flatten(0, -2))
        raise StopForward

    if head is None:
        return None
    with decoder.use_non_block_copies(context.device), head.register_forward_pre_hook(accumulate_input):
        for tokens, last_hidden in batches:
            with suppress(StopForward):
                decoder.compute_logits(tokens, last_hidden)
    if not accumulator.token_count:
        return None
    hessian = context.distributed.all_reduce(accumulator.finalize())
    return hessian / sum(context.distributed.gather(accumulator.token_count))


def _find_tables(model: PreTrainedModel) -> dict[str, tuple[Any, Any]]:
    """Return the embeddings and the head that read each table, by role. Either may be `None`."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None:  # a class with a head may load the checkpoint later
        is_tied = getattr(model.config, "tie_word_embeddings", False)
        return {TIED if is_tied else EMBEDDINGS: (embeddings, None)}
    if set(map(id, head.parameters())) & set(map(id, embeddings.parameters())):
        return {TIED: (embeddings, head)}
    return {EMBEDDINGS: (embeddings, None), HEAD: (None, head)}


def _plan_table(weight: Tensor, config: CosVQConfig) -> TableSpec:
    layer_spec = plan_layer(weight, 4.0)
    return TableSpec(layer_spec.rows, layer_spec.columns, config.head_bits, layer_spec.rotation)


def _get_skip_reason(
    model: PreTrainedModel, config: CosVQConfig, embeddings: Any, head: Any, names: list[str]
) -> str | None:
    if config.head_bits == 16:
        return "head and embeddings stay dense (head_bits=16)"
    if any(matches_name(name, config.modules_to_not_convert) for name in names):
        return "in modules_to_not_convert"
    if embeddings is not None and (
        not isinstance(embeddings, nn.Embedding) or embeddings.max_norm is not None
    ):
        return "not a plain table of embeddings"
    if head is not None and type(head) is not nn.Linear:
        return "the head is not a plain linear layer"
    weight = model.get_parameter(f"{names[0]}.weight")
    use_count = sum(parameter is weight for _, parameter in model.named_parameters(remove_duplicate=False))
    if use_count != len(names):
        return "tied to another weight"
    spec = _plan_table(weight, config)
    return "too small to gain" if spec.stored_bytes >= 2 * spec.weight_count else None


def _find_probe_failure(candidate: CompressedHead, vocab_size: int) -> str | None:
    """Return a skip reason if the architecture uses a table other than by calling its module.

    The model's output must be the same with the compressed modules installed as with the dense modules
    delegating to them.
    """
    model, embeddings = candidate.model, candidate.model.get_input_embeddings()
    device = next(embeddings.parameters()).device
    tokens = torch.arange(PROBE_TOKENS, device=device)[None] * (vocab_size // (2 * PROBE_TOKENS))
    forwards = {model.get_submodule(name): module.forward for name, module in candidate.modules.items()}
    run_model = partial(model, input_ids=tokens, use_cache=False, return_dict=True)
    try:
        if embeddings in forwards and not _is_close(
            forwards[embeddings](tokens), embeddings(tokens), _MAX_EMBEDDING_ERROR
        ):
            return "the embeddings compute more than a lookup"
        with replace_forwards(forwards):
            expected = run_model()[0]
        with candidate.install_temporarily():
            actual = run_model()[0]
    except Exception as error:  # the architecture's code may raise anything for an empty weight
        return f"the architecture needs it dense ({get_first_line(error)})"
    return None if _is_close(actual, expected, _MAX_OUTPUT_DIFFERENCE) else "the architecture needs it dense"


def _is_close(actual: Tensor, expected: Tensor, relative_tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    # Some architectures mask tokens with the lowest float, which would dominate the norms.
    actual, expected = (tensor.double().clamp(min=-1e4) for tensor in (actual, expected))
    return bool((actual - expected).norm() <= relative_tolerance * expected.norm())
