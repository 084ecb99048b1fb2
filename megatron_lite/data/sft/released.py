"""Resumes a run of the first release, which read some rows otherwise.

That release ignored keys that now silence or refuse a row, and refused some rows that are now read.
A checkpoint's cursor counts the rows that had targets then. So such a run keeps those rows' places
in its order, and passes over the places whose row has lost its targets.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.config import Config
from megatron_lite.data.cache import cached_folder
from megatron_lite.data.indexed import mmap_array
from megatron_lite.data.readers import read_records
from megatron_lite.data.sft.dataset import SFTDataset
from megatron_lite.data.sft.encoding import ConversationEncoder
from megatron_lite.data.sft.fields import BadRow, is_missing, unwrap_json
from megatron_lite.data.sft.rows import MAIN_FORMATS, REASONING_KEYS, is_read, read_conversation
from megatron_lite.errors import DataError, Error
from megatron_lite.formats.manifest import read_manifest
from megatron_lite.formats.resume import choose_start, load_newest_valid

# What the release read. None of this may change.
_ALPACA_KEYS = {"input", "context", "history"}
_MESSAGE_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", "weight"}
_MESSAGE_KEYS |= {"name", "tool_call_id", *REASONING_KEYS}

READING = {"reading": 2}  # in the `data_state` of every run that a later release began
_CHANGE = np.dtype([("row", "<i8"), ("had_targets", "?")])


def released_state(config: Config) -> dict[str, Any] | None:
    """The `data_state` that this run resumes, if the first release began the run."""
    state = None
    with suppress(Error):  # loading the checkpoint will report it
        start = choose_start(config.checkpoint, config.training.skip_train)
        if start and start.resume:
            state = load_newest_valid(start.found, read_manifest).data_state
    return state if state and state.get("recipe") == "sft" and not READING.keys() & state else None


def with_released_order(
    dataset: SFTDataset, state: dict[str, Any], encoder: ConversationEncoder, cache: str | None
) -> tuple[SFTDataset, str | None]:
    """Give a training file the places that the release gave it. Returns a notice of any change."""
    saved = [entry for entry in state["sources"] if entry["contents"] == dataset.digest]
    if not saved or range(*saved[0]["rows"]) != dataset.rows:
        return dataset, None  # it is new, or `TrainingOrder` will refuse it
    build = partial(_find_changed_rows, dataset.shards, encoder)
    folder = cached_folder(cache, "sft-released", dataset.cache_key, build)
    changes = mmap_array(folder / "changes.bin", _CHANGE)
    changes = changes[changes["row"] < dataset.rows.stop]
    now, count = dataset.index["row"], saved[0]["conversations"]
    then = np.union1d(np.setdiff1d(now, changes["row"]), changes["row"][changes["had_targets"]])
    exact = len(then) == count
    if exact:
        places = np.where(np.isin(then, now), np.searchsorted(now, then), -1)
    else:
        places = np.where(np.arange(count) < len(now), np.arange(count), -1)
    kept = int(np.count_nonzero(places >= 0))
    facts = [
        (dataset.row_counts.corrected, "the chat template gives {:,} rows other targets"),
        (int(np.isin(changes["row"], np.intersect1d(now, then)).sum()), "{:,} rows are read anew"),
        (count - kept, "{:,} rows that it trained on are now refused or have no target"),
        (len(now) - kept, "{:,} rows that it left out stay out of this run"),
        (not exact and len(now) != count, "some rows move within the order of this epoch"),
    ]
    notice = (
        f"NOTE: an earlier release began this run, and its targets in {dataset.path} are corrected "
        f"from here on: {'; '.join(fact.format(n) for n, fact in facts if n)}. The loss may shift."
    )
    return replace(dataset, places=places), notice if any(n for n, _ in facts) else None


def _find_changed_rows(shards: Sequence[str], encoder: ConversationEncoder, folder: Path) -> None:
    """Write down the rows that the release read otherwise, and whether it found targets in them."""
    changes = []
    records = (record for shard in shards for record in read_records(shard, is_read=is_read))
    for number, record in enumerate(records):
        then = now = None
        with suppress(BadRow, DataError):
            now = read_conversation(record.parse())
        with suppress(BadRow, DataError):
            then = read_conversation(_as_released(record.parse()))
        if then != now:
            had_targets = False
            with suppress(BadRow):
                had_targets = bool(then and encoder.encode_conversation(then).counts.targets)
            changes.append((number, had_targets))
    (folder / "changes.bin").write_bytes(np.array(changes, _CHANGE).tobytes())


def _as_released(row: dict[str, Any]) -> dict[str, Any]:
    """A row that is now read as the release read `row`. Raises `BadRow` where that refused it."""
    fields = {key.strip().lower(): value for key, value in row.items() if value is not None}
    formats = [keys for keys in MAIN_FORMATS if fields.keys() >= set(keys)]
    filled = [keys for keys in formats if any(fields[key] != "" for key in keys)]
    if not filled:
        raise BadRow
    used = max(filled, key=lambda keys: all(fields[key] != "" for key in keys))
    kept = {"system", "tools", "functions", *used, *(_ALPACA_KEYS if "instruction" in used else ())}
    if "input" in fields:
        kept -= {"context"}
    row = {key: value for key, value in fields.items() if key in kept}
    for key in {*used, "input", "context", "system"} & row.keys():
        row[key] = _messages_as_released(row[key]) or _text_as_released(row[key])
    return row


def _messages_as_released(value: Any) -> list[dict[str, Any]] | None:
    try:
        messages = unwrap_json(value, "")
    except BadRow:
        return None
    if not (isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
        return None
    lowered = [{key.lower(): value for key, value in message.items()} for message in messages]
    roles = [message.get("role", message.get("from")) for message in lowered]
    if None in roles:
        return None
    if "prompter" in json.dumps(roles, default=str).lower():
        raise BadRow
    return [
        {
            key: _text_as_released(value) if key in ("content", "value") else value
            for key, value in message.items()
            if key in _MESSAGE_KEYS
        }
        for message in lowered
    ]


def _text_as_released(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        return "".join(value)
    if isinstance(value, list):
        keys = ("type", "text")
        return [{k: p[k] for k in keys if k in p} if isinstance(p, dict) else p for p in value]
    return "nan" if value is not None and is_missing(value) else value
