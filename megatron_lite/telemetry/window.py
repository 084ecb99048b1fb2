"""The log window, and the rates computed from it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from megatron_lite.state import Step, TokenCounts

TERA = 1e12
RECENT_STEPS = 20  # how many of a window's last steps the straggler detector examines
_MIN_SECONDS = 1e-6  # anything shorter is rounding error on a clock that did not advance


def rate(amount: float | None, seconds: float | None) -> float | None:
    """`amount` per second, or None where that cannot be known. Never 0, NaN or infinite."""
    if amount is None or seconds is None or not seconds >= _MIN_SECONDS:
        return None
    value = amount / seconds
    return value if 0 < value < math.inf else None


@dataclass(frozen=True)
class LogWindow:
    """Work and time since the last log event. They are one value, so that both reset together."""

    steps: int = 0
    seconds: float = 0.0  # without evaluation and saves
    work: TokenCounts = field(default_factory=TokenCounts)
    flops: float = 0.0  # of the whole job
    own_flops: float = 0.0  # of this rank
    loss_sum: float = 0.0
    loss_count: int = 0
    metric_sums: Mapping[str, float] = field(default_factory=dict)  # over the same steps
    hook_sums: Mapping[str, tuple[float, int]] = field(default_factory=dict)  # with their counts
    skipped: int = 0
    nan_steps: int = 0  # skipped steps whose loss was NaN or infinite
    recent: tuple[tuple[Step, float], ...] = ()  # the latest steps, each with its seconds

    def add(self, step: Step, seconds: float) -> LogWindow:
        loss = step.loss if step.updated else None
        overflowed = not step.updated and step.loss is not None and not math.isfinite(step.loss)
        hook_sums = dict(self.hook_sums)
        for name, value in step.hook_metrics.items():
            total, count = hook_sums.get(name, (0.0, 0))
            hook_sums[name] = total + value, count + 1
        return LogWindow(
            steps=self.steps + 1,
            seconds=self.seconds + seconds,
            work=self.work + step.work,
            flops=self.flops + step.flops,
            own_flops=self.own_flops + step.own_flops,
            loss_sum=self.loss_sum + (loss or 0.0),
            loss_count=self.loss_count + (loss is not None),
            metric_sums={
                name: self.metric_sums.get(name, 0.0) + (value if step.updated else 0.0)
                for name, value in step.metrics.items()
            },
            hook_sums=hook_sums,
            skipped=self.skipped + (not step.updated),
            nan_steps=self.nan_steps + overflowed,
            recent=(*self.recent, (step, seconds))[-RECENT_STEPS:],
        )

    @property
    def loss(self) -> float | None:
        """The mean over the steps that made an update."""
        return self.loss_sum / self.loss_count if self.loss_count else None

    @property
    def metrics(self) -> dict[str, float | None]:
        """The objective's and the routers' metrics, averaged as the loss is."""
        count = self.loss_count
        return {name: total / count if count else None for name, total in self.metric_sums.items()}

    @property
    def hook_metrics(self) -> dict[str, float]:
        """Each one's mean over the steps at which a hook logged it."""
        return {name: total / count for name, (total, count) in self.hook_sums.items()}

    @property
    def tokens_per_s(self) -> float | None:
        return rate(self.work.tokens, self.seconds)

    def tflops_per_gpu(self, world_size: int) -> float | None:
        return rate(self.flops / TERA / world_size, self.seconds)
