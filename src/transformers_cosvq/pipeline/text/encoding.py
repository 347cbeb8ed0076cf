"""Tokenization of documents, and rendering of conversations with the chat template."""

import re
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError
from torch import Tensor

from ...runtime.terminal import get_first_line
from .documents import MAX_CONVERSATION_CHARACTERS, Conversation, Document, replace_surrogates

# Whether a role's content is passed as a list of parts. Some multimodal templates accept nothing else.
_CONTENT_FORMATS: tuple[Callable[[str], bool], ...] = (
    lambda role: False,
    lambda role: role == "user",
    lambda role: role != "system",
    lambda role: True,
)


class Encoder:
    """Converts documents to token ids.

    Attributes:
        eos_id: The EOS token id, if the tokenizer has one.
        prefix_ids: The ids that the tokenizer puts before every text: BOS, or none.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.eos_id: int | None = tokenizer.eos_token_id
        with_special, without_special = tokenizer.encode("a"), self.encode_text("a")
        prefix_length = with_special.index(without_special[0]) if without_special else 0
        self.prefix_ids: list[int] = with_special[:prefix_length]

    def __call__(self, document: Document) -> list[int]:
        if isinstance(document, str):
            return self.prefix_ids + self.encode_text(document)
        return self.encode_text(self.render_chat(document)[:MAX_CONVERSATION_CHARACTERS])

    def encode_text(self, text: str) -> list[int]:
        """Tokenize `text` without adding special tokens."""
        return self.tokenizer.encode(replace_surrogates(text), add_special_tokens=False, verbose=False)

    def render_chat(self, conversation: Conversation, **options: Any) -> str:
        """Render `conversation` in the first content format in which the template keeps every message."""
        if not self.tokenizer.chat_template:
            raise ValueError("the dataset has chat conversations, but the tokenizer has no chat template")
        errors = []
        for uses_parts in _CONTENT_FORMATS:
            try:
                self._check_content_is_rendered(conversation, uses_parts, options)
                return self._apply_template(conversation, uses_parts, options)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def _check_content_is_rendered(
        self, conversation: Conversation, uses_parts: Callable[[str], bool], options: dict[str, Any]
    ) -> None:
        """Render placeholders, because templates may trim or escape the actual content."""
        # Many templates deliberately replace the content of a tool call with the call.
        placeholders = {
            index: f"CONTENT{index}PLACEHOLDER"
            for index, message in enumerate(conversation)
            if message.get("content") and not message.get("tool_calls")
        }
        probe = list(conversation)
        for index, placeholder in placeholders.items():
            if isinstance(probe[index]["content"], str):
                probe[index] = probe[index] | {"content": placeholder}
            elif probe[index]["role"] != "tool":
                raise ValueError(
                    f"message {index} has content of type {type(probe[index]['content']).__name__}; "
                    "expected a string or a list of content parts"
                )
        rendered = set(re.findall(r"CONTENT\d+PLACEHOLDER", self._apply_template(probe, uses_parts, options)))
        for index, placeholder in placeholders.items():
            if probe[index]["content"] == placeholder and placeholder not in rendered:
                raise ValueError(
                    f"the chat template drops the content of message {index} "
                    f"(role {probe[index]['role']!r}); remove such messages, or use another template"
                )

    def _apply_template(
        self, conversation: Conversation, uses_parts: Callable[[str], bool], options: dict[str, Any]
    ) -> str:
        messages = [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            if uses_parts(message["role"]) and isinstance(message.get("content"), str)
            else message
            for message in conversation
        ]
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template rejects a conversation: {get_first_line(error)}") from error

    def get_separator(self, before: list[int], after: list[int]) -> list[int]:
        """Return `[eos]`, unless it already ends `before` or starts `after`."""
        # A chat template may follow EOS with a newline.
        if not before or self.eos_id is None or self.eos_id in (*before[-2:], after[0]):
            return []
        return [self.eos_id]


def check_token_ids(tokens: Tensor, model: Any) -> None:
    embedding_count, max_id = model.get_input_embeddings().weight.shape[0], int(tokens.max())
    if max_id >= embedding_count:
        raise ValueError(
            f"the tokenizer gives token id {max_id}, but the model has only {embedding_count} embeddings; "
            "use the model's own tokenizer"
        )
