"""Hooks: callbacks that run the user's code in the training loop."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.config import Config
from megatron_lite.errors import ConfigError, TrainingError

if TYPE_CHECKING:
    from megatron_lite.parallel.context import ParallelContext


class TrainingHooks:
    """Subclass this and override what you need.

    Hooks run on every rank, in the order given, and arguments are passed by position. An exception
    on any rank ends the job on all of them, with a message that names the hook.
    """

    def on_train_start(self, step: int) -> None:
        """Before the first step. `step` is 0, or the iteration that the run resumes at."""

    def on_train_step_end(self, step: int, loss: float | None, step_time: float = 0.0) -> None:
        """`step_time` is in seconds: finished device work, without evaluation and saves.

        `loss` is None for a batch that had no targets or was skipped.
        """

    def on_evaluation_start(self, step: int) -> None:
        """Before an evaluation of the validation sets or of the test sets."""

    def on_evaluation_end(self, step: int, results: Sequence[Mapping[str, Any]]) -> None:
        """`results` has an entry for each set, with the keys of an `eval` record."""

    def on_checkpoint_saved(self, step: int, path: str) -> None:
        """The checkpoint at `path` is complete. With `--async-save`, this is some steps later."""

    def on_train_end(self, step: int, status: str) -> None:
        """After the last evaluation and save. `status` is "finished" or "stopped"."""


_HOOK_METHODS = tuple(name for name in vars(TrainingHooks) if name.startswith("on_"))


class HookSet(TrainingHooks):
    """Calls the hooks passed from Python, then those of `--hooks`, and names one that fails."""

    def __init__(
        self, config: Config, hooks: Sequence[TrainingHooks], parallel: ParallelContext
    ) -> None:
        self._hooks = list(hooks)
        for hook in self._hooks:
            _check_hook(hook, "hooks=")
        if config.training.hooks:
            with parallel.barrier.sync_errors():  # a module may be missing on only one node
                self._hooks += [load_hook(name) for name in config.training.hooks]

    def __bool__(self) -> bool:
        return bool(self._hooks)

    def on_train_start(self, step: int) -> None:
        self._call("on_train_start", step)

    def on_train_step_end(self, step: int, loss: float | None, step_time: float = 0.0) -> None:
        self._call("on_train_step_end", step, loss, step_time)

    def on_evaluation_start(self, step: int) -> None:
        self._call("on_evaluation_start", step)

    def on_evaluation_end(self, step: int, results: Sequence[Mapping[str, Any]]) -> None:
        self._call("on_evaluation_end", step, results)

    def on_checkpoint_saved(self, step: int, path: str) -> None:
        self._call("on_checkpoint_saved", step, path)

    def on_train_end(self, step: int, status: str) -> None:
        self._call("on_train_end", step, status)

    def _call(self, method: str, step: int, *arguments: object) -> None:
        for hook in self._hooks:
            if call := getattr(hook, method, None):
                try:
                    call(step, *arguments)
                except (Exception, SystemExit) as error:  # an exit would hang the other ranks
                    name = f"{type(hook).__module__}:{type(hook).__qualname__}"
                    failure = f"the hook {name} failed in {method} at iteration {step}"
                    raise TrainingError(f"{failure}: {_describe_error(error)}") from error


def load_hook(name: str) -> TrainingHooks:
    """Make an instance of `module:Class`. The working directory is searched after `sys.path`."""
    module_name, _, class_name = name.partition(":")
    if not (class_name.isidentifier() and all(map(str.isidentifier, module_name.split(".")))):
        raise ConfigError(
            f"--hooks {name} is not of the form module:Class; "
            f"for the class Notify in my_hooks.py, give my_hooks:Notify."
        )
    try:
        with _working_directory_on_path():
            hook: TrainingHooks = getattr(import_module(module_name), class_name)()
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"--hooks {name} could not be loaded: {_describe_error(error)}. The module must "
            f"be in the working directory or on PYTHONPATH, and the class must take no arguments."
        ) from error
    _check_hook(hook, f"--hooks {name}")
    return hook


def _check_hook(hook: object, source: str) -> None:
    if isinstance(hook, type):
        raise ConfigError(f"{source} was given the class {hook.__name__}; give an instance of it.")
    if not any(hasattr(hook, method) for method in _HOOK_METHODS):
        raise ConfigError(
            f"{source}: {type(hook).__name__} has none of the methods {', '.join(_HOOK_METHODS)}; "
            f"make it a subclass of megatron_lite.TrainingHooks."
        )


def _describe_error(error: BaseException) -> str:
    """The exception and the line that raised it, since no traceback will be shown."""
    text = f"{type(error).__name__}: {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if frame.filename == __file__ or frame.filename.startswith("<"):
        return text
    return f"{text} ({frame.filename}:{frame.lineno})"


@contextmanager
def _working_directory_on_path() -> Iterator[None]:
    folder = str(Path.cwd())
    added = folder not in sys.path
    if added:
        sys.path.append(folder)
    try:
        yield
    finally:
        if added:
            sys.path.remove(folder)
