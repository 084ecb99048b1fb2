"""Marks an earlier run's outputs as soon as a new run is started on them. Imports very little.

Outputs are appended to, so a run that died before its first line would leave the earlier run's
records to pass the regression gate. It may die of a refused flag or a broken import, so the marks
are made before either, from a lenient look at the flags. A run's first logged step voids them.
"""

import os
import re
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from megatron_lite import __version__
from megatron_lite.arguments.environment import read_launch
from megatron_lite.arguments.text_files import read_text
from megatron_lite.errors import Error
from megatron_lite.telemetry import metrics_file

START_MARK = ".started"  # a file in --tensorboard-dir: a newer event file would hide a live one
_STARTS_NO_RUN = ("-h", "--help", "--dry-run", "--show-batch")
_OFF = ("false", "no", "off", "0", "null", "~")
_MAX_CONFIG_BYTES = 2**20
_YAML_ENTRY = re.compile(
    r"""(?:^|[{,])[ \t\xa0]*["']?([\w-]+)["']?[ \t]*:[ \t\xa0]*(?:&\S+ +)?"""
    r"""(?:"([^"\n]*)"|'([^'\n]*)'|([^\s{\[#](?:[^\s,}]| (?!#))*))""",
    re.MULTILINE,
)


def mark_start(argv: Sequence[str]) -> None:
    """Mark the outputs that a training command names, and its log if that is appended to."""
    flags = _peek_at_flags(argv)
    if any(flags.get(name, "off").lower() not in _OFF for name in _STARTS_NO_RUN):
        return
    if mark_outputs(flags.get("--metrics-file"), flags.get("--tensorboard-dir")):
        with suppress(OSError, ValueError, AttributeError):
            log = os.fstat(sys.stdout.fileno())
            if stat.S_ISREG(log.st_mode) and log.st_size:
                os.write(sys.stdout.fileno(), f"megatron_lite {__version__}\n".encode())


def mark_outputs(metrics: str | None, tensorboard_dir: str | None) -> bool:
    """Mark those that hold something, on rank 0. Returns whether this is that rank.

    It never raises: a path that cannot be written is refused when the run opens it.
    """
    with suppress(Error):
        if read_launch().rank:
            return False
    with suppress(Error, OSError, ValueError, RuntimeError):
        if metrics:
            metrics_file.mark_start(Path(metrics).expanduser())
    with suppress(OSError, ValueError, RuntimeError):
        folder = Path(tensorboard_dir or "").expanduser()
        if tensorboard_dir and any(folder.glob("*.tfevents.*")):
            (folder / START_MARK).touch()
    return True


def _peek_at_flags(argv: Sequence[str]) -> dict[str, str]:
    """The first value of each flag, from a command line and a --config that need not be valid."""
    flags = {}
    for word, following in pairwise([*argv, "--"]):
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            flags[name.replace("_", "-")] = value if equals else following
    with suppress(Error, KeyError, ValueError, RuntimeError):
        path = str(Path(flags["--config"]).expanduser())
        lines = read_text("--config", path, _MAX_CONFIG_BYTES).splitlines()
        text = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
        for key, *values in _YAML_ENTRY.findall(text):
            name = "--" + key.lstrip("-").replace("_", "-").lower()
            flags.setdefault(name, "".join(values).strip())
    return flags
