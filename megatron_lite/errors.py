"""The failures that are reported as one message, with no traceback."""

from typing import ClassVar


class Error(Exception):
    """A failure whose message says what happened, where, and what to do about it."""

    exit_code: ClassVar[int] = 1


class UserError(Error):
    """A mistake in the user's flags or input."""

    exit_code = 2


class ConfigError(UserError):
    """A bad flag or combination of flags. The message names the flag, its value and the fix."""


class InUseError(ConfigError):
    """A job that is still running has this one's output folder, so none of its files may change."""


class DataError(UserError):
    """A bad input file. The message names the file, the line where there is one, and the fix."""


class CheckpointError(Error):
    """A checkpoint could not be written, or is damaged. The message names the path and cause."""


class StorageError(CheckpointError):
    """A write failed, or a read kept failing. This is not damage, so it causes no fallback."""


class TrainingError(Error):
    """The run cannot go on: for example a NaN loss, replicas that differ, or a failed hook."""
