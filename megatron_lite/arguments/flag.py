"""What the table says of one flag, how argparse is told of it, and the values that a user gave."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal, TypeVar

from megatron_lite.arguments.values import ValueType
from megatron_lite.config import PretrainConfig, RecipeConfig

Section = TypeVar("Section")


@dataclass(frozen=True)
class Flag:
    name: str
    kind: ValueType | None = None  # None: a switch
    help: str = ""
    default: object = None
    _: KW_ONLY
    words: Literal["+", "*", 3] | None = None  # how many values, where that is not one
    also: str | None = None  # another spelling
    means: str | None = None  # "--flag" or "--flag value", which this one stands for
    needs: str | None = None  # "--flag" or "--flag value", without which this one has no effect
    only: type[RecipeConfig] = RecipeConfig  # the recipes that take it
    ours: bool = False  # Megatron has no such flag

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.name, self.also) if self.also else (self.name,)

    @property
    def attribute(self) -> str:
        """The name of its value, and of its config field. `--no-x` turns `x` off."""
        return self.name.removeprefix("--no-").removeprefix("--").replace("-", "_")

    @property
    def unset(self) -> object:
        """The value where the flag is not given."""
        if self.kind is None:
            return self.name.startswith("--no-")
        return () if self.words in ("+", "*") else self.default

    @property
    def description(self) -> str:
        parts = [self.help or f"same as {self.means}"]
        if self.default is not None:
            parts.append(f"(default {self.default})")
        return " ".join(parts)

    def read(self, words: Sequence[str]) -> object:
        """The value where it is given. Raises ArgumentTypeError."""
        if self.kind is None:
            return not self.unset
        fewest, most = {None: (1, 1), 3: (3, 3), "+": (1, None), "*": (0, None)}[self.words]
        if not fewest <= len(words) <= (most or len(words)):
            wanted = f"{fewest} value{'s' * (fewest > 1)}{'' if most else ' or more'}"
            raise argparse.ArgumentTypeError(f"expected {wanted}, not {len(words)}")
        return tuple(map(self.kind, words)) if self.words else self.kind(words[0])


class Flags:
    """The flags of a run. `flags.seq_length` is the value or its default; `given` has no default.

    It also collects the notes that the run prints at start-up.
    """

    def __init__(
        self,
        table: Iterable[Flag],
        given: Mapping[str, Any],
        recipe: type[RecipeConfig] = PretrainConfig,
    ) -> None:
        self.recipe = recipe
        self.given = dict(given)  # by flag name, in the order in which they took effect
        self.notes: list[str] = []
        self.values = {flag.attribute: given.get(flag.name, flag.unset) for flag in table}

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["values"][name]
        except KeyError:
            raise AttributeError(name) from None

    def among(self, *names: str) -> list[str]:
        """Those of the named flags that were given."""
        return [name for name in self.given if name in names]

    def typed(self, name: str) -> str:
        """A given flag as its user would recognise it."""
        value = self.given[name]
        words = () if isinstance(value, bool) else value if isinstance(value, tuple) else (value,)
        return " ".join([name, *(str(word).removesuffix(".0") for word in words)])

    def section(self, section: type[Section], **derived: Any) -> Section:
        """A config dataclass, each field from the flag of its name unless it is derived."""
        names = [field.name for field in fields(section)]  # type: ignore[arg-type]
        plain = {name: self.values[name] for name in names if name not in derived}
        return section(**plain, **derived)


def add_flags(
    parser: argparse.ArgumentParser, title: str, flags: Iterable[Flag], *, hidden: bool = False
) -> None:
    """Add a group. The namespace gains an entry, under the flag's name, for each flag given."""
    group = parser.add_argument_group(None if hidden else title)
    for flag in flags:
        group.add_argument(
            *flag.spellings,
            action=_Store,
            flag=flag,
            dest=flag.name,
            default=argparse.SUPPRESS,
            nargs=0 if flag.kind is None else flag.words or 1,
            metavar=flag.kind.metavar if flag.kind else None,
            help=argparse.SUPPRESS if hidden else flag.description.replace("%", "%%"),
        )


class _Store(argparse.Action):
    def __init__(self, flag: Flag, **options: Any) -> None:
        super().__init__(**options)
        self.flag = flag

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        vars(namespace).pop(self.dest, None)  # so that the order is that of last mention
        try:
            setattr(namespace, self.dest, self.flag.read(values))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
