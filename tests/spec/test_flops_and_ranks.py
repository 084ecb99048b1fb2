"""Derived sizes, FLOPs and rank groups, against Megatron's own."""

import pytest

from megatron_lite.arguments.parse import parse
from megatron_lite.config import ParallelConfig
from megatron_lite.planner.steps import flops_per_step
from megatron_lite.spec.flops import model_flops
from megatron_lite.spec.model import model_spec
from megatron_lite.spec.ranks import expert_rank_groups, rank_groups
from megatron_lite.state import TokenCounts
from tests.support import golden


@pytest.mark.parametrize("case", golden("flops")["cases"], ids=lambda case: case["name"])
def test_sizes_and_flops_are_megatrons(case):
    tp = int(case["flags"][case["flags"].index("--tensor-model-parallel-size") + 1])
    config = parse(case["flags"], world_size=tp, planning=True).config
    config = config.with_vocabulary(case["tokenizer_vocab_size"])

    for size in ("padded_vocab_size", "ffn_hidden_size", "kv_channels"):
        assert getattr(config.model, size) == case[size]
    assert flops_per_step(config) == pytest.approx(case["flops"], rel=1e-12)
    packed = model_flops(model_spec(config.model), TokenCounts.of(case["packed"]["lengths"]))
    assert packed == pytest.approx(case["packed"]["flops"], rel=1e-12)


@pytest.mark.parametrize("case", golden("rank_groups")["cases"])
def test_rank_groups_are_megatrons(case):
    layout = ParallelConfig(
        *(case[key] for key in ("tp", "cp", "dp", "pp", "use_tp_pp_dp_mapping"))
    )
    for name, expected in case["groups"].items():
        assert [list(group) for group in rank_groups(layout, *name.split("-"))] == expected


@pytest.mark.parametrize("case", golden("golden_moe")["flops"][:5], ids=lambda case: case["name"])
def test_sparse_flops_are_megatrons(case):
    batch = ["--micro-batch-size", str(case["batch_size"]), "--max-position-embeddings", "4096"]
    batch += ["--position-embedding-type", "rope"]
    config = parse(case["flags"] + batch, world_size=1, planning=True).config.with_vocabulary(1)
    assert flops_per_step(config) == pytest.approx(case["flops"], rel=1e-12)
    packed = model_flops(model_spec(config.model), TokenCounts.of(case["lengths"]))
    assert packed == pytest.approx(case["packed_flops"], rel=1e-12)


def test_windowed_flops_are_megatrons_less_the_keys_outside_the_window():
    (case,) = (c for c in golden("golden_moe")["flops"] if c["name"] == "window_quick_geglu")
    # Megatron counts that activation's MLP as two matrices, like GELU's.
    flags = [flag for flag in case["flags"] if flag != "--quick-geglu"]
    flags += ["--micro-batch-size", "4", "--max-position-embeddings", "128"]
    config = parse(flags, world_size=1, planning=True).config.with_vocabulary(1)
    samples, windowed_layers, width = 4, 2, 256
    outside = samples * windowed_layers * 6 * width * (128 - 16) ** 2
    assert flops_per_step(config) == case["flops"] - outside
    gated = parse([*flags, "--quick-geglu"], world_size=1, planning=True).config.with_vocabulary(1)
    layers, topk, ffn = 4, 2, 512
    gates = 6 * samples * 128 * layers * topk * width * ffn
    assert flops_per_step(gated) == case["flops"] - outside + gates


@pytest.mark.parametrize("case", golden("golden_moe")["rank_groups"])
def test_expert_rank_groups_are_megatrons(case):
    sizes = {key: case[key] for key in ("etp", "ep", "pp", "use_tp_pp_dp_mapping")}
    layout = ParallelConfig(dp=case["world_size"] // case["pp"], **sizes)
    for name, expected in case["groups"].items():
        assert [list(group) for group in expert_rank_groups(layout, name)] == expected
