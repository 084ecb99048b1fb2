"""Validation sets whose length is not known in advance: streamed files and users' iterables."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

from megatron_lite.data.batch import MicroBatch, Sample
from megatron_lite.data.file_watch import WatchedFile, unchanged
from megatron_lite.data.packing import pack
from megatron_lite.data.readers import read_records
from megatron_lite.data.records import parse_object
from megatron_lite.data.sft.batches import BatchPacker, eval_sample_limit
from megatron_lite.data.sft.counts import RowCounts
from megatron_lite.data.sft.encoding import ConversationEncoder, UnparsedRow, as_sample
from megatron_lite.data.user_dataset import to_jsonable
from megatron_lite.errors import DataError

RowReader = Callable[[], Iterator[UnparsedRow]]
UserSet = Iterable[Any] | Callable[[int, int], Iterable[Any]]
"""The whole set, the same on every rank; or a function from DP rank and size to a rank's shard."""


@dataclass(frozen=True)
class _UserRow:
    where: str
    fields: Any

    def parse(self) -> dict[str, Any]:
        """Round-trip through JSON, so that the row meets the same limits as one from a file."""
        try:
            return parse_object(json.dumps(self.fields, default=to_jsonable))
        except (TypeError, ValueError, RecursionError) as error:
            raise DataError(f"{self.where}: {error}") from None


@dataclass
class StreamedSet:
    """One data-parallel rank's shard of a set, tokenized again on each pass."""

    read_rows: RowReader
    encoder: ConversationEncoder
    packer: BatchPacker
    one_shot: bool = False  # the rows can be read only once, so their batches are cached
    files: Sequence[WatchedFile] = ()  # that the rows come from, on any rank
    row_counts: RowCounts = field(default_factory=RowCounts)  # of the last pass
    _cached: list[list[MicroBatch]] | None = None

    def rounds(self) -> Iterator[list[MicroBatch]]:
        if self._cached is not None:
            yield from self._cached
            return
        cached = []
        with unchanged(self.files, WatchedFile.check_path):
            for microbatches in self._read():
                if self.one_shot:
                    cached.append(microbatches)
                yield microbatches
        self._cached = cached if self.one_shot else None

    def _read(self) -> Iterator[list[MicroBatch]]:
        config, rank, dp = self.packer.config, self.packer.rank, self.packer.dp
        cap, pp = eval_sample_limit(config), config.layout.pp
        quota = None if cap is None else len(range(rank, cap, dp))
        self.row_counts = RowCounts()
        samples = islice(self._samples(), quota)
        per_round = max(-(-config.evaluation.global_batch_size // dp), pp)
        capacity = config.evaluation.micro_batch_size * config.sample_length
        while batch := list(islice(samples, per_round)):
            groups = pack([len(s.tokens) for s in batch], capacity, min(pp, len(batch)))
            yield [MicroBatch.pack([batch[i] for i in g], config.token_multiple) for g in groups]

    def _samples(self) -> Iterator[Sample]:
        for row in map(self.encoder.encode, self.read_rows()):
            self.row_counts += row.counts
            if row.tokens is not None:
                yield as_sample(row.tokens)


def shard_files(
    paths: Sequence[str], rank: int, dp: int, is_read: Callable[[str], bool] = lambda key: True
) -> Iterator[UnparsedRow]:
    """This rank's rows: whole files round-robin, or strided rows if ranks outnumber files."""
    read = partial(read_records, is_read=is_read)
    if len(paths) >= dp:
        return chain.from_iterable(map(read, paths[rank::dp]))
    reader, file = divmod(rank, len(paths))
    return islice(read(paths[file]), reader, None, len(range(file, dp, len(paths))))


def shard_user_set(name: str, given: UserSet, rank: int, dp: int) -> Iterator[UnparsedRow]:
    if isinstance(given, Iterable):
        return islice(_one_epoch(name, given), rank, None, dp)
    return _one_epoch(name, given(rank, dp))


def _has_length(items: Any) -> bool:
    """Every torch `DataLoader` has a `__len__`, which raises if its dataset has none."""
    try:
        len(items)
    except (TypeError, NotImplementedError):
        return False
    return True


def _one_epoch(name: str, items: Iterable[Any]) -> Iterator[UnparsedRow]:
    """Flatten rows and batches of rows, until they end or their `epoch` field changes."""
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
