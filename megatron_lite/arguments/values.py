"""The kinds of value that flags take. Each turns a word into a value, or says what it expected."""

import math
from argparse import ArgumentTypeError
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Protocol

from megatron_lite.arguments.parser import nearest, shorten


class ValueType(Protocol):
    @property
    def metavar(self) -> str: ...

    def __call__(self, word: str) -> object: ...


@dataclass(frozen=True)
class Whole:
    least: int
    most: int = 2**53  # floats hold every count up to here
    metavar: str = "N"

    def __call__(self, word: str) -> int:
        try:
            number = Decimal(word)  # exact, and it reads 1e5 and 100_000
            whole = number.is_finite() and number == number.to_integral_value()
        except InvalidOperation:
            whole = False
        if not whole or number < self.least:
            raise _expected(f"a whole number of {self.least} or more", word)
        if number > self.most:
            raise _expected(f"at most {self.most}", word)
        return int(number)


@dataclass(frozen=True)
class Real:
    """A finite number from 0 up."""

    zero: bool = True
    below: float = math.inf
    most: float = math.inf
    metavar: str = "X"

    def __call__(self, word: str) -> float:
        try:
            number = float(word)
        except ValueError:
            number = math.nan
        if 0 <= number < self.below and number <= self.most and (number or self.zero):
            return number
        wanted = "a number of 0 or more" if self.zero else "a number above 0"
        if self.below < math.inf:
            wanted += f" and below {self.below:g}"
        if self.most < math.inf:
            wanted += f" and at most {self.most:g}"
        raise _expected(wanted, word)


class OneOf:
    def __init__(self, *choices: str) -> None:
        self.choices = choices
        self.metavar = "{" + ",".join(choices) + "}"

    def __call__(self, word: str) -> str:
        if word in self.choices:
            return word
        close = nearest(word, self.choices)
        advice = f" (did you mean {close}?)" if close else ""
        raise ArgumentTypeError(
            f"{shorten(word)!r} is not supported{advice}; choose from {', '.join(self.choices)}"
        )


@dataclass(frozen=True)
class Text:
    metavar: str
    is_path: bool = False

    def __call__(self, word: str) -> str:
        if not word.strip() or "\0" in word:  # as a shell variable that was never set leaves it
            raise _expected("a value", word)
        if self.is_path and word.startswith("~/"):  # no shell has seen a value from a file
            return str(Path(word).expanduser())
        return word


COUNT = Whole(0)
POSITIVE = Whole(1)
SIZE = Whole(1, 2**31 - 1)  # of one side of a tensor
BATCH = Whole(1, 2**20)
RANKS = Whole(1, 2**20)
LAYERS = Whole(1, 10_000)
NUMBER = Real()
ABOVE_ZERO = Real(zero=False)
DURATION = Real(zero=False, most=1e9)
FRACTION = Real(below=1)
WORD = Text("WORD")
FILE = Text("FILE", is_path=True)
DIR = Text("DIR", is_path=True)
PATH = Text("PATH", is_path=True)


def _expected(wanted: str, word: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"expected {wanted}, not {shorten(word)!r}")
