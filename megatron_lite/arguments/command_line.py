"""Reads the command line and its --config file into `Flags`, by the rules in the table."""

import argparse
import textwrap
from collections.abc import Container, Mapping, Sequence
from typing import Any

from megatron_lite.arguments.compat import IGNORED_FLAGS, refusal
from megatron_lite.arguments.config_file import read_config_file
from megatron_lite.arguments.flag import Flags, add_flags
from megatron_lite.arguments.parser import Parser, nearest
from megatron_lite.arguments.table import FLAGS, GROUPS, MUTUALLY_EXCLUSIVE
from megatron_lite.config import RECIPES, PretrainConfig, RecipeConfig
from megatron_lite.errors import ConfigError


def read_flags(words: Sequence[str], recipe: type[RecipeConfig] | None) -> Flags:
    parser = _TrainingParser(_selected(words) or recipe or PretrainConfig)
    given = vars(parser.parse_args(words))
    if path := given.get("--config"):
        displaced = {
            name for rivals in MUTUALLY_EXCLUSIVE if given.keys() & rivals for name in rivals
        }
        from_file = read_config_file(path, FLAGS + IGNORED_FLAGS, parser.explain_flag)
        kept = from_file.keys() - displaced - given.keys()
        given = {name: value for name, value in from_file.items() if name in kept} | given
    own = [flag.only for flag in FLAGS if flag.name in given and flag.only.flag]
    recipe = _selected(given) or recipe or (own[0] if own else PretrainConfig)
    if recipe.flag:
        given[recipe.flag] = True
    _check_rivals(given)
    _check_recipe(given, recipe)
    return Flags(FLAGS, _resolve_spellings(given), recipe)


def _selected(names: Container[str | None]) -> type[RecipeConfig] | None:
    return next((recipe for recipe in RECIPES.values() if recipe.flag in names), None)


def idle_flag_notes(flags: Flags, settled: Mapping[str, object]) -> list[str]:
    """Say which flags do nothing in this run. `settled` holds the final value of each attribute."""
    notes = []
    if hints := flags.among(*(hint.name for hint in IGNORED_FLAGS)):
        notes.append(f"ignoring these hints, which never change the maths: {' '.join(hints)}")
    by_name = {flag.name: flag for flag in FLAGS}
    for flag in FLAGS:
        if flag.needs and flag.name in flags.given:
            name, _, wanted = flag.needs.partition(" ")
            needed = by_name[name]
            value = settled[needed.attribute]
            if value != wanted if wanted else value == needed.unset:
                above = " above 1" if needed.default == 1 else ""
                notes.append(f"{flag.name} has no effect without {flag.needs}{above}")
    return notes


class _TrainingParser(Parser):
    def __init__(self, recipe: type[RecipeConfig]) -> None:
        hints = "Megatron's hints are accepted, listed at start-up and ignored: "
        hints += " ".join(sorted(hint.name for hint in IGNORED_FLAGS))
        super().__init__(
            prog=f"megatron-lite {recipe.name}",
            usage="%(prog)s [flags]",
            description=recipe.description,
            epilog=textwrap.fill(hints, width=78, break_on_hyphens=False),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        # Other recipes' flags are parsed too, so that they can be refused by name.
        foreign = [flag for flag in FLAGS if not issubclass(recipe, flag.only)]
        for title, flags in GROUPS.items():
            add_flags(self, title, [flag for flag in flags if flag not in foreign])
        add_flags(self, "", [*IGNORED_FLAGS, *foreign], hidden=True)

    def explain_flag(self, name: str) -> str:
        if not (reason := refusal(name)):
            return super().explain_flag(name)
        # One pattern covers the FP8 flags that we lack, and so also the typos in those we have.
        close = name.startswith("--fp8-") and nearest(name, (flag.name for flag in FLAGS))
        return f"{name} is not supported: {reason}." + (
            f" The nearest is {close}." if close else ""
        )


def _check_rivals(given: Mapping[str, Any]) -> None:
    for rivals in MUTUALLY_EXCLUSIVE:
        if len(both := [name for name in rivals if name in given]) > 1:
            raise ConfigError(f"{' and '.join(both)} cannot go together; keep one.")


def _check_recipe(given: Mapping[str, Any], recipe: type[RecipeConfig]) -> None:
    if foreign := [f for f in FLAGS if f.name in given and not issubclass(recipe, f.only)]:
        other = foreign[0].only
        names = [flag.name for flag in foreign if flag.only is other]
        fix = (
            f", or fine-tune with `megatron-lite {other.name}` or {other.flag}"
            if other.flag
            else ""
        )
        verb, pronoun = ("applies", "it") if len(names) == 1 else ("apply", "them")
        raise ConfigError(
            f"{' and '.join(names)} {verb} only to {other.title}; remove {pronoun}{fix}."
        )


def _resolve_spellings(given: Mapping[str, Any]) -> dict[str, Any]:
    resolved = dict(given)
    for flag in FLAGS:
        if flag.means and flag.name in given:
            name, _, value = flag.means.partition(" ")
            meant = value or given[flag.name]
            if resolved.setdefault(name, meant) != meant:
                raise ConfigError(
                    f"{flag.name} means {flag.means}, and cannot go with {name} {given[name]}; "
                    "keep one."
                )
    return resolved
