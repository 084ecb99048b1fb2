"""Pretraining and fine-tuning on datasets that are passed from Python."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from megatron_lite.config import Blend, Config
from megatron_lite.data.batch import Sample, StepBatch
from megatron_lite.data.pretrain.splits import split_ranges
from megatron_lite.data.pretrain.user_samples import Samples, samples_of, unread_keys
from megatron_lite.data.sft.batches import eval_sample_limit
from megatron_lite.data.sft.order import shuffled_indices
from megatron_lite.data.user_dataset import UserDataset
from megatron_lite.data.workload import EvalSet, Workload
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.recipes import pretrain
from megatron_lite.run import WorkloadBuilder


def finetuning_workload(
    build: WorkloadBuilder, config: Config, parallel: ParallelContext
) -> Workload:
    """The rows become a file of the data cache, and are then read as those of --data-path are."""
    if (data := config.extensions.train_data) is None:
        return build(config, parallel)
    with parallel.barrier.sync_errors():
        path = str(data.target.as_jsonl(config.data.data_cache_path))

    def as_rows(message: str) -> str:
        line = re.compile(rf"{re.escape(path)}:(\d+)")
        return line.sub(lambda at: f"train_data[{int(at[1]) - 1}]", message).replace(
            path, "train_data"
        )

    try:
        workload = build(
            replace(config, data=replace(config.data, data_path=Blend((path,)))), parallel
        )
    except DataError as error:
        error.args = (as_rows(str(error)),)
        raise
    settled = replace(workload.config, data=config.data)  # without the cache's path
    return replace(workload, config=settled, notes=list(map(as_rows, workload.notes)))


def pretraining_workload(
    valid_sets: Mapping[str, Any], config: Config, parallel: ParallelContext
) -> Workload:
    """The workload of any files that the flags name, with the user's datasets added."""
    workload = pretrain.build_workload(config, parallel, has_user_sets=bool(valid_sets))
    config, data = workload.config, config.extensions.train_data
    loader = pretrain.PretrainLoader(config, parallel, workload.tokenizer)
    notes, sets = list(workload.notes), {"valid": dict(workload.valid), "test": dict(workload.test)}

    def add_set(split: str, name: str, samples: Samples, rows: range) -> None:
        if name == "all" or name in sets[split]:
            raise ConfigError(f"the name {name!r} is taken; give that set of valid_sets another.")
        cap = eval_sample_limit(config)
        sets[split][name] = _eval_set(loader, samples, rows[:cap])
        notes.append(f"set {name}: {len(rows):,} samples, of which {len(rows[:cap]):,} are scored")

    def open_samples(dataset: UserDataset) -> Samples:
        if unread := unread_keys(dataset):
            notes.append(f"NOTE: {dataset.label} has keys that are not read: {', '.join(unread)}")
        return samples_of(dataset, config, workload.tokenizer, loader.masking)

    with parallel.barrier.sync_errors():
        if data:
            samples = open_samples(data.target)
            train, *held_out = _split_rows(config, len(samples))
            order = _Order(config, samples, train)
            workload = replace(workload, batches=partial(order.batches, loader))
            notes.append(f"train data: {len(train):,} samples from train_data, {order}")
            for split, rows in zip(("valid", "test"), held_out, strict=True):
                if rows and config.evaluation.enabled:
                    add_set(split, split, samples, rows)
        if valid_sets and not config.evaluation.enabled:
            notes.append("valid_sets has no effect with --eval-iters 0")
        for name, rows in valid_sets.items() if config.evaluation.enabled else ():
            own = open_samples(UserDataset(f"valid_sets[{name!r}]", rows))
            add_set("valid", name, own, range(len(own)))
    return replace(workload, valid=sets["valid"], test=sets["test"], notes=notes)


def _eval_set(loader: pretrain.PretrainLoader, samples: Samples, rows: range) -> EvalSet:
    return partial(loader.rounds, len(rows), lambda row: samples[rows[row]])


def _split_rows(config: Config, count: int) -> list[range]:
    """The training, validation and test samples, in that order. Only --split holds any out."""
    shares = config.data.split or (1.0, 0.0, 0.0)
    parts = list(split_ranges(shares, count).values())
    for name, share, part in zip(("training", "validation", "test"), shares, parts, strict=True):
        if share and not part:
            raise DataError(
                f"--split leaves {name} none of the {count} samples of train_data; give it a "
                "larger share, or none."
            )
    return parts


class _Order:
    """Epoch after epoch, in order as Megatron reads a dataset, or shuffled under `cyclic`."""

    def __init__(self, config: Config, samples: Samples, rows: range) -> None:
        self._samples, self._size, kind = samples, len(rows), config.data.dataloader_type
        self._seed = config.training.seed if kind == "cyclic" else None
        self._settings = {"--dataloader-type": kind, "--seed": self._seed, "--split": len(rows)}

    def __str__(self) -> str:
        shuffles = self._seed is not None
        return (
            "shuffled in each epoch" if shuffles else "in order (--dataloader-type cyclic shuffles)"
        )

    def batches(
        self, loader: pretrain.PretrainLoader, consumed: int, state: dict[str, Any] | None
    ) -> Iterator[StepBatch]:
        """A run that began on other data starts this dataset at its first row."""
        if not state or state.get("recipe") != "train_data":
            first = consumed if state else 0
            state = {"recipe": "train_data", "first": first, "settings": self._settings}
        for flag, before in state["settings"].items():
            if self._settings[flag] != before:
                raise ConfigError(
                    f"{flag} differs from the checkpoint's, so train_data cannot go on where it "
                    "stopped; set it back, or start a new run from these weights with --finetune."
                )
        return loader.steps(consumed, partial(self._take, state))

    def _take(
        self, state: dict[str, Any], consumed: int, size: int, rows: list[int]
    ) -> tuple[list[Sample], dict[str, Any]]:
        places = np.array(rows, np.int64) + consumed - state["first"]
        if self._seed is not None:
            places = shuffled_indices(places, self._size, self._seed)
        return [self._samples[place % self._size] for place in places.tolist()], state
