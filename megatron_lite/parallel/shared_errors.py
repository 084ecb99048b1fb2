"""Tells an error that all ranks raise together, after which they can still save, from any other."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

E = TypeVar("E", bound=Exception)

_MARK = "_raised_on_all_ranks"  # an attribute, as the error may be of any class that a user raises


def mark_shared(error: E) -> E:
    setattr(error, _MARK, True)
    return error


def is_shared(error: Exception) -> bool:
    return hasattr(error, _MARK)


@contextmanager
def sharing_errors() -> Iterator[None]:
    """Mark the errors of a block that fails on every rank or on none."""
    try:
        yield
    except Exception as error:
        mark_shared(error)
        raise
