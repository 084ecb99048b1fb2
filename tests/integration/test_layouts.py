"""Real ranks against one process, in fp64. `test_gpt` ties that process to plain torch."""

import random
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pytest
import torch.distributed as dist

from megatron_lite.commands import verify
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.config import (
    DpoConfig,
    KernelConfig,
    RouterConfig,
)
from megatron_lite.verify.miniature import in_one_process, miniature, with_bf16_gradients
from megatron_lite.verify.traces import BF16_TOLERANCE, differences, report, trace_rank
from tests.collectives import find_deadlock, record_communication
from tests.integration.layouts import (
    INSTANCES,
    OVERLAPPED,
    RECOMPUTED_IN_PAIRS,
    ZERO_2,
    ZERO_3,
    ZERO_BUBBLE,
    job,
)
from tests.support import (
    CLAMPED,
    DEEPSEEK,
    GPT,
    LATENT,
    LLAMA,
    MLA,
    PARALLEL,
    POST_NORM,
    SANDWICH,
    SPARSE,
    SPARSE_GPT,
    with_lora,
)

QWEN = replace(LLAMA, qkv_bias=True, qk_layernorm=True, kv_channels=12)
STRETCHED = replace(QWEN, yarn=LATENT.yarn, no_rope_freq=(0, 1), **POST_NORM)
WINDOWS = {"window_size": 2, "window_attn_skip_freq": (1, 0), "softmax_type": "learnable"}
SCORES = {"softmax_scale": 0.9, "attn_logit_softcapping": 0.5, "attention_output_gate": True}
MODELS = [
    replace(GPT, **CLAMPED),
    replace(QWEN, tied_embeddings=True, **WINDOWS, **SCORES),
    STRETCHED,
]


def traced_with_its_communication(config):
    log = record_communication()
    return trace_rank(config), log


@cache
def reference(config):
    return run_on_ranks(1, trace_rank, config)[0]


def assert_matches_one_process(config):
    results = run_on_ranks(config.layout.world_size, traced_with_its_communication, config)
    expected = reference(in_one_process(config))
    found = differences(config, expected, [trace for trace, _ in results])
    assert {difference.kind for difference in found} == {"loss", "gradients", "norm", "weights"}
    assert [difference for difference in found if difference.relative > 1e-11] == []
    assert find_deadlock([log for _, log in results]) == {}


def name_of(layout):
    return "-".join(f"{key}={value}" for key, value in layout.items())


@pytest.mark.parametrize("model", [GPT, QWEN], ids=["gpt", "qwen"])
@pytest.mark.parametrize(
    "layout",
    [{"rows": 1}, {"tp": 2}, {"pp": 2}, {"dp": 2}, {"tp": 2, "pp": 2, "dp": 2}, {"tp": 4}],
    ids=name_of,
)
def test_the_basic_layouts(model, layout):
    assert_matches_one_process(job(model, **layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 3, "layers": 7},
        {"pp": 4, "layers": 4, "rows": 4},  # fewer microbatches than stages
        {"dp": 4, "rows": 1, "batch": 4},  # a rank with no targets
        {"dp": 3, "rows": 1, "use_distributed_optimizer": True},  # a rank with filler
        {"pp": 2, "layers": 3, "virtual_stages": 2, "account_for_loss_in_pipeline_split": True},
        {
            "pp": 2,
            "layers": 1,
            "dp": 2,
            "overlap_grad_reduce": True,
            "account_for_embedding_in_pipeline_split": True,
        },
        {"pp": 2, "layers": 7, "dp": 2, **OVERLAPPED, **RECOMPUTED_IN_PAIRS},
        {
            "tp": 2,
            "layers": 3,
            "dp": 2,
            **OVERLAPPED,
            **RECOMPUTED_IN_PAIRS,
            "recompute_method": "block",
        },
        {"cp": 4},  # fewer key heads than ranks
        {"pp": 2, "dp": 2, "use_tp_pp_dp_mapping": True},
        {
            "pp": 3,
            "layers": 1,
            "decoder_first_pipeline_num_layers": 0,
            "decoder_last_pipeline_num_layers": 0,
        },
        {"pp": 2, "layers": 6, "virtual_stages": 3, "microbatch_group_size": 3, "rows": 1},
    ],
    ids=name_of,
)
def test_awkward_shapes(layout):
    assert_matches_one_process(job(MODELS[1], **layout))


