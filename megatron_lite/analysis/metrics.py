"""Reads a `--metrics-file`."""

import json
import math
from array import array
from collections.abc import Iterable
from itertools import chain

from megatron_lite.analysis.history import (
    REWARDS,
    ByIteration,
    ExpertTokens,
    History,
    Series,
    StragglerReport,
    as_count,
    as_float,
)
from megatron_lite.errors import DataError
from megatron_lite.telemetry.findings import StragglerFinding
from megatron_lite.telemetry.lines import PHASES
from megatron_lite.telemetry.metrics_file import MetricsRecord

_OTHER_EVENTS = ("metrics", "plan", "sample")  # of --dry-run and --show-batch; they measure no run
_MAX_OTHER_METRICS = 24  # keys of `train` records that get a curve without being known here
# Keys of a `train` record, with the series of `History` that each fills.
_AS_LOGGED = {
    "loss": "loss",
    "tflops_per_gpu": "tflops",
    "tokens_per_s": "tokens_per_s",
    "mfu": "mfu",
    "grad_norm": "grad_norm",
    "lr": "lr",
    "consumed_samples": "consumed_samples",
    "max_expert_load": "max_expert_load",
    "dropped_token_fraction": "dropped_token_fraction",
}
_PER_STEP = {
    "seconds": "step_seconds",
    "flops": "flops",
    "vocab_row_flops": "vocab_row_flops",
    "tokens": "tokens",
    "loss_tokens": "loss_tokens",
}
_COUNTERS = ("iteration", "steps", "skipped_steps", "nan_steps", "world_size", "epoch")
_KNOWN_KEYS = {*_AS_LOGGED, *_PER_STEP, *_COUNTERS, *REWARDS}


def read_metrics(source: str, lines: Iterable[str]) -> History:
    reader, unknown, first_unknown = _MetricsReader(History(source)), 0, ""
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            if not reader.add(record := _parse_record(line)):
                unknown += 1
                first_unknown = first_unknown or (
                    f"{source}:{line_number}: the event {json.dumps(record['event']):.40}"
                )
        except ValueError as error:
            if not line.endswith("\n") and not line.rstrip().endswith("}"):
                break  # the job is still writing this record, or was killed while it did
            raise DataError(f"{source}:{line_number}: {error}; fix or remove the line.") from error
    if unknown:
        more = f", as are {unknown - 1:,} more with unknown events" * (unknown > 1)
        reader.history.notes.append(
            f"{first_unknown} is not known, so this record is left out{more}."
        )
    return reader.history


def _parse_record(line: str) -> MetricsRecord:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("this is not JSON") from None
    if not isinstance(record, dict) or "event" not in record:
        raise ValueError('this is not a record with an "event"')
    return record


