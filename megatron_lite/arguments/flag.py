"""`Flag`, one row of the flag table; `Flags`, a run's parsed values; and the argparse glue."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from typing import Any, Literal, TypeVar

from megatron_lite.arguments.parser import Parser
from megatron_lite.arguments.values import ValueType
from megatron_lite.config import FLAG_CONFIGS, PretrainConfig, RecipeConfig

ConfigT = TypeVar("ConfigT")
_FIELD_DEFAULTS = {
    f.name: f.default for config in FLAG_CONFIGS for f in fields(config) if f.default is not MISSING
}


@dataclass(frozen=True)
class Flag:
    name: str
    value_type: ValueType | None = None  # None: a switch
    help: str = ""
    default: object = ...  # if left out, the default of the config field that it fills
    _: KW_ONLY
    nargs: Literal["+", "*", 3] | None = None  # as in argparse; None is one value
    accumulates: bool = False  # if given twice; otherwise the last mention wins
    alt_name: str | None = None  # a second spelling, passed to argparse
    alias_for: str | None = None  # the flags that it stands for; one with no value takes its own
    needs: str | None = None  # "--flag" or "--flag value", without which this one has no effect
    only: type[RecipeConfig] = RecipeConfig  # the recipes that take it
    required: bool = False
    ours: bool = False  # Megatron has no such flag

    def __post_init__(self) -> None:
        if self.default is ...:
            takes_one_value = self.value_type and not self.nargs
            default = _FIELD_DEFAULTS.get(self.dest) if takes_one_value else None
            object.__setattr__(self, "default", default)

    @property
    def spellings(self) -> tuple[str, ...]:
        """As in Megatron, a switch `--no-x` may also be written `--disable-x`."""
        is_negative = self.value_type is None and self.name.startswith("--no-")
        other = self.name.replace("--no-", "--disable-") if is_negative else self.alt_name
        return (self.name, other) if other else (self.name,)

    @property
    def dest(self) -> str:
        """Its attribute in `Flags`, and its config field. The switch `--no-x` turns `x` off."""
        name = self.name if self.value_type else self.name.removeprefix("--no-")
        return name.removeprefix("--").replace("-", "_")

    @property
    def value_if_absent(self) -> object:
        if self.value_type is None:
            return self.name.startswith("--no-")
        return () if self.nargs in ("+", "*") else self.default

    @property
    def description(self) -> str:
        parts = [self.help or f"same as {self.alias_for}"]
        if self.default is not None:
            parts.append(f"(default {self.default})")
        return " ".join(parts)

    def read(self, words: Sequence[str]) -> object:
        """Convert the strings that follow the flag. Raises ArgumentTypeError."""
        if self.value_type is None:
            return not self.value_if_absent
        fewest, most = {None: (1, 1), 3: (3, 3), "+": (1, None), "*": (0, None)}[self.nargs]
        if not fewest <= len(words) <= (most or len(words)):
            wanted = f"{fewest} value{'s' * (fewest > 1)}{'' if most else ' or more'}"
            raise argparse.ArgumentTypeError(f"expected {wanted}, not {len(words)}")
        return tuple(map(self.value_type, words)) if self.nargs else self.value_type(words[0])


class Flags:
    """Parsed flags. `flags.seq_length` is the value or its default; `given` holds no defaults.

    It also collects the notes that the run prints at start-up.
    """

    def __init__(
        self,
        table: Sequence[Flag],
        given: Mapping[str, Any],
        recipe: type[RecipeConfig] = PretrainConfig,
    ) -> None:
        self._table, self.recipe = table, recipe
        self.given = dict(given)  # by flag name, in the order in which they took effect
        self.typed = tuple(given)  # the names that the user wrote, without what they imply
        self.notes: list[str] = []
        self.values = {flag.dest: given.get(flag.name, flag.value_if_absent) for flag in table}

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["values"][name]
        except KeyError:
            raise AttributeError(name) from None

    def present(self, *names: str) -> list[str]:
        """Those of the named flags that were given, in the order of their last mention."""
        return [name for name in self.given if name in names]

    def without(self, *names: str) -> "Flags":
        """These flags as if the named ones had not been given. Both add to the same notes."""
        given = {name: value for name, value in self.given.items() if name not in names}
        fewer = Flags(self._table, given, self.recipe)
        fewer.notes = self.notes
        return fewer

    def as_typed(self, name: str) -> str:
        """A given flag with its value, for messages: `--num-layers 4`."""
        value = self.given[name]
        words = () if isinstance(value, bool) else value if isinstance(value, tuple) else (value,)
        return " ".join([name, *(str(word).removesuffix(".0") for word in words)])

    def to_config(self, config_class: type[ConfigT], **derived: Any) -> ConfigT:
        """Build a config. A field not in `derived` takes the flag of its name, or its default."""
        names = {field.name for field in fields(config_class)}  # type: ignore[arg-type]
        plain = {name: self.values[name] for name in names & self.values.keys() - derived.keys()}
        return config_class(**plain, **derived)


def add_flags(parser: Parser, title: str, flags: Iterable[Flag], *, hidden: bool = False) -> None:
    """Add an argument group. Only given flags appear in the namespace, under their full names."""
    group = parser.add_argument_group(None if hidden else title)
    for flag in flags:
        group.add_argument(
            *flag.spellings,
            action=_StoreFlag,
            flag=flag,
            dest=flag.name,
            required=flag.required,
            default=argparse.SUPPRESS,
            nargs=0 if flag.value_type is None else flag.nargs or 1,
            metavar=flag.value_type.metavar if flag.value_type else None,
            help=argparse.SUPPRESS if hidden else flag.description.replace("%", "%%"),
        )


class _StoreFlag(argparse.Action):
    def __init__(self, flag: Flag, **options: Any) -> None:
        super().__init__(**options)
        self.flag = flag

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        earlier = vars(namespace).pop(self.dest, ())  # so that the order is that of last mention
        try:
            setattr(
                namespace,
                self.dest,
                self.flag.read([*earlier, *values] if self.flag.accumulates else values),
            )
        except argparse.ArgumentTypeError as error:
            parser.bad_values.append(f"{option}: {str(error).rstrip('.')}.")
            setattr(namespace, self.dest, ())
