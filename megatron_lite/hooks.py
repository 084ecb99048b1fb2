"""Hooks: callbacks that run the user's code in the training loop."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from megatron_lite.config import Config
from megatron_lite.errors import ConfigError, TrainingError
from megatron_lite.user_code import describe_error, import_object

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

    def on_attach(self, run: Any) -> None:
        """Once, before the others. Keep `run`, a `RunHandle`, to log, read, save or stop."""


_HOOK_METHODS = tuple(name for name in vars(TrainingHooks) if name.startswith("on_"))


class HookSet(TrainingHooks):
    """Calls the hooks passed from Python, then those of `--hooks`, and names one that fails."""

    def __init__(
        self,
        config: Config,
        hooks: Sequence[TrainingHooks],
        parallel: ParallelContext,
        say: Callable[[str], None] = print,
    ) -> None:
        self._hooks = list(hooks)
        for hook in self._hooks:
            _check_hook(hook, "hooks=")
        with parallel.barrier.sync_errors():  # a module may be missing on only one node
            self._hooks += [load_hook(name) for name in config.training.hooks]
        for hook in self._hooks:
            for warning in _unused_callbacks(hook):
                say(f"WARNING: {warning}.")

    def __bool__(self) -> bool:
        return bool(self._hooks)

    @property
    def has_on_attach(self) -> bool:
        return any(_overrides(hook, "on_attach") for hook in self._hooks)

    def on_attach(self, run: Any) -> None:
        self._call("on_attach", run)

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

    def _call(self, method: str, *arguments: object) -> None:
        when = "at start-up" if method == "on_attach" else f"at iteration {arguments[0]}"
        for hook in self._hooks:
            if method == "on_attach" and not _overrides(hook, method):
                continue  # a hook that answers to any name expects a step as the first argument
            if call := getattr(hook, method, None):
                try:
                    call(*arguments)
                except (Exception, SystemExit) as error:  # an exit would hang the other ranks
                    failure = f"the hook {_name_of(hook)} failed in {method} {when}"
                    raise TrainingError(f"{failure}: {describe_error(error)}") from error


def load_hook(name: str) -> TrainingHooks:
    """Make an instance of `module:Class`."""
    hook_class = import_object("--hooks", name)
    try:
        hook: TrainingHooks = hook_class()
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"--hooks {name} could not be loaded: {describe_error(error)}. The class must take no "
            "arguments."
        ) from error
    _check_hook(hook, f"--hooks {name}")
    return hook


def _check_hook(hook: object, source: str) -> None:
    if isinstance(hook, type):
        raise ConfigError(f"{source} was given the class {hook.__name__}; give an instance of it.")
    if not any(hasattr(hook, method) for method in _HOOK_METHODS):
        raise ConfigError(
            f"{source}: {type(hook).__name__} has none of the methods {', '.join(_HOOK_METHODS)}; "
            + "; ".join(
                ["make it a subclass of megatron_lite.TrainingHooks", *_unused_callbacks(hook)]
            )
            + "."
        )


def _unused_callbacks(hook: object) -> Iterator[str]:
    """Only a public name that starts with `on_`, or is nearly a callback's, is suspect."""
    for name in dir(hook):
        method = inspect.getattr_static(hook, name, None)  # runs no property
        if name.startswith("_") or not (callable(method) or isinstance(method, classmethod)):
            continue
        never = f"the method {name} of the hook {_name_of(hook)} is never called by the loop"
        if name in _HOOK_METHODS:
            if inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
                yield f"{never}, as it is `async` or a generator; make it a plain method"
            continue
        spelling = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
        prefixed = spelling.startswith("on_")
        # A helper may share its name with the callback that uses it, as `train_end` does.
        unused = [m for m in _HOOK_METHODS if not _overrides(hook, m)]
        if close := get_close_matches(spelling, unused, 1, 0.6 if prefixed else 0.85):
            yield f"{never}; if it is meant as a callback, name it {close[0]}"
        elif prefixed:
            yield f"{never}; the callbacks are {', '.join(_HOOK_METHODS)}"


def _overrides(hook: object, method: str) -> bool:
    return inspect.getattr_static(hook, method, None) not in (None, vars(TrainingHooks)[method])


def _name_of(hook: object) -> str:
    return f"{type(hook).__module__}:{type(hook).__qualname__}"
