"""Writers of scalars to TensorBoard and to Weights & Biases."""

import re
import struct
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from megatron_lite.config import Config
from megatron_lite.errors import ConfigError, TrainingError
from megatron_lite.state import Progress
from megatron_lite.telemetry.output_files import explain_os_error, replace_atomically

_TENSORBOARD_FLAG = "--tensorboard-dir"
_BY_SAMPLES = " vs samples"
_EVENT_FILE_NAME = re.compile(r"events\.out\.tfevents\.\d+\.\d+\.from-(\d+)")


class TensorBoardWriter:
    """Writes one event file each time the job starts, named after its first iteration.

    A resume rewrites the earlier files without the steps that it will repeat. TensorBoard's
    `purge_step` cannot do this: it would also erase the curves whose step is the sample count.
    """

    def __init__(self, folder: str, start: Progress, resumed: bool) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event = Event
        self._folder, self._start = Path(folder), start
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09d}.from-{start.iteration}"
        with explain_os_error(_TENSORBOARD_FLAG, folder, ConfigError):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._previous_files = _files_since(self._folder, start.iteration) if resumed else []
            self._remove_events(lambda tag, step: step > self._step_at_start(tag))
            self._writer = RecordWriter((self._folder / name).open("xb"))
            header = Event(wall_time=time.time(), file_version="brain.Event:2")
            self._writer.write(header.SerializeToString())

    def write(self, scalars: Mapping[str, float], iteration: int, samples: int | None) -> None:
        """With `samples`, also write each scalar to a "vs samples" curve, as Megatron does."""
        axes = [("", iteration)] if samples is None else [("", iteration), (_BY_SAMPLES, samples)]
        with explain_os_error(_TENSORBOARD_FLAG, self._folder, TrainingError):
            for suffix, step in axes:
                for tag, value in scalars.items():
                    event = self._event(wall_time=time.time(), step=step)
                    event.summary.value.add(tag=tag + suffix, simple_value=value)
                    self._writer.write(event.SerializeToString())
            self._writer.flush()

    def drop_stale_evals(self, tags: Collection[str]) -> None:
        """Remove these tags' values at the resumed iteration, which is being evaluated again."""

        def replaced(tag: str, step: int) -> bool:
            return tag.removesuffix(_BY_SAMPLES) in tags and step == self._step_at_start(tag)

        with explain_os_error(_TENSORBOARD_FLAG, self._folder, TrainingError):
            self._remove_events(replaced)

    def close(self) -> None:
        with explain_os_error(_TENSORBOARD_FLAG, self._folder, TrainingError):
            self._writer.close()

    def _step_at_start(self, tag: str) -> int:
        return self._start.consumed_samples if tag.endswith(_BY_SAMPLES) else self._start.iteration

    def _remove_events(self, stale: Callable[[str, int], bool]) -> None:
        from google.protobuf.message import DecodeError

        for path in self._previous_files:
            contents, kept = path.read_bytes(), []
            for frame, payload in _tfrecords(contents):
                try:
                    event = self._event.FromString(payload)
                except DecodeError:
                    continue  # TensorBoard itself would stop reading the file here
                if not any(stale(value.tag, event.step) for value in event.summary.value):
                    kept.append(frame)
            if sum(map(len, kept)) < len(contents):
                replace_atomically(path, kept)


class WandbWriter:
    """Opens a W&B run each time the job starts. `WANDB_MODE` and W&B's other settings apply."""

    def __init__(self, config: Config) -> None:
        logging = config.logging
        try:
            import wandb
        except ImportError:
            raise ConfigError(
                "--wandb-project needs the wandb package: pip install wandb."
            ) from None
        folder = logging.wandb_save_dir or config.checkpoint.save or "."
        with explain_os_error("--wandb-save-dir", folder, ConfigError):
            Path(folder).mkdir(parents=True, exist_ok=True)
        try:
            self._run = wandb.init(
                project=logging.wandb_project,
                name=logging.wandb_exp_name,
                entity=logging.wandb_entity,
                dir=folder,
                config=asdict(config),
            )
        except wandb.Error as error:
            raise ConfigError(
                f"--wandb-project {logging.wandb_project} could not be opened: {error} "
                f"Set WANDB_MODE=offline to log only to files."
            ) from error

    def write(self, scalars: Mapping[str, float], iteration: int, samples: int | None) -> None:
        axis = {} if samples is None else {"consumed-samples": samples}
        self._run.log({**scalars, **axis}, step=iteration)

    def close(self) -> None:
        self._run.finish()


def _files_since(folder: Path, iteration: int) -> list[Path]:
    """Our event files, newest first, back to the one that reached `iteration`."""
    files = []
    for path in sorted(folder.iterdir(), reverse=True):
        if match := _EVENT_FILE_NAME.fullmatch(path.name):
            files.append(path)
            if int(match[1]) < iteration:
                break
    return files


def _tfrecords(contents: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each TFRecord of an event file and its payload. A truncated last record is skipped."""
    start = 0  # a record is its length (8 bytes), a checksum (4), the payload and a checksum (4)
    while start + 16 <= len(contents):
        end = start + 16 + struct.unpack_from("<Q", contents, start)[0]
        if end > len(contents):
            return
        yield contents[start:end], contents[start + 12 : end - 4]
        start = end
