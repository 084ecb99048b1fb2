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
_MAX_QUEUED_BYTES = 2**25  # over all workers, so that huge items do not add up in memory


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """Like `map`, on single-threaded processes. `function` is pickled to each of them once."""
    pickled = pickle.dumps(function)
    waiting: deque[tuple[Connection, int]] = deque()  # with the size of each one's item
    with ExitStack() as stack:
        try:
            messages = map(pickle.dumps, items)
            first = _read_ahead(messages, workers)
            # Few items need few workers. A large one may have more behind it.
            count = workers if sum(map(len, first)) > _MAX_QUEUED_BYTES else len(first)
            pipes = [stack.enter_context(_start_worker()) for _ in range(count)]
            for pipe in pipes:
                pipe.send_bytes(pickled)
            for pipe in itertools.cycle(pipes):
                if (message := first.popleft() if first else next(messages, None)) is None:
                    break
                pipe.send_bytes(message)
                waiting.append((pipe, len(message)))
                del message
                while (
                    len(waiting) == _BACKLOG * count
                    or sum(size for _, size in waiting) > _MAX_QUEUED_BYTES
                ):
                    yield _receive(waiting.popleft()[0])
            while waiting:
                yield _receive(waiting.popleft()[0])
        except (EOFError, ConnectionError):
            raise Error("a tokenizing worker died; if memory ran out, use fewer workers.") from None


def _read_ahead(messages: Iterator[bytes], count: int) -> deque[bytes]:
    first: deque[bytes] = deque()
    for message in itertools.islice(messages, count):
        first.append(message)
        if sum(map(len, first)) > _MAX_QUEUED_BYTES:
            break
    return first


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
        for item in map(pickle.loads, messages):
            try:
                pipe.send(function(item))
            except Error as error:
                pipe.send(error)


if __name__ == "__main__":
    _worker_main(Connection(int(sys.argv[1])))
