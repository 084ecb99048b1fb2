"""The argument parser of every command. It raises ConfigError, and suggests fixes for typos."""

import argparse
import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from megatron_lite.errors import ConfigError

TYPO_SIMILARITY = 0.85  # difflib's ratio, from which two names are taken for the same


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})
        # argparse takes `-1e-4` for a flag, and would complain of a missing value, not a bad one.
        self._negative_number_matcher = re.compile(r"-\.?\d")
        self.bad_values: list[str] = []  # messages, held back so that one run shows every mistake

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, unknown = self.parse_known_args(args, namespace)
        if problems := self.bad_values + ([self.explain_unknown(unknown)] if unknown else []):
            raise ConfigError("\n".join(problems))
        return namespace

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message.removeprefix('argument ').rstrip('.')}.")

    def explain_unknown(self, words: Sequence[str]) -> str:
        flags = dict.fromkeys(w.partition("=")[0] for w in words if re.match(r"--?[^\W\d]", w))
        if not flags:
            return (
                f"{shorten(words[0])!r} follows no flag that takes it; a switch has no value, and "
                "a value with spaces needs quotes."
            )
        return "\n".join(self.explain_flag(flag) for flag in flags)

    def explain_flag(self, name: str) -> str:
        known = (option for action in self._actions for option in action.option_strings)
        if close := closest_match(name, known):
            return f"unknown flag {shorten(name)}; did you mean {close}?"
        return f"unknown flag {shorten(name)}; --help lists the flags."


def closest_match(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` most likely misspells or abbreviates."""
    by_key = {normalize_name(name): name for name in known}
    key = normalize_name(shorten(word))
    longer = sorted((name for name in by_key if name.startswith(key)), key=len)
    matches = (
        difflib.get_close_matches(key, by_key, n=1, cutoff=TYPO_SIMILARITY)
        or (longer if len(key) >= 4 else [])
        or difflib.get_close_matches(key, by_key, n=1, cutoff=0.65)
    )
    return by_key[matches[0]] if matches else None


def shorten(word: str) -> str:
    return word if len(word) <= 80 else f"{word[:77]}..."


def normalize_name(word: str) -> str:
    return word.lower().replace("_", "-").lstrip("-")
