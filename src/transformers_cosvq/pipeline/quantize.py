"""The order of a quantization run, behind both `from_pretrained` and the command line."""

from dataclasses import astuple

import torch
from transformers import PreTrainedModel

from ..config import CosVQConfig
from ..distillation.scoring import DistillationBatch
from ..distillation.student import Student
from ..distillation.trainer import distill_student
from ..format.result import QuantizationResult
from ..modeling.blocks import PROBE_TOKENS, Decoder, find_blocks, make_unsupported_error
from ..modeling.selection import check_coverage, get_relative_name, select_layers
from ..modeling.tracing import BlockTrace, trace_decoder
from ..runtime.context import RunContext
from ..runtime.machine import trim_heap
from ..runtime.mapped_weights import MappedWeights
from ..runtime.numerics import force_float32
from ..runtime.store import CALIBRATION
from ..sequential.embedding_tables import compress_head, compute_head_hessian
from ..sequential.sequential_quantizer import SequentialQuantizer
from .calibration_split import split_calibration
from .preflight import open_run_context
from .quality_check import OriginalHead, score_held_out
from .recipe_plan import plan_recipe
from .run_plan import RunPlan
from .text import Calibration


@torch.inference_mode(False)
@torch.no_grad()
@force_float32()
def quantize_model(
    model: PreTrainedModel, config: CosVQConfig, plan: RunPlan, mapped_weights: MappedWeights | None = None
) -> QuantizationResult:
    """Replace the layers of `model` in place. `config` is not changed.

    `plan` comes from `plan_run`. `mapped_weights` lists the parameters that are mapped from the disk.
    """
    result, settings = QuantizationResult(), plan.effort.solver_settings
    selected, unselected = select_layers(model, find_blocks(model), config)
    with open_run_context(model, selected, config, plan, mapped_weights or MappedWeights()) as context:
        decoder = Decoder(model, min(PROBE_TOKENS, plan.effort.seq_len), context.mapped_weights)
        traces = trace_decoder(decoder, selected, context.device)
        result.skipped = _collect_skip_reasons(decoder, traces, unselected)
        if config.recipe != "paper":  # that recipe normalizes every layer's columns separately
            result.input_groups = _collect_input_groups(decoder, traces)

        calibration = _load_calibration(plan, context)
        context.mapped_weights.release(model)
        result.calibration = calibration.description
        held_out = calibration.held_out if model.can_generate() else None
        split = split_calibration(calibration.tokens, held_out, plan.effort, config.seed, context)

        recipe = plan_recipe(decoder, traces, split, config, settings, context)
        quantizer = SequentialQuantizer(decoder, split.all_batches, split.solver_batch_count, recipe, context)
        result.layers = quantizer.quantize_blocks(traces)

        head_hessian = None
        if config.head_bits != 16:
            outputs = ((stream.tokens, stream.load_last_hidden()) for stream in quantizer.streams.quantized)
            head_hessian = compute_head_hessian(decoder, outputs, context)
        with decoder.release_after_blocks():
            head = compress_head(model, config, plan.effort.table_settings, context.device, head_hessian)
        head.update_result(result)
        trim_heap()

        original_head = OriginalHead(decoder)
        train_batches, validation_batches, held_out_batches = split.partition(
            DistillationBatch(stream.tokens, stream.load_last_hidden) for stream in quantizer.streams.original
        )
        if split.runs_distillation:
            student = Student(decoder, head.modules, result.input_groups, config.recipe == "paper", context)
            with student.activate(train_batches[0].tokens.numel()):
                distill_student(
                    student, train_batches, validation_batches, settings.tuning_passes, config.seed, context
                )
            student.save()
            del student  # it holds the teacher's head in the compute dtype

        head.install()
        if held_out is not None:
            result.held_out = score_held_out(decoder, original_head, held_out_batches, context)
    return result


def _collect_skip_reasons(
    decoder: Decoder, traces: list[BlockTrace], unselected: dict[str, str]
) -> dict[str, str]:
    """Return `QuantizationResult.skipped`, or refuse a model of which too little is left to quantize."""
    if not any(trace.steps for trace in traces):
        raise make_unsupported_error(decoder.model, "none of its layers is a plain linear map of each token")
    skipped = dict(unselected)
    for block_name, trace in zip(decoder.block_names, traces, strict=True):
        skipped |= {f"{block_name}.{name}": reason for name, reason in trace.skipped.items()}
    check_coverage(decoder.model, decoder.block_names, skipped)
    return {get_relative_name(decoder.model, name): reason for name, reason in skipped.items()}


def _collect_input_groups(decoder: Decoder, traces: list[BlockTrace]) -> list[list[str]]:
    """Return the groups of two or more layers, named relative to the base model."""
    return [
        list(group.add_prefix(get_relative_name(decoder.model, block_name)).layer_names)
        for block_name, trace in zip(decoder.block_names, traces, strict=True)
        for group in trace.stored_groups
        if len(group.layer_names) > 1
    ]


def _load_calibration(plan: RunPlan, context: RunContext) -> Calibration:
    """Load the calibration through the store, so that a resumed run has the same tokens and description."""
    store, distributed = context.store, context.distributed
    if distributed.is_main_process and CALIBRATION not in store:
        store.save(CALIBRATION, astuple(plan.load_calibration()))
    return Calibration(*distributed.broadcast(store.load(CALIBRATION) if distributed.is_main_process else ()))
