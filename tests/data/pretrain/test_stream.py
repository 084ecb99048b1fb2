"""The samples are Megatron's own, as its code produced them."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config import Blend, DataConfig, TokenizerConfig
from megatron_lite.data import blend
from megatron_lite.data.batch import NO_TARGET
from megatron_lite.data.pretrain.cyclic import CyclicOrder, CyclicSampler
from megatron_lite.data.pretrain.gpt_dataset import GPTDataset, build_gpt_indices
from megatron_lite.data.pretrain.samples import Masking, rows_for_rank
from megatron_lite.data.pretrain.splits import SPLIT_NAMES, open_splits
from megatron_lite.data.pretrain.stream import TrainingStream, plan_dataset_sizes
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.errors import ConfigError, DataError
from tests.data.support import (
    A,
    B,
    counting_dataset,
    data_config,
    train,
    workload_of,
    write_documents,
)
from tests.support import GOLDEN, GPT, LLAMA, golden, tiny_config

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
    splits = open_splits(config.data, load_tokenizer(config.tokenizer))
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
        windows = TrainingStream(splits[split], config, request, 0, None).take(count, range(count))
        assert [w.tolist() for w in windows[: len(expected["samples"])]] == expected["samples"]
        if expected["all_samples_sha256"]:
            digest = hashlib.sha256(np.stack(windows).astype("<i8").tobytes()).hexdigest()
            assert digest == expected["all_samples_sha256"]
        _check_masks([masking.sample(window) for window in windows], expected)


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
def test_the_recipe_deals_megatrons_stream_at_any_layout(dp, micro_batch_size, tmp_path):
    case = CASES["weighted_blend"]
    config = _config(case, tmp_path)
    training = replace(config.training, train_samples=301, micro_batch_size=micro_batch_size)
    config = replace(config, training=training, layout=replace(config.layout, dp=dp))
    assert train(config, 5)[0] == [tuple(s[:-1]) for s in case["splits"]["train"]["samples"]]


@pytest.mark.parametrize("case", golden("samplers")["cases"])
def test_each_rank_gets_the_microbatches_of_megatrons_sampler(case):
    total, start = case["total_samples"], case["consumed_samples"]
    order = CyclicOrder(total, case["micro_batch_size"], case["dp"], case["data_sharding"])
    sample_at = CyclicSampler(order).sample_at if case["dataloader_type"] == "cyclic" else int
    rest_of_epoch = range(start, start - start % order.epoch_length + order.epoch_length)
    # Without sharding Megatron can give the first ranks a microbatch more than the others.
    common = min(map(len, case["microbatches_per_rank"]))
    for rank, expected in enumerate(case["microbatches_per_rank"]):
        mine = rows_for_rank(rest_of_epoch, case["micro_batch_size"], rank, case["dp"])
        assert [list(map(sample_at, rows)) for rows in mine] == expected[:common]


def test_the_cyclic_loader_permutes_the_blend(tmp_path):
    single = data_config(tmp_path, A, B, weights=(3, 1), dp=2)
    dataset = train(single, 6)[0]
    rows = train(replace(single, data=replace(single.data, dataloader_type="cyclic")), 12)[0]
    sampler = CyclicSampler(CyclicOrder(48, 2, 2, True))
    assert rows == [dataset[sampler.sample_at(position)] for position in range(96)]


@given(
    st.lists(st.floats(1e-4, 1) | st.integers(1, 4), min_size=1, max_size=12),
    st.integers(0, 300),
    st.integers(0, 600),
)
def test_the_blend_is_walked_as_one_position_at_a_time_would(shares, start, length):
    weights, counts, picks = blend.normalize_weights(shares), np.zeros(len(shares), np.int64), []
    for position in range(start + length):
        source = int(np.argmax(weights * max(position, 1) - counts))
        picks.append((source, counts[source]))
        counts[source] += 1
    sampler = blend.BlendSampler(weights)
    sampler.seek(start)
    assert list(zip(*sampler.take(length), strict=True)) == picks[start:]
    assert sampler.cursors.tolist() == counts.tolist()


def test_a_long_walk_gives_each_source_its_share():
    sizes = np.array([300_000, 200_001, 7])
    assert (
        blend.samples_per_dataset(blend.normalize_weights(sizes), sizes.sum()).tolist()
        == sizes.tolist()
    )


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


@pytest.mark.parametrize(("model", "restarts"), [(GPT, True), (LLAMA, False)])
def test_positions_restart_only_where_they_are_learned(model, restarts, tmp_path):
    config = data_config(tmp_path, B, model=model, reset_position_ids=True)
    batch = next(workload_of(config).batches(0, None))
    positions = np.concatenate([microbatch.positions for microbatch in batch.microbatches])
    assert (positions.tolist() != list(range(16)) * 8) == restarts


def test_a_pad_token_is_no_target_and_becomes_zero():
    sample = Masking(eod=9, pad=5).sample(np.array([5, 1, 5, 9, 5]))
    assert sample.tokens.tolist() == [0, 1, 0, 9]
    assert sample.labels.tolist() == [1, NO_TARGET, 9, NO_TARGET]


def test_positions_past_two_to_the_32_do_not_wrap():
    index = build_gpt_indices(np.full(5, 2**30, np.int32), 2**20, 1, 1234)
    assert index.document_ends[-1] == 5 * 2**30
    assert sorted(index.shuffle_index) == list(range(5 * 2**10 - 1))


@pytest.mark.parametrize("bad", [1000, -1])
def test_an_id_outside_the_vocabulary_is_named(bad, tmp_path):
    prefix = write_documents(tmp_path / "data", [[[1] * 9], [[2, bad, 2] * 3]], "<i4")
    with pytest.raises(DataError, match=f"data.bin: sequence 1 holds token id {bad}, .* of 1000"):
        train(data_config(tmp_path, prefix), 1)


def test_ids_above_65535_survive(tmp_path):
    prefix = write_documents(tmp_path / "data", [[[69_999] * 17]], "<i4")
    config = replace(
        data_config(tmp_path, prefix), tokenizer=TokenizerConfig("NullTokenizer", vocab_size=70_000)
    )
    assert train(config, 1)[0] == [(69_999,) * 16] * 8


def test_an_empty_training_split_is_refused(tmp_path):
    prefix = counting_dataset(tmp_path / "data", 0, documents=2)
    with pytest.raises(DataError, match=r"--split leaves 0 tokens of .*data for training"):
        train(data_config(tmp_path, prefix, split=(1, 99, 0)), 1)
    with pytest.raises(ConfigError, match="there is no training data"):
        train(data_config(tmp_path, prefix, split=(0, 1, 0)), 1)
