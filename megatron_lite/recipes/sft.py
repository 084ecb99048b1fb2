"""Supervised fine-tuning: packed batches and evaluation sets from files of conversations."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.config import Blend, Config
from megatron_lite.data import blend
from megatron_lite.data.batch import MicroBatch, StepBatch
from megatron_lite.data.file_watch import WatchedFile
from megatron_lite.data.sft.batches import BatchPacker, eval_sample_limit
from megatron_lite.data.sft.counts import RowCounts
from megatron_lite.data.sft.dataset import SFTDataset, load_sft_dataset
from megatron_lite.data.sft.encoding import ConversationEncoder
from megatron_lite.data.sft.order import TrainingOrder
from megatron_lite.data.sft.released import READING, released_state, with_released_order
from megatron_lite.data.sft.streams import (
    RowReader,
    StreamedSet,
    UserSet,
    shard_files,
    shard_user_set,
)
from megatron_lite.data.sft.template_check import check_template
from megatron_lite.data.sft.template_choice import with_template
from megatron_lite.data.shards import find_shards
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.data.workload import EvalSet, Workload
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.failure import print_stderr
from megatron_lite.parallel.lockstep import in_lockstep
from megatron_lite.schedules.batch_size import iterations_to_cover
from megatron_lite.schedules.learning_rate import check_schedule

_DEFAULT_EVAL_SPLIT = (90.0, 10.0, 0.0)


def build_workload(
    config: Config,
    parallel: ParallelContext,
    valid_sets: Mapping[str, UserSet] | None = None,
    encoder_type: type[ConversationEncoder] = ConversationEncoder,
) -> Workload:
    # One rank looks, since nodes may see a shared folder change at different times.
    found = released_state(config) if parallel.rank == 0 else None
    released = json.loads(parallel.barrier.from_rank_0(json.dumps(found)))
    # Tokenizing can outlast the timeout of a collective.
    with parallel.barrier.sync_errors():
        if valid_sets:
            config = replace(config, evaluation=replace(config.evaluation, enabled=True))
        tokenizer, template_name = with_template(config, load_tokenizer(config.tokenizer))
        config = config.with_vocabulary(tokenizer.vocab_size)
        encoder = encoder_type.of(config, tokenizer)
        if released:  # it got through rows that are now refused
            encoder = replace(encoder, settings=replace(encoder.settings, skip_bad_rows=True))
        encoder, notes = check_template(encoder, template_name, must_pass=not released)
        data = _SftData(config, parallel, encoder, tokenizer.fingerprint, released, notes)

        bounds = _split_bounds(config, has_user_sets=bool(valid_sets))
        sources, weights = data.training_files(bounds)
        valid = data.eval_sets("valid", bounds, valid_sets or {})
        test = data.eval_sets("test", bounds, {})
        if config.training.skip_train and not (valid or test):
            raise ConfigError("--skip-train has nothing to score; give --valid-data-path FILE.")
        config = _with_train_iters(config, sum(s.epoch_length for s in sources), data.notes)
        extra = {"stop_tokens": _trained_stops(encoder, sources)} | ({} if released else READING)

    said: list[str] = []

    def batches(consumed: int, state: dict[str, Any] | None) -> Iterator[StepBatch]:
        order = TrainingOrder(sources, weights, config.training.seed, encoder.describe(), extra)
        warning = order.resume(consumed, state)
        if warning and parallel.rank == 0 and warning not in said:  # DPO reads the order twice
            said.append(warning)
            print_stderr(warning)
        return replace(data.packer, config=config).training(order, consumed)

    return Workload(config, tokenizer, batches, valid, test, data.notes)


@dataclass
class _SftData:
    """Opens each file once, and collects start-up notes on its contents."""

    config: Config
    parallel: ParallelContext
    encoder: ConversationEncoder
    vocabulary: str
    released: dict[str, Any] | None  # the state to resume, if the first release began the run
    notes: list[str] = field(default_factory=list)
    files: dict[str, SFTDataset] = field(default_factory=dict)
    shards_by_path: dict[str, set[Path]] = field(default_factory=dict)

    @property
    def packer(self) -> BatchPacker:
        return BatchPacker(self.config, self.parallel.dp.rank, self.parallel.dp.size)

    def training_files(self, bounds: Sequence[float]) -> tuple[list[SFTDataset], list[float]]:
        if self.config.training.skip_train:
            return [], []
        given = self._training_blend()
        weights = given.weights or [1.0] * len(given.paths)
        used = [path for path, weight in zip(given.paths, weights, strict=True) if weight]
        sources = [
            self._open(self._training_flag, path).slice_fraction(0, bounds[1]) for path in used
        ]
        for source in sources:
            if not len(source):
                raise DataError(
                    f"{source.path} has no targets in the {len(source.rows)} of its "
                    f"{source.row_counts.rows} rows that are for training; give --split a "
                    "larger first share, or a longer --seq-length."
                )
        sources = list(map(self._in_released_order, sources))
        self.notes.append(f"training on {sum(map(len, sources)):,} {self.encoder.unit}s")
        return sources, [weight for weight in given.weights or () if weight]

    def eval_sets(
        self, split: str, bounds: Sequence[float], user_sets: Mapping[str, UserSet]
    ) -> dict[str, EvalSet]:
        """The `valid` or `test` sets: held-out training rows, files, and the user's iterables."""
        streaming = split == "valid" and self.encoder.settings.valid_streaming
        named = _named_paths(split, getattr(self.config.data, f"{split}_data_path"))
        if streaming and not (named or user_sets):
            raise ConfigError("--valid-streaming needs the files to stream: --valid-data-path.")
        if not self.config.evaluation.enabled:
            return {}
        start, end = bounds[1:3] if split == "valid" else bounds[2:4]
        _check_set_names([*([split] if start < end else []), *named, *user_sets])

        sets: dict[str, EvalSet] = {}
        dp = self.parallel.dp
        if start < end:
            paths = dict.fromkeys(self._training_blend().paths)
            held_out = [
                self._open(self._training_flag, p).slice_fraction(start, end) for p in paths
            ]
            sets[split] = self._indexed_set(split, held_out)
        flag = f"--{split}-data-path"
        for name, given in named.items():
            if streaming:
                files = [file for path in given for file in self._shards(flag, path)]
                shard = partial(shard_files, files, dp.rank, dp.size, self.encoder.is_read)
                sets[name] = self._streamed_set(name, shard, files=files)
            else:
                sets[name] = self._indexed_set(name, [self._open(flag, path) for path in given])
        for name, rows in user_sets.items():
            is_rows = isinstance(rows, Iterable) and not isinstance(rows, str | Mapping)
            if not (is_rows or callable(rows)):
                raise ConfigError(f"valid_sets[{name!r}] must be an iterable of rows or batches.")
            shard = partial(shard_user_set, name, rows, dp.rank, dp.size)
            sets[name] = self._streamed_set(name, shard, one_shot=isinstance(rows, Iterator))
        return sets

    @property
    def _training_flag(self) -> str:
        return "--data-path" if self.config.data.data_path else "--train-data-path"

    def _training_blend(self) -> Blend:
        given = self.config.data.data_path or self.config.data.train_data_path
        if given is None:
            raise ConfigError(f"fine-tuning needs {self.encoder.unit}s: give --data-path FILE.")
        return given

    def _shards(self, flag: str, path: str) -> list[str]:
        shards = find_shards(flag, path)
        self.notes += shards.notes
        for file in shards.files:
            if not Path(file).is_file():
                raise DataError(
                    f"{flag} {file} is a pipe or a device, but it is read more than once; save "
                    "its rows in a file."
                )
            if file != path and not Path(file).stat().st_size:
                self.notes.append(f"WARNING: the shard {file} is empty")
        real = {Path(file).resolve() for file in shards.files}
        for other, theirs in self.shards_by_path.items():
            if other != path and (both := real & theirs):
                self.notes.append(f"WARNING: {other} and {path} both read {min(both)}")
        self.shards_by_path[path] = real
        return shards.files

    def _open(self, flag: str, path: str) -> SFTDataset:
        if path not in self.files:
            cache, shards = self.config.data.data_cache_path, self._shards(flag, path)
            file = load_sft_dataset(path, self.encoder, self.vocabulary, cache, shards=shards)
            self.files[path] = file
            counts = file.row_counts  # a quiet run prints them only if data is lost
            warns = self.config.logging.is_quiet and any((counts.cut, counts.dropped, counts.bad))
            self.notes.append(f"{'WARNING: ' * warns}{path}: {counts.describe(self.encoder.limit)}")
            _check_targets(path, file.row_counts, self.encoder)
        return self.files[path]

    def _in_released_order(self, source: SFTDataset) -> SFTDataset:
        if self.released:
            cache = self.config.data.data_cache_path
            source, notice = with_released_order(source, self.released, self.encoder, cache)
            self.notes.extend([notice] if notice else [])
        return source

    def _indexed_set(self, name: str, files: Sequence[SFTDataset]) -> EvalSet:
        if not (size := sum(map(len, files))):
            raise DataError(
                f"the set {name!r} would be empty, as no row with targets is held out of "
                f"{', '.join(file.path for file in files)}; give it a larger share with --split, "
                f"or give --{name}-data-path."
            )
        cap = eval_sample_limit(self.config)
        scored = f", of which the first {cap:,} are scored" if cap and cap < size else ""
        self.notes.append(f"set {name}: {size:,} {self.encoder.unit}s{scored}")
        return partial(self.packer.evaluation, files)

    def _streamed_set(
        self, name: str, rows: RowReader, one_shot: bool = False, files: Sequence[str] = ()
    ) -> EvalSet:
        note = f"set {name}: streamed"
        if cap := eval_sample_limit(self.config):
            note += (
                f" up to {cap:,} {self.encoder.unit}s; a capped stream scores the same rows only "
                "at the same data-parallel size"
            )
        self.notes.append(note)
        watched = list(map(WatchedFile.by_path, files))
        stream = StreamedSet(rows, self.encoder, self.packer, one_shot, watched)
        filler, dp = MicroBatch.pack([], self.config.token_multiple), self.parallel.dp
        reported = False

        def rounds() -> Iterator[Sequence[MicroBatch]]:
            nonlocal reported
            yield from in_lockstep(stream.rounds(), dp, filler)
            if not reported:  # a stream's row counts are known only after its first pass
                reported = True
                per_rank = dp.gather_object(stream.row_counts) or []
                row_counts = dp.broadcast_object(sum(per_rank, RowCounts()))
                _check_targets(f"the validation set {name!r}", row_counts, self.encoder)
                if self.parallel.rank == 0:
                    print(f"set {name}: {row_counts.describe(self.encoder.limit)}", flush=True)

        return rounds


