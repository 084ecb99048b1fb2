"""A user's own dataset: anything with a length and an index, such as a Hugging Face `Dataset`."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.data.cache import cached_folder
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.user_code import blaming, describe_value

_SAMPLED_ROWS = 32  # that stand for a dataset which is not read whole


@dataclass(frozen=True, eq=False)
class UserDataset:
    """`label` names it in messages: `train_data`, or `valid_sets['name']`."""

    label: str
    rows: Any

    def __post_init__(self) -> None:
        is_indexed = hasattr(self.rows, "__len__") and hasattr(self.rows, "__getitem__")
        if not is_indexed or isinstance(self.rows, str | bytes | Mapping):
            advice = " Choose one split of it." * isinstance(self.rows, Mapping)
            raise ConfigError(
                f"{self.label} is {describe_value(self.rows)}; give rows with a length and an "
                f"index, such as a list or a Dataset.{advice}"
            )
        if not len(self):
            raise DataError(f"{self.label} has no rows.")

    def __len__(self) -> int:
        with blaming(f"len({self.label})", DataError):
            return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        with blaming(f"{self.label}[{index}]", DataError):
            return self.rows[index]

    @cached_property
    def digest(self) -> str:
        """A hash of every row."""
        return self._digest(range(len(self)))

    def sampled_digest(self) -> str | None:
        """A hash of some rows from all over it. None if they differ between two readings."""
        indices = np.unique(np.linspace(0, len(self) - 1, _SAMPLED_ROWS).astype(np.int64)).tolist()
        digest = self._digest(indices)
        return digest if digest == self._digest(indices) else None

    def as_jsonl(self, cache: str | None) -> Path:
        """The rows in a file of the data cache, from which they are read as any file's are."""

        def write(folder: Path) -> None:
            with (folder / name).open("w") as file:
                file.writelines(f"{self._json(index)}\n" for index in range(len(self)))

        if not isinstance(first := self[0], Mapping):
            raise DataError(
                f"{self.label}[0] is {describe_value(first)}; a row for fine-tuning must be a "
                'dict, such as {"messages": [...]}.'
            )
        name = f"{self.label}.jsonl"
        return cached_folder(cache, "rows", [name, self.digest], write) / name

    def _digest(self, indices: Any) -> str:
        digest = hashlib.sha256()
        for index in indices:
            digest.update(f"{self._json(index)}\n".encode())
        return digest.hexdigest()[:16]

    def _json(self, index: int) -> str:
        row = self[index]
        with blaming(f"reading {self.label}[{index}]", DataError):
            return json.dumps(row, default=to_jsonable)


def to_jsonable(value: Any) -> Any:
    """A mapping as a dict, and an array as a list. Only the type of any other object is stable."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return type(value).__name__ if " at 0x" in (text := str(value)) else text
