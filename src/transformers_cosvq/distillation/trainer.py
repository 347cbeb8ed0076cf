"""The training loop of distillation: KL loss, learning-rate schedule, early stopping and checkpoints."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.utils.logging import tqdm

from ..runtime.context import RunContext
from ..runtime.distributed import DistributedContext
from ..runtime.numerics import check_module_outputs, make_non_finite_error
from ..runtime.store import DISTILLATION
from .optimizer import DiagonalNewton
from .scoring import DistillationBatch, score_predictions
from .student import Student

# The peak learning rate is this multiple of `Student.scale_error`, times step_count ** -0.4.
_LEARNING_RATE = 1.7
_MIN_SCHEDULE_STEPS = 24  # a shorter run gets the peak learning rate of this many steps
_WARMUP_STEPS = 4
_VALIDATION_COUNT = 5
_EARLY_STOPPING_CHECKS = 2  # consecutive increases of the validation loss
_MIN_DISTRIBUTED_STEPS = 64
_CHECKPOINT_INTERVAL_SECONDS = 30
_MAX_CONSECUTIVE_OVERFLOWS = 4  # FP16 gradients can overflow on an occasional batch


@dataclass
class _TrainingState:
    offsets: Tensor
    best_offsets: Tensor
    validation_losses: list[float]
    step: int = 0
    overflow_count: int = 0

    @property
    def should_stop_early(self) -> bool:
        recent = self.validation_losses[-_EARLY_STOPPING_CHECKS - 1 :]
        return len(recent) > _EARLY_STOPPING_CHECKS and all(map(float.__lt__, recent, recent[1:]))


def distill_student(
    student: Student,
    train_batches: Sequence[DistillationBatch],
    validation_batches: Sequence[DistillationBatch],
    epoch_count: int,
    seed: int,
    context: RunContext,
) -> None:
    """Train the active `student` on one batch per process and step.

    It ends at the values with the lowest validation loss, which may be the initial ones.
    """
    device, store, distributed = context.device, context.store, context.distributed
    batch_order = _shuffle_batches(len(train_batches), epoch_count, seed, distributed)
    step_count, trainables = len(batch_order), student.trainables
    sizes = [trainable.value.requires_grad_().numel() for trainable in trainables]
    peak_rate = _LEARNING_RATE * student.scale_error * max(step_count, _MIN_SCHEDULE_STEPS) ** -0.4
    is_expert = torch.tensor([trainable in student.expert_trainables for trainable in trainables])
    optimizer = DiagonalNewton(is_expert.repeat_interleave(torch.tensor(sizes)).to(device))

    def set_offsets(offsets: Tensor) -> None:
        for trainable, offset in zip(trainables, offsets.split(sizes), strict=True):
            trainable.set_offset(offset)

    def evaluate_student() -> float:
        decoder, compute_teacher_logits = student.decoder, student.compute_teacher_logits
        return score_predictions(decoder, compute_teacher_logits, validation_batches, distributed)["kl"]

    has_checkpoint = distributed.is_main_process and DISTILLATION in store
    if checkpoint := distributed.broadcast(store.load(DISTILLATION) if has_checkpoint else None):
        fields, optimizer.state = tree_map_only(Tensor, lambda tensor: tensor.to(device), checkpoint)
        state = _TrainingState(*fields.values())
    else:
        zeros = torch.zeros(sum(sizes), device=device)
        state = _TrainingState(zeros, zeros, [evaluate_student()])
    set_offsets(state.offsets)

    checkpoint_time, losses = time.monotonic(), state.validation_losses
    with tqdm(desc="Distilling", unit="step", initial=state.step, total=step_count) as progress:
        while state.step < step_count and not state.should_stop_early:
            batch_index = batch_order[state.step]
            if batch_index < len(train_batches):
                _accumulate_gradients(student, train_batches[batch_index])
            gradient = distributed.all_reduce(
                torch.cat([trainable.pop_gradient() for trainable in trainables])
            )
            step = state.step = state.step + 1
            state.overflow_count = 0 if gradient.isfinite().all() else state.overflow_count + 1
            if state.overflow_count > _MAX_CONSECUTIVE_OVERFLOWS:
                model = student.decoder.model
                with torch.no_grad(), check_module_outputs(model, "quantized"):
                    student.decoder.compute_last_hidden(
                        train_batches[batch_index % len(train_batches)].tokens
                    )
                description = f"the gradients of {state.overflow_count} consecutive distillation steps"
                raise make_non_finite_error(description, model.dtype)
            if not state.overflow_count:
                learning_rate = peak_rate * min(step / _WARMUP_STEPS, 1 - (step - 1) / step_count)
                state.offsets = state.offsets + learning_rate * optimizer.step(gradient)
                set_offsets(state.offsets)
            progress.update()

            validates = step * _VALIDATION_COUNT // step_count > (step - 1) * _VALIDATION_COUNT // step_count
            if validates:
                losses.append(evaluate_student())
                progress.set_postfix_str(f"KL {losses[0]:.4f} -> {losses[-1]:.4f}", refresh=False)
                if losses[-1] <= min(losses):
                    state.best_offsets = state.offsets
            is_checkpoint_due = validates or time.monotonic() - checkpoint_time > _CHECKPOINT_INTERVAL_SECONDS
            if distributed.is_main_process and is_checkpoint_due:
                store.save(DISTILLATION, (vars(state), optimizer.state))
                checkpoint_time = time.monotonic()
    set_offsets(state.best_offsets)


def _shuffle_batches(
    batch_count: int, epoch_count: int, seed: int, distributed: DistributedContext
) -> list[int]:
    """Return every step's batch index. At an index of `batch_count` or more, this process has no batch."""
    batch_counts = distributed.gather(batch_count)
    # With many processes an epoch has too few steps, so add epochs.
    min_steps = min(epoch_count * sum(batch_counts), _MIN_DISTRIBUTED_STEPS)
    epoch_count = max(epoch_count, math.ceil(min_steps / max(batch_counts)))
    generator = torch.Generator().manual_seed(seed)
    epochs = [torch.randperm(max(batch_counts), generator=generator) for _ in range(epoch_count)]
    return torch.cat(epochs).tolist()


def _accumulate_gradients(student: Student, batch: DistillationBatch) -> None:
    """Backpropagate the batch's summed KL divergence to the student's trainable tensors."""
    teacher_hidden = batch.load_teacher_hidden()

    def compute_logit_gradient(positions: slice, logits: Tensor) -> Tensor:
        tokens, hidden = batch.tokens[:, positions], teacher_hidden[..., positions, :]
        teacher_logits = student.compute_teacher_logits(tokens, hidden)
        return logits.float().softmax(-1).sub_(teacher_logits.float().softmax(-1))

    with torch.enable_grad():
        hidden = student.decoder.compute_last_hidden(batch.tokens)
    hidden.backward(student.decoder.compute_hidden_gradient(batch.tokens, hidden, compute_logit_gradient))
