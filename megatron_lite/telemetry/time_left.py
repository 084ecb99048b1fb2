"""The `progress:` line of a redirected log: tokens per second, and the time left."""

from collections import deque
from collections.abc import Callable, Sized
from typing import NamedTuple

from megatron_lite.clock import Stopwatch
from megatron_lite.config import Config
from megatron_lite.schedules.batch_size import samples_after, size_changes
from megatron_lite.state import Progress, Step, is_due
from megatron_lite.telemetry.window import LogWindow

_PACE_STEPS = 50  # the pace is that of the fewest recent windows that hold this many steps


class _Span(NamedTuple):
    steps: int
    samples: int
    seconds: float


class TimeLeft:
    """Estimates the time left from what this job has timed, so a resume needs no stored state.

    Steps are priced by the sample, which stays true while the batch size grows. Each evaluation
    and save that is still to come is priced at the mean of those so far.
    """

    def __init__(
        self,
        config: Config,
        start: Progress,
        stopwatch: Stopwatch,
        time_to_limit: Callable[[], float],
        validation_sets: Sized,
    ) -> None:
        self._config, self._start = config, start
        self._stopwatch, self._time_to_limit = stopwatch, time_to_limit
        self._last = config.training.train_iters or 0
        self._spans: deque[_Span] = deque()
        evaluation = config.evaluation
        self._evaluates = bool((evaluation.enabled and validation_sets) or evaluation.prompts)
        self._evaluates_first = start.validation_due or (
            evaluation.at_start and not start.iteration
        )
        changes = size_changes(
            config.training, self._last - start.iteration, start.consumed_samples
        )
        self._size_changes = [start.iteration + steps for steps in changes]

    def line(self, step: Step, window: LogWindow) -> str:
        """Call at each log event. The line has none of the words that Megatron's parsers match."""
        now = step.iteration
        self._add_window(now, window)
        seconds, untimed = self._estimate(now, self._last)
        line = f"progress: step {now:,} of {self._last:,}, "
        if rate := window.tokens_per_s:
            line += f"{rate:,.{0 if rate >= 10 else 2}f} tokens/s, "
        if self._config.evaluation.early_stopping_patience:
            line += "at most "
        line += f"{format_duration(seconds)} left"
        if untimed:
            line += f" without {' and '.join(untimed)}"
        goes_on = now < self._last and not step.stop_reason
        return line + (self._describe_exit(now, seconds) if goes_on else "")

    def _add_window(self, now: int, window: LogWindow) -> None:
        """Keep the recent windows, less the job's first step, which compiles and fills caches."""
        steps, seconds = window.steps, window.seconds
        done_before = now - steps - self._start.iteration
        if done_before == 0 and steps > 1:
            times = [time for _, time in window.recent[1:]]
            steps, seconds = len(times), sum(times)
        elif done_before == 1:
            self._spans.clear()
        self._spans.append(_Span(steps, self._samples(now - steps, now), seconds))
        while sum(span.steps for span in self._spans) - self._spans[0].steps >= _PACE_STEPS:
            self._spans.popleft()

    def _estimate(self, now: int, end: int) -> tuple[float, list[str]]:
        """The seconds until step `end` is trained, scored and saved, and what is not yet timed."""
        pace = sum(s.seconds for s in self._spans) / sum(s.samples for s in self._spans)
        seconds, untimed = pace * self._samples(now, end), []
        # A log event comes before its own step's evaluation and save.
        past, ahead = range(self._start.iteration + 1, now), range(now, end)
        scores_end = end == self._last or is_due(end, self._config.evaluation.interval)
        for phase, name, count, at_start, at_end in (
            ("eval", "evaluation", self._evaluations, self._evaluates_first, scores_end),
            ("checkpoint", "saving", self._saves, False, True),
        ):
            if done := count(past) + at_start:
                seconds += (count(ahead) + at_end) * self._stopwatch.totals[phase] / done
            elif count(ahead):
                untimed.append(name)
        return seconds, untimed

    def _samples(self, after: int, until: int) -> int:
        """The samples of the steps that follow iteration `after`, up to iteration `until`."""
        training, start = self._config.training, self._start
        consumed = samples_after(training, after - start.iteration, start.consumed_samples)
        return samples_after(training, until - after, consumed) - consumed

    def _evaluations(self, steps: range) -> int:
        return _multiples(self._config.evaluation.interval, steps) if self._evaluates else 0

    def _saves(self, steps: range) -> int:
        """There is one at each interval, and one wherever the batch size changes."""
        if not self._config.checkpoint.save:
            return 0
        interval = self._config.checkpoint.save_interval
        others = sum(at in steps and not is_due(at, interval) for at in self._size_changes)
        return _multiples(interval, steps) + others

    def _describe_exit(self, now: int, seconds_left: float) -> str:
        """Name the limit that will stop this job before the run is over, if there is one."""
        exits = [(self._time_to_limit(), "--exit-duration-in-mins")]
        if interval := self._config.cluster.exit_interval:
            end = (now // interval + 1) * interval
            if end < self._last:
                exits.append((self._estimate(now, end)[0], "--exit-interval"))
        seconds, flag = min(exits)
        if seconds >= seconds_left:
            return ""
        return f"; {flag} stops this job in {format_duration(max(seconds, 0))}"


def _multiples(interval: int | None, steps: range) -> int:
    if not (interval and steps):
        return 0
    return steps[-1] // interval - (steps[0] - 1) // interval


def format_duration(seconds: float) -> str:
    """The two largest units: `45s`, `3m 20s`, `2h 05m`, `12d 04h`."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02d}h"
    if hours:
        return f"{hours}h {minutes:02d}m"
    return f"{minutes}m {whole_seconds:02d}s" if minutes else f"{whole_seconds}s"
