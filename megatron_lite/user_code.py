"""Users' own code: importing it by the name that a flag gives, and naming it when it fails."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from megatron_lite.errors import ConfigError, Error, TrainingError

_PACKAGE, _STANDARD_LIBRARY = (f"{Path(file).parent}/" for file in (__file__, traceback.__file__))
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_IMPORT_NAME = re.compile(rf"(.+\.py|{_DOTTED}):({_DOTTED})")
# torch's way to end a recomputation early, and failures that have a better explanation elsewhere.
_NOT_THE_USERS = {"_StopRecomputationError", "OutOfMemoryError", "DistError"}


@dataclass(frozen=True)
class Extension:
    """An object of the user's: given from Python, or named by a flag and imported by `loaded`."""

    source: str  # such as "--spec" or "spec="
    name: str  # module:name
    target: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, source: str, target: object) -> "Extension":
        return cls(source, name_of(target), target)

    def loaded(self) -> "Extension":
        if self.target is not None:
            return self
        return Extension.of(self.source, import_object(self.source, self.name))

    def __str__(self) -> str:
        return f"{self.source}{' ' * self.source.startswith('--')}{self.name}"


def is_import_name(name: str) -> bool:
    return bool(_IMPORT_NAME.fullmatch(name))


def import_object(flag: str, name: str) -> Any:
    """Import `module:name` or `file.py:name`. The working directory is searched last."""
    if not (match := _IMPORT_NAME.fullmatch(name)):
        raise ConfigError(
            f"{flag} {name} is not of the form module:Class; for the class Mine in my_code.py, "
            "give my_code:Mine."
        )
    try:
        module = _import_file(Path(match[1])) if match[1].endswith(".py") else _import(match[1])
        return reduce(getattr, match[2].split("."), module)
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"{flag} {name} could not be loaded: {describe_error(error)}. Give the path of a .py "
            "file, or a module that is in the working directory or on PYTHONPATH."
        ) from error


def name_of(target: Any) -> str:
    """`module:name` of a function or a class, or of an instance's class."""
    while isinstance(target, partial):
        target = target.func
    named = target if hasattr(target, "__qualname__") else type(target)
    module = named.__module__
    if module in ("__main__", "__mp_main__"):  # the name by which a flag would import the script
        module = Path(getattr(sys.modules.get(module), "__file__", None) or module).stem
    return f"{module}:{named.__qualname__}"


def is_same_name(first: str, second: str) -> bool:
    """Code may move to another module between two runs."""
    return first.partition(":")[2] == second.partition(":")[2]


def describe_error(error: BaseException) -> str:
    """The exception and the user's line that led to it, since no traceback will be shown."""
    frames = traceback.extract_tb(error.__traceback__)
    installed = [f for f in frames if "-packages/" in f.filename and "/torch/" not in f.filename]
    loose = [f for f in frames if "-packages/" not in f.filename]
    # The user's code may be an installed package, but the innermost frame is often a library's.
    own = [f for f in installed if not f.filename.startswith(_PACKAGE)][:1]
    own += [f for f in loose if not f.filename.startswith(("<", _PACKAGE, _STANDARD_LIBRARY))]
    place = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


@contextmanager
def blaming(what: object, kind: type[Error] = TrainingError) -> Iterator[None]:
    """Turn an exception in a block of the user's code into one message that names `what`."""
    try:
        yield
    except (Exception, SystemExit) as error:  # an exit would leave the other ranks waiting
        if not is_users_fault(error):
            raise
        raise kind(f"{what} failed: {describe_error(error)}") from error


def is_users_fault(error: BaseException) -> bool:
    if isinstance(error, Error) or _NOT_THE_USERS & {base.__name__ for base in type(error).__mro__}:
        return False
    # gloo raises a plain RuntimeError when another rank has gone.
    place = traceback.extract_tb(error.__traceback__)[-1].filename
    return not (type(error) is RuntimeError and place == f"{_PACKAGE}parallel/group.py")


def describe_value(value: object) -> str:
    """For a message about a wrong result."""
    shape = getattr(value, "shape", None)
    kind = "None" if value is None else f"a {type(value).__name__}"
    return f"{kind} of shape {list(shape)}" if isinstance(shape, tuple) else kind


def _import(module: str) -> Any:
    with _on_path(len(sys.path), Path.cwd()):
        return import_module(module)


def _import_file(path: Path) -> Any:
    """As a module of its folder, so that it can import its neighbours, as a script can."""
    path = path.resolve(strict=True)
    with _on_path(0, path.parent):
        module = import_module(path.stem)
    if Path(module.__file__ or "").resolve() != path:
        raise ImportError(f"another module is named {path.stem}, so the file needs another name")
    return module


@contextmanager
def _on_path(index: int, folder: Path) -> Iterator[None]:
    sys.path.insert(index, str(folder))
    try:
        yield
    finally:
        at = index if sys.path[index : index + 1] == [str(folder)] else sys.path.index(str(folder))
        del sys.path[at]
