"""Writes scalars and generated text to TensorBoard's event files."""

import re
import struct
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ctypes import c_float
from pathlib import Path
from typing import Any

from megatron_lite.state import Progress
from megatron_lite.telemetry.generated_text import preformatted
from megatron_lite.telemetry.output_files import explain_os_error
from megatron_lite.telemetry.run_start import START_MARK

_BY_SAMPLES = " vs samples"
_EVENT_FILE_NAME = re.compile(r"events\.out\.tfevents\.\d+\.\d+\.from-(\d+)")


class TensorBoardWriter:
    """Writes one event file each time the job starts, named after its first iteration.

    Earlier files are never changed. If they go beyond the resumed iteration, the new file begins
    with a purge step, as `SummaryWriter(purge_step=...)` writes one.
    """

    def __init__(self, folder: str, start: Progress, resumed: bool) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event = Event
        self._folder, self._start = Path(folder), start
        self._at_start: dict[str, float | bytes] = {}  # what was logged at the resumed iteration
        self._has_trained = False
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09d}.from-{start.iteration}"
        with explain_os_error("--tensorboard-dir", folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            earlier = sorted(filter(Path.is_file, self._folder.glob("*.tfevents.*")))
            goes_back = resumed and self._scan(_files_since(earlier, start.iteration))
            self._writer = RecordWriter((self._folder / name).open("xb"))
            self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
            if goes_back:
                self._purge(earlier)
            self._writer.flush()

    def write(self, scalars: Mapping[str, float], iteration: int, samples: int | None) -> None:
        """With `samples`, also write each scalar to a "vs samples" curve, as Megatron does."""
        if iteration == self._start.iteration:  # a finished run that is restarted scores again
            scalars = {
                t: v for t, v in scalars.items() if self._at_start.get(t) != c_float(v).value
            }
        elif not self._has_trained:
            self._has_trained = True
            self.clear_start_mark()
        axes = [("", iteration)] if samples is None else [("", iteration), (_BY_SAMPLES, samples)]
        for suffix, step in axes:
            for tag, value in scalars.items():
                event = self._event(wall_time=time.time(), step=step)
                event.summary.value.add(tag=tag + suffix, simple_value=value)
                self._write(event)
        self._writer.flush()

    def write_generations(self, texts: Sequence[tuple[str, str]], iteration: int) -> None:
        """A text summary for each prompt and its text. TensorBoard renders those as Markdown."""
        for number, (prompt, text) in enumerate(texts, 1):
            tag = f"generation/{number:0{len(str(len(texts)))}}"
            page = f"Prompt\n\n{preformatted(prompt)}\n\nText\n\n{preformatted(text)}".encode()
            if iteration != self._start.iteration or self._at_start.get(tag) != page:
                event = self._event(wall_time=time.time(), step=iteration)
                value = event.summary.value.add(tag=tag)
                value.metadata.plugin_data.plugin_name = "text"
                value.tensor.dtype = "DT_STRING"
                value.tensor.string_val.append(page)
                self._write(event)
        self._writer.flush()

    def clear_start_mark(self) -> None:
        (self._folder / START_MARK).unlink(missing_ok=True)

    def close(self) -> None:
        self._writer.close()

    def _write(self, event: Any) -> None:
        self._writer.write(event.SerializeToString())

    def _scan(self, files: Iterable[Path]) -> bool:
        """Note the values at the resumed iteration, and return whether any come after it."""
        iteration, goes_back = self._start.iteration, False
        for event in self._events(files):
            if event.step >= iteration:
                for value in event.summary.value:
                    if event.step == iteration:
                        self._at_start[value.tag] = (
                            b"".join(value.tensor.string_val) or value.simple_value
                        )
                    elif not value.tag.endswith(_BY_SAMPLES):
                        goes_back = True
        return goes_back

    def _purge(self, files: Iterable[Path]) -> None:
        """Write the purge step, and then what it wrongly takes from the "vs samples" curves."""
        start = self._start
        purge = self._event(wall_time=time.time(), step=start.iteration + 1)
        purge.session_log.status = purge.session_log.START
        self._write(purge)
        self._write(purge)  # TensorBoard takes the first that it meets for the start of the run
        curves: dict[str, list[tuple[int, bytes]]] = {}
        for event in self._events(files, containing=_BY_SAMPLES.encode()):
            for value in event.summary.value[:1]:
                if not value.tag.endswith(_BY_SAMPLES):  # a generated text has those words
                    continue
                curve = curves.setdefault(value.tag, [])
                while curve and curve[-1][0] >= event.step:  # replaced by a later run
                    curve.pop()
                curve.append((event.step, event.SerializeToString()))
        for curve in curves.values():
            for samples, payload in curve:
                if start.iteration < samples <= start.consumed_samples:
                    self._writer.write(payload)

    def _events(self, files: Iterable[Path], containing: bytes = b"") -> Iterator[Any]:
        from google.protobuf.message import DecodeError

        for path in files:
            for payload in _tfrecords(path.read_bytes()):
                try:
                    if containing in payload:
                        yield self._event.FromString(payload)
                except DecodeError:
                    break  # as TensorBoard does


def first_iteration_of(event_file: Path) -> int | None:
    """The iteration at which the process that wrote this file began. None if it is not ours."""
    match = _EVENT_FILE_NAME.fullmatch(event_file.name)
    return int(match[1]) if match else None


def _files_since(files: list[Path], iteration: int) -> list[Path]:
    """The newest of `files`, from the one of ours that reached `iteration`."""
    for index in reversed(range(len(files))):
        if (first := first_iteration_of(files[index])) is not None and first < iteration:
            return files[index:]
    return files


def _tfrecords(contents: bytes) -> Iterator[bytes]:
    """The payload of each TFRecord of an event file. A truncated last record is skipped."""
    start = 0  # a record is its length (8 bytes), a checksum (4), the payload and a checksum (4)
    while start + 16 <= len(contents):
        end = start + 16 + struct.unpack_from("<Q", contents, start)[0]
        if end > len(contents):
            return
        yield contents[start + 12 : end - 4]
        start = end
