"""Validation sets whose length is not known in advance: streamed files and users' iterables."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from megatron_lite.data.batch import MicroBatch
from megatron_lite.data.packing import pack
from megatron_lite.data.records import parse_object, read_records
from megatron_lite.data.sft.batches import BatchPacker, cap_of
from megatron_lite.data.sft.encoding import ConversationEncoder, Encoded, Row, RowCounts, as_sample
from megatron_lite.errors import DataError

UserSet = Iterable[Any] | Callable[[int, int], Iterable[Any]]
"""The whole set, alike on every rank; or a function of DP rank and size that gives one's share."""


@dataclass(frozen=True)
class _UserRow:
    where: str
    fields: Any

    def parse(self) -> dict[str, Any]:
        """By way of JSON, so that the row is held to the same limits as one from a file."""
        try:
            return parse_object(json.dumps(self.fields, default=_plain))
        except (TypeError, ValueError, RecursionError) as error:
            raise DataError(f"{self.where}: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


class StreamedSet:
    """One data-parallel rank's share of a set, tokenized anew as each pass reads it."""

    def __init__(
        self,
        rows: Callable[[], Iterator[Row]],
        once: bool,
        encoder: ConversationEncoder,
        dealer: BatchPacker,
    ) -> None:
        """Rows that can be read only `once` are kept, so that every pass scores the same."""
        self._rows, self._once, self._encoder, self._dealer = rows, once, encoder, dealer
        self._kept: list[list[MicroBatch]] | None = None
        self.tally = RowCounts()  # of the last pass

    @classmethod
    def of_files(
        cls, paths: Sequence[str], encoder: ConversationEncoder, dealer: BatchPacker
    ) -> "StreamedSet":
        return cls(lambda: share_of_files(paths, dealer.rank, dealer.dp), False, encoder, dealer)

    @classmethod
    def of_user(
        cls, name: str, given: UserSet, encoder: ConversationEncoder, dealer: BatchPacker
    ) -> "StreamedSet":
        def rows() -> Iterator[Row]:
            if isinstance(given, Iterable):
                return islice(_one_epoch(name, given), dealer.rank, None, dealer.dp)
            return _one_epoch(name, given(dealer.rank, dealer.dp))

        return cls(rows, isinstance(given, Iterator), encoder, dealer)

    def rounds(self) -> Iterator[list[MicroBatch]]:
        if self._kept is not None:
            yield from self._kept
            return
        kept = []
        for microbatches in self._read():
            if self._once:
                kept.append(microbatches)
            yield microbatches
        self._kept = kept if self._once else None

    def _read(self) -> Iterator[list[MicroBatch]]:
        config, rank, dp = self._dealer.config, self._dealer.rank, self._dealer.dp
        cap, pp = cap_of(config), config.layout.pp
        quota = None if cap is None else len(range(rank, cap, dp))
        self.tally = RowCounts()
        encoded = map(self._encode, self._rows())
        samples = islice((as_sample(r.tokens) for r in encoded if r.tokens is not None), quota)
        per_round = max(-(-config.evaluation.global_batch_size // dp), pp)
        capacity = config.evaluation.micro_batch_size * config.training.seq_length
        while batch := list(islice(samples, per_round)):
            groups = pack([len(s.tokens) for s in batch], capacity, min(pp, len(batch)))
            yield [MicroBatch.pack([batch[i] for i in g], config.token_multiple) for g in groups]

    def _encode(self, row: Row) -> Encoded:
        encoded = self._encoder.encode(row)
        self.tally += encoded.tally
        return encoded


def share_of_files(paths: Sequence[str], rank: int, dp: int) -> Iterator[Row]:
    """Files are dealt to ranks. Where there are too few, the readers of one take rows in turn."""
    if len(paths) >= dp:
        return chain.from_iterable(map(read_records, paths[rank::dp]))
    turn, file = divmod(rank, len(paths))
    return islice(read_records(paths[file]), turn, None, len(range(file, dp, len(paths))))


def _has_length(items: Any) -> bool:
    """Every torch `DataLoader` has a `__len__`, which raises if its dataset has none."""
    try:
        len(items)
    except (TypeError, NotImplementedError):
        return False
    return True


def _one_epoch(name: str, items: Iterable[Any]) -> Iterator[Row]:
    """The rows of items that are rows or batches, until they end or their `epoch` changes."""
    may_be_endless = not _has_length(items)
    first_epoch, count = None, 0
    for item in items:
        rows = item if isinstance(item, list | tuple) else [item]
        if isinstance(item, Mapping):
            if isinstance(item.get("rows"), Iterable):
                rows = item["rows"]
            if may_be_endless and "epoch" in item:
                first_epoch = item["epoch"] if first_epoch is None else first_epoch
                if item["epoch"] != first_epoch:
                    return
        for row in rows:
            count += 1
            yield _UserRow(f"validation set {name!r}, row {count}", row)