@pytest.mark.parametrize(
    "layout",
    [
        # Only the output layer trains, so no stage has a backward pass.
        {"pp": 2, "dp": 2, "freeze": ("embedding.*", "layers.*", "final_norm.*"), **OVERLAPPED},
        # Only the embedding trains, through frozen layers and a frozen last stage.
        {"pp": 2, "tp": 2, "sequence_parallel": True, "freeze": ("layers.*", "[fo]*")},
        # Fused matrices are split, and weights part from their biases.
        {"tp": 4, "freeze": ("*.q.weight", "*.v.bias", "*.gate.*"), **RECOMPUTED_IN_PAIRS},
    ],
    ids=name_of,
)
def test_frozen_tensors(layout):
    assert_matches_one_process(job(QWEN, **layout))


SP = {"tp": 2, "sequence_parallel": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (QWEN, {"tp": 4}),  # two copies of each key head
        (replace(GPT, qk_layernorm=True, apply_layernorm_1p=True), {**SP, "cp": 2}),
        (replace(QWEN, **POST_NORM, num_query_groups=1), {**SP, "cp": 2}),  # copies under CP too
    ],
    ids=["RMSNorm", "LayerNorm", "post-norm"],
)
def test_a_norm_across_heads_spans_the_tp_ranks(model, layout):
    model = replace(model, qk_layernorm_across_heads=True)
    assert_matches_one_process(job(model, recompute_granularity="full", **layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        # Under TP a branch's last bias is added late, but before the norm and the multiplier.
        (replace(GPT, **SANDWICH, residual_multiplier=0.6), {"tp": 2, "dp": 2, **OVERLAPPED}),
        (
            replace(
                SPARSE_GPT, **CLAMPED, parallel_residual=True, parallel_residual_shared_norm=True
            ),
            {"dp": 2, "ep": 2, "layers": 3, "freeze": ("embedding.*", "*0.mlp*"), **OVERLAPPED},
        ),
    ],
    ids=["sandwich", "parallel"],
)
def test_other_forms_of_a_layer(model, layout):
    assert_matches_one_process(job(model, **layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (LATENT, {"tp": 2, "cp": 2, "freeze": ("embedding.*", "*0.attention_norm.*", "*.kv_d*")}),
        (replace(GPT, **MLA | {"q_lora_rank": None}), {"tp": 2, **RECOMPUTED_IN_PAIRS}),
        (replace(GPT, **MLA | {"q_lora_rank": None, "qk_layernorm": False}), SP),
    ],
    ids=["frozen", "biases", "no norms"],
)
def test_latent_attention_sums_the_gradients_of_what_every_tp_rank_holds(model, layout):
    assert_matches_one_process(job(model, **layout))


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (DEEPSEEK, {"dp": 2, "ep": 2, "recompute_granularity": "full"}),
        (SPARSE, {**SP, "dp": 2, "ep": 2}),
        (SPARSE_GPT, {**SP, "etp": 1, "ep": 2, "pp": 2}),
    ],
    ids=lambda value: name_of(value) if isinstance(value, dict) else "",
)
def test_expert_parallelism(model, layout):
    assert_matches_one_process(job(model, **layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 4, "ep": 4, "rows": 1, "batch": 3},  # a rank with no tokens, and idle experts
        {"dp": 4, "ep": 2, **OVERLAPPED},
        {"dp": 2, "etp": 2},  # experts split although attention is not
        {**SP, "etp": 1, **OVERLAPPED},  # TP ranks are replicas of the experts
        {**SP, "cp": 2, "ep": 4, "etp": 1, "moe_layer_recompute": True},
        {**SP, "dp": 2, "pp": 2, "ep": 2, "etp": 1, "use_tp_pp_dp_mapping": True},
        {"dp": 2, "ep": 2, "pp": 2, "virtual_stages": 2, "layers": 4, **OVERLAPPED},
        # Only one rank's experts train, and nothing before them.
        {"dp": 2, "ep": 2, "freeze": ("[efo]*", "*rs.0.*", "*.a*", "*_*", "*er.*", "*ts.[1-7].*")},
        {"dp": 2, "ep": 2, "freeze": ("*.experts.1.gate.*", "*.experts.6.*"), **OVERLAPPED},
    ],
    ids=name_of,
)
def test_awkward_expert_layouts(layout):
    assert_matches_one_process(job(DEEPSEEK, **layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        # A microbatch is the same set of tokens under TP and CP,
        ("aux_loss", {**SP, "cp": 2, "ep": 2}),
        ("aux_loss", {"dp": 2, "ep": 2, "pp": 2}),
        # and the global loss sees all replicas' microbatches as one, whatever DP is.
        ("global_aux_loss", {**SP, "dp": 2, "ep": 2}),
    ],
    ids=str,
)
def test_losses_over_a_microbatch_have_one_strength(kind, layout):
    assert_matches_one_process(job(SPARSE, router=RouterConfig((kind,), (0.5,)), **layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    "router",
    [RouterConfig(moe_expert_capacity_factor=0.7), RouterConfig(("sinkhorn",))],
    ids=["capacity", "sinkhorn"],
)
def test_routing_over_a_ranks_tokens_is_the_same_at_any_ep(router):
    assert_matches_one_process(job(SPARSE, router=router, dp=4, rows=1, batch=7, ep=2, etp=2))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{**SP, "cp": 2, "ep": 2}, {"dp": 2, "pp": 2, **OVERLAPPED}])
