import pytest

from megatron_lite import cli
from megatron_lite.arguments.parse import parse
from megatron_lite.schedules.batch_size import all_batch_sizes
from megatron_lite.spec.layout_checks import check_layout
from megatron_lite.spec.model import spec_of
from megatron_lite.spec.stages import layers_per_stage
from megatron_lite.verify.miniature import MAX_RANKS, miniature
from tests.support import golden, words

FLAGSETS = {case["name"]: case for case in golden("flagsets")["flagsets"]}
LLAMA_70B = """
    --num-layers 80 --hidden-size 8192 --num-attention-heads 64 --ffn-hidden-size 28672 --swiglu
    --group-query-attention --num-query-groups 8 --seq-length 8192 --max-position-embeddings 8192
    --position-embedding-type rope --micro-batch-size 1 --global-batch-size 512 --bf16
"""


def shrunk(*flags, world_size):
    config = parse(words(*flags), world_size=world_size, planning=True).config
    small = miniature(config)
    check_layout(small, all_batch_sizes(small.training))
    return small


@pytest.mark.parametrize("name", FLAGSETS)
def test_megatrons_own_scripts_shrink_to_jobs_with_the_same_features(name):
    flags, world_size = FLAGSETS[name]["flags"], FLAGSETS[name]["world_size"]
    big = parse(flags, world_size=world_size, planning=True).config
    small = miniature(big)
    check_layout(small, all_batch_sizes(small.training))
    assert small.layout.world_size <= MAX_RANKS
    for axis in ("tp", "cp", "dp", "pp", "virtual_stages"):
        assert (getattr(small.layout, axis) > 1) == (getattr(big.layout, axis) > 1)
    for flag in ("sequence_parallel", "use_distributed_optimizer", "overlap_grad_reduce"):
        assert getattr(small.layout, flag) == getattr(big.layout, flag)


def test_awkward_structure_survives():
    more_ranks_than_groups = shrunk(LLAMA_70B, "--tensor-model-parallel-size 16", world_size=16)
    assert more_ranks_than_groups.layout.tp > more_ranks_than_groups.model.num_query_groups

    uneven = shrunk(LLAMA_70B, "--pipeline-model-parallel-size 7", world_size=7)
    assert uneven.model.num_layers % uneven.layout.pp

    ends = "--pipeline-model-parallel-size 8 --decoder-first-pipeline-num-layers 3"
    starved = shrunk(LLAMA_70B, ends, "--global-batch-size 4", world_size=8)
    assert layers_per_stage(starved) == [1, 2, 2]
    assert starved.training.global_batch_size < starved.layout.pp


@pytest.mark.parametrize(
    ("patterns", "frozen_layers"),
    [("layers.[0-9].* layers.[1-6]?.*", [0]), ("layers.79.*", [1]), ("layers.*[13579].*", [0])],
)
def test_frozen_and_trained_layers_both_survive(patterns, frozen_layers):
    spec = spec_of(shrunk(LLAMA_70B, "--freeze embedding.*", patterns, world_size=1))
    assert [n for n, layer in enumerate(spec.layers) if not layer.trains] == frozen_layers
    assert not spec.word_embedding.trains


def test_the_command_proves_a_large_layout(capsys):
    layout = "--tensor-model-parallel-size 8 --sequence-parallel --use-distributed-optimizer"
    assert cli.main(words("verify", LLAMA_70B, layout, "--world-size 64")) == 0
    output = capsys.readouterr().out
    assert "4 ranks (TP 2, CP 1, DP 2, PP 1)" in output and "match: everything" in output