def _split_bounds(config: Config, has_user_sets: bool) -> list[float]:
    """The four fractions that bound the training, validation and test rows of each file."""
    shares = config.data.split
    if shares is None:
        hold_out = config.evaluation.enabled and not (config.data.valid_data_path or has_user_sets)
        has_files = config.data.data_path or config.data.train_data_path
        shares = _DEFAULT_EVAL_SPLIT if hold_out and has_files else (1.0, 0.0, 0.0)
    return [0.0, *blend.normalize_weights(shares).cumsum().tolist()]


def _named_paths(split: str, given: Blend | None) -> dict[str, list[str]]:
    if given is None:
        return {}
    if given.weights:
        raise ConfigError(
            f"--{split}-data-path takes no weights in fine-tuning, since every row is scored once; "
            "give files, or NAME=FILE for a score of each."
        )
    named: dict[str, list[str]] = {}
    for name, path in zip(given.names or [split] * len(given.paths), given.paths, strict=True):
        named.setdefault(name, []).append(path)
    return named


def _check_set_names(names: Sequence[str]) -> None:
    if "all" in names:
        raise ConfigError("a set cannot be named 'all', which is the score of all sets together.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"two sets are named {twice[0]!r}; rename one, as in NAME=FILE.")


def _check_targets(what: str, row_counts: RowCounts, encoder: ConversationEncoder) -> None:
    if not row_counts.rows:
        raise DataError(f"{what} is empty; it needs at least one {encoder.unit}.")
    if not row_counts.targets:
        raise DataError(
            f"{what} has no targets ({row_counts.describe(encoder.limit)}); a row needs "
            f"{encoder.needs}."
        )


def _trained_stops(encoder: ConversationEncoder, sources: Sequence[SFTDataset]) -> list[str]:
    """The stop tokens to export. One that also occurs within replies would cut them short."""
    within = any(source.row_counts.outlast_a_stop for source in sources)
    return [t for t in encoder.stops.tokens if not (within and t in encoder.stops.earlier_only)]


def _with_train_iters(config: Config, conversations: int, notes: list[str]) -> Config:
    """Turn `--train-epochs` into iterations. The last batch is filled from the next epoch."""
    training = config.training
    if training.skip_train or training.train_epochs is None:
        return config
    # Exact arithmetic: in floats, a product such as 1.1 * 50 lands just above 55.
    samples = math.ceil(Fraction(str(training.train_epochs)) * conversations)
    iterations = iterations_to_cover(training, samples)
    config = replace(config, training=replace(training, train_iters=iterations))
    notes.append(f"--train-epochs {training.train_epochs:g} is {iterations:,} iterations")
    notes += check_schedule(config)
    return config