def test_recomputed_modules(layout):
    modules = ("layernorm", "mla_up_proj", "mlp", "moe_act", "shared_experts")
    recompute = {"recompute_granularity": "selective", "recompute_modules": modules}
    assert_matches_one_process(job(replace(DEEPSEEK, **MLA), **layout, **recompute))


def stages(layout, pp):
    chunks = (layout.count("|") + 1) // pp
    given = {"pipeline_model_parallel_layout": layout, "virtual_stages": chunks}
    return {"pp": pp, "layers": layout.count("t"), **given}


MTP = replace(LLAMA, mtp_num_layers=2)
TIED_MTP = replace(MTP, tied_embeddings=True)
REPEATED_MTP = replace(DEEPSEEK, mtp_num_layers=2, mtp_use_repeated_layer=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (MTP, {"tp": 2, "pp": 2, "dp": 2, **OVERLAPPED}),  # an untied embedding's copy
        (TIED_MTP, {**SP, "cp": 2, "pp": 2, "recompute_granularity": "full"}),
        (REPEATED_MTP, {"dp": 4, "ep": 2, "rows": 1, "batch": 7, **OVERLAPPED}),
        # MTP on a stage of its own: three copies of the embedding; and on the first rank.
        (TIED_MTP, {**stages("Ett|mm|L", 3), "dp": 2, **OVERLAPPED}),
        (REPEATED_MTP, {**stages("E|tt|mm|||L", 2), **SP, "dp": 2, **OVERLAPPED}),
        (MTP, {**stages("Et|tmm||L", 2), "freeze": ("[elfo]*", "mtp.0.*")}),
        (GPT, {**stages("Et||tL", 3), "dp": 2, **OVERLAPPED}),  # a rank with no parameters
    ],
    ids=lambda value: name_of(value) if isinstance(value, dict) else "",
)
def test_multi_token_prediction_and_given_stages(model, layout):
    assert_matches_one_process(job(model, **layout))


