"""Generate a short response from a saved model, and print its speed."""

import time
from typing import Any

import torch

from ..evaluation.speed import list_kernel_names
from ..evaluation.subject import Subject
from ..pipeline.text.encoding import Encoder
from ..runtime.terminal import escape_control_characters

MAX_NEW_TOKENS = 64


def encode_prompt(prompt: str, tokenizer: Any, model_config: Any) -> tuple[list[int], int]:
    """Return the token ids of `prompt`, and the maximum number of tokens to generate."""
    encoder = Encoder(tokenizer)
    if tokenizer.chat_template:
        tokens = encoder.encode_text(
            encoder.render_chat([{"role": "user", "content": prompt}], add_generation_prompt=True)
        )
    else:
        tokens = encoder(prompt)
    context_length = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    max_new_tokens = min(MAX_NEW_TOKENS, context_length - len(tokens)) if context_length else MAX_NEW_TOKENS
    if max_new_tokens < 1:
        raise ValueError(f"the prompt's {len(tokens)} tokens fill the model's context of {context_length}")
    return tokens, max_new_tokens


def print_answer(subject: Subject, prompt: str) -> None:
    tokenizer: Any = subject.tokenizer
    tokens, max_new_tokens = encode_prompt(prompt, tokenizer, subject.config)
    ids = torch.tensor([tokens], device=subject.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    model: Any = subject.model
    options = {"do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    model.generate(**inputs, **options, max_new_tokens=min(2, max_new_tokens))  # compiles the kernels
    start = time.perf_counter()
    answer = model.generate(**inputs, **options, max_new_tokens=max_new_tokens)[0, len(tokens) :].tolist()
    tokens_per_second = len(answer) / (time.perf_counter() - start)

    text = tokenizer.decode(answer, skip_special_tokens=True)
    print(
        f"\n> {escape_control_characters(prompt)}",
        *map(escape_control_characters, text.split("\n")),
        sep="\n",
    )
    kernel_names = ", ".join(list_kernel_names(model))
    print(f"\n{len(answer)} tokens at {tokens_per_second:.1f} tokens/s; kernel: {kernel_names}")
