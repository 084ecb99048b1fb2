"""Reads the command line and its --config file into `Flags`."""

import argparse
import difflib
import re
import textwrap
from collections.abc import Container, Mapping, Sequence
from typing import Any

from megatron_lite.arguments.compat import IGNORED_FLAGS, refusal_reason
from megatron_lite.arguments.flag import Flags, add_flags
from megatron_lite.arguments.muon import without_dist_muon
from megatron_lite.arguments.other_trainers import advice_for
from megatron_lite.arguments.parser import (
    TYPO_SIMILARITY,
    Parser,
    closest_match,
    normalize_name,
    shorten,
)
from megatron_lite.arguments.table import FLAGS, GROUPS, MUTUALLY_EXCLUSIVE
from megatron_lite.config import RECIPES, PretrainConfig, RecipeConfig
from megatron_lite.errors import ConfigError


def read_flags(argv: Sequence[str], recipe: type[RecipeConfig] | None) -> Flags:
    parser = _TrainingParser(_choose_recipe(argv, recipe))
    namespace = argparse.Namespace()
    given, from_file, problems = vars(namespace), {}, []
    try:
        parser.parse_args(argv, namespace)
    except ConfigError as error:  # held back, so that the file's mistakes are shown with these
        problems.append(str(error))
    if path := given.get("--config"):
        from megatron_lite.arguments.config_file import read_config_file  # YAML is slow to import

        try:
            from_file = read_config_file(path, FLAGS + IGNORED_FLAGS, parser.explain_key)
        except ConfigError as error:
            problems.append(str(error))
    if problems:
        raise ConfigError("\n".join(problems))
    overridden = {n for group in MUTUALLY_EXCLUSIVE if given.keys() & group for n in group}
    kept = from_file.keys() - overridden - given.keys()
    given = {name: value for name, value in from_file.items() if name in kept} | given
    recipe = _choose_recipe(given, recipe)
    if recipe.flag:
        given[recipe.flag] = True
    _check_mutually_exclusive(given)
    _check_recipe(given, recipe)
    flags = Flags(FLAGS, _resolve_aliases(without_dist_muon(given)), recipe)
    flags.typed = tuple(given)
    return flags


def _choose_recipe(
    names: Container[str | None], of_command: type[RecipeConfig] | None
) -> type[RecipeConfig]:
    """The command's recipe, unless a flag selects another. With no command, its own flags do."""
    implied = {flag.only for flag in FLAGS if flag.name in names and not of_command}
    recipe = of_command or PretrainConfig
    for other in RECIPES.values():  # each comes after the one that it extends
        if (other.flag in names or other in implied) and not issubclass(recipe, other):
            recipe = other
    return recipe


def given_hints(flags: Flags) -> tuple[str, ...]:
    return tuple(flags.present(*(flag.name for flag in IGNORED_FLAGS)))


def changed_flags(flags: Flags) -> tuple[str, ...]:
    """The flags that the user wrote, with their values, less hints and those at their defaults."""
    defaults = {flag.name: flag.value_if_absent for flag in FLAGS if flag.name != flags.recipe.flag}
    names = (name for name in flags.typed if name in defaults and name in flags.given)
    return tuple(flags.as_typed(name) for name in names if flags.given[name] != defaults[name])


def no_effect_notes(flags: Flags, resolved: Mapping[str, object]) -> list[str]:
    """Start-up notes on the flags that do nothing. `resolved` holds every flag's final value."""
    notes = []
    if ignored := given_hints(flags):
        notes.append(f"ignoring these hints, which never change the maths: {' '.join(ignored)}")
    by_name = {flag.name: flag for flag in FLAGS}
    for flag in FLAGS:
        if flag.needs and flag.name in flags.given:
            name, _, wanted = flag.needs.partition(" ")
            needed = by_name[name]
            value = resolved[needed.dest]
            if value not in wanted.split(" or ") if wanted else value == needed.value_if_absent:
                above = " above 1" if needed.default == 1 else ""
                notes.append(f"{flag.name} has no effect without {flag.needs}{above}")
    return notes


