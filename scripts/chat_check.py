"""Check that a quantized chat model still follows its chat format and stops. See docs/calibration.md."""

import argparse
import json
import re
import sys
from typing import Any

import torch

from transformers_cosvq.cli.arguments import parse_positive_int
from transformers_cosvq.distillation.divergence import compute_kl_divergence
from transformers_cosvq.evaluation.predictions import get_chunk_size, iterate_log_probs
from transformers_cosvq.evaluation.subject import Subject
from transformers_cosvq.pipeline.text.encoding import Encoder
from transformers_cosvq.pipeline.text.template import (
    find_control_tokens,
    get_chat_format,
    get_end_of_turn_id,
    get_reasoning_delimiters,
    get_stop_token_ids,
)
from transformers_cosvq.runtime.terminal import escape_control_characters, format_table

# Each has a short answer. None overlaps with the calibration prompts.
PROMPTS = (
    "Which city is the capital of Japan?",
    "How many legs has a spider?",
    "List three fruits.",
    "Who wrote Romeo and Juliet?",
    "Hi there, how are you today?",
    "Add 17 and 25.",
    "Put 'thank you very much' into French.",
    "Fix the grammar: She don't like cold weather.",
    "Is the sun a star? Reply yes or no.",
    "Which shell command prints the current directory?",
    "Name an antonym of 'ancient'.",
    "Come up with a slogan for a bakery.",
    "Positive or negative? 'The soup was cold and the waiter rude.'",
    "At what temperature does water freeze?",
    "Which day comes after Friday?",
    "Wish my sister a happy birthday in a single line.",
)
# A role name at the start of a line or inside a tag, as chat templates write it.
_ROLE_PATTERN = re.compile(
    r"^\W*(system|user|assistant)\W*?(:|$)|<\|?(system|user|assistant)\|?>", re.IGNORECASE | re.MULTILINE
)

Tokens = list[int]


class Chat:
    """The reference model's chat format, with `enable_thinking=False`."""

    def __init__(self, reference: Subject) -> None:
        self.encoder = encoder = Encoder(reference.tokenizer)
        chat = get_chat_format(encoder, enable_thinking=False)
        if not chat:
            raise ValueError(f"{reference.name} has no chat template that accepts plain-text turns")
        self.prompts = [
            encoder.encode_text(chat.preamble + prompt + chat.before_answer) for prompt in PROMPTS
        ]
        self.end_token = get_end_of_turn_id(encoder)
        thinking_tags = get_reasoning_delimiters(reference.tokenizer)
        closing_ids = find_control_tokens(encoder, "".join(thinking_tags.values()))
        self.control_ids = set(find_control_tokens(encoder, "".join(chat))) - {*thinking_tags, *closing_ids}

    def has_role_marker(self, body: Tokens) -> bool:
        return bool(
            self.control_ids.intersection(body) or _ROLE_PATTERN.search(self.encoder.tokenizer.decode(body))
        )


def generate_answers(
    model: Any, prompts: list[Tokens], stop_ids: set[int], max_new_tokens: int
) -> list[Tokens]:
    """Generate greedily in one batch. Each answer includes its stop token, if it has one."""
    width, pad = max(map(len, prompts)), min(stop_ids)
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    rows = model.generate(
        ids.to(model.device),
        attention_mask=mask.to(model.device),
        max_new_tokens=max_new_tokens,
        eos_token_id=sorted(stop_ids),
        pad_token_id=pad,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,  # a penalty would hide the repetition that quantization causes
        no_repeat_ngram_size=0,
    )[:, width:].tolist()
    return [
        row[: next((index + 1 for index, token in enumerate(row) if token in stop_ids), max_new_tokens)]
        for row in rows
    ]


def summarize_answers(chat: Chat, answers: list[Tokens], stop_ids: set[int]) -> dict[str, Any]:
    end_ids = stop_ids if chat.end_token is None else {chat.end_token}
    bodies = [answer[:-1] if answer[-1] in stop_ids else answer for answer in answers]
    return {
        "stopped": sum(answer[-1] in end_ids for answer in answers) / len(answers),
        "leaked": sum(map(chat.has_role_marker, bodies)) / len(answers),
        "mean_tokens": sum(map(len, answers)) / len(answers),
        "answers": [chat.encoder.tokenizer.decode(answer) for answer in answers],
    }


def compute_answer_kl(model: Any, reference: Any, prompts: list[Tokens], answers: list[Tokens]) -> float:
    """Return the mean KL(reference ‖ model) in nats over all tokens of `answers`."""
    divergences, chunk_size = [], get_chunk_size(reference)
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = torch.tensor(prompt + answer[:-1])
        chunks = (iterate_log_probs(network, tokens, chunk_size) for network in (reference, model))
        divergences.append(torch.cat([*map(compute_kl_divergence, *chunks)])[-len(answer) :])
    return float(torch.cat(divergences).mean())


@torch.no_grad()
def check_chat_model(subject: Subject, reference: Subject, max_new_tokens: int) -> dict[str, Any]:
    subject.check_same_vocabulary(reference)
    chat = Chat(reference)
    if reference.context_length and max(map(len, chat.prompts)) + max_new_tokens > reference.context_length:
        raise ValueError(
            f"a prompt and --max-new-tokens {max_new_tokens} "
            f"exceed the model's context of {reference.context_length}"
        )
    stop_ids = {chat.end_token, chat.encoder.eos_id, *get_stop_token_ids(reference.model)} - {None}
    if not stop_ids:
        raise ValueError(f"{reference.name} has no EOS or end-of-turn token")
    answers, reference_answers = (
        generate_answers(source.model, chat.prompts, stop_ids, max_new_tokens)
        for source in (subject, reference)
    )
    return {
        "prompts": PROMPTS,
        "max_new_tokens": max_new_tokens,
        "model": summarize_answers(chat, answers, stop_ids),
        "reference": summarize_answers(chat, reference_answers, stop_ids),
        "kl": compute_answer_kl(subject.model, reference.model, chat.prompts, reference_answers),
    }


def format_report(report: dict[str, Any]) -> str:
    metrics = {
        "stopped": (f"end their turn within {report['max_new_tokens']} tokens", ".0%"),
        "leaked": ("leak a role marker", ".0%"),
        "mean_tokens": ("mean tokens", ".1f"),
    }
    rows = [(f"{len(PROMPTS)} greedy answers", "model", "reference")]
    for key, (label, format_spec) in metrics.items():
        rows.append(
            (label, format(report["model"][key], format_spec), format(report["reference"][key], format_spec))
        )
    rows.append(("KL on the reference's answers", f"{report['kl']:.4f}", ""))
    exchanges = zip(PROMPTS, report["model"]["answers"], strict=True)
    return "".join(
        f"> {prompt}\n{escape_control_characters(answer)}\n\n" for prompt, answer in exchanges
    ) + format_table(rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="directory or Hub id of the quantized model")
    parser.add_argument("--reference", metavar="MODEL", required=True, help="the unquantized model")
    parser.add_argument(
        "--max-new-tokens", type=parse_positive_int, default=128, metavar="N", help="default: 128"
    )
    parser.add_argument("--device", default="auto", help="cpu, cuda:1, ... (default: CUDA if available)")
    parser.add_argument("--json", action="store_true", help="print JSON, with both models' answers")
    options = parser.parse_args(argv)
    try:
        subjects = [Subject(name, device=options.device) for name in (options.model, options.reference)]
        report = check_chat_model(*subjects, options.max_new_tokens)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {escape_control_characters(error)}")
    print(json.dumps(report, indent=2) if options.json else format_report(report))


if __name__ == "__main__":
    main()
