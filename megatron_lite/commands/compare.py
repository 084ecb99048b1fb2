"""`megatron-lite compare`: check a run's loss and throughput against a baseline."""

import argparse
from dataclasses import fields
from pathlib import Path

from megatron_lite.analysis import check_output
from megatron_lite.analysis.check import LOSS_RTOL, THROUGHPUT_RTOL, Outcome, Tolerances, exit_code
from megatron_lite.analysis.comparison import STALE, check_drift, compare_runs
from megatron_lite.analysis.golden import golden_text
from megatron_lite.analysis.history import History
from megatron_lite.analysis.loss_checks import first_nan_loss
from megatron_lite.analysis.run_files import read_history, refuse_to_overwrite, write_text
from megatron_lite.arguments.parser import Parser
from megatron_lite.errors import ConfigError, DataError

_DESCRIPTION = """Check a run's loss and throughput against a baseline. Each side is a metrics file,
a printed log (ours or Megatron's), a TensorBoard folder or a file of golden values. Exits 0 on a
pass, 1 on a regression, and 2 when there is nothing to compare."""


def main(argv: list[str]) -> int:
    parser = _parser()
    flags, unknown = parser.parse_known_intermixed_args(argv)  # flags may come between the runs
    if unknown:
        parser.error(parser.explain_unknown(unknown))
    _check_arguments(flags)
    if flags.candidate is None:
        return _write_golden(read_history(flags.baseline), flags.write_golden)

    try:
        baseline, candidate = read_history(flags.baseline), read_history(flags.candidate)
    except DataError as error:
        if flags.junit_xml:  # or CI would show the last run's result
            junit = check_output.format_junit_error(str(error), str(flags.candidate))
            write_text(flags.junit_xml, junit)
        raise
    tolerances = Tolerances(**{f.name: getattr(flags, f.name) for f in fields(Tolerances)})
    checks = compare_runs(baseline, candidate, tolerances)
    if flags.junit_xml:
        write_text(flags.junit_xml, check_output.format_junit(checks, candidate.source))
    print(check_output.format_table(checks))
    if flags.write_golden:
        _write_golden(candidate, flags.write_golden)
    return exit_code(checks)


def _write_golden(history: History, path: Path) -> int:
    drift = check_drift(history)
    if history.is_stale or drift.outcome is Outcome.FAIL:
        print(f"{path} was not written: {STALE if history.is_stale else drift.detail}")
        return 1
    write_text(path, golden_text(history))
    print(f"wrote {path}")
    if at := first_nan_loss(history):
        print(f"warning: its loss is not finite at iteration {at}, so no run will pass against it")
    return 0


def _parser() -> Parser:
    parser = Parser(prog="megatron-lite compare", description=_DESCRIPTION)
    add = parser.add_argument
    add("baseline", type=Path, metavar="BASELINE")
    add("candidate", type=Path, metavar="CANDIDATE", nargs="?")
    for flag, metavar, value_type, text in (
        ("--loss-rtol", "R", float, f"relative tolerance of each loss (default: {LOSS_RTOL})"),
        (
            "--throughput-rtol",
            "R",
            float,
            f"that of rate and step time (default: {THROUGHPUT_RTOL})",
        ),
        ("--warmup-iters", "N", int, "iterations left out of those (default: the first tenth)"),
        ("--validation-rtol", "R", float, "that of each validation loss (default: --loss-rtol)"),
        ("--flops-rtol", "R", float, "that of the FLOPs of the same tokens (default: rounding)"),
        ("--grad-norm-rtol", "R", float, "also check each gradient norm, with this tolerance"),
        ("--memory-rtol", "R", float, "also check that peak memory rises by no more than R"),
        ("--stall-rtol", "R", float, "also check that slow windows add no more than R to the time"),
        ("--junit-xml", "F", Path, "also write the result to F, for CI"),
        ("--write-golden", "F", Path, "record the last (or only) run as golden values in F"),
    ):
        add(flag, type=value_type, metavar=metavar, help=text)
    return parser


def _check_arguments(flags: argparse.Namespace) -> None:
    for name in (field.name for field in fields(Tolerances)):
        value = getattr(flags, name)
        if value is not None and not value >= 0:
            raise ConfigError(f"--{name.replace('_', '-')} {value} must be 0 or more.")
    if flags.candidate is None and (flags.write_golden is None or flags.junit_xml):
        raise ConfigError("give two runs, BASELINE and CANDIDATE, or one run and --write-golden F.")
    runs = [path for path in (flags.baseline, flags.candidate) if path]
    refuse_to_overwrite(runs, "--junit-xml", flags.junit_xml)
    # Golden values may replace the golden values that they were just compared with.
    replaceable = flags.candidate and flags.baseline.suffix == ".json"
    refuse_to_overwrite(runs[1:] if replaceable else runs, "--write-golden", flags.write_golden)
