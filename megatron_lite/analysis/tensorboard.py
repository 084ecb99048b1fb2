"""Reads TensorBoard event files that use Megatron's scalar names."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from megatron_lite.analysis.history import REWARDS, History, as_count, as_float
from megatron_lite.errors import DataError
from megatron_lite.telemetry.run_start import START_MARK
from megatron_lite.telemetry.tensorboard_writer import first_iteration_of

_EVALUATION_TAG = re.compile(r"lm loss (validation|test)|(validation|test) loss/(.+)")
_REWARD_TAG = re.compile(f"({'|'.join(REWARDS)})(?: (validation|test))?")


def read_tensorboard(path: Path) -> History:
    history = History(str(path), "tensorboard")
    files = _event_files(path)
    for file in files:
        _read_event_file(history, file)
    history.is_stale = path.is_dir() and (files[0].parent / START_MARK).exists()
    return history


def evaluation_of_tag(tag: str) -> str | None:
    """The name in `History.evaluations` of a scalar that is a validation or test loss."""
    if not (match := _EVALUATION_TAG.fullmatch(tag)) or tag.endswith(" vs samples"):
        return None
    split = (match[1] or match[2]).removesuffix("ation")
    return f"{split}: {match[3]}" if match[3] else split


def tag_of_evaluation(name: str) -> str:
    split, _, dataset = name.partition(": ")
    split = "validation" if split == "valid" else split
    return f"{split} loss/{dataset}" if dataset else f"lm loss {split}"


def _read_event_file(history: History, file: Path) -> None:
    origin = first_iteration_of(file)  # None: the file is not ours
    history.written_by = None if origin is None else "trainer"
    of_a_window = {"throughput": history.tflops, "iteration-time": history.step_seconds}
    of_a_step = {
        "grad-norm": history.grad_norm,
        "learning-rate": history.lr,
        "max_expert_load": history.max_expert_load,
        "dropped_token_fraction": history.dropped_token_fraction,
    }
    batch_size, trained, scored = None, False, set[tuple[str, int]]()
    for tag, step, value in _scalars(file):
        if tag is None:
            history.rewind(step - 1)
            continue
        if not trained and (tag == "lm loss" or tag in of_a_window):
            history.rewind(step - 1 if origin is None else origin)  # a rerun needs no purge step
            trained = True
        if tag == "lm loss":
            history.loss.add(step - 1, step, value)
            history.nan_steps.add(step - 1, step, float(not math.isfinite(value)))
        elif tag in of_a_window:
            series = of_a_window[tag]
            start = max(series.last_iteration, origin or 0)
            series.add(min(step if origin is None and not start else start, step - 1), step, value)
        elif tag in of_a_step:
            of_a_step[tag].add(step - 1, step, value)
        elif match := _REWARD_TAG.fullmatch(tag):
            name = (match[2] or "train").removesuffix("ation")
            history.add_rewards(name, step - (name == "train"), step, {match[1]: value})
        elif tag == "mem-max-allocated-bytes":
            history.add_peak_memory(step, value)
        elif tag == "world-size":
            history.world_size = as_count(value)
        elif tag == "batch-size" and value != batch_size:
            history.breaks.add(step)
            batch_size = value
        # Megatron writes its last scores, the test loss among them, again at the same step.
        elif (name := evaluation_of_tag(tag)) and (name, step) not in scored:
            scored.add((name, step))
            history.add_evaluation(name, step, value)


def _event_files(path: Path) -> list[Path]:
    """One run's files, oldest first: their names begin with the time."""
    if not path.is_dir():
        path.stat()
        return [path]
    files = sorted(path.glob("*.tfevents.*")) or sorted(path.rglob("*.tfevents.*"))
    if not files:
        raise DataError(
            f"{path} is a folder with no TensorBoard event file. Give a run's --tensorboard-dir, "
            "or its log or metrics file."
        )
    if files[0].parent != files[-1].parent:
        raise DataError(
            f"{path} holds several runs, such as {files[0].parent} and {files[-1].parent}. "
            "Give one of them."
        )
    return files


def _scalars(file: Path) -> Iterator[tuple[str | None, int, float]]:
    """Each scalar's tag, step and value. The tag of a purge step is None."""
    from google.protobuf.message import DecodeError
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.compat.tensorflow_stub.errors import OpError

    try:
        for event in LegacyEventFileLoader(str(file)).Load():
            if event.session_log.status == event.session_log.START:
                yield None, event.step, math.nan
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    yield value.tag, event.step, as_float(value.simple_value)
                elif numbers := value.tensor.float_val or value.tensor.double_val:
                    yield value.tag, event.step, as_float(numbers[0])
    except (DecodeError, OpError) as error:
        raise DataError(f"{file} is not a readable TensorBoard event file: {error}") from error
