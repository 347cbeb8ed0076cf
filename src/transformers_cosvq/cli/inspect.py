"""Summarize a quantized model, without loading or downloading its weights."""

import argparse
import json

from .arguments import add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "the directory or Hub id of a CoS-VQ model")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON instead of a table")
    output.add_argument("--card", action="store_true", help="print a newly generated model card instead")


def run(arguments: argparse.Namespace) -> None:
    from ..checkpoint.location import is_hub_id
    from ..checkpoint.remote import summarize_checkpoint
    from ..checkpoint.summary import format_layer_table, format_summary
    from ..publishing.cards import build_card

    summary, directory = summarize_checkpoint(arguments.model, arguments.revision)
    if arguments.json:
        print(json.dumps(summary, indent=2))
    elif arguments.card:
        repo_id = arguments.model if is_hub_id(arguments.model) else None
        print(build_card(directory, summary, repo_id, arguments.revision), end="")
    else:
        print(format_layer_table(summary), format_summary(summary), sep="\n\n")
