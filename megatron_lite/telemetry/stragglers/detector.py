"""Collects every rank's step times, and logs the straggler lines and findings."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
from numpy.typing import NDArray

from megatron_lite.config import Config
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.spec.stages import balancing_gain
from megatron_lite.state import Step
from megatron_lite.telemetry.device import Sensors, read_sensors
from megatron_lite.telemetry.findings import StragglerFinding
from megatron_lite.telemetry.lines import straggler_lines
from megatron_lite.telemetry.log import RunLog
from megatron_lite.telemetry.recorder import SpanRecorder, StepTimes
from megatron_lite.telemetry.stragglers.control_port import ControlPort
from megatron_lite.telemetry.stragglers.diagnosis import diagnose
from megatron_lite.telemetry.stragglers.experts import expert_work
from megatron_lite.telemetry.stragglers.timings import JobTimings, step_row
from megatron_lite.telemetry.window import RECENT_STEPS, TERA, LogWindow, rate

WARM_UP_STEPS = 3  # ignored after each start: allocation, compilation and cold caches


@dataclass(frozen=True)
class RankTimes:
    """One rank's times over a window: about 1 kB, however long the window is."""

    host: str
    stage: int  # of the pipeline
    flops: float
    compute_s: float
    wait_s: float
    data_s: float
    slowest_fetch_s: float
    sensors: Sensors
    recent: NDArray[np.float32]  # a row of `JobTimings` for each of the latest steps after warm-up

    @property
    def etpt(self) -> float | None:
        return rate(self.flops / TERA, self.compute_s)


class StragglerDetector:
    """`--log-straggler`: gathers the ranks' times on rank 0 at each log event."""

    def __init__(
        self, config: Config, parallel: ParallelContext, recorder: SpanRecorder, log: RunLog
    ) -> None:
        self._config, self._parallel, self._recorder, self._log = config, parallel, recorder, log
        self._steps_run = 0
        self._advised: set[str] = set()  # how to split the layers, which is printed once
        self._history: JobTimings | None = None
        self._control: ControlPort | None = None
        port = config.logging.straggler_ctrlr_port if config.logging.log_straggler else None
        self._has_control_port = port is not None
        if port is not None and parallel.rank == 0:
            self._control = ControlPort(port, recorder.detector_on)
            log.print_rank_0(f"straggler detector: control port 127.0.0.1:{self._control.port}")

    def report(self, iteration: int, window: LogWindow) -> None:
        """Report on the window that ends here. The caller must then begin a new one."""
        self._steps_run += window.steps
        if self._recorder.detector_on:
            own = self._own_report(window, self._recorder.take_steps())
            if reports := self._parallel.host.gather_object(own):
                self._publish(iteration, window, reports)
        if self._has_control_port:
            # Toggle only between windows, so that the detector never sees part of one.
            requested = self._control is not None and self._control.on
            on = self._parallel.host.broadcast_object(requested)
            if on != self._recorder.detector_on:
                self._recorder.detector_on, self._history = on, None
                self._log.print_rank_0(f"straggler detector: {'on' if on else 'off'}")

    def close(self) -> None:
        if self._control:
            self._control.close()

    def _own_report(self, window: LogWindow, steps: Sequence[StepTimes]) -> RankTimes:
        warm = min(len(steps), RECENT_STEPS, self._steps_run - WARM_UP_STEPS)
        rows = [self._row(*window.recent[i], steps[i]) for i in range(-warm, 0)]
        return RankTimes(
            host=socket.gethostname(),
            stage=self._parallel.pp.rank,
            flops=window.own_flops,
            compute_s=sum(step.compute for step in steps),
            wait_s=sum(sum(step.waits.values()) for step in steps),
            data_s=sum(step.data for step in steps),
            slowest_fetch_s=max(step.data for step in steps),
            sensors=read_sensors(self._parallel.device),
            recent=np.array(rows, dtype=np.float32),
        )

    def _row(self, step: Step, seconds: float, times: StepTimes) -> list[float]:
        ep_rank = self._parallel.ep.rank // self._config.layout.expert_tp
        return [
            *step_row(step.own_flops, seconds, times.compute, times.data, times.waits),
            *expert_work(self._config, self._parallel.pp.rank, ep_rank, step),
        ]

    def _publish(self, iteration: int, window: LogWindow, reports: Sequence[RankTimes]) -> None:
        etpt = [report.etpt for report in reports]
        readings = {
            ("Rtt", "ms"): [1000 * report.compute_s / window.steps for report in reports],
            ("Pwr", "W"): [report.sensors.milliwatts for report in reports],  # mW, as in Megatron
            ("Tmp", "C"): [report.sensors.celsius for report in reports],
            ("Utl", "%"): [report.sensors.utilization for report in reports],
            ("Clk", "MHz"): [report.sensors.megahertz for report in reports],
            ("DRtt", "ms"): [1000 * report.slowest_fetch_s for report in reports],
        }
        count = self._config.logging.straggler_minmax_count
        for line in straggler_lines(readings, etpt, count, datetime.now()):
            self._log.print_rank_0(line)
        self._log.check_against_peak("an Etpt", max(filter(None, etpt), default=None))
        findings = self._diagnose(reports)
        for finding in findings:
            shown = replace(finding, advice="") if finding.advice in self._advised else finding
            self._log.print_rank_0(shown.line.rstrip())
            if finding.cause == "stage_imbalance":
                self._advised.add(finding.advice)
        keys = ("host", "stage", "flops", "compute_s", "wait_s", "data_s", "etpt")
        rows = [
            {"rank": rank, **{key: getattr(report, key) for key in keys}}
            for rank, report in enumerate(reports)
        ]
        record = {"event": "straggler", "iteration": iteration, "ranks": rows}
        self._log.write_record(record | {"findings": [finding.record for finding in findings]})

    def _diagnose(self, reports: Sequence[RankTimes]) -> list[StragglerFinding]:
        if not len(reports[0].recent):
            return []
        latest = JobTimings.from_rows([report.recent for report in reports])
        joined = self._history.followed_by(latest) if self._history else latest
        self._history = joined[-2 * RECENT_STEPS :]
        layout = self._config.layout
        if balancing_gain(self._config) <= 0:  # then the flag must not be advised
            layout = replace(layout, balance_pipeline_stages=True)
        return diagnose(self._history, layout, [report.host for report in reports])
