"""Finds the data files that a path stands for: a file, a pattern, a folder, or a saved dataset.

Their order depends on names alone, so every rank and every resumed run reads the same rows.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_lite.arguments.text_files import read_text
from megatron_lite.data import arrow, compression
from megatron_lite.data.compression import format_suffix
from megatron_lite.data.patterns import matching_files
from megatron_lite.data.readers import CSV_SUFFIXES, JSON_SUFFIXES, STDIN, TEXT_SUFFIXES
from megatron_lite.errors import ConfigError, DataError

DATA_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *TEXT_SUFFIXES, *arrow.SUFFIXES)

_STATE, _DATASET_DICT = "state.json", "dataset_dict.json"  # which `save_to_disk` writes
_MAX_STATE_BYTES = 2**24
_CACHE = r"cache-[0-9a-f]{16}.*\.arrow"  # which `Dataset.map` leaves beside the shards
_DATASETS_JSON = r"(dataset_(dict|infos?)|state)\.json"
_METADATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|requirements|(md5|sha\d+|check)sums?)"
    r"([-_]\w+)?(\.(md|txt|rst|cff))?"
    rf"|{_DATASETS_JSON}|(_?metadata|manifest|summary|stat(istic)?s|config|index)\.json"
    rf"|metadata\.(jsonl|csv)|{_CACHE}|_success|_(common_)?metadata",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test|val(?:id|idation)?|dev|eval)(?![a-z])")
_NUMBERED = re.compile(r"(.*?)\d+-of-(\d+)")


@dataclass
class Shards:
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the user: what is read, and what is not


def find_shards(flag: str, path: str, suffixes: Sequence[str] = DATA_SUFFIXES) -> Shards:
    """The files to read for `path`, in order. Of a folder, those that have one of `suffixes`."""
    if os.path.isdir(path):  # noqa: PTH112 (false also for a name that is too long)
        shards = _folder_shards(flag, Path(path), suffixes)
    elif os.path.lexists(path):
        shards = Shards([path])
    elif path == STDIN:
        raise ConfigError(f"{flag} cannot read standard input; save the rows in a file.")
    elif re.search(r"[*?[]", path):
        shards = _pattern_shards(flag, path, suffixes)
    else:
        shards = Shards([path])
    for file in shards.files:
        try:
            Path(file).stat()
        except OSError as error:
            if os.path.islink(file):  # noqa: PTH114
                raise DataError(f"{flag} {file} is a broken symbolic link.") from None
            raise DataError(f"{flag} {file} cannot be read: {error.strerror}.") from None
    return shards


def _pattern_shards(flag: str, pattern: str, suffixes: Sequence[str]) -> Shards:
    shards, matched, left_out = Shards(), [], []
    for name in matching_files(flag, pattern):
        if _is_metadata_match(name, pattern):
            left_out.append(name)
        elif Path(name).is_dir():
            inner = _folder_shards(flag, Path(name), suffixes)
            shards.files += inner.files
            shards.notes += inner.notes
        else:
            shards.files.append(name)
            matched.append(name)
    if not shards.files:
        but = f" but {_listed(left_out)}" if left_out else ""
        raise ConfigError(f"{flag} {pattern} names no file{but}.")
    if left_out:
        shards.notes.append(_describe(pattern, shards.files, left_out))
    shards.notes += _likely_copies(pattern, matched)
    if not re.search(r"\d\*|\d-(of|\*)|[?[]", Path(pattern).name):  # else it picks some by number
        shards.notes += _missing_shards(pattern, matched)
    return shards


def _is_metadata_match(name: str, pattern: str) -> bool:
    """A pattern asks for every match that may be data, and for the suffix that it spells out."""
    base = Path(name).name
    if re.fullmatch(_CACHE, base):  # `*.arrow` would read a dataset's rows twice
        return "cache" not in Path(pattern).name
    if re.fullmatch(_DATASETS_JSON, base):
        return True
    is_asked_for = format_suffix(base) in DATA_SUFFIXES or not pattern.endswith("*")
    return bool(_METADATA.fullmatch(base)) and not is_asked_for


def _folder_shards(flag: str, folder: Path, suffixes: Sequence[str]) -> Shards:
    found: list[Path] = []
    others: list[Path] = []
    try:
        _walk(flag, folder, suffixes, found, others, set())
    except OSError as error:
        raise DataError(f"{flag} {error.filename} cannot be listed: {error.strerror}.") from None
    names = [str(path.relative_to(folder)) for path in found]
    left_out = [str(path.relative_to(folder)) for path in others]
    if not found:
        only = f", only {_listed(left_out)}" if left_out else ""
        raise DataError(
            f"{flag} {folder} holds no data files{only}. Their names must end in "
            f"{', '.join(suffixes)}; for others, give a pattern such as '{folder}/*'."
        )
    _check_one_split(flag, folder, names)
    _check_one_copy(flag, folder, names)
    warnings = _missing_shards(str(folder), names) + _likely_copies(str(folder), names)
    return Shards(list(map(str, found)), [_describe(str(folder), names, left_out), *warnings])


def _walk(
    flag: str,
    folder: Path,
    suffixes: Sequence[str],
    found: list[Path],
    others: list[Path],
    seen: set[Path],
) -> None:
    """Add each file under `folder` to `found` or `others`. No link leads into a folder twice."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    entries = sorted(folder.iterdir())
    if (saved := _saved_dataset(flag, folder)) is not None:
        found += [path for path in saved if not path.is_dir()]
        others += sorted(set(entries) - set(saved))
        for split in filter(Path.is_dir, saved):
            _walk(flag, split, suffixes, found, others, seen)
        return
    for path in entries:
        if path.name.startswith(".") or path.name == "__MACOSX" or _METADATA.fullmatch(path.name):
            others.append(path)
        elif path.is_dir():
            _walk(flag, path, suffixes, found, others, seen)
        elif format_suffix(path.name) in suffixes or _is_bare_archive(path):
            found.append(path)
        else:
            others.append(path)


