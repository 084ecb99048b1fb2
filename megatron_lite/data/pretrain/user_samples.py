"""Pretraining samples from a user's dataset, whose rows hold either token ids or text."""

from collections.abc import Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from megatron_lite.config import Config
from megatron_lite.data.batch import NO_TARGET, Ids, Sample
from megatron_lite.data.cache import cached_folder
from megatron_lite.data.indexed import mmap_array
from megatron_lite.data.pretrain.samples import Masking
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.data.user_dataset import UserDataset
from megatron_lite.errors import DataError
from megatron_lite.user_code import describe_value

_TEXTS_AT_ONCE = 256
_TOKEN = np.dtype("<i4")
_ROWS = 'a list of token ids, or a dict with "input_ids" or "text"'


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...


def holds_text(dataset: UserDataset) -> bool:
    row = dataset[0]
    is_tokenized = isinstance(row, Mapping) and ("input_ids" in row or "tokens" in row)
    return isinstance(row.get("text") if isinstance(row, Mapping) else row, str) > is_tokenized


def samples_of(
    dataset: UserDataset, config: Config, tokenizer: Tokenizer, masking: Masking
) -> Samples:
    if holds_text(dataset):
        return _TextWindows(dataset, config, tokenizer, masking)
    return _TokenRows(dataset, config, masking)


class _TextWindows:
    """Each row is a document. They are tokenized once, joined with EODs, and cut into samples."""

    def __init__(
        self, dataset: UserDataset, config: Config, tokenizer: Tokenizer, masking: Masking
    ) -> None:
        key, write = [dataset.digest, tokenizer.fingerprint], partial(_tokenize, dataset, tokenizer)
        folder = cached_folder(config.data.data_cache_path, "text", key, write)
        self._tokens = mmap_array(folder / "tokens.bin", _TOKEN)
        self._length, self._masking = config.training.seq_length, masking
        if not len(self):
            raise DataError(
                f"{dataset.label} has {len(self._tokens)} tokens, and one sample takes "
                f"{self._length + 1}; give more text, or a shorter --seq-length."
            )

    def __len__(self) -> int:
        return max(0, len(self._tokens) - 1) // self._length

    def __getitem__(self, index: int) -> Sample:
        start = index * self._length
        return self._masking.sample(self._tokens[start : start + self._length + 1].astype(np.int64))


def _tokenize(dataset: UserDataset, tokenizer: Tokenizer, folder: Path) -> None:
    def text_of(index: int) -> str:
        row = dataset[index]
        if not isinstance(text := row.get("text") if isinstance(row, Mapping) else row, str):
            raise DataError(f"{dataset.label}[{index}] has no text, as its first row does.")
        return text

    texts = filter(None, map(text_of, range(len(dataset))))
    with (folder / "tokens.bin").open("wb") as file:
        while batch := list(islice(texts, _TEXTS_AT_ONCE)):
            try:
                documents = tokenizer.encode_batch(batch)
            except (ValueError, TypeError) as error:
                raise DataError(f"{dataset.label} cannot be tokenized: {error}") from error
            file.writelines(np.array([*ids, tokenizer.eod], _TOKEN).tobytes() for ids in documents)


class _TokenRows:
    """Each row is one sample of any length up to the limit, and is read only when it is needed."""

    def __init__(self, dataset: UserDataset, config: Config, masking: Masking) -> None:
        self._dataset, self._masking = dataset, masking
        self._limit, self._vocab_size = config.training.seq_length, config.model.vocab_size
        self[0]  # a mistake shows at start-up

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Sample:
        row, where = self._dataset[index], f"{self._dataset.label}[{index}]"
        try:
            ids, labels = self._read(row if isinstance(row, Mapping) else {"input_ids": row})
        except ValueError as error:
            raise DataError(f"{where} {error}.") from None
        sample = self._masking.sample(ids)
        labels = np.where(sample.labels == NO_TARGET, NO_TARGET, labels)
        return Sample(sample.tokens, labels, sample.positions, sample.segments)

    def _read(self, row: Mapping[str, Any]) -> tuple[Ids, Ids]:
        """The row's ids and one more, and a label for each position but the last."""
        # Megatron's `tokens` come with labels that are shifted, and transformers' without.
        is_shifted = "input_ids" not in row and "tokens" in row and "labels" in row
        if (key := "input_ids" if "input_ids" in row else "tokens") not in row:
            raise ValueError(f"has the keys {', '.join(map(str, row))}; a row must be {_ROWS}")
        ids = _vector(row, key)
        labels = _vector(row, "labels", len(ids)) if "labels" in row else ids
        if "loss_mask" in row:
            labels = np.where(_mask(row, "loss_mask", len(ids)), labels, NO_TARGET)
        if "attention_mask" in row and not is_shifted:  # padding is left out, on either side
            is_real = _mask(row, "attention_mask", len(ids))
            ids, labels = ids[is_real], labels[is_real]
        for values in (ids, labels[labels != NO_TARGET]):
            if len(bad := values[(values < 0) | (values >= self._vocab_size)]):
                raise ValueError(
                    f"has the id {bad[0]}, and the vocabulary has {self._vocab_size} tokens; give "
                    "the tokenizer that made it"
                )
        if not 2 - is_shifted <= len(ids) <= self._limit + 1 - is_shifted:
            raise ValueError(
                f"has {len(ids)} tokens, and --seq-length {self._limit} allows {2 - is_shifted} to "
                f"{self._limit + 1 - is_shifted}; cut the rows to size, or give them as text"
            )
        return (np.append(ids, max(labels[-1], 0)), labels) if is_shifted else (ids, labels[1:])


def _vector(row: Mapping[str, Any], key: str, length: int | None = None) -> Ids:
    given = row[key]
    try:
        values = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    except ValueError:  # ragged
        values = np.array(None)
    is_whole = values.dtype.kind in "iub" or (values.dtype.kind == "f" and not (values % 1).any())
    if values.ndim != 1 or not is_whole or length not in (None, len(values)):
        wanted = (
            "whole numbers" if length is None else f"{length} whole numbers, one for each token"
        )
        raise ValueError(f"has {describe_value(given)} as its {key}; give {wanted}")
    return values.astype(np.int64)


def _mask(row: Mapping[str, Any], key: str, length: int) -> Any:
    if not np.isin(values := _vector(row, key, length), (0, 1)).all():
        raise ValueError(f"has values other than 0 and 1 in its {key}")
    return values == 1
