from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from megatron_lite import cli
from megatron_lite.arguments.parse import parse
from megatron_lite.commands.verify import compare_with_one_process
from megatron_lite.config import ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.parallel.buckets import ParamAndGradBucket
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.sharded_module import ShardedModule
from megatron_lite.schedules.batch_size import all_batch_sizes
from megatron_lite.spec.layout_checks import check_layout
from megatron_lite.spec.model import spec_of
from megatron_lite.spec.stages import layers_per_stage
from megatron_lite.verify.miniature import MAX_RANKS, describe_miniature, miniature
from megatron_lite.verify.probe import probe_samples
from megatron_lite.verify.traces import report, trace_rank
from tests.oracle import initial_weights, plain_logits, plain_loss
from tests.support import TINY_JOB, golden, words

FLAGSETS = {case["name"]: case for case in golden("flagsets")["flagsets"]}
LLAMA_70B = """
    --num-layers 80 --hidden-size 8192 --num-attention-heads 64 --ffn-hidden-size 28672 --swiglu
    --group-query-attention --num-query-groups 8 --seq-length 8192 --max-position-embeddings 8192
    --position-embedding-type rope --micro-batch-size 1 --global-batch-size 512 --bf16
"""
SPARSE = """
    --num-experts 48 --moe-router-topk 6 --moe-ffn-hidden-size 1536 --disable-bias-linear
    --moe-layer-freq [0]*3+[1]*77 --moe-shared-expert-intermediate-size 1536 --sequence-parallel
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias
    --moe-router-num-groups 8 --moe-router-group-topk 3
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


def test_windows_sinks_and_the_cap_each_change_the_miniatures_loss():
    flags = """--window-size 4095,0 --window-attn-skip-freq 6 --softmax-type learnable
        --attn-logit-softcapping 50 --softmax-scale 0.06"""
    small = shrunk(TINY_JOB, "--num-layers 12", flags, world_size=1)
    weights, samples = initial_weights(small), probe_samples(small, 1)
    weights = {name: w for name, w in weights.items() if "softmax_offset" not in name}
    loss = plain_loss(small.model, weights, samples)
    for field in [
        "window_size",
        "window_attn_skip_freq",
        "softmax_type",
        "softmax_scale",
        "attn_logit_softcapping",
    ]:
        without = replace(small.model, **{field: getattr(ModelConfig, field)})
        assert abs(plain_loss(without, weights, samples) - loss) > 1e-6, field


def test_the_clamp_and_the_final_cap_bite_in_the_miniature():
    flags = """--quick-geglu --activation-func-clamp-value 7 --final-logit-softcapping 30
        --logits-divisor 16 --norm-placement post"""
    small = shrunk(TINY_JOB, flags, world_size=1)
    weights, tokens = initial_weights(small), torch.arange(16)
    logits = plain_logits(small.model, weights, tokens, tokens)
    for field in ("activation_func_clamp_value", "final_logit_softcapping"):
        without = plain_logits(replace(small.model, **{field: None}), weights, tokens, tokens)
        assert (without - logits).norm() > 0.1 * logits.norm(), field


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


def test_adapters_survive_in_their_own_layers():
    flags = "--lora-rank 8 --lora-target-modules layers.79.q_proj layers.79.experts"
    spec = spec_of(shrunk(LLAMA_70B, SPARSE, flags, world_size=1))
    assert [layer.trains for layer in spec.layers] == [False, True]
    assert {name.split(".")[-2] for name in spec.adapted} == {"q", "gate", "up", "down"}


def forgetting_the_sum_of_a_factor(config):
    register = ShardedModule.register_shard

    def forgetful(self, spec, *args):
        forgotten = spec and spec.name == "layers.0.attention.v.lora_a"
        register(self, replace(spec, replica_group=None) if forgotten else spec, *args)

    ShardedModule.register_shard = forgetful
    return trace_rank(config)


@pytest.mark.slow
def test_the_command_proves_lora_and_would_find_its_faults(capsys):
    flags = LLAMA_70B, "--tensor-model-parallel-size 8 --sequence-parallel --lora-rank 16"
    more = "--add-special-tokens <a> --optimizer muon --use-distributed-optimizer --world-size 16"
    assert cli.main(words("verify", *flags, more)) == 0
    assert "LoRA of rank 3" in capsys.readouterr().out
    small = shrunk(*flags, world_size=8)
    assert report(compare_with_one_process(small, forgetting_the_sum_of_a_factor)) == 1
    assert "layers.0.attention.v.lora_a (gradients, step 2)" in capsys.readouterr().out


def test_the_command_proves_a_large_layout(capsys):
    layout = "--tensor-model-parallel-size 8 --sequence-parallel --use-distributed-optimizer"
    assert cli.main(words("verify", LLAMA_70B, layout, "--world-size 64")) == 0
    output = capsys.readouterr().out
    assert "4 ranks (TP 2, CP 1, DP 2, PP 1)" in output and "match: everything" in output


@pytest.mark.slow
def test_the_command_proves_dpo(capsys):
    flags = "--sft --dpo-loss ipo --context-parallel-size 2 --pipeline-model-parallel-size 2"
    assert cli.main(words("verify", LLAMA_70B, flags)) == 0
    output = capsys.readouterr().out
    assert "microbatches of DPO pairs" in output and "match: everything" in output


def test_latent_attention_and_each_kind_of_rope_survive():
    latent = LLAMA_70B.replace("--group-query-attention", "--multi-latent-attention")
    flags = "--q-lora-rank 1536 --rotary-scaling-factor 40 --tensor-model-parallel-size 8"
    attention = spec_of(shrunk(latent, flags, world_size=8)).layers[0].attention
    assert attention.q_up.weight.shape == (4 * 14, 12) and attention.core.v_head_dim == 4
    assert (attention.rotary.channels, attention.rotary.yarn.factor) == (8, 40)

    layers = spec_of(shrunk(LLAMA_70B, "--no-rope-freq 40", world_size=1)).layers
    assert {layer.attention.rotary is None for layer in layers} == {True, False}


@pytest.mark.slow
def test_every_axis_of_a_sparse_layout_survives():
    names = ("tensor-model", "context", "pipeline-model", "expert-model", "expert-tensor")
    fewer = "--num-layers 8 --moe-layer-freq [0]+[1]*7 --global-batch-size 768"
    tried = 0
    for *sizes, world_size, mapping in product(
        (1, 8),
        (1, 2),
        (1, 4),
        (1, 2, 3, 8),
        (1, 2, 8),
        (8, 64, 192),
        ("", "--use-tp-pp-dp-mapping"),
    ):
        layout = (f"--{name}-parallel-size {n}" for name, n in zip(names, sizes, strict=True))
        flags = words(LLAMA_70B, SPARSE, fewer, mapping, *layout)
        try:
            big = parse(flags, world_size=world_size, planning=True).config
        except ConfigError:
            continue
        small, tried = miniature(big), tried + 1
        check_layout(small, all_batch_sizes(small.training))
        assert small.layout.world_size <= MAX_RANKS
        assert set(small.model.moe_layer_freq) == {0, 1}
        for axis in ("tp", "cp", "dp", "pp", "ep", "expert_tp", "expert_dp"):
            assert (getattr(small.layout, axis) > 1) == (getattr(big.layout, axis) > 1)
    assert tried > 200


@settings(max_examples=20, deadline=None, derandomize=True)
@given(*(st.sampled_from(n) for n in ((1, 4), (1, 2), (1, 4), (4, 9, 16), (0, 1, 2), (2, 3, 4))))
def test_optimizer_instances_survive_and_each_still_shards(tp, cp, pp, dp, ep, instances):
    assume(dp * cp % instances == 0 and instances < dp * cp and dp % max(ep, 1) == 0)
    sizes = {"tensor-model": tp, "context": cp, "pipeline-model": pp, "expert-model": max(ep, 1)}
    flags = words(
        LLAMA_70B,
        SPARSE * bool(ep),
        *(f"--{name}-parallel-size {n}" for name, n in sizes.items()),
        f"--use-megatron-fsdp --num-distributed-optimizer-instances {instances}",
        "--num-layers 8 --global-batch-size 144",
        "--moe-layer-freq 1" * bool(ep),
    )
    big = parse(flags, world_size=tp * cp * pp * dp, planning=True).config
    small = miniature(big)
    check_layout(small, all_batch_sizes(small.training))
    layout, line = small.layout, describe_miniature(big, small)
    assert layout.world_size <= MAX_RANKS and "ZeRO-3" in line
    assert layout.optimizer_instances < layout.dp * layout.cp
    if ep and big.layout.expert_optimizer_instances < big.layout.expert_dp:
        assert layout.expert_optimizer_instances < layout.expert_dp
    if line.endswith("optimizer instances off"):
        assert 2 * layout.world_size // layout.pp * min(layout.pp, 2) > MAX_RANKS
    else:
        assert layout.optimizer_instances > 1


def losing_gradients(config, step):
    if step == "within":  # a microbatch's reduce-scatter overwrites those of the earlier ones
        reduce = ParamAndGradBucket.reduce_within

        def overwriting(bucket):
            if bucket.sharding.grads:
                bucket.zero_grads(False)
            return reduce(bucket)

        ParamAndGradBucket.reduce_within = overwriting
    else:
        ParamAndGradBucket.reduce_across = lambda bucket: Group("none").all_reduce_async(None)
    return trace_rank(config)


@pytest.mark.slow
def test_the_command_proves_zero_3_and_would_find_its_faults(capsys):
    flags = LLAMA_70B, "--use-megatron-fsdp --num-distributed-optimizer-instances 8"
    assert cli.main(words("verify", *flags, "--grad-reduce-in-bf16 --world-size 64")) == 0
    output = capsys.readouterr().out
    assert "DP 4, PP 1); ZeRO-3; 2 optimizer instances; " in output
    assert output.count("match: everything") == 2
    small = shrunk(*flags, world_size=64)
    for step in ("within", "across"):
        assert report(compare_with_one_process(small, partial(losing_gradients, step=step))) == 1


def test_one_frozen_expert_and_a_fixed_bias_survive():
    spec = spec_of(shrunk(LLAMA_70B, SPARSE, "--freeze *.experts.40.up.* *_bias", world_size=1))
    (moe,) = spec.moe_layers.values()
    assert not moe.updates_expert_bias
    assert {expert.up.weight.trains for expert in moe.experts} == {True, False}
    assert all(name.endswith(".up.weight") for name in spec.frozen)


def test_routing_that_one_process_cannot_repeat_is_left_out_by_name():
    flags = words(LLAMA_70B, SPARSE, "--moe-expert-capacity-factor 1.5 --context-parallel-size 2")
    big = parse(flags, world_size=2, planning=True).config
    assert miniature(big).router.moe_expert_capacity_factor is None
    assert describe_miniature(big, miniature(big)).endswith("dropout, dropping off")


@pytest.mark.slow
def test_the_command_proves_a_sparse_layout(capsys):
    flags = (
        "--expert-model-parallel-size 8 --moe-aux-loss-coeff 1e-3 --moe-expert-capacity-factor 2"
    )
    assert cli.main(words("verify", LLAMA_70B, SPARSE, flags, "--world-size 64")) == 0
    output = capsys.readouterr().out
    assert "DP 4, PP 1; EP 2, ETP 1, 8 experts)" in output and "match: everything" in output
