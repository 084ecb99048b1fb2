"""Value types for flags. Each converts a string, or raises an error that says what it expected."""

import ast
import math
import re
from argparse import ArgumentTypeError
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Protocol

from megatron_lite.arguments.parser import closest_match, shorten
from megatron_lite.config import FP32_MAX, FP32_TINY
from megatron_lite.errors import ConfigError
from megatron_lite.user_code import is_import_name


class ValueType(Protocol):
    @property
    def metavar(self) -> str: ...

    def __call__(self, word: str) -> object: ...


@dataclass(frozen=True)
class Integer:
    minimum: int
    maximum: int = 2**53  # a float holds every integer up to this exactly
    metavar: str = "N"

    def __call__(self, word: str) -> int:
        try:
            number = Decimal(word)  # exact, and it reads 1e5 and 100_000
            is_integer = number.is_finite() and number == number.to_integral_value()
        except InvalidOperation:
            is_integer = False
        if not is_integer or number < self.minimum:
            raise _expected(f"a whole number of {self.minimum} or more", word)
        if number > self.maximum:
            raise _expected(f"at most {self.maximum}", word)
        return int(number)


@dataclass(frozen=True)
class Float:
    """A non-negative number that fp32 can hold, since most end up in a tensor."""

    positive: bool = False
    below: float = math.inf
    maximum: float = math.inf
    metavar: str = "X"
    in_fp32: bool = True  # False for one that only Python computes with

    def __call__(self, word: str) -> float:
        try:
            number = float(word)
        except ValueError:
            number = math.nan
        if 0 <= number < self.below and number <= self.maximum and (number or not self.positive):
            if self.in_fp32 and number > FP32_MAX:
                raise _expected(f"a number that fp32 can hold, at most {FP32_MAX:.2g}", word)
            if self.in_fp32 and self.positive and number < FP32_TINY:
                raise _expected(f"a number that fp32 can hold, at least {FP32_TINY:.2g}", word)
            return number
        wanted = "a number above 0" if self.positive else "a number of 0 or more"
        if self.below < math.inf:
            wanted += f" and below {self.below:g}"
        if self.maximum < math.inf:
            wanted += f" and at most {self.maximum:g}"
        raise _expected(wanted, word)


class Choice:
    def __init__(self, *choices: str, unlisted: tuple[str, ...] = ()) -> None:
        """`unlisted` values pass here, to be refused later with a reason of their own."""
        self.choices, self.unlisted = choices, unlisted
        self.metavar = "{" + ",".join(choices) + "}"

    def __call__(self, word: str) -> str:
        if word in self.choices + self.unlisted:
            return word
        close = closest_match(word, self.choices)
        advice = f" (did you mean {close}?)" if close else ""
        raise ArgumentTypeError(
            f"{shorten(word)!r} is not supported{advice}; choose from {', '.join(self.choices)}"
        )


@dataclass(frozen=True)
class SignedFloat:
    metavar: str = "X"

    def __call__(self, word: str) -> float:
        return (-1 if word.startswith("-") else 1) * NUMBER(word.removeprefix("-"))


@dataclass(frozen=True)
class LayerPattern:
    """Megatron's period, or its Python expression for a list of 0s and 1s. Nothing is executed."""

    metavar: str = "N|LIST"

    def __call__(self, word: str) -> int | tuple[int, ...]:
        if "[" not in word:
            return LAYERS(word)
        text = word.strip("\"' ")
        try:
            if not re.fullmatch(r"[][()+*,\d ]{1,40000}", text, re.ASCII):
                raise ValueError
            pattern = self._evaluate(ast.parse(text, mode="eval").body)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            pattern = 0
        if isinstance(pattern, int):
            wanted = f"a list of at most {LAYERS.maximum} 0s and 1s, such as '([0]*3+[1]*9)'"
            raise _expected(wanted, word)
        return pattern

    def _evaluate(self, node: ast.expr) -> int | tuple[int, ...]:
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        if isinstance(node, ast.List):
            items = tuple(map(self._evaluate, node.elts))
            if set(items) <= {0, 1}:
                return tuple(int(item == 1) for item in items)
        if isinstance(node, ast.BinOp):
            match node.op, self._evaluate(node.left), self._evaluate(node.right):
                case ast.Add(), int(a), int(b):
                    return a + b
                case ast.Mult(), int(a), int(b) if a * b <= LAYERS.maximum:
                    return a * b
                case ast.Add(), tuple(x), tuple(y) if len(x) + len(y) <= LAYERS.maximum:
                    return x + y
                case (ast.Mult(), tuple(x), int(n)) | (ast.Mult(), int(n), tuple(x)):
                    if n * max(len(x), 1) <= LAYERS.maximum:
                        return x * n
        raise ValueError


def check_pattern_length(flag: str, pattern: tuple[int, ...], num_layers: int) -> None:
    if len(pattern) != num_layers:
        raise ConfigError(
            f"{flag} lists {len(pattern)} layers; give a 0 or 1 for each of the model's "
            f"{num_layers} layers."
        )


@dataclass(frozen=True)
class Text:
    metavar: str
    is_path: bool = False

    def __call__(self, word: str) -> str:
        if not word.strip() or "\0" in word:  # an unset shell variable expands to this
            raise _expected("a value", word)
        if self.is_path and word.startswith("~/"):  # no shell expands the values in --config
            return str(Path(word).expanduser())
        return word


@dataclass(frozen=True)
class ImportName:
    """The name of an object in the user's code, or else one of `built_in`."""

    built_in: Choice | None = None

    @property
    def metavar(self) -> str:
        return f"{self.built_in.metavar}|MODULE:NAME" if self.built_in else "MODULE:NAME"

    def __call__(self, word: str) -> str:
        if is_import_name(word):
            return word
        if self.built_in and not re.search("[.:]", word):
            return self.built_in(word)
        raise _expected("module:name or file.py:name, such as my_code:Mine", word)


COUNT = Integer(0)
POSITIVE = Integer(1)
SIZE = Integer(1, 2**31 - 1)  # of one tensor dimension
BATCH = Integer(1, 2**20)
RANKS = Integer(1, 2**20)
LAYERS = Integer(1, 10_000)
NUMBER = Float()
ABOVE_ZERO = Float(positive=True)
DURATION = Float(positive=True, maximum=1e9)
FRACTION = Float(below=1)
WORD = Text("WORD")
IMPORT_NAME = ImportName()
FILE = Text("FILE", is_path=True)
DIR = Text("DIR", is_path=True)
PATH = Text("PATH", is_path=True)


def _expected(wanted: str, word: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"expected {wanted}, not {shorten(word)!r}")
