"""Score a model on text: validate the arguments, then load the weights and iterate over the windows."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from tqdm.auto import tqdm

from ..format.fields import check_number
from .scores import score_windows
from .subject import Subject
from .windows import cut_windows, stream_tokens

DEFAULT_SEQ_LEN = 2048


def evaluate_text(
    subject: Subject,
    pieces: Iterable[str],
    *,
    reference: Subject | None = None,
    seq_len: int | None = None,
    windows: int | None = None,
) -> dict[str, Any]:
    """Return the `score_windows` result for the first `windows` windows (or all) of `"".join(pieces)`."""
    context_lengths = [
        model.context_length for model in (subject, reference) if model and model.context_length
    ]
    if seq_len is None:
        seq_len = min([DEFAULT_SEQ_LEN, *context_lengths])
    check_number("seq_len", seq_len, 2, min(context_lengths, default=2**31), integer=True)
    if windows is not None:
        check_number("windows", windows, 1, 2**31, integer=True)
    if reference:
        subject.check_same_vocabulary(reference)

    stream = islice(cut_windows(stream_tokens(pieces, subject.tokenizer), seq_len), windows)
    first_window = next(stream)  # text that is too short fails here, before any weights load
    model, reference_model = subject.model, reference.model if reference else None
    with tqdm(
        chain([first_window], stream), "Scoring", total=windows, unit="window", leave=False
    ) as progress:
        return score_windows(model, progress, reference_model) | {"seq_len": seq_len}
