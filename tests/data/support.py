"""Datasets and workloads for the data tests."""

import itertools
from dataclasses import replace

import numpy as np

from megatron_lite.config import Blend, DataConfig, EvalConfig
from megatron_lite.data.indexed import write_dataset
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.host_group import HostGroup
from megatron_lite.recipes.pretrain import build_workload
from tests.support import GOLDEN, GPT, tiny_config

A, B, C = (str(GOLDEN / "data" / f"{name}_u16") for name in "abc")


def write_documents(prefix, documents, dtype="<u2"):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    with write_dataset(prefix, dtype) as writer:
        writer.add(
            np.array([token for sequence in sequences for token in sequence], dtype),
            np.array([len(sequence) for sequence in sequences], np.int32),
            np.array([len(document) for document in documents], np.int64),
        )
    return str(prefix)


def counting_dataset(prefix, first, documents=20, length=10):
    """No token occurs twice, so a token tells which dataset and place a sample came from."""
    tokens = np.arange(first, first + documents * length).reshape(documents, 1, length)
    return write_documents(prefix, tokens.tolist())


def data_config(
    cache, *paths, weights=None, model=GPT, dp=1, training=None, evaluation=None, **data
):
    config = tiny_config(model, vocabulary=1000, dp=dp)
    defaults = {"data_path": Blend(paths, weights), "split": (1, 0, 0)} if paths else {}
    return replace(
        config,
        training=replace(config.training, **training or {}),
        data=DataConfig(data_cache_path=cache and str(cache), **defaults | data),
        evaluation=EvalConfig(**evaluation or {"enabled": False}),
    )


def workload_of(config, rank=0):
    """The recipe asks the other ranks nothing, so one of them can be looked at alone."""
    dp = HostGroup("dp", (0,) * config.layout.dp, rank)
    return build_workload(config, ParallelContext(dp=dp))


def rows_of(microbatches, length=16):
    return [
        tuple(row) for batch in microbatches for row in batch.tokens.reshape(-1, length).tolist()
    ]


def train(config, steps, consumed=0, state=None):
    """The rows of some steps in their global order, and the state after them."""
    ranks = [workload_of(config, r).batches(consumed, state) for r in range(config.layout.dp)]
    rows = []
    for batches in itertools.islice(zip(*ranks, strict=True), steps):
        for turn in zip(*(batch.microbatches for batch in batches), strict=True):
            rows += rows_of(turn, config.training.seq_length)
        assert all(batch.data_state == batches[0].data_state for batch in batches)
    return rows, batches[0].data_state
