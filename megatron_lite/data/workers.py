"""Tokenizing on several cores, with results in input order and memory that does not grow.

The workers are fresh interpreters. `multiprocessing` would either fork, and copy the locks of the
caller's threads in whatever state they are in, or run the caller's main script again in each.
"""

import itertools
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from megatron_lite.data.prefetch import Prefetcher
from megatron_lite.errors import Error

Item = TypeVar("Item")
Result = TypeVar("Result")

_BACKLOG = 3  # items that a worker may hold, so that it never waits for the next


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """`map` on processes that use one core each. `function` is sent to each of them once."""
    items = iter(items)
    first = list(itertools.islice(items, workers))
    pickled = pickle.dumps(function)
    with ExitStack() as stack:
        pipes = [stack.enter_context(_worker()) for _ in first]
        waiting: deque[Connection] = deque()
        try:
            for pipe in pipes:
                pipe.send_bytes(pickled)
            for pipe, item in zip(itertools.cycle(pipes), itertools.chain(first, items)):
                pipe.send(item)
                waiting.append(pipe)
                if len(waiting) == _BACKLOG * len(pipes):
                    yield _receive(waiting.popleft())
            while waiting:
                yield _receive(waiting.popleft())
        except (EOFError, ConnectionError):
            raise Error("a tokenizing worker died; if memory ran out, use fewer.") from None


def _receive(pipe: Connection) -> Any:
    result = pipe.recv()
    if isinstance(result, Error):
        raise result
    return result


@contextmanager
def _worker() -> Iterator[Connection]:
    ours, theirs = Pipe()
    settings = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # a signal to the job is for the parent to act on
        )
    try:
        yield ours
    finally:
        process.kill()
        process.wait()
        ours.close()


def _serve(pipe: Connection) -> None:
    """Work until the parent's end of the pipe closes, as it does however the parent ends."""
    # Read on a thread, or both sides could be stuck writing to a full pipe.
    messages = Prefetcher(iter(pipe.recv_bytes, None), depth=_BACKLOG + 1)
    with suppress(EOFError, ConnectionError):
        function = pickle.loads(next(messages))
        for message in messages:
            try:
                pipe.send(function(pickle.loads(message)))
            except Error as error:
                pipe.send(error)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
