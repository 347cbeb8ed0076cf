"""Inspection of a chat template, and of whether the model was trained to follow it."""

import itertools
import logging
from typing import Any, NamedTuple

import torch

from .documents import Conversation
from .encoding import Encoder
from .placement import prepare_for_inference
from .prompts import SYSTEM_PROMPTS

logger = logging.getLogger(__name__)

_PLACEHOLDER = "SLOT0TEXT"
_USER, _ASSISTANT = ({"role": role, "content": _PLACEHOLDER} for role in ("user", "assistant"))
_PROBE_QUESTION = "Name the largest ocean, in one sentence."
_PROBE_ANSWER = "The largest ocean is the Pacific."
_MIN_END_OF_TURN_PROBABILITY = 0.1


class ChatFormat(NamedTuple):
    """The template's text before the first user message, before an answer, and after an answer."""

    preamble: str
    before_answer: str
    after_answer: str


def get_chat_format(encoder: Encoder, system_prompt: str = "", **options: Any) -> ChatFormat | None:
    """Return the format for `system_prompt` and template `options`, or None if the template rejects it."""
    first_turn = [{"role": "system", "content": system_prompt}, _USER] if system_prompt else [_USER]
    prompt = _split_template(encoder, first_turn, add_generation_prompt=True, **options)
    follow_up = _split_template(encoder, [*first_turn, _ASSISTANT, _USER], **options)
    return ChatFormat(prompt[0], prompt[1], follow_up[2]) if prompt and prompt[1] and follow_up else None


def list_chat_formats(model: Any, encoder: Encoder, length: int, device: torch.device) -> list[ChatFormat]:
    """Return the formats to sample uniformly for conversations of `length` tokens; none for a base model."""
    if not encoder.tokenizer.chat_template or not model.can_generate():
        return []
    if not (default_format := get_chat_format(encoder)):
        logger.warning("No calibration on conversations: the chat template rejects messages of plain text.")
        return []
    if not _predicts_end_of_turn(model, encoder, default_format, device):
        return []
    # Templates without `enable_thinking` ignore it.
    variants = itertools.product(SYSTEM_PROMPTS, ({}, {"enable_thinking": False}))
    formats = [get_chat_format(encoder, system_prompt, **options) for system_prompt, options in variants]
    # A long preamble would fill every sequence with the same tokens.
    usable_formats = [
        chat for chat in formats if chat and 2 * len(encoder.encode_text(chat.preamble)) < length
    ]
    if not usable_formats:
        logger.warning(
            "No calibration on conversations: the chat template's preamble needs a larger seq_len than %d.",
            length,
        )
    return usable_formats


def get_stop_token_ids(model: Any) -> set[int]:
    """Return the token ids at which `model.generate` stops."""
    eos_ids = model.generation_config.eos_token_id
    return {eos_ids} if isinstance(eos_ids, int) else set(eos_ids or ())


def get_end_of_turn_id(encoder: Encoder) -> int | None:
    """Return the id of the control token that follows the last answer, if the template has one."""
    parts = _split_template(encoder, [_USER, _ASSISTANT])
    return next(iter(find_control_tokens(encoder, parts[-1])), None) if parts else None


def get_assistant_header(encoder: Encoder) -> str:
    """Return the text between a user message and its answer; empty without a template."""
    parts = _split_template(encoder, [_USER, _ASSISTANT, _USER])
    return parts[1] if parts else ""


def find_control_tokens(encoder: Encoder, text: str) -> list[int]:
    """Return the ids of the control tokens in `text`: added tokens that are not whitespace."""
    added_tokens = encoder.tokenizer.added_tokens_decoder
    return [
        token
        for token in encoder.encode_text(text)
        if token in added_tokens and added_tokens[token].content.strip()
    ]


def get_reasoning_delimiters(tokenizer: Any) -> dict[int, str]:
    """Map the id of each token that opens a reasoning block, such as `<think>`, to its closing tag."""
    token_ids = tokenizer.get_added_vocab()
    closing_tags = [token for token in token_ids if "/" in token and "think" in token.lower()]
    return {token_ids[opening]: tag for tag in closing_tags if (opening := tag.replace("/", "")) in token_ids}


def _split_template(encoder: Encoder, conversation: Conversation, **options: Any) -> list[str]:
    """Return the text around the placeholders; empty if the template rejects, drops or repeats one."""
    try:
        parts = encoder.render_chat(conversation, **options).split(_PLACEHOLDER)
    except ValueError:
        return []
    placeholder_count = sum(message["content"] == _PLACEHOLDER for message in conversation)
    return parts if len(parts) == placeholder_count + 1 else []


def _predicts_end_of_turn(model: Any, encoder: Encoder, chat: ChatFormat, device: torch.device) -> bool:
    """Distinguish a chat model from a base model that ships a template it was not trained on."""
    end_id = get_end_of_turn_id(encoder)
    if end_id is None or end_id in get_stop_token_ids(model):
        return True
    # Some chat models also omit the token from their generation config, so its probability is measured.
    tokens = encoder.encode_text(chat.preamble + _PROBE_QUESTION + chat.before_answer + _PROBE_ANSWER)
    if max(*tokens, end_id) >= model.get_input_embeddings().weight.shape[0]:  # added to the tokenizer only
        return False
    with prepare_for_inference(model, device) as device:
        logits = model(torch.tensor([tokens], device=device), use_cache=False).logits
    return bool(logits[0, -1].float().softmax(-1)[end_id] > _MIN_END_OF_TURN_PROBABILITY)
