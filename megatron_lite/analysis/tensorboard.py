"""Reads TensorBoard event files that use Megatron's scalar names."""

from collections.abc import Iterator
from pathlib import Path

from megatron_lite.analysis.history import History, Series, as_float
from megatron_lite.errors import DataError


def read_tensorboard(path: Path) -> History:
    history = History(str(path))
    validation = Series()
    of_one_step = {"lm loss": history.loss, "lm loss validation": validation}
    of_a_window = {"throughput": history.tflops, "iteration-time": history.step_seconds}
    for file in _event_files(path):
        batch_size = None
        for tag, step, value in _scalars(file):
            if tag in of_one_step:
                of_one_step[tag].add(step - 1, step, value)
            elif tag in of_a_window:
                series = of_a_window[tag]
                series.add(min(series.last_iteration or step, step - 1), step, value)
            elif tag == "batch-size" and value != batch_size:
                history.breaks.add(step)
                batch_size = value
    if validation.points:
        history.evaluations["valid"] = validation
    return history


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


def _scalars(file: Path) -> Iterator[tuple[str, int, float]]:
    from google.protobuf.message import DecodeError
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.compat.tensorflow_stub.errors import OpError

    try:
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    yield value.tag, event.step, as_float(value.simple_value)
                elif numbers := value.tensor.float_val or value.tensor.double_val:
                    yield value.tag, event.step, as_float(numbers[0])
    except (DecodeError, OpError) as error:
        raise DataError(f"{file} is not a readable TensorBoard event file: {error}") from error
