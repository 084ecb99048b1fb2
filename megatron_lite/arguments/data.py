"""Parses the data flags: blends, splits and named sets. No dataset is opened here."""

import json
import math
import os
import re
from collections.abc import Sequence

from megatron_lite.arguments.flag import Flags
from megatron_lite.arguments.parser import shorten
from megatron_lite.arguments.text_files import read_text
from megatron_lite.config import Blend, DataConfig
from megatron_lite.errors import ConfigError

MAX_LIST_BYTES = 16 * 1024 * 1024
SPLITS = ("train", "valid", "test")
PER_SPLIT_FILE = "--per-split-data-args-path"

_NAMED = re.compile(r"(\w[\w.+-]*)=(.*)", re.DOTALL)
_SPLIT_VALUE = r"(?:\d+\.?\d*|\.\d+)%?"


def data_from_flags(flags: Flags) -> DataConfig:
    _check_sources(flags)
    combined = None
    if flags.data_path:
        combined = _parse_blend("--data-path", flags.data_path)
    elif path := flags.data_args_path:
        words = read_text("--data-args-path", path, MAX_LIST_BYTES).split()
        combined = _parse_blend(f"--data-args-path {path}", words)
    train, valid, test = _per_split_blends(flags)
    return flags.to_config(
        DataConfig,
        data_path=combined,
        split=_split_from_flags(flags, combined),
        train_data_path=train,
        valid_data_path=valid,
        test_data_path=test,
    )


def _check_sources(flags: Flags) -> None:
    combined = flags.present("--mock-data", "--data-path", "--data-args-path")
    lists = flags.present(*(f"--{split}-data-path" for split in SPLITS))
    file = flags.present(PER_SPLIT_FILE)
    if file and (others := combined + lists):
        raise ConfigError(f"{PER_SPLIT_FILE} and {others[0]} cannot go together; keep one.")
    if combined and lists and flags.recipe.default_split:  # which would also hold data out
        raise ConfigError(
            f"{combined[0]} and {lists[0]} cannot go together; give --train-data-path beside "
            f"{lists[0]}, or cut --data-path with --split."
        )
    if (per_split := lists + file) and flags.split:
        raise ConfigError(
            f"--split cannot go with {per_split[0]}, whose data is used whole; remove one."
        )


def _split_from_flags(flags: Flags, combined: Blend | None) -> tuple[float, float, float] | None:
    if flags.mock_data:
        if flags.split:
            flags.notes.append("--split has no effect with --mock-data, which is cut 1,1,1")
        return (1.0, 1.0, 1.0)
    if flags.split is None:
        if split := flags.recipe.default_split if combined else None:
            flags.notes.append("no --split was given; using {:g},{:g},{:g}".format(*split))
        return split
    # Launch scripts pass it with stray quotes, brackets and slashes, which Megatron ignores.
    words = re.findall(r"""[^\s,;:/'"()\[\]]+""", flags.split)
    shares = [float(word.rstrip("%")) for word in words if re.fullmatch(_SPLIT_VALUE, word)]
    if len(shares) != len(words) or len(shares) > 3 or not 0 < sum(shares) < math.inf:
        raise ConfigError(
            f"--split {shorten(flags.split)} must be the shares of training, validation and test, "
            "as in 98,2,0."
        )
    train, valid, test = [*shares, 0.0, 0.0][:3]
    if not train and not flags.skip_train:
        raise ConfigError(
            f"--split {flags.split} leaves nothing to train on; give the first share a value, or "
            "add --skip-train."
        )
    return train, valid, test


def _per_split_blends(flags: Flags) -> list[Blend | None]:
    if path := flags.per_split_data_args_path:
        lists = {s: (f'"{s}" in {path}', words) for s, words in _read_lists(path).items()}
    else:
        lists = {s: (f"--{s}-data-path", flags.values[f"{s}_data_path"]) for s in SPLITS}
    blends = []
    for split, (source, words) in lists.items():
        named = None if split == "train" else _named_sets(source, words)
        blends.append(named or (_parse_blend(source, words) if words else None))
    return blends


def _read_lists(path: str) -> dict[str, list[str]]:
    text = read_text(PER_SPLIT_FILE, path, MAX_LIST_BYTES)
    try:
        document = json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}.") from None
    except RecursionError:
        document = None
    if isinstance(document, dict) and document.keys() <= set(SPLITS):
        values = {split: document.get(split) or [] for split in SPLITS}
        lists = {split: v.split() if isinstance(v, str) else v for split, v in values.items()}
        if all(isinstance(v, list) and all(isinstance(w, str) for w in v) for v in lists.values()):
            return lists
    raise ConfigError(
        f'{PER_SPLIT_FILE} {path} must be a JSON object with the keys "train", "valid" and "test", '
        "each a string or a flat list."
    )


def _parse_blend(source: str, words: Sequence[str]) -> Blend:
    if not words:
        raise ConfigError(f"{source} names no data.")
    weights = [_as_weight(word) for word in words[::2]]
    numbers = [weight for weight in weights if weight is not None]
    if len(words) % 2 or len(numbers) < len(weights):
        stray = next((w for w in words if _as_weight(w) is not None and not _exists(w)), None)
        if stray:
            raise ConfigError(
                f"{source} has the weight {shorten(stray)}, but is not a list of WEIGHT PATH "
                "pairs; put a weight before every path, or before none."
            )
        return Blend(tuple(words))
    for weight, path in zip(numbers, words[1::2], strict=True):
        if not 0 <= weight * len(numbers) < math.inf:
            raise ConfigError(
                f"{source} gives {path} the weight {weight:g}; give a number from 0 to 1e300."
            )
    if not any(numbers):
        raise ConfigError(f"{source} gives all its data the weight 0; raise one above that.")
    return Blend(tuple(words[1::2]), tuple(numbers))


def _named_sets(source: str, words: Sequence[str]) -> Blend | None:
    """Parse NAME=PATH words. A path that exists, such as lang=en/a.jsonl, stays a path."""
    matches = [None if _exists(word) else _NAMED.fullmatch(word) for word in words]
    if not (named := [match for match in matches if match]):
        return None
    for word, match in zip(words, matches, strict=True):
        if not match or not match[2]:
            raise ConfigError(
                f"{source} names its sets, so write {shorten(word)!r} as NAME=PATH too."
            )
        if match[1] == "all":
            raise ConfigError(f"{source}: `all` is reserved for the total; choose another name.")
    return Blend(tuple(match[2] for match in named), names=tuple(match[1] for match in named))


def _as_weight(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _exists(word: str) -> bool:
    # Path.exists raises on a name that is too long, or without permission.
    return any(map(os.path.exists, (word, f"{word}.idx")))
