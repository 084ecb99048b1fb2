"""An ordered `map` over worker processes, with bounded memory, for tokenizing on several cores.

The workers are fresh interpreters. `multiprocessing` would either fork, which copies locks that the
caller's threads may hold, or spawn, which runs the caller's main script again in each worker.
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

_BACKLOG = 3  # items queued for each worker, so that it is never idle


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """Like `map`, on single-threaded processes. `function` is pickled to each of them once."""
    items = iter(items)
    first = list(itertools.islice(items, workers))
    pickled = pickle.dumps(function)
    with ExitStack() as stack:
        pipes = [stack.enter_context(_start_worker()) for _ in first]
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
            raise Error("a tokenizing worker died; if memory ran out, use fewer workers.") from None


def _receive(pipe: Connection) -> Any:
    result = pipe.recv()
    if isinstance(result, Error):
        raise result
    return result


@contextmanager
def _start_worker() -> Iterator[Connection]:
    parent_end, child_end = Pipe()
    one_thread = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    with child_end:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(child_end.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[child_end.fileno()],
            env=os.environ | one_thread | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # only the parent should get the job's signals
        )
    try:
        yield parent_end
    finally:
        process.kill()
        process.wait()
        parent_end.close()


def _worker_main(pipe: Connection) -> None:
    """Process items until the pipe closes, which it does however the parent exits."""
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
    _worker_main(Connection(int(sys.argv[1])))
