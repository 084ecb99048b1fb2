"""Logs loss and throughput for the user's own training loop. Needs no torch."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_lite.arguments.environment import read_launch
from megatron_lite.clock import Clock
from megatron_lite.errors import ConfigError
from megatron_lite.hooks import TrainingHooks
from megatron_lite.telemetry.lines import format_rate
from megatron_lite.telemetry.metrics_file import append_record, mark_start, prepare_file
from megatron_lite.telemetry.streams import print_safely, warn
from megatron_lite.telemetry.window import TERA, rate


@dataclass
class _PendingSteps:
    """The steps since the last record. A step of unknown duration is left out of the rates."""

    last: int = 0
    count: int = 0
    losses: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)


class MetricLogger(TrainingHooks):
    """Prints a line, and appends a `train` record to `metrics_file`, every `log_interval` steps.

    `tokens_per_step` and `flops_per_step` are those of the whole job, and `peak_tflops` is that of
    one device. A rate whose inputs are not given is None. Only rank 0 prints and writes.
    A file that cannot be opened raises an error. One that fails later is dropped with a warning.
    """

    def __init__(
        self,
        metrics_file: str | Path | None = None,
        *,
        log_interval: int = 1,
        tokens_per_step: int | None = None,
        flops_per_step: float | None = None,
        peak_tflops: float | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        if log_interval < 1:
            raise ConfigError(f"MetricLogger's log_interval is {log_interval}; give 1 or more.")
        self.latest: dict[str, Any] | None = None  # the last `train` record, on every rank
        self._launch = read_launch()
        self._path = metrics_file if self._launch.rank == 0 else None
        self._interval, self._clock = log_interval, clock
        self._tokens, self._flops, self._peak = tokens_per_step, flops_per_step, peak_tflops
        self._steps = _PendingSteps()
        self._step_started: float | None = None
        self._evaluation_started: float | None = None
        self._is_open = False
        self._marked = False  # the file holds an earlier run's records, and no step of this one
        with suppress(ConfigError, OSError):
            self._marked = bool(self._path and mark_start(Path(self._path)))

    def on_train_start(self, step: int = 0) -> None:
        if self._path:
            if aside := prepare_file(self._path, step):
                print_safely(f"the records after step {step} were moved to {aside}")
            self._is_open = True
        self._step_started = self._clock()

    def on_train_step_end(self, step: int, loss: float | None, step_time: float = 0.0) -> None:
        """If `step_time` is not positive, use the time since the last call, minus evaluation."""
        value = _finite_float(loss)  # before the clock: reading a tensor waits for the device
        now, seconds = self._clock(), _valid_seconds(step_time)
        if seconds is None and self._step_started is not None:
            seconds = _valid_seconds(now - self._step_started)
        self._step_started, self._evaluation_started = now, None
        self._steps.last = int(step)
        self._steps.count += 1
        if value is not None:
            self._steps.losses.append(value)
        if seconds is not None:
            self._steps.times.append(seconds)
        if step % self._interval == 0:
            self._report()

    def on_evaluation_start(self, step: int) -> None:
        self._evaluation_started = self._clock()

    def on_evaluation_end(self, step: int, results: Sequence[Mapping[str, Any]] = ()) -> None:
        """Without `on_evaluation_start`, all time since the last step counts as evaluation."""
        now = self._clock()
        if self._step_started is None or self._evaluation_started is None:
            self._step_started = now
        else:
            self._step_started += now - self._evaluation_started
        self._evaluation_started = None
        if self._path:
            unknown = dict.fromkeys(("loss", "samples", "loss_tokens", "seconds"))
            for result in results:
                record = {"event": "eval", "iteration": int(step), "split": "valid"}
                record |= {"dataset": "valid", **unknown, **result}
                self._write(record | {"loss": _finite_float(record["loss"])})

    def on_train_end(self, step: int, status: str = "finished") -> None:
        if self._steps.count:
            self._report()
        elif self._marked:  # it had no step left to take, so the earlier records stand
            self._write({"event": "summary", "status": status})

    def _write(self, record: Mapping[str, Any]) -> None:
        if not self._path:
            return
        try:
            append_record(self._path, record)
        except ConfigError as error:
            if not self._is_open:
                raise
            reason = getattr(error.__cause__, "strerror", None) or error.__cause__
            warn(f"{self._path} cannot be written: {reason}. The run goes on without it.")
            self._path = None
        self._is_open = True

    def _report(self) -> None:
        steps, self._steps = self._steps, _PendingSteps()
        step_time = sum(steps.times) / len(steps.times) if steps.times else None
        flops_per_gpu = self._flops and self._flops / TERA / self._launch.world_size
        tflops = rate(flops_per_gpu, step_time)
        self.latest = {
            "event": "train",
            "iteration": steps.last,
            "loss": sum(steps.losses) / len(steps.losses) if steps.losses else None,
            **dict.fromkeys(("grad_norm", "lr", "consumed_samples", "loss_tokens")),
            "steps": steps.count,
            "tokens": self._tokens and self._tokens * steps.count,
            "flops": self._flops and self._flops * steps.count,
            "seconds": step_time and step_time * steps.count,
            "tokens_per_s": rate(self._tokens, step_time),
            "tflops_per_gpu": tflops,
            "mfu": tflops / self._peak if tflops and self._peak else None,
            "world_size": self._launch.world_size,
            **dict.fromkeys(("skipped_steps", "nan_steps", "vocab_row_flops")),
        }
        self._write(self.latest)
        self._marked = False
        if self._launch.rank == 0:
            print_safely(_format_record(self.latest))


def _format_record(record: Mapping[str, Any]) -> str:
    fields = [f"step {record['iteration']}"]
    if record["loss"] is not None:
        fields.append(f"loss {record['loss']:.4f}")
    if record["seconds"] is not None:
        fields.append(f"{1000 * record['seconds'] / record['steps']:.1f} ms per step")
    for key, unit in (("tokens_per_s", "tokens/s"), ("tflops_per_gpu", "TFLOP/s per GPU")):
        if record[key] is not None:
            fields.append(f"{format_rate(record[key], 1)} {unit}")
    if mfu := record["mfu"]:
        fields.append(f"MFU {mfu:.1%}" + (" (accounting fault: above the peak)" if mfu > 1 else ""))
    return " | ".join(fields)


def _finite_float(value: Any) -> float | None:
    """A finite float from a number or a one-element tensor, and None from anything else."""
    try:
        number = float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _valid_seconds(value: Any) -> float | None:
    seconds = _finite_float(value)
    return seconds if rate(1, seconds) else None
