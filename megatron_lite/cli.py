"""The `megatron-lite` command: picks a subcommand, and turns its errors into exit codes."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from megatron_lite import __version__
from megatron_lite.config import RECIPES
from megatron_lite.errors import Error
from megatron_lite.telemetry.run_start import mark_start
from megatron_lite.telemetry.streams import guard_streams

# Each but the recipes is a module of `commands` with a `main(argv) -> int`, imported when chosen.
COMMANDS = {name: recipe.summary for name, recipe in RECIPES.items()} | {
    "generate": "continue prompts, or chat, with a checkpoint or a Hugging Face model",
    "train-tokenizer": "train a SentencePiece tokenizer",
    "preprocess": "tokenize text into .bin and .idx files",
    "merge": "join preprocessed datasets",
    "convert": "export a checkpoint to Hugging Face or Megatron",
    "compare": "check a run's loss and throughput against a baseline",
    "report": "write an HTML page about one or more runs",
    "verify": "prove that a parallel layout computes what one process does",
}


def main(argv: Sequence[str] | None = None) -> int:
    args = list(sys.argv[1:] if argv is None else argv)
    command = _parser().parse_args(args[:1] or ["--help"]).command
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text must print in any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    with guard_streams("stderr"):  # a run guards stdout too; other commands' results go there
        return _run_command(command, args[1:])


def _run_command(command: Any, argv: list[str]) -> int:
    try:
        if recipe := RECIPES.get(command):
            mark_start(argv)
            return int(import_module("megatron_lite.commands.job").run_job(argv, recipe))
        module = import_module(f"megatron_lite.commands.{command.replace('-', '_')}")
        return int(module.main(argv))
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megatron-lite",
        usage="%(prog)s COMMAND [flags]",
        description="\n".join(f"  {name:<17}{summary}" for name, summary in COMMANDS.items()),
        epilog="`%(prog)s COMMAND --help` lists the flags of a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=__version__)
    return parser
