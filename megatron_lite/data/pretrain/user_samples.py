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
_TELLING_TARGETS = 5  # distinct labels, which follow the ids by no mere chance
_TOKEN = np.dtype("<i4")
_ROWS = 'a list of token ids, or a dict with "input_ids" or "text"'


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...


def holds_text(dataset: UserDataset) -> bool:
    row = dataset[0]
    is_tokenized = isinstance(row, Mapping) and ("input_ids" in row or "tokens" in row)
    return isinstance(row.get("text") if isinstance(row, Mapping) else row, str) > is_tokenized


def unread_keys(dataset: UserDataset) -> list[str]:
    """Those of the first row. One such as `completion_mask` may be meant to count."""
    if not isinstance(row := dataset[0], Mapping):
        return []
    read = {"text"} if holds_text(dataset) else {_key_of_ids(row), "labels", "loss_mask"}
    if not (holds_text(dataset) or _is_shifted(row)):
        read.add("attention_mask")
    return [str(key) for key in row if key not in read]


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
        if isinstance(first := dataset[0], Mapping) and "labels" in first:
            _check_shift(first, dataset.label)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Sample:
        row, where = self._dataset[index], f"{self._dataset.label}[{index}]"
        if not isinstance(row, Mapping):
            _check_is_sequence(row, where)
        try:
            ids, labels = self._read(row if isinstance(row, Mapping) else {"input_ids": row})
        except ValueError as error:
            raise DataError(f"{where} {error}.") from None
        sample = self._masking.sample(ids)
        labels = np.where(sample.labels == NO_TARGET, NO_TARGET, labels)
        return Sample(sample.tokens, labels, sample.positions, sample.segments)

    def _read(self, row: Mapping[str, Any]) -> tuple[Ids, Ids]:
        """The row's ids and one more, and a label for each position but the last."""
        is_shifted = _is_shifted(row)
        if (key := _key_of_ids(row)) not in row:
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


def _key_of_ids(row: Mapping[str, Any]) -> str:
    return "input_ids" if "input_ids" in row else "tokens"


def _is_shifted(row: Mapping[str, Any]) -> bool:
    """Megatron's `tokens` come with labels that are shifted, and transformers' without."""
    return _key_of_ids(row) == "tokens" and "labels" in row


def _check_is_sequence(row: Any, where: str) -> None:
    if _is_number(row):
        raise DataError(
            f"{where} is {describe_value(row)}, and a row must be {_ROWS}. Cut a stream of ids "
            "into rows of n = --seq-length + 1, as ids[: len(ids) // n * n].reshape(-1, n) does."
        )
    if isinstance(row, tuple) and row and not _is_number(row[0]):
        raise DataError(
            f"{where} is a tuple of sequences, and a row must be {_ROWS}. Give inputs x and their "
            'next tokens y as {"tokens": x, "labels": y}.'
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _check_shift(row: Mapping[str, Any], label: str) -> None:
    """Labels of the other convention would teach the model to copy a token, or to skip one."""
    ids, labels = _vector(row, _key_of_ids(row)), _vector(row, "labels")
    is_target = labels != NO_TARGET
    are_same, are_next = (labels == ids)[is_target], (labels[:-1] == ids[1:])[is_target[:-1]]
    if len(set(labels[is_target])) < _TELLING_TARGETS:
        return
    if _is_shifted(row) and are_same.all():
        raise DataError(
            f'{label}[0] has labels that equal its "tokens", whose labels must be the next tokens; '
            'name the ids "input_ids", and the labels are shifted for you.'
        )
    if not _is_shifted(row) and are_next.all():
        raise DataError(
            f'{label}[0] has labels that are shifted already, and those of "input_ids" would be '
            'shifted again; name the ids "tokens".'
        )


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
