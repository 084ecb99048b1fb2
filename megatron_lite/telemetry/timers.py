"""Megatron's timer blocks: the time of each part of a step, across the ranks."""

from collections.abc import Callable, Mapping

from megatron_lite.config import Config
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.telemetry.lines import timer_block
from megatron_lite.telemetry.log import RunLog
from megatron_lite.telemetry.recorder import SpanRecorder
from megatron_lite.telemetry.window import LogWindow

# The lowest --timing-log-level that shows each timer, in the order in which they are printed.
_LEVELS = {
    "forward-backward": 1,
    "forward-compute": 2,
    "backward-compute": 2,
    "batch-generator": 2,
    "forward-recv": 2,
    "backward-recv": 2,
    "layernorm-grads-all-reduce": 1,
    "embedding-grads-all-reduce": 1,
    "all-grads-sync": 1,
    "params-all-gather": 1,
    "optimizer-clip-main-grad": 1,
    "optimizer-count-zeros": 1,
    "optimizer-inner-step": 1,
    "optimizer-copy-main-to-model-params": 1,
    "optimizer": 1,
}


class Timers:
    """Gathers the recorder's totals from all ranks, and prints them as Megatron does."""

    def __init__(
        self, config: Config, parallel: ParallelContext, recorder: SpanRecorder, log: RunLog
    ) -> None:
        self._logging, self._parallel = config.logging, parallel
        self._recorder, self._log = recorder, log

    def report(self, iteration: int, window: LogWindow) -> None:
        """Print each timer's mean per step over the window."""
        level = self._logging.timing_log_level
        if not level:
            return
        totals = self._recorder.take_timers()
        shown = (name for name, lowest in _LEVELS.items() if lowest <= level)
        means = {name: totals.get(name, 0.0) / window.steps for name in shown}
        seconds = self._print(means, self._log.print_rank_0)
        if self._logging.log_timers_to_tensorboard:
            slowest = {f"{name}-time": max(times) or None for name, times in seconds.items()}
            self._log.write_scalars(slowest, iteration)

    def report_once(self, name: str, seconds: float) -> None:
        """Print the time of one evaluation or save, at any `--timing-log-level`."""
        self._print({name: seconds}, self._log.print_info)

    def _print(
        self, own: Mapping[str, float], say: Callable[[str], None]
    ) -> dict[str, tuple[float, ...]]:
        ranks = self._parallel.host.gather_object(tuple(own.values()))
        if ranks is None:
            return {}
        seconds = dict(zip(own, zip(*ranks, strict=True), strict=True))
        if block := timer_block(seconds, self._logging.timing_log_option):
            say(f"INFO:megatron.core.timers:{block}")
        return seconds
