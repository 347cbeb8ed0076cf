"""The arguments that several subcommands take."""

import argparse


def add_model_arguments(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument("model", help=help_text)
    parser.add_argument("--revision", help="the Hub model's branch, tag or commit")


def add_comparison_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "directory or Hub id of a causal language model, quantized or not")
    parser.add_argument(
        "--reference", metavar="MODEL", help="the model to compare with, such as the original"
    )


def add_dtype_argument(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument(
        "--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"], help=help_text
    )


def add_device_arguments(parser: argparse.ArgumentParser, default_dtype: str) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda:1, ... (default: a GPU, if available)")
    add_dtype_argument(parser, f"default: {default_dtype}")


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)
