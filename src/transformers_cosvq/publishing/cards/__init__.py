"""Generate model cards, and merge them with existing ones."""

from .content import build_card
from .readme import has_generated_card, is_generated, merge_cards, read_card, write_card

__all__ = ["build_card", "has_generated_card", "is_generated", "merge_cards", "read_card", "write_card"]
