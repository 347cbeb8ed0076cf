"""The `cosvq` command. Subcommands import torch lazily, which keeps `--help` fast."""

import argparse
import io
import sys
from collections.abc import Sequence

from ..name import VERSION
from ..runtime.terminal import escape_control_characters, get_first_line
from . import bench, evaluate, inspect, push, quantize

COMMANDS = {"quantize": quantize, "inspect": inspect, "eval": evaluate, "bench": bench, "push": push}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cosvq", description="Quantize transformers language models to about 2 bits per weight."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the console's encoding may not cover the model's output
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        COMMANDS[arguments.command].run(arguments)
    except BrokenPipeError:  # the reader (such as `head`) closed the pipe: 128 + SIGPIPE
        return 141
    except (ValueError, OSError, MemoryError) as error:
        print(f"cosvq: error: {escape_control_characters(error)}", file=sys.stderr)
        return 1
    except RuntimeError as error:
        import torch

        if not isinstance(error, torch.OutOfMemoryError):
            raise
        print(f"cosvq: error: {escape_control_characters(get_first_line(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("cosvq: interrupted", file=sys.stderr)
        return 130
    return 0
