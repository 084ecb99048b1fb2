"""`--profile`: profile a range of steps with Nsight Systems or with torch's profiler."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from megatron_lite.config import Config
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.telemetry.streams import warn


class Profiler:
    """Covers the iterations after `--profile-step-start`, up to `--profile-step-end`."""

    def __init__(self, config: Config, parallel: ParallelContext) -> None:
        logging = config.logging
        chosen = not logging.profile_ranks or parallel.rank in logging.profile_ranks
        self._steps = range(logging.profile_step_start, logging.profile_step_end)
        self._waiting_to_start = logging.profile and chosen
        self._nsight = parallel.device.type == "cuda" and not logging.use_pytorch_profiler
        folder = Path(logging.tensorboard_dir or ".") / "torch_profile"
        self._trace = folder / f"rank-{parallel.rank}.json"
        self._running = ExitStack()

    def before_step(self, done: int) -> None:
        if self._waiting_to_start and done in self._steps:
            self._waiting_to_start = False
            with self._warning_on_error():
                self._running.enter_context(_nsight() if self._nsight else _trace(self._trace))

    def after_step(self, iteration: int) -> None:
        if iteration == self._steps.stop:
            self.close()

    def close(self) -> None:
        with self._warning_on_error():
            self._running.close()

    @contextmanager
    def _warning_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            where = "" if self._nsight else f" {self._trace}"
            reason = getattr(error, "strerror", None) or error
            warn(f"--profile cannot write its trace{where}: {reason}. The run goes on without it.")


@contextmanager
def _nsight() -> Iterator[None]:
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx(record_shapes=True):
        yield


@contextmanager
def _trace(path: Path) -> Iterator[None]:
    # Check the path first: when torch cannot write a trace, it only logs a message.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    profile.export_chrome_trace(str(path))
    if not path.stat().st_size:
        raise OSError("torch wrote nothing")
