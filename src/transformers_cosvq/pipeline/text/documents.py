"""The document types that every text source yields: strings and chat conversations."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

logger = logging.getLogger(__name__)

Message = dict[str, Any]
Conversation = list[Message]
Document = str | Conversation
# A source yields the same documents on every call.
Source = Callable[[], Iterable[Document]]

# An upper estimate, so that text selected by its character count has enough tokens.
CHARACTERS_PER_TOKEN = 6
# A tokenizer allocates over 100 bytes per input character, and aborts the process if that fails.
MAX_CONVERSATION_CHARACTERS = 1 << 20


def parse_document(row: Any, location: str) -> Document:
    """Convert a string, a list of messages, or a mapping with either, to a document.

    A null field gives an empty string. Error messages start with `location`.
    """
    if isinstance(row, Mapping):
        if "text" not in row and "messages" not in row:
            fields = ", ".join(map(repr, list(row)[:8])) or "none"
            raise ValueError(f"{location}: no 'text' or 'messages' field (its fields: {fields})")
        row = row.get("messages") or row.get("text") or ""
    if isinstance(row, str):
        return row
    if not isinstance(row, list | tuple):
        raise ValueError(f"{location}: expected a text or a list of chat messages, got {type(row).__name__}")
    has_roles = all(isinstance(message, Mapping) and message.get("role") for message in row)
    # A tool call needs no content, but at least one message must have it.
    if not has_roles or (row and all(message.get("content") is None for message in row)):
        raise ValueError(f"{location}: each chat message must be an object with 'role' and 'content'")
    return [_normalize_message(message, location) for message in row]


def _normalize_message(message: Mapping[str, Any], location: str) -> Message:
    """Drop null fields, and concatenate the text of content parts."""
    # Arrow fills absent keys with nulls, which chat templates treat as values.
    normalized = {key: value for key, value in message.items() if value is not None}
    content = normalized.get("content")
    parts = [content] if isinstance(content, Mapping) else content
    if not isinstance(parts, list | tuple) or not all(map(_is_content_part, parts)):
        return normalized
    # A tool's JSON result can have a "type" field too.
    if message["role"] != "tool" or any(isinstance(part, Mapping) and part.get("text") for part in parts):
        normalized["content"] = "".join(_get_part_text(part, location) for part in parts)
    return normalized


def _is_content_part(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, Mapping) and ("type" in part or "text" in part))


def _get_part_text(part: str | Mapping[str, Any], location: str) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part.get("text"), str):
        return part["text"]
    part_type = str(part.get("type") or "text")
    if part_type.endswith("text"):
        raise ValueError(
            f"{location}: a content part of type {part_type!r} has no string in its 'text' field"
        )
    _warn_about_part_type(part_type)
    return ""


@cache
def _warn_about_part_type(part_type: str) -> None:
    logger.warning("Message parts of type %.40r have no text and are omitted.", part_type)


def is_blank(document: Document) -> bool:
    """Return whether `document` has neither text nor a tool call."""
    if isinstance(document, str):
        return not document or document.isspace()
    return not any(message.get("content") or message.get("tool_calls") for message in document)


def count_characters(document: Document) -> int:
    return len(str(document))


def truncate_conversation(conversation: Conversation) -> Conversation:
    """Return the prefix of `conversation` that has about `MAX_CONVERSATION_CHARACTERS`."""
    prefix, remaining = [], MAX_CONVERSATION_CHARACTERS
    for message in conversation:
        if isinstance(content := message.get("content"), str):
            message = message | {"content": content[:remaining]}
        prefix.append(message)
        remaining -= count_characters([message])
        if remaining <= 0:
            break
    return prefix


def take_characters(documents: Iterable[Document], limit: int) -> Iterator[Document]:
    """Yield documents up to and including the one at which their total length reaches `limit`."""
    for document in documents:
        yield document
        limit -= count_characters(document)
        if limit <= 0:
            return


def replace_surrogates(text: str) -> str:
    """Replace unpaired surrogates, which JSON allows and tokenizers reject, with "?"."""
    return text.encode(errors="replace").decode()