class _MetricsReader:
    def __init__(self, history: History) -> None:
        self.history = history
        self._consumed_samples = math.nan
        self._batch_size = math.nan

    def add(self, record: MetricsRecord) -> bool:
        """False if the record's event is not known."""
        match record["event"]:
            case "start":
                self.history.is_stale = True
            case "train":
                self._train(record)
            case "eval":
                self._evaluation(record)
            case "routing":
                self.history.expert_tokens.put(
                    _required_int(record, "iteration"), _parse_expert_tokens(record)
                )
            case "straggler":
                self._straggler(record)
            case "generation":
                self._generation(record)
            case "summary":
                self._summary(record)
            case other:
                return other in _OTHER_EVENTS
        return True

    def _train(self, record: MetricsRecord) -> None:
        history, end = self.history, _required_int(record, "iteration")
        previous = history.loss.last_iteration
        steps = as_count(record.get("steps")) or (end - previous if end > previous else 1)
        start = end - steps
        if history.is_stale or end <= previous:
            history.rewind(start)
        history.is_stale = False
        # MetricLogger knows no targets, and its FLOPs are whatever its user counted.
        history.written_by = "MetricLogger" if _is_from_metric_logger(record) else "trainer"
        history.world_size = as_count(record.get("world_size"))
        for key, value in record.items():
            if key in _AS_LOGGED:
                getattr(history, _AS_LOGGED[key]).add(start, end, as_float(value))
            elif key in _PER_STEP:
                getattr(history, _PER_STEP[key]).add(start, end, as_float(value) / steps)
            elif key not in _KNOWN_KEYS and type(value) in (int, float):
                self._other_metric(key, start, end, as_float(value))
        history.nan_steps.add(start, end, _nan_steps(record, steps))
        history.add_rewards("train", start, end, record)

        consumed = as_float(record.get("consumed_samples"))
        batch_size = (consumed - self._consumed_samples) / steps
        if history.status or end <= previous or abs(batch_size - self._batch_size) > 0:
            history.breaks.add(end)
        self._consumed_samples, self._batch_size, history.status = consumed, batch_size, None

    def _other_metric(self, key: str, start: int, end: int, value: float) -> None:
        others = self.history.other_metrics
        if key in others or len(others) < _MAX_OTHER_METRICS:
            others.setdefault(key, Series()).add(start, end, value)
        else:
            self.history.has_more_metrics = True

    def _evaluation(self, record: MetricsRecord) -> None:
        split, dataset = str(record.get("split", "valid")), record.get("dataset")
        name = split if dataset in (None, "", split) else f"{split}: {dataset}"
        iteration = _required_int(record, "iteration")
        has_no_loss = record.get("loss") is None and _is_from_metric_logger(record)
        if name in self.history.evaluations or not has_no_loss:
            self.history.add_evaluation(name, iteration, as_float(record.get("loss")))
        self.history.add_rewards(name, iteration, iteration, record)

    def _straggler(self, record: MetricsRecord) -> None:
        iteration, rows = _required_int(record, "iteration"), _object_list(record, "ranks")
        ranks = array("q", (_required_int(row, "rank") for row in rows))
        flops, compute_s, wait_s, data_s, etpt = (
            array("d", (as_float(row.get(key)) for row in rows))
            for key in ("flops", "compute_s", "wait_s", "data_s", "etpt")
        )
        findings = tuple(map(_parse_finding, _object_list(record, "findings")))
        stages = None
        if all("stage" in row for row in rows):
            stages = array("q", (_required_int(row, "stage") for row in rows))
        history = self.history
        report = StragglerReport(ranks, stages, flops, compute_s, wait_s, data_s, findings)
        history.straggler_reports.put(iteration, report)
        history.hosts.update(zip(ranks, (str(row.get("host", "")) for row in rows), strict=True))
        fastest = max(filter(math.isfinite, etpt), default=math.nan)
        history.etpt.add(iteration - 1, iteration, fastest)

    def _generation(self, record: MetricsRecord) -> None:
        prompt, text = record.get("prompt"), record.get("text")
        if not (isinstance(prompt, str) and isinstance(text, str)):
            raise ValueError('"prompt" and "text" are not both strings')
        texts = self.history.generations.setdefault(prompt, ByIteration())
        texts.put(_required_int(record, "iteration"), text)

    def _summary(self, record: MetricsRecord) -> None:
        self.history.status = str(record.get("status", "finished"))
        # A finished run that is started again has no step to log.
        self.history.is_stale &= self.history.status != "finished"
        peak = as_float(record.get("peak_memory_bytes"))
        self.history.add_peak_memory(self.history.loss.last_iteration, peak)
        for part in (f"{name}_s" for name in ("wall", *PHASES)):
            if 0 <= (seconds := as_float(record.get(part))) < math.inf:
                self.history.seconds[part] = self.history.seconds.get(part, 0.0) + seconds


def _is_from_metric_logger(record: MetricsRecord) -> bool:
    return record.get("loss_tokens", 0) is None


def _nan_steps(record: MetricsRecord, steps: int) -> float:
    """How many of a window's losses were NaN or infinite. NaN if an older record does not say."""
    loss, counted = record.get("loss"), as_float(record.get("nan_steps"))
    if math.isfinite(as_float(loss)):
        return counted
    # A window has a null loss if it made no update. Any other loss that is no number was a NaN.
    return counted if loss is None and record.get("skipped_steps", steps) == steps else steps


def _parse_finding(row: MetricsRecord) -> StragglerFinding:
    listed = row.get("ranks")
    ranks = [as_count(rank) for rank in listed] if isinstance(listed, list) else []
    return StragglerFinding(
        cause=str(row.get("cause", "")),
        ranks=tuple(rank for rank in ranks if rank is not None),
        lost_fraction=as_float(row.get("lost_fraction")),
        evidence=str(row.get("evidence", "")),
        advice=str(row.get("advice", "")),
    )


def _parse_expert_tokens(record: MetricsRecord) -> ExpertTokens:
    layers, rows = _counts(record.get("layers"), "layers"), record.get("expert_tokens")
    table = [_counts(row, "expert_tokens") for row in rows] if isinstance(rows, list) else []
    if len(table) != len(layers) or len(set(map(len, table))) > 1:
        raise ValueError('"expert_tokens" does not have equally long rows, one for each layer')
    return ExpertTokens(layers, array("d", chain.from_iterable(table)))


def _counts(values: object, key: str) -> list[int]:
    counts = [as_count(value) for value in values] if isinstance(values, list) else []
    if not counts or None in counts:
        raise ValueError(f'"{key}" does not hold a list of whole numbers')
    return [count or 0 for count in counts]


def _required_int(record: MetricsRecord, key: str) -> int:
    value = as_count(record.get(key))
    if value is None:
        raise ValueError(f'"{key}" is not a whole number')
    return value


def _object_list(record: MetricsRecord, key: str) -> list[MetricsRecord]:
    rows = record.get(key, [])
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ValueError(f'"{key}" is not a list of objects')
    return rows