def test_zero_3_clips_by_the_whole_norm_with_a_tied_embedding():
    assert_matches_one_process(job(dp=2, **ZERO_3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (GPT, {"tp": 2, "dp": 3, "rows": 1, **ZERO_3}),  # late biases, and a rank with filler
        (GPT, {"pp": 2, "dp": 2, **ZERO_2, **OVERLAPPED}),
        (QWEN, {"dp": 4, **INSTANCES, **OVERLAPPED}),
        (GPT, {"dp": 2, "cp": 2, **INSTANCES, **ZERO_2, "shards_outer_optimizer": True}),
        (DEEPSEEK, {"dp": 4, "ep": 2, **INSTANCES, **ZERO_3, "shards_outer_optimizer": True}),
        # A rank with no tokens, whose experts' replicas have some. Some experts are frozen.
        (DEEPSEEK, {"dp": 4, "ep": 2, "rows": 1, "batch": 3, "freeze": ("*ts.[0-4].*",), **ZERO_3}),
        (QWEN, {"dp": 2, "freeze": ("embedding.*", "layers.*", "final_norm.*"), **ZERO_3}),
        # Backward reaches the first layer through its attention alone.
        (
            replace(LLAMA, **PARALLEL),
            {"dp": 2, "freeze": ("embedding.*", "layers.0.mlp*"), **ZERO_3},
        ),
        (MTP, {"dp": 2, "layers": 3, **ZERO_3, **OVERLAPPED, **RECOMPUTED_IN_PAIRS}),
        (TIED_MTP, {**stages("Ett|mm|L", 3), "dp": 2, **ZERO_3}),
        (REPEATED_MTP, {**stages("E|tt|mm|||L", 2), "dp": 2, **ZERO_3, **OVERLAPPED}),
    ],
    ids=lambda value: name_of(value) if isinstance(value, dict) else "",
)
def test_sharded_gradients_and_weights(model, layout):
    assert_matches_one_process(job(model, **layout))


ON_TWO_REPLICAS = {"dp": 2, "rows": 1, **OVERLAPPED}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (MODELS[1], {"pp": 4, "layers": 6, "batch": 6}),  # fewer microbatches than stages
        (MODELS[0], {"tp": 2, "layers": 4, "virtual_stages": 2, "batch": 7, **ON_TWO_REPLICAS}),
        (TIED_MTP, {**stages("Ett|tmm|L", 3), **ON_TWO_REPLICAS, **ZERO_2}),
        (replace(REPEATED_MTP, **MLA), {**SP, "ep": 2, **ON_TWO_REPLICAS}),
        # The routers' gradients are whole in backward, and the other matrices' later.
        (DEEPSEEK, {"layers": 8, "virtual_stages": 2, **ON_TWO_REPLICAS, **ZERO_3}),
    ],
    ids=["deep", "interleaved", "MTP's own stage", "DeepSeek", "ZeRO-3"],
)
def test_the_zero_bubble_schedule(model, layout):
    assert_matches_one_process(job(model, **ZERO_BUBBLE | layout))


# Each feature, with the least that it needs.
TOKEN_IDS = tuple(range(0, 257, 4))


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (MODELS[1], {"tp": 2, "pp": 2}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                (GPT, {**SP, "dp": 2, **ZERO_3}),
                (QWEN, {"tp": 4, "freeze": ("*.rows", "*.k.lora_a", "*0.mlp.up.lora_b")}),
                (SPARSE, {**SP, "dp": 2, "ep": 2, **ZERO_2}),  # experts split by ETP
                (SPARSE_GPT, {"dp": 2, "ep": 2, "pp": 2, "freeze": ("*.rows", "*ts.[0-1].*")}),
                (replace(DEEPSEEK, **MLA), {**SP, "cp": 2, "etp": 1, "ep": 2}),
                (TIED_MTP, {**stages("Ett|mm|L", 3), "dp": 2, **ZERO_3}),
                (QWEN, {**ZERO_BUBBLE, "dp": 2, **OVERLAPPED}),
                (QWEN, {"pp": 2, "freeze": ("embedding.*", "layers.*")}),  # only the output's rows
            )
        ),
    ],
    ids=lambda value: name_of(value) if isinstance(value, dict) else "",
)
def test_lora(model, layout):
    assert_matches_one_process(with_lora(job(model, **layout), token_ids=TOKEN_IDS))


