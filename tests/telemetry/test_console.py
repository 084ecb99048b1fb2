"""The progress bar, in a whole job."""

import os
import pty
import re
import termios
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial

from megatron_lite import cli
from tests.support import TINY_JOB, launch


def on_a_terminal(argv, path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    if not os.fork():  # the screen, which keeps what it is shown until the job has gone
        os.close(terminal)
        with path.open("wb", buffering=0) as file, suppress(OSError):
            while text := os.read(screen, 65536):
                file.write(text)
        os._exit(0)
    with os.fdopen(terminal, "w") as stream, redirect_stdout(stream), redirect_stderr(stream):
        code = cli.main(argv)
    os.wait()
    return code


def test_the_progress_bar_is_shown_on_a_terminal_alone(tmp_path):
    launch(TINY_JOB, main=partial(on_a_terminal, path=tmp_path / "screen"))
    shown = (tmp_path / "screen").read_text()
    assert re.search(r"5/6 \[\d\d:\d\d<", shown) and shown.count("| lm loss: ") == 6
    assert not re.search(r"\d/6 \[", launch(TINY_JOB).output)
