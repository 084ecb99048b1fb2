"""`megatron-lite report`: one HTML page about one or more runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from megatron_lite.analysis.html_report import render_report
from megatron_lite.analysis.run_files import read_history, refuse_to_overwrite, write_text
from megatron_lite.arguments.parser import Parser

_DESCRIPTION = """Write one self-contained page: curves of the loss, learning rate, gradient norm
and throughput, where the time went, a heat map of the ranks, the straggler detector's findings, and
any generated text."""


def main(argv: list[str]) -> int:
    parser = Parser(prog="megatron-lite report", description=_DESCRIPTION)
    add = parser.add_argument
    runs_help = "a run's --metrics-file; a log or a TensorBoard folder gives the curves alone"
    add("runs", type=Path, nargs="+", metavar="METRICS", help=runs_help)
    add("--output", type=Path, default="run.html", metavar="F", help="(default: run.html)")
    flags = parser.parse_args(argv)
    refuse_to_overwrite(flags.runs, "--output", flags.output)
    runs = {name: read_history(path) for name, path in _by_name(flags.runs).items()}
    write_text(flags.output, render_report(runs))
    print(f"wrote {flags.output}")
    return 0


def _by_name(paths: Sequence[Path]) -> dict[str, Path]:
    """Runs are named by their paths below the folder that they share."""
    shared = os.path.commonpath([path.absolute().parent for path in paths])
    return {str(path.absolute().relative_to(shared)): path for path in paths}
