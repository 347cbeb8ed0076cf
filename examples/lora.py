"""Fine-tune a quantized model with LoRA, and print its loss on held-out text before and after as JSON."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import Trainer, TrainingArguments, set_seed

from transformers_cosvq.evaluation.corpora import read_file
from transformers_cosvq.evaluation.subject import Subject
from transformers_cosvq.evaluation.windows import cut_windows, stream_tokens


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the directory or Hub id of a CoS-VQ model")
    parser.add_argument("--train", type=Path, required=True, help="the training text file")
    parser.add_argument("--held-out", type=Path, required=True, help="the evaluation text file")
    parser.add_argument("--output", required=True, help="the directory for the adapter")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--windows", type=int, default=32, help="held-out windows to score")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    return parser.parse_args(argv)


def read_windows(
    path: Path, tokenizer: Any, seq_len: int, window_count: int
) -> list[dict[str, torch.Tensor]]:
    windows = cut_windows(stream_tokens(read_file(path), tokenizer), seq_len)
    return [{"input_ids": window, "labels": window} for window in islice(windows, window_count)]


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_arguments(argv)
    subject = Subject(options.model)
    train_windows = read_windows(
        options.train, subject.tokenizer, options.seq_len, options.steps * options.batch_size
    )
    held_out_windows = read_windows(options.held_out, subject.tokenizer, options.seq_len, options.windows)

    set_seed(0)
    lora = LoraConfig(task_type="CAUSAL_LM", r=options.rank, target_modules="all-linear")
    model = get_peft_model(subject.model, lora)
    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=1,
        gradient_checkpointing=True,
        save_strategy="no",
    )
    trainer = Trainer(model, arguments, train_dataset=train_windows, eval_dataset=held_out_windows)
    with redirect_stdout(sys.stderr):
        loss_before = trainer.evaluate()["eval_loss"]  # a new adapter is zero-initialized
        trainer.train()
        loss_after = trainer.evaluate()["eval_loss"]
    model.save_pretrained(options.output)

    reloaded = PeftModel.from_pretrained(Subject(options.model).model, options.output)
    tokens = held_out_windows[0]["input_ids"][None].to(subject.device)
    with torch.no_grad():
        difference = (reloaded(tokens).logits - model.eval()(tokens).logits).abs().max().item()
    report = {"loss_before": loss_before, "loss_after": loss_after, "reloaded_logit_difference": difference}
    print(json.dumps(report | {"held_out_tokens": len(held_out_windows) * (options.seq_len - 1)}, indent=2))


if __name__ == "__main__":
    main()
