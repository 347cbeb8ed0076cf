"""Token-level control of generation: which tokens are forced (prompts) and which are sampled."""

import random
from collections.abc import Generator, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from . import prompts
from .encoding import Encoder
from .template import (
    ChatFormat,
    find_control_tokens,
    get_end_of_turn_id,
    get_reasoning_delimiters,
    get_stop_token_ids,
)

# Yields each token of a sequence, and is sent the token that the model sampled to follow it.
TokenGenerator = Generator[int, int, Any]

# Min-p sampling thresholds. Natural text has many unlikely tokens, so only the extreme tail, which makes
# small models degenerate, is removed. Answers use a threshold that is typical for chat.
_TEXT_MIN_P = 1e-5
_CHAT_MIN_P = 0.02
_MAX_USER_TOKENS = 24
_QUOTE_LENGTH_RANGE = (24, 160)


class Stream(NamedTuple):
    """One row of a generation batch."""

    generator: TokenGenerator
    rng: random.Random
    min_p: float


class PromptScheduler:
    """Creates infinite token streams for `model`, of which the first `length` tokens are used."""

    def __init__(self, model: Any, encoder: Encoder, length: int) -> None:
        self.encoder, self.length = encoder, length
        self.prompt_sampler = prompts.PromptSampler(encoder.tokenizer)
        self.stop_ids = {encoder.eos_id, get_end_of_turn_id(encoder), *get_stop_token_ids(model)}

    @cached_property
    def reasoning_delimiters(self) -> dict[int, str]:
        return get_reasoning_delimiters(self.encoder.tokenizer)

    def create_text_stream(self, index: int, rng: random.Random) -> Stream:
        """Return a stream of documents. Consecutive values of `index` select different genres."""
        genre = prompts.GENRES[index % len(prompts.GENRES)]
        return Stream(self._generate_documents(genre, rng), rng, _TEXT_MIN_P)

    def create_chat_stream(self, chat: ChatFormat, context: list[int], rng: random.Random) -> Stream:
        """Return a stream of chat turns, in which user messages may quote the tokens of `context`."""
        return Stream(self._generate_conversation(chat, context, rng), rng, _CHAT_MIN_P)

    def _generate_documents(self, genre: tuple[str, ...], rng: random.Random) -> TokenGenerator:
        prompt = self.encoder(self.prompt_sampler.sample(genre, rng))
        while True:
            token = yield from force_tokens(prompt)
            while token not in self.stop_ids:
                token = yield token
            prompt = self.encoder(self.prompt_sampler.sample(genre, rng))
            if prompt[0] != token:  # BOS may equal EOS
                yield token

    def _generate_conversation(
        self, chat: ChatFormat, context: list[int], rng: random.Random
    ) -> TokenGenerator:
        prefix, categories = chat.preamble, [prompts.REQUESTS, prompts.OPEN_REQUESTS]
        user_stop_ids = {*self.stop_ids, *find_control_tokens(self.encoder, chat.before_answer)}
        while True:
            quote_length = min(rng.randint(*_QUOTE_LENGTH_RANGE), self.length // 4)
            quote = self._decode_quote(context[:quote_length])
            category = rng.choice([*categories, prompts.QUOTE_REQUESTS] if quote else categories)
            text = prefix + self.prompt_sampler.sample(category, rng, quote)
            if category is prompts.QUOTE_REQUESTS:
                context = context[quote_length:]
            elif category is prompts.OPEN_REQUESTS:
                token = yield from force_tokens(self.encoder.encode_text(text))
                yield from self._generate_sentences(token, user_stop_ids, 0, _MAX_USER_TOKENS)
                text = ""
            if category in (prompts.REQUESTS, prompts.OPEN_REQUESTS):
                text += rng.choice(prompts.LENGTH_INSTRUCTIONS)
            yield from self._generate_answer(self.encoder.encode_text(text + chat.before_answer), chat)
            prefix = chat.after_answer
            categories = [prompts.REQUESTS, prompts.OPEN_REQUESTS, prompts.FOLLOW_UPS]

    def _generate_answer(self, prompt: list[int], chat: ChatFormat) -> TokenGenerator:
        """Force `prompt`, then sample up to the end-of-turn token, which `chat.after_answer` supplies."""
        token = yield from force_tokens(prompt)
        # Either the template or the model may open a reasoning block.
        opening_id = next(reversed(find_control_tokens(self.encoder, chat.before_answer)), None)
        if opening_id not in self.reasoning_delimiters and token in self.reasoning_delimiters:
            opening_id, token = token, (yield token)
        if opening_id in self.reasoning_delimiters:
            token = yield from self._generate_reasoning(token, self.reasoning_delimiters[opening_id])
        while token not in self.stop_ids:
            token = yield token

    def _generate_reasoning(self, token: int, closing_tag: str) -> TokenGenerator:
        """Sample a reasoning block, forcing `closing_tag` in time for the answer. Return the next token."""
        stop_ids = {*self.stop_ids, *find_control_tokens(self.encoder, closing_tag)}
        token = yield from self._generate_sentences(token, stop_ids, self.length // 8, self.length // 4)
        if token in stop_ids:
            return token
        return (yield from force_tokens(self.encoder.encode_text(f"\n{closing_tag}\n\n")))

    def _generate_sentences(
        self, token: int, stop_ids: set[int | None], min_length: int, max_length: int
    ) -> TokenGenerator:
        """Sample from `token` to a sentence end after `min_length` tokens, `max_length` or a stop id.

        Returns the next token.
        """
        for length in range(1, max_length + 1):
            if token in stop_ids:
                break
            text = self.encoder.tokenizer.decode([token])
            token = yield token
            if length >= min_length and text.rstrip().endswith((".", "?", "。")):
                break
        return token

    def _decode_quote(self, tokens: list[int]) -> str:
        return self.encoder.tokenizer.decode(tokens, skip_special_tokens=True).strip("\ufffd \n")


def force_tokens(tokens: Iterable[int]) -> TokenGenerator:
    """Yield `tokens` regardless of what is sampled, and return the token sampled after the last."""
    for token in tokens:
        sampled_token = yield token
    return sampled_token
