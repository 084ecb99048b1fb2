"""Helpers to pass an error between ranks, and to print it once however many ranks raise it."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from megatron_lite import errors

_REPORTED = "This failure was reported once for the whole job, on standard error."
_MAX_LISTED_RANGES = 8


def error_class_name(error: errors.Error) -> str:
    """The name of the nearest base class in `errors`, which `rebuild_error` can look up."""
    return next(base.__name__ for base in type(error).__mro__ if base.__module__ == errors.__name__)


def rebuild_error(class_name: str, message: str) -> errors.Error:
    error: errors.Error = getattr(errors, class_name)(message)
    return error


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 3, 8-15 and 40 more`."""
    ordered = sorted(ranks)
    runs = groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ranges = [[rank for _, rank in run] for _, run in runs]
    listed = ", ".join(
        f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run))
        for run in ranges[:_MAX_LISTED_RANGES]
    )
    more = sum(map(len, ranges[_MAX_LISTED_RANGES:]))
    return f"rank{'s' * (len(ordered) > 1)} {listed}" + (f" and {more} more" if more else "")


def print_stderr(text: str) -> None:
    """Print with a single write, so that other ranks' output cannot split the text."""
    sys.stderr.write(f"{text}\n")
    sys.stderr.flush()


def mark_reported(error: BaseException) -> None:
    """Note on the error that it has been printed, so that no caller prints it again."""
    if not was_reported(error):
        error.add_note(_REPORTED)


def was_reported(error: BaseException) -> bool:
    return _REPORTED in getattr(error, "__notes__", ())


@contextmanager
def no_second_report() -> Iterator[None]:
    """If the job's reported failure ends a user's script, keep each rank from printing it again."""
    try:
        yield
    except Exception as error:
        if was_reported(error):
            usual = sys.excepthook

            def print_any_other(kind: Any, uncaught: BaseException, trace: Any) -> None:
                if not was_reported(uncaught):
                    usual(kind, uncaught, trace)

            sys.excepthook = print_any_other
        raise
