"""The limit on a model's held-out KL divergence."""

from collections.abc import Mapping

# In nats. At this value the perplexity is about twenty times the original's.
MAX_HELD_OUT_KL = 3.0


def get_quality_error(held_out: Mapping[str, float]) -> str | None:
    """Return a message if `held_out["kl"]` is above the limit."""
    if held_out.get("kl", 0.0) <= MAX_HELD_OUT_KL:
        return None
    return (
        f"held-out KL is {held_out['kl']:.2f}, above the limit of {MAX_HELD_OUT_KL:g}; "
        "raise bits, effort or the amount of calibration text"
    )
