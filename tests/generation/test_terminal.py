"""`tools/generate.py` in a fresh interpreter: chats on a pseudo-terminal, and a closed pipe."""

import os
import pty
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.generation.support import SHOWN_REPLY, write_scripted_model
from tests.integration.launchers import ENVIRON, torchrun
from tests.support import ROOT, words

pytestmark = pytest.mark.slow

SCRIPT = str(ROOT / "tools" / "generate.py")
CTRL_D = "\x04"
ENDLESS = "--max-new-tokens 1000000 --distributed-backend gloo"


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self.descriptor, self.screen, self.seen = process, descriptor, b"", 0

    def type(self, text):
        os.write(self.descriptor, text.encode())

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def await_reader(self):
        """Wait until rank 0 sleeps at the prompt: readline misses a signal from just before."""
        launcher = psutil.Process(self.process.pid)
        ranks = (each for each in launcher.children() if each.environ().get("RANK") == "0")
        reader = next(ranks, launcher)
        while reader.status() != psutil.STATUS_SLEEPING:
            time.sleep(0.01)

    def expect(self, text):
        while (found := self.screen.find(text.encode(), self.seen)) < 0:
            assert self._read(), f"{text!r} never came: {self.screen.decode()[-3000:]}"
        self.seen = found + len(text.encode())

    def exit_code(self):
        while self._read():
            pass
        return self.process.wait(10)

    def _read(self):
        with suppress(OSError):  # Linux's way to say that the other end has closed
            if select.select([self.descriptor], [], [], 180)[0]:
                self.screen += (chunk := os.read(self.descriptor, 4096))
                return bool(chunk)
        return False


@contextmanager
def chat(launcher, *flags):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command, environ = [*launcher, *words("--chat", ENDLESS, *flags)], ENVIRON | {"TERM": "dumb"}
    process = subprocess.Popen(command, env=environ, start_new_session=True, **streams)
    os.close(theirs)
    try:
        yield Terminal(process, ours)
    finally:
        process.terminate()  # which torchrun passes on to its ranks
        process.wait()
        os.close(ours)


@pytest.fixture(scope="module")
def endless(chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("endless")
    return write_scripted_model(chat_model, folder, ["\nZYZ"], max_position_embeddings=10**6)


def test_ctrl_c_cuts_a_reply_short_and_at_the_prompt_ends_the_chat(endless):
    with chat([sys.executable, SCRIPT], "--load", endless) as terminal:
        for _ in range(2):
            terminal.expect("\n> ")
            terminal.type("hello\n")
            terminal.expect("ZYZY")
            terminal.press_ctrl_c()
            terminal.expect("[interrupted]")
        terminal.expect("\n> ")
        terminal.await_reader()
        terminal.press_ctrl_c()
        assert terminal.exit_code() == 0
    assert b"Traceback" not in terminal.screen


def test_under_torchrun_a_slow_typist_is_no_hang_and_ctrl_d_ends_every_rank(scripted):
    flags = "--pipeline-model-parallel-size 2 --hang-timeout-seconds 4"
    with chat(torchrun(SCRIPT), "--load", scripted, flags) as terminal:
        terminal.expect("\n> ")
        time.sleep(8)
        terminal.type("hello\n")
        terminal.expect(f"{SHOWN_REPLY}\r\n> ")
        terminal.type(CTRL_D)
        assert terminal.exit_code() == 0
    assert terminal.screen.count(SHOWN_REPLY.encode()) == 1


@pytest.mark.parametrize("typed", ["", "hello\n"], ids=["at the prompt", "in a reply"])
def test_under_torchrun_ctrl_c_ends_every_rank_at_once(endless, typed):
    with chat(torchrun(SCRIPT), "--load", endless, "--tensor-model-parallel-size 2") as terminal:
        terminal.expect("\n> ")
        terminal.type(typed)
        terminal.expect("ZYZY") if typed else terminal.await_reader()
        terminal.press_ctrl_c()
        terminal.exit_code()
    assert b"forcefully exiting" not in terminal.screen  # torchrun's words, after 30 seconds
    assert b"error: " not in terminal.screen and b"megatron_lite/" not in terminal.screen


def test_a_closed_pipe_ends_the_command(endless):
    command = [sys.executable, SCRIPT, *words("--load", endless, "--prompt Z", ENDLESS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(4) == b"ZYZY"
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == 130
