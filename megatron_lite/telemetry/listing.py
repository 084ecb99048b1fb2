"""The settings that a run lists at start-up: all of them in a log, and a few on a terminal."""

import logging
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence

_LONGEST_FLAG = 160  # characters, with its values: a blend can name thousands of datasets
_GLUE = "\N{NO-BREAK SPACE}"


def list_settings(values: Mapping[str, object], changed: Sequence[str], level: int | None) -> str:
    """Megatron's listing of all `values`, or on a terminal the `changed` flags alone."""
    wants_all = level is not None and level <= logging.DEBUG
    if wants_all or not sys.stdout.isatty():
        return argument_listing(values)
    return flag_listing(changed, shutil.get_terminal_size().columns)


def argument_listing(values: Mapping[str, object]) -> str:
    rows = (f"  {name} {'.' * max(1, 48 - len(name))} {values[name]}" for name in sorted(values))
    return "\n".join(rows)


def flag_listing(flags: Sequence[str], width: int) -> str:
    """Wrap the flags, each with its values, to the terminal's width."""
    shown = (_shorten(flag).replace(" ", _GLUE) for flag in flags)
    text = textwrap.fill(
        " ".join(["flags:", *shown]),
        width,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return text.replace(_GLUE, " ")


def _shorten(flag: str) -> str:
    """Cut a long flag short, and escape what a terminal would act on."""
    text = flag if len(flag) <= _LONGEST_FLAG else f"{flag[: _LONGEST_FLAG - 3]}..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