FEATURES = {
    "sequence parallel": {"tp": 2, "sequence_parallel": True},
    "context parallel": {"cp": 2},
    "more ranks than groups": {"tp": 2},
    "interleaved": {"pp": 2, "virtual_stages": 2},
    "zero bubble": ZERO_BUBBLE,
    "given ends": {"pp": 2, "decoder_last_pipeline_num_layers": 2},
    "balanced": {"pp": 2, "balance_pipeline_stages": True},
    "distributed optimizer": {"dp": 2, "use_distributed_optimizer": True},
    "ZeRO-2": {"dp": 2, **ZERO_2},
    "ZeRO-3": {"dp": 2, **ZERO_3},
    "optimizer instances": {"dp": 2, "cp": 2, **INSTANCES},
    "overlapped reduce": {"dp": 2, "overlap_grad_reduce": True},
    "overlapped gather": {"dp": 2, "use_distributed_optimizer": True, "overlap_param_gather": True},
    "full recomputation": {"recompute_granularity": "full"},
    "selective recomputation": {"recompute_granularity": "selective"},
    "experts": {"dp": 2, "ep": 2},
    "Muon": {},
    "frozen": {"freeze": ("embedding.*", "layers.[0-3].*", "*.k.weight", "layers.5.mlp*")},
    "LoRA": {},
    "DPO": {"recipe": DpoConfig(dpo_beta=2.0, dpo_sft_weight=0.3)},
}
EXCLUSIVE = [
    {"ZeRO-2", "ZeRO-3"},
    {"ZeRO-2", "Muon"},
    {"ZeRO-3", "Muon"},
    {"given ends", "balanced"},
    {"full recomputation", "selective recomputation"},
]
PAIRS = [set(pair) for pair in combinations(FEATURES, 2) if set(pair) not in EXCLUSIVE]


def layout_of(features):
    return {key: value for feature in features for key, value in FEATURES[feature].items()}


def sweep(seed=0):
    """Random sets of features on at most 8 ranks, until every pair has been seen together."""
    draw, chosen = random.Random(seed), []
    while missing := [pair for pair in PAIRS if not any(pair <= set(c) for c in chosen)]:
        features = sorted(draw.choice(missing))
        for feature in draw.sample(list(FEATURES), 7):
            more = {*features, feature}
            clash = any(pair <= more for pair in EXCLUSIVE)
            if not clash and job(**layout_of(more)).layout.world_size <= 8:
                features = sorted(more)
        chosen.append(features)
    return chosen