class _TrainingParser(Parser):
    def __init__(self, recipe: type[RecipeConfig]) -> None:
        ignored = "Megatron's hints are accepted, listed at start-up and ignored: "
        ignored += " ".join(sorted(flag.name for flag in IGNORED_FLAGS))
        super().__init__(
            prog=f"megatron-lite {recipe.name}",
            usage="%(prog)s [flags]",
            description=f"{recipe.summary}\n{recipe.model_advice}",
            epilog=textwrap.fill(ignored, width=78, break_on_hyphens=False),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        # Other recipes' flags are parsed too, so that they can be refused by name.
        foreign = [flag for flag in FLAGS if not issubclass(recipe, flag.only)]
        for title, flags in GROUPS.items():
            add_flags(self, title, [flag for flag in flags if flag not in foreign])
        add_flags(self, "", [*IGNORED_FLAGS, *foreign], hidden=True)

    def explain_flag(self, name: str) -> str:
        return self.explain_key(name, group="")

    def explain_key(self, name: str, group: str) -> str:
        """Explain an unknown name under a config file's `group`. It may be `--section.flag`."""
        shown, key = shorten(name), normalize_name(shorten(name.rpartition(".")[2] or name))
        if advice := advice_for(f"{group}.{name.lstrip('-')}"):
            return f"{shown} is another trainer's flag; {advice}."
        implemented = ["--help", *(flag.name for flag in FLAGS)]
        by_key = {normalize_name(flag.name): flag for flag in FLAGS + IGNORED_FLAGS}
        if key not in by_key and (reason := refusal_reason(f"--{key}")):
            # The refused pattern --fp8-* also matches typos in the FP8 flags that are supported.
            close = key.startswith("fp8-") and closest_match(key, implemented)
            suggestion = f" The nearest is {close}." if close else ""
            return f"{shown} is not supported: {reason}.{suggestion}"
        meant = difflib.get_close_matches(key, by_key, n=1, cutoff=TYPO_SIMILARITY)
        if meant and by_key[meant[0]] in IGNORED_FLAGS:
            return (
                f"unknown flag {shown}; the Megatron flag that it resembles is ignored here, so "
                "leave it out."
            )
        if close := closest_match(key, implemented):
            return f"unknown flag {shown}; did you mean {close}?"
        return f"unknown flag {shown}; --help lists the flags."


def _check_mutually_exclusive(given: Mapping[str, Any]) -> None:
    for group in MUTUALLY_EXCLUSIVE:
        if len(both := [name for name in group if name in given]) > 1:
            raise ConfigError(f"{' and '.join(both)} cannot go together; keep one.")


def _check_recipe(given: Mapping[str, Any], recipe: type[RecipeConfig]) -> None:
    if foreign := [f for f in FLAGS if f.name in given and not issubclass(recipe, f.only)]:
        other = foreign[0].only
        names = [flag.name for flag in foreign if flag.only is other]
        ways = " or ".join(filter(None, (f"`megatron-lite {other.name}`", other.flag)))
        fix = "" if other is PretrainConfig else f", or use {ways}"
        verb, pronoun = ("applies", "it") if len(names) == 1 else ("apply", "them")
        raise ConfigError(
            f"{' and '.join(names)} {verb} only to {other.title}; remove {pronoun}{fix}."
        )


def _resolve_aliases(given: Mapping[str, Any]) -> dict[str, Any]:
    resolved = dict(given)
    for flag in FLAGS:
        if not (flag.alias_for and flag.name in given):
            continue
        for target in re.split(" (?=--)", flag.alias_for):
            name, _, value = target.partition(" ")
            meant = value or given[flag.name]
            if resolved.setdefault(name, meant) != meant:
                raise ConfigError(
                    f"{flag.name} means {flag.alias_for}, and cannot go with {name} {given[name]}; "
                    "keep one."
                )
    return resolved
