"""The reader of `--metrics-file`."""

from __future__ import annotations

import json
import math
from array import array
from collections.abc import Iterable
from typing import Any

from megatron_lite.analysis.history import (
    Finding,
    History,
    RankReport,
    Series,
    count,
    number,
)
from megatron_lite.errors import DataError

Record = dict[str, Any]

_SUMMARY_PARTS = ("wall_s", "startup_s", "train_s", "eval_s", "checkpoint_s")


def read_metrics(source: str, lines: Iterable[str]) -> History:
    reader = _Reader(History(source))
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            reader.add(_parse(line))
        except ValueError as error:
            if not line.endswith("\n") and not line.rstrip().endswith("}"):
                break  # the job is still writing this record, or was killed while it did
            raise DataError(f"{source}:{line_number}: {error}; mend or remove the line.") from error
    return reader.history


def _parse(line: str) -> Record:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("this is not JSON") from None
    if not isinstance(record, dict) or "event" not in record:
        raise ValueError('this is not a record with an "event"')
    return record


class _Reader:
    def __init__(self, history: History) -> None:
        self.history = history
        self._consumed_samples = math.nan
        self._batch_size = math.nan

    def add(self, record: Record) -> None:
        match record["event"]:
            case "train":
                self._train(record)
            case "eval":
                self._evaluation(record)
            case "straggler":
                self._straggler(record)
            case "summary":
                self._summary(record)

    def _train(self, record: Record) -> None:
        history, end = self.history, _whole(record, "iteration")
        previous = history.loss.last_iteration
        steps = count(record.get("steps")) or (end - previous if end > previous else 1)
        for series, key in (
            (history.loss, "loss"),
            (history.tflops, "tflops_per_gpu"),
            (history.tokens_per_s, "tokens_per_s"),
            (history.mfu, "mfu"),
            (history.grad_norm, "grad_norm"),
        ):
            if key in record:
                series.add(end - steps, end, number(record[key]))
        if "seconds" in record:
            history.step_seconds.add(end - steps, end, number(record["seconds"]) / steps)

        consumed = number(record.get("consumed_samples"))
        batch_size = (consumed - self._consumed_samples) / steps
        if history.status or end <= previous or abs(batch_size - self._batch_size) > 0:
            history.breaks.add(end)
        self._consumed_samples, self._batch_size, history.status = consumed, batch_size, None

    def _evaluation(self, record: Record) -> None:
        split, dataset = str(record.get("split", "valid")), record.get("dataset")
        name = split if dataset in (None, "", split) else f"{split}: {dataset}"
        iteration = _whole(record, "iteration")
        series = self.history.evaluations.setdefault(name, Series())
        series.add(iteration, iteration, number(record.get("loss")))

    def _straggler(self, record: Record) -> None:
        iteration, rows = _whole(record, "iteration"), _objects(record, "ranks")
        ranks = array("q", (_whole(row, "rank") for row in rows))
        flops, compute_s, wait_s, data_s, etpt = (
            array("d", (number(row.get(key)) for row in rows))
            for key in ("flops", "compute_s", "wait_s", "data_s", "etpt")
        )
        findings = tuple(map(_finding, _objects(record, "findings")))
        history = self.history
        report = RankReport(ranks, flops, compute_s, wait_s, data_s, findings)
        history.rank_reports.put(iteration, report)
        history.hosts.update(zip(ranks, (str(row.get("host", "")) for row in rows), strict=True))
        fastest = max(filter(math.isfinite, etpt), default=math.nan)
        history.etpt.add(iteration - 1, iteration, fastest)

    def _summary(self, record: Record) -> None:
        self.history.status = str(record.get("status", "finished"))
        for part in _SUMMARY_PARTS:
            if 0 <= (seconds := number(record.get(part))) < math.inf:
                self.history.seconds[part] = self.history.seconds.get(part, 0.0) + seconds


def _finding(row: Record) -> Finding:
    listed = row.get("ranks")
    ranks = [count(rank) for rank in listed] if isinstance(listed, list) else []
    return Finding(
        cause=str(row.get("cause", "")),
        ranks=tuple(rank for rank in ranks if rank is not None),
        lost_fraction=number(row.get("lost_fraction")),
        evidence=str(row.get("evidence", "")),
        advice=str(row.get("advice", "")),
    )


def _whole(record: Record, key: str) -> int:
    value = count(record.get(key))
    if value is None:
        raise ValueError(f'"{key}" is not a whole number')
    return value


def _objects(record: Record, key: str) -> list[Record]:
    rows = record.get(key, [])
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ValueError(f'"{key}" is not a list of objects')
    return rows
