"""Runs a Jinja chat template as transformers does, in a child process with limited time and memory.

Jinja's sandbox keeps a template from Python's internals, but not from an endless loop or from
`"x" * 10**12`, which is one call into C that no thread can interrupt. So each process that renders
has one child, which imports only Jinja, and which the kernel stops at the limits.
"""

import atexit
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megatron_lite.errors import ConfigError, Error

# The limits of one rendering. Each grows with the row, so that no long row meets it.
_CPU_SECONDS, _SECONDS_PER_MESSAGE, _SECONDS_PER_BYTE = 2.0, 0.02, 1e-6
_MEMORY, _MEMORY_PER_BYTE = 2**29, 128
_CHARACTERS, _CHARACTERS_PER_BYTE = 2**20, 16

# A row must give the same tokens on any day. Llama 3 prints this date when it is given none.
_TODAY = datetime(2024, 7, 26, tzinfo=UTC)

_ENCODER = json.JSONEncoder(default=str)


class TemplateFailure(Exception):
    """The template raised an error, as it may on a conversation that it does not support."""


class RunawayTemplate(ConfigError):
    """The template went past a limit. That is no fault of a row, and is never skipped."""


def render_template(template: str, *variables: dict[str, Any]) -> list[str]:
    """Render once with each set of JSON values, which includes `messages`, in one round trip.

    Any thread or process may call this.
    """
    request = _ENCODER.encode([template, variables]).encode() + b"\n"
    match _renderer(os.getpid()).ask(request):
        case ["text", *texts]:
            return texts
        case ["error", message]:
            raise TemplateFailure(message)
        case [_, problem]:
            pass
    raise RunawayTemplate(
        f"the chat template {problem}; give --chat-template FILE with a template that does not."
    )


class _Renderer:
    """The parent's end of the child, which starts on first use and again after it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, request: bytes) -> list[str]:
        with self._lock:
            for _ in range(2):  # a signal that was meant for the job may have ended the child
                try:
                    reply = self._exchange(request)
                except BaseException:  # or the next request would get this one's reply
                    self._stop()
                    raise
                if reply.endswith(b"\n"):
                    return list(json.loads(reply.decode()))
                if (status := self._stop()) == -signal.SIGPROF:
                    return ["limit", "runs for seconds on one conversation, as in an endless loop"]
        raise Error(f"the process that renders the chat template died with status {status}.")

    def _exchange(self, request: bytes) -> bytes:
        self._child = child = self._child or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # only the parent should get the job's signals
        )
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(request)
            child.stdin.flush()
        return child.stdout.readline()

    def _stop(self) -> int | None:
        child, self._child = self._child, None
        if child is None:
            return None
        with suppress(BrokenPipeError), child:
            child.kill()
        return child.wait()


@cache
def _renderer(pid: int) -> _Renderer:
    """One for each process id, since a forked process must not share its parent's pipes."""
    return _Renderer()


class _GenerationTag(Extension):
    """`{% generation %}`, which marks targets for transformers, and here only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=16)
def _compile(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_TODAY.strftime)
    compiled = environment.from_string(template)
    compiled.globals = dict(compiled.globals)  # each rendering copies it, and a ChainMap is slow
    return compiled


def _answer(request: bytes) -> list[str]:
    """The texts after "text", or else the first failure."""
    with suppress(ValueError, OSError):  # the job's own limit is lower, or the system has none
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY + _MEMORY_PER_BYTE * len(request), hard))
    template, renderings = json.loads(request.decode())
    texts = []
    for variables in renderings:
        kind, text = _render(template, variables, len(request) // len(renderings))
        if kind != "text":
            return [kind, text]
        texts.append(text)
    return ["text", *texts]


def _render(template: str, variables: dict[str, Any], size: int) -> tuple[str, str]:
    messages, most = len(variables["messages"]), _CHARACTERS + _CHARACTERS_PER_BYTE * size
    # This timer counts CPU time, so a busy machine does not trip it. Its signal ends the process.
    seconds = _CPU_SECONDS + _SECONDS_PER_MESSAGE * messages + _SECONDS_PER_BYTE * size
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        pieces, length = [], 0
        for piece in _compile(template).generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > most:
                return "limit", f"builds a text of over {most:,} characters for one conversation"
        return "text", "".join(pieces)
    except MemoryError:
        return "limit", "builds a value too large for memory"
    except Exception as error:  # a template is a program, and can fail in any way
        return "error", f"{type(error).__name__}: {str(error)[:500]}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _child_main() -> None:
    """Answer requests until the pipe closes, which it does however the parent exits."""
    for number in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    # One write for each reply, also under PYTHONUNBUFFERED: every write wakes the parent.
    with os.fdopen(sys.stdout.fileno(), "wb") as replies:
        for request in sys.stdin.buffer:
            if request.endswith(b"\n"):
                replies.write(json.dumps(_answer(request)).encode() + b"\n")
                replies.flush()


if __name__ == "__main__":
    _child_main()