def sweep_job(number, features, model=None):
    model = model or MODELS[number % 3]
    if "experts" in features:
        model = (replace(DEEPSEEK, **MLA), replace(SPARSE, **WINDOWS, **SANDWICH, **PARALLEL))[
            number % 2
        ]
    if "more ranks than groups" in features and not model.multi_latent_attention:
        model = replace(model, num_query_groups=1)
    if model.position_embedding_type == "rope" and number % 4 < 2 and "DPO" not in features:
        model = replace(model, mtp_num_layers=2, mtp_use_repeated_layer=number % 8 > 3)
    layout = layout_of(features)
    if model.num_experts and "tp" in layout:
        layout["sequence_parallel"] = True
    microbatches = (1, 3, 5)[number // 2 % 3]
    batch = 2 * microbatches * layout.get("dp", 1)
    config = job(model, layers=7, batch=batch, ddp_bucket_size=10_000, **layout)
    if "Muon" in features:
        config = replace(config, optimizer=replace(config.optimizer, optimizer="muon"))
    return (
        with_lora(config, token_ids=TOKEN_IDS[: 99 * (number % 2)])
        if "LoRA" in features
        else config
    )


@pytest.mark.slow
@pytest.mark.parametrize(("number", "features"), list(enumerate(sweep())), ids=str)
def test_every_pair_of_features(number, features):
    assert_matches_one_process(sweep_job(number, features))


def covering_each_feature():
    """A few of the sweep's jobs, which between them have every feature."""
    jobs, missing = list(enumerate(sweep())), set(FEATURES)
    while missing:
        yield (best := max(jobs, key=lambda job: len(missing.intersection(job[1]))))
        missing -= set(best[1])


@pytest.mark.slow
@pytest.mark.parametrize(("number", "features"), list(covering_each_feature()), ids=str)
def test_every_feature_with_bf16_gradients(number, features):
    config = sweep_job(number, features)
    types = dict.fromkeys(("main_grads_dtype", "exp_avg_dtype"), "bf16")
    given = replace(config, optimizer=replace(config.optimizer, **types))
    found = verify.compare_with_one_process(with_bf16_gradients(given, config), trace_rank)
    assert 1e-5 < max(d.relative for d in found if d.kind == "gradients") < BF16_TOLERANCE


def copies(config):
    """For each box, its values on every rank that holds it, after the last step."""
    found = {}
    for trace in run_on_ranks(config.layout.world_size, trace_rank, config):
        for box in trace:
            if box.kind == "weights" and box.iteration == config.training.train_iters:
                found.setdefault((box.name, box.offset, box.values.shape), []).append(box.values)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_copies_stay_identical_with_dropout_and_a_layout_repeats_itself(sequence_parallel):
    model = replace(
        GPT, qk_layernorm=True, num_query_groups=1, hidden_dropout=0.2, attention_dropout=0.2
    )
    config = job(model, steps=8, rows=4, tp=2, pp=2, dp=2, sequence_parallel=sequence_parallel)
    config = replace(config, kernels=KernelConfig("float32", "local", deterministic_mode=True))
    held = copies(config)
    counts = {name: len(values) for (name, _, _), values in held.items()}
    for name in ("attention.q_norm.weight", "attention.k.weight", "mlp.down.bias", "mlp_norm.bias"):
        assert counts[f"layers.1.{name}"] == 4
    assert counts["embedding.word.weight"] == 4

    recomputed = copies(
        replace(config, layout=replace(config.layout, recompute_granularity="full"))
    )
    for key, values in held.items():
        assert all(np.array_equal(values[0], other) for other in values + recomputed[key]), key


@pytest.mark.slow
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_copies_of_an_adapter_stay_identical_with_its_dropout(sequence_parallel):
    model = replace(GPT, num_query_groups=1)
    config = job(model, steps=4, tp=2, pp=2, sequence_parallel=sequence_parallel)
    config = replace(config, kernels=KernelConfig("float32", "local", deterministic_mode=True))
    undropped = copies(with_lora(config, token_ids=TOKEN_IDS))
    config = with_lora(config, dropout=0.3, token_ids=TOKEN_IDS)
    held = copies(config)
    counts = {name: len(values) for (name, _, _), values in held.items()}
    for name in ("attention.q.lora_a", "attention.k.lora_b", "mlp.down.lora_b"):
        assert counts[f"layers.1.{name}"] == 2
    assert counts["embedding.word.rows"] == 4

    full = replace(config.layout, recompute_granularity="full")
    recomputed = copies(replace(config, layout=full))
    for key, values in held.items():
        assert all(np.array_equal(values[0], other) for other in values + recomputed[key]), key
        is_frozen = key[0].endswith((".weight", ".bias"))
        assert np.array_equal(values[0], undropped[key][0]) == is_frozen, key


def forgetting_a_sum(config):
    """The classic fault: under sequence parallelism, a norm's gradient is not summed over TP."""
    from megatron_lite.parallel.sharded_module import ShardedModule

    register = ShardedModule.register_shard

    def forgetful(self, spec, *args):
        forgotten = spec and spec.name.startswith("layers.1.mlp_norm")
        register(self, replace(spec, replica_group=None) if forgotten else spec, *args)

    ShardedModule.register_shard = forgetful
    return trace_rank(config)


def drifting_on_one_replica(config):
    boxes = trace_rank(config)
    if dist.is_initialized() and dist.get_rank() == 0:
        next(box for box in boxes if box.kind == "weights").values[...] += 1e-6
    return boxes


def test_verify_names_a_planted_fault(capsys):
    config = miniature(job(tp=2, sequence_parallel=True))
    assert report(verify.compare_with_one_process(config, forgetting_a_sum)) == 1
    assert "differs is layers.1.mlp_norm.bias (gradients, step 1)" in capsys.readouterr().out


def test_verify_looks_at_every_replica():
    assert report(verify.compare_with_one_process(job(dp=2), drifting_on_one_replica)) == 1
