"""The samples are Megatron's own, as its code produced them."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from megatron_lite.config import Blend, DataConfig
from megatron_lite.data.batch import NO_TARGET
from megatron_lite.data.pretrain.gpt_dataset import GPTDataset
from megatron_lite.data.pretrain.samples import Masking
from megatron_lite.data.pretrain.splits import SPLIT_NAMES, open_splits
from megatron_lite.data.pretrain.stream import TrainingStream, plan_dataset_sizes
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.errors import ConfigError, DataError
from tests.data.support import (
    A,
    counting_dataset,
    data_config,
    train,
    workload_of,
)
from tests.support import GOLDEN, golden, tiny_config

CASES = {case["name"]: case for case in golden("gpt_samples")["cases"]}


def _blend(words):
    if not words:
        return None
    if words[0].startswith("data/"):
        return Blend(tuple(str(GOLDEN / word) for word in words))
    return Blend(tuple(str(GOLDEN / word) for word in words[1::2]), tuple(map(float, words[::2])))


def _config(case, cache):
    config = tiny_config(vocabulary=case["vocab_size"])
    shares = case["split"] and (*map(float, case["split"].split(",")), 0.0)[:3]
    own = map(_blend, case["per_split_data_path"] or [None] * 3)
    data = DataConfig(_blend(case["data_path"]), shares, *own, case["mock_data"], str(cache))
    training = replace(config.training, seq_length=case["seq_length"], seed=case["seed"])
    return replace(config, data=data, training=training)


@pytest.mark.parametrize("name", CASES)
def test_every_split_has_megatrons_samples_and_masks(name, tmp_path):
    case = CASES[name]
    config = _config(case, tmp_path)
    splits = open_splits(config.data, load_tokenizer(config.tokenizer), print)
    assert set(splits) == {split for split in SPLIT_NAMES if case["splits"][split]}
    switches = case["eod_mask_loss"], case["reset_position_ids"], case["reset_attention_mask"]
    masking = Masking(case["eod"], None, *switches)
    for split, request in zip(SPLIT_NAMES, case["requested_samples"], strict=True):
        if not (expected := case["splits"][split]):
            continue
        requests, length = plan_dataset_sizes(splits[split], request, case["seq_length"], 0.005)
        assert length == expected["length"]
        assert requests == [part["requested"] or 1 for part in expected["parts"]]
        count = length if expected["all_samples_sha256"] else len(expected["samples"])
        texts = TrainingStream(splits[split], config, request, 0, None).take(count, range(count))
        assert [w.tolist() for w in texts[: len(expected["samples"])]] == expected["samples"]
        if expected["all_samples_sha256"]:
            digest = hashlib.sha256(np.stack(texts).astype("<i8").tobytes()).hexdigest()
            assert digest == expected["all_samples_sha256"]
        _check_masks([masking.sample(text) for text in texts], expected)


def _check_masks(samples, expected):
    for sample, mask in zip(samples, expected.get("loss_mask", ()), strict=False):
        assert (sample.labels != NO_TARGET).tolist() == mask
    for sample, positions in zip(samples, expected.get("position_ids", ()), strict=False):
        assert sample.positions.tolist() == positions
    for sample, blocked in zip(samples, expected.get("attention_blocked", ()), strict=False):
        segment = np.repeat(np.arange(len(sample.segments)), sample.segments)
        sees = np.tril(segment[:, None] == segment)
        assert ["".join("0" if key else "1" for key in query) for query in sees] == blocked


@pytest.mark.parametrize(("dp", "micro_batch_size"), [(1, 8), (2, 2), (4, 1)])
def test_the_recipe_yields_megatrons_stream_at_any_layout(dp, micro_batch_size, tmp_path):
    case = CASES["weighted_blend"]
    config = _config(case, tmp_path)
    training = replace(config.training, train_samples=301, micro_batch_size=micro_batch_size)
    config = replace(config, training=training, layout=replace(config.layout, dp=dp))
    assert train(config, 5)[0] == [tuple(s[:-1]) for s in case["splits"]["train"]["samples"]]


def test_a_rank_reads_its_own_samples_only(tmp_path, monkeypatch):
    reads, read = [], GPTDataset.read
    monkeypatch.setattr(GPTDataset, "read", lambda *args: reads.append(args[1]) or read(*args))
    config = data_config(tmp_path, A, dp=512, training={"global_batch_size": 1024})
    next(workload_of(config, rank=7).batches(0, None))
    assert reads == [14, 15]


def test_batches_follow_a_rising_batch_size(tmp_path):
    config = data_config(tmp_path, A, training={"rampup_batch_size": (2, 2, 12)})
    batches = workload_of(config).batches(0, None)
    assert [next(batches).global_batch_size for _ in range(5)] == [2, 2, 4, 6, 8]
    assert train(config, 5)[0] == train(data_config(tmp_path, A), 3)[0][:22]


def test_an_empty_training_split_is_refused(tmp_path):
    prefix = counting_dataset(tmp_path / "data", 0, documents=2)
    with pytest.raises(DataError, match=r"--split leaves 0 tokens of .*data for training"):
        train(data_config(tmp_path, prefix, split=(1, 99, 0)), 1)
    with pytest.raises(ConfigError, match="there is no training data"):
        train(data_config(tmp_path, prefix, split=(0, 1, 0)), 1)