def _is_bare_archive(path: Path) -> bool:
    """Such as `00.zst`, which is read as JSON lines."""
    return (
        path.suffix.lower() in compression.SUFFIXES and not format_suffix(path.name)[1:].isalpha()
    )


def _saved_dataset(flag: str, folder: Path) -> list[Path] | None:
    """The shards of a `datasets.Dataset`, or the only split of a `DatasetDict`. Else None."""
    if (folder / _DATASET_DICT).is_file():
        names = _read_list(flag, folder / _DATASET_DICT, "splits")
        if len(names) > 1:
            example = folder / ("train" if "train" in names else names[0])
            raise DataError(
                f"{flag} {folder} is a DatasetDict with the splits {_listed(names)}; give the "
                f"folder of one, as in {example}."
            )
    elif (folder / _STATE).is_file() and _is_saved_by_datasets(flag, folder):
        names = _read_list(flag, folder / _STATE, "_data_files")
    else:
        return None
    for name in names:
        if not (folder / name).exists():
            raise DataError(
                f"{flag} {folder} lacks {name}, which is part of the saved dataset; copy the "
                "folder again."
            )
    return [folder / name for name in names]


def _is_saved_by_datasets(flag: str, folder: Path) -> bool:
    text = read_text(flag, str(folder / _STATE), _MAX_STATE_BYTES)
    if re.search(r'"_indices_data_files":\s*\[\s*\{', text):
        raise DataError(
            f"{flag} {folder} selects its rows through an index file, as only old versions of "
            "`datasets` wrote; load it, and save it again."
        )
    return '"_data_files"' in text or any(folder.glob("*.arrow"))


def _read_list(flag: str, path: Path, key: str) -> list[str]:
    """The names of files or folders under `key` in one of `save_to_disk`'s JSON files."""
    try:
        items: Any = json.loads(read_text(flag, str(path), _MAX_STATE_BYTES))[key]
        names = [item["filename"] if isinstance(item, dict) else item for item in items]
        if isinstance(items, list) and all(n == Path(n).name and n.strip(".") for n in names):
            return names
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise DataError(
        f'{path} is damaged: "{key}" must list names in its folder. Save or copy the dataset again.'
    )


def _check_one_split(flag: str, folder: Path, names: Sequence[str]) -> None:
    """Refuse to read a download's test rows along with its training rows."""
    found = [match for name in names if (match := _SPLIT.search(name.lower()))]
    splits = sorted({match[1] for match in found})
    if len(splits) > 1 and 2 * len(found) > len(names):
        match = next((match for match in found if match[1].startswith("train")), found[0])
        start = names[[name.lower() for name in names].index(match.string)][: match.end()]
        raise DataError(
            f"{flag} {folder} holds the splits {_listed(splits)}; choose one with a pattern, as "
            f"in '{folder / start}*', or give '{folder}/**' to read them all."
        )


def _check_one_copy(flag: str, folder: Path, names: Sequence[str]) -> None:
    if copies := _same_but_for(compression.SUFFIXES, names):
        raise DataError(
            f"{flag} {folder} holds both {_listed(copies)}, whose rows would be read twice; "
            f"remove one, or give a pattern such as '{folder}/**/*{Path(copies[1]).suffix}'."
        )


def _likely_copies(path: str, names: Sequence[str]) -> list[str]:
    """A download may hold the same rows in two formats, as train.jsonl and train.parquet."""
    if not (copies := _same_but_for((*compression.SUFFIXES, *DATA_SUFFIXES), names)):
        return []
    return [f"WARNING: {path} reads both {_listed(copies)}, which may hold the same rows"]


def _same_but_for(suffixes: Sequence[str], names: Sequence[str]) -> list[str]:
    """The first two names that differ only in such suffixes, if there are any."""
    ending = re.compile(f"({'|'.join(map(re.escape, suffixes))})+$", re.IGNORECASE)
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(ending.sub("", name), name)) != name:
            return [other, name]
    return []


def _missing_shards(path: str, names: Sequence[str]) -> list[str]:
    counts = Counter(match.groups() for name in names if (match := _NUMBERED.match(name)))
    return [
        f"WARNING: {path} has only {count:,} of the {int(total):,} shards {start}*-of-{total}"
        for (start, total), count in counts.items()
        if count < int(total)
    ]


def _describe(path: str, files: Sequence[str], left_out: Sequence[str]) -> str:
    kinds = Counter(format_suffix(file) or Path(file).suffix or "other" for file in files)
    read = _listed([f"{count:,} {kind}" for kind, count in kinds.items()])
    # Least expected first, since a long list is cut.
    names = sorted(left_out, key=lambda n: bool(n[0] == "." or _METADATA.fullmatch(Path(n).name)))
    skipped = f"; left out {_listed(names)}" if names else ""
    return f"{path}: reading {read} file{'s' * (len(files) > 1)}{skipped}"


def _listed(names: Sequence[str], most: int = 6) -> str:
    shown = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most else list(names)
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
