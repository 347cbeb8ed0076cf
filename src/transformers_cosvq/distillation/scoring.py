"""Compare a model's predictions with the original model's."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..modeling.blocks import Decoder
from ..runtime.distributed import DistributedContext
from .divergence import compute_kl_divergence


class DistillationBatch(NamedTuple):
    tokens: Tensor
    load_teacher_hidden: Callable[[], Tensor]  # the output of the original model's last block


@torch.no_grad()
def score_predictions(
    decoder: Decoder,
    compute_teacher_logits: Callable[[Tensor, Tensor], Tensor],
    batches: Sequence[DistillationBatch],
    distributed: DistributedContext,
) -> dict[str, float]:
    """Return the mean KL divergence, the top-1 agreement and the token count over all processes.

    `compute_teacher_logits(tokens, last_hidden)` applies the original model's final norm and head.
    """
    kl_sum, agreement_count, token_count = 0.0, 0.0, 0
    for tokens, load_teacher_hidden in batches:
        teacher_hidden, hidden = load_teacher_hidden(), decoder.compute_last_hidden(tokens)
        for chunk in decoder.split_positions(tokens, hidden):
            expected = compute_teacher_logits(tokens[:, chunk], teacher_hidden[..., chunk, :]).float()
            actual = decoder.compute_logits(tokens[:, chunk], hidden[..., chunk, :]).float()
            kl_sum += compute_kl_divergence(expected.log_softmax(-1), actual.log_softmax(-1)).sum().item()
            agreement_count += (expected.argmax(-1) == actual.argmax(-1)).sum().item()
            token_count += actual.shape[:-1].numel()
    totals = distributed.gather((kl_sum, agreement_count, token_count))
    kl_sum, agreement_count, token_count = map(sum, zip(*totals, strict=True))
    return {"kl": kl_sum / token_count, "top1": agreement_count / token_count, "tokens": token_count}
