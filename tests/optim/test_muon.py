"""Muon on real ranks, against Megatron's own updates and against `plain_muon`."""

import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_lite import training
from megatron_lite.arguments.parse import parse
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.config import KernelConfig
from megatron_lite.model.init import initialize
from megatron_lite.optim import muon, muon_plan
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.run import start_run
from megatron_lite.schedules.learning_rate import rates_at
from megatron_lite.spec.model import spec_of
from megatron_lite.verify.probe import probe_recipe, probe_samples
from tests.checkpoint.support import iteration, tensors_in
from tests.collectives import find_deadlock, record_communication
from tests.optim.plain_muon import PlainMuon
from tests.oracle import build, initial_weights, plain_loss
from tests.support import TINY_JOB, golden, launch, with_lora, words

GOLDEN = golden("golden_moe")["muon"]
GOLDEN_FLAGS = {
    "defaults": "",
    "nesterov_simple_shape_scaling": """--muon-nesterov --muon-momentum 0.95
        --muon-coefficient-type simple --muon-scale-mode shape_scaling""",
    "polar_express_unit_rms": """--muon-coefficient-type polar_express
        --muon-scale-mode unit_rms_norm --muon-extra-scale-factor 0.2""",
    "qkv": "",
}

STEPS, LR, WEIGHT_DECAY, CLIP = 3, 0.02, 0.1, 0.1
JOB = f"""{TINY_JOB} --optimizer muon --weight-decay {WEIGHT_DECAY} --clip-grad {CLIP} --lr {LR}
    --train-iters {STEPS} --lr-decay-style linear --init-method-std 0.1 --adam-eps 1e-4"""
LLAMA = """--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"""
SPARSE = f"""{LLAMA} --num-experts 4 --moe-ffn-hidden-size 24 --moe-aux-loss-coeff 0
    --moe-shared-expert-intermediate-size 16 --moe-shared-expert-gate"""
LATENT = """--multi-latent-attention --q-lora-rank 12 --kv-lora-rank 10 --qk-head-dim 8
    --qk-pos-emb-head-dim 4 --v-head-dim 6 --qk-layernorm --position-embedding-type rope"""
TP, CP = "--tensor-model-parallel-size", "--context-parallel-size"
PP, EP = "--pipeline-model-parallel-size", "--expert-model-parallel-size"
ETP, SP = "--expert-tensor-parallel-size", "--sequence-parallel"
ZERO_1 = "--optimizer dist_muon --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 5000"
INSTANCES = "--num-distributed-optimizer-instances 2"
HYBRID = """--use-megatron-fsdp --data-parallel-sharding-strategy optim
    --outer-dp-sharding-strategy optim"""


def config_of(flags, ranks=1, dtype="float64"):
    config = parse(words(JOB, flags), world_size=ranks).config.with_vocabulary(1000)
    return replace(config, kernels=KernelConfig(dtype, "local"))


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])
def test_updates_equal_megatrons(case):
    shape = """--num-layers 1 --hidden-size 6 --ffn-hidden-size 16 --kv-channels 2
        --group-query-attention --num-query-groups 2 --clip-grad 0"""
    config = config_of(f"{shape} {GOLDEN_FLAGS[case['name']]}", dtype="float32")
    parallel = ParallelContext()
    _, store = build(config, parallel)
    optimizer = Optimizer(store, config, parallel)

    rows = {"mlp.up": list(range(16))}
    if case["name"] == "qkv":  # Megatron lays out each group's queries, key and value in turn
        parts = torch.arange(16).view(2, 8).split(case["qkv_split_shapes"], dim=1)
        rows = {f"attention.{m}": part.flatten() for m, part in zip("qkv", parts, strict=True)}
    rows = {f"layers.0.{name}.weight": each for name, each in rows.items()}
    weights = {s.name: s.tensor for s in store.sharded_weights() if s.name in rows}
    grads = {s.name: s.tensor for b in store.trained for s in b.sharded_tensors(b.grads, False)}
    for name in rows:
        weights[name].copy_(torch.tensor(GOLDEN["weight"])[rows[name]])
    for grad, after in zip(GOLDEN["grads"], case["weights"], strict=True):
        for name in rows:
            grads[name].copy_(torch.tensor(grad)[rows[name]])
        optimizer.step(rates_at(config, 0), grad_factor=1.0, grad_norm=1.0)
        expected = {name: torch.tensor(after)[rows[name]] for name in rows}
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


def initial_factors(config):
    spec = spec_of(config)
    shapes = {name: p.shape for name, p in spec.parameters.items() if ".lora_" in name}
    factors = {name: torch.empty(shape, dtype=torch.float64) for name, shape in shapes.items()}
    shards = [ShardedTensor(name, shapes[name], (0, 0), each) for name, each in factors.items()]
    initialize(shards, spec, config.training.seed)
    return {name: factor.requires_grad_() for name, factor in factors.items()}


def merged(weights, lora):
    """The weights, with the product of each pair of LoRA's factors added to its matrix."""
    whole = dict(weights)
    for name in (name.removesuffix("lora_a") for name in weights if name.endswith("lora_a")):
        product = weights[f"{name}lora_b"] @ weights[f"{name}lora_a"]
        whole[f"{name}weight"] = weights[f"{name}weight"] + lora.alpha / lora.rank * product
    return whole


def plain_run(config):
    """The weights and the moments after the last step, named as in a checkpoint; the matrices."""
    weights, frozen = initial_weights(config), spec_of(config).frozen
    trained = {name: weight for name, weight in weights.items() if name not in frozen}
    if config.lora:
        weights |= (trained := initial_factors(config))
    blocks = config.layout.tp if config.optimizer.muon_tp_mode == "blockwise" else 1
    optimizer = PlainMuon(trained, config.optimizer, WEIGHT_DECAY, blocks)
    for step in range(STEPS):
        for weight in weights.values():
            weight.grad = None
        samples = probe_samples(config, step + 1)
        plain_loss(config.model, merged(weights, config.lora), samples).backward()
        assert torch.nn.utils.clip_grad_norm_(trained.values(), CLIP) > CLIP
        optimizer.step(LR * (1 - step / STEPS))
    state = {name: x.detach().numpy() for name, x in (weights | optimizer.moments).items()}
    return state, optimizer.matrices


def observed_run(config, round_elements=None):
    """One rank's shards after the last step, the shapes that it iterated on, and its messages."""
    batches, iterate, log = [], muon.newton_schulz, record_communication()
    muon.newton_schulz = lambda x, *args: batches.append(tuple(x.shape)) or iterate(x, *args)
    if round_elements:
        muon.assign_rounds = lambda *args: muon_plan.assign_rounds(*args, round_elements)
    with start_run(config, probe_recipe, (), time.perf_counter, ()) as run:
        progress = run.start
        for _ in range(STEPS):
            batches.clear()
            progress = progress.after(training.train_step(run, progress, next(run.batches)))
        shards = run.store.sharded_weights() + run.optimizer.sharded_moments()
        return [(s.name, s.offset, s.tensor.cpu().numpy().copy()) for s in shards], batches, log


def whole(shards, like):
    tensors = {name: np.full(each.shape, np.nan) for name, each in like.items()}
    for name, offset, values in shards:
        tensors[name][box(offset, values)] = values
    return tensors


def box(offset, values):
    return tuple(slice(at, at + n) for at, n in zip(offset, values.shape, strict=True))


def slow(ranks, flags, name):
    return pytest.param(ranks, flags, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(1, "--muon-nesterov --muon-extra-scale-factor 0.2", id="one process"),
        pytest.param(4, f"{TP} 2 {LLAMA} {ZERO_1}", id="tp2-zero1"),
        pytest.param(2, f"{SPARSE} {EP} 2", id="ep2"),
        slow(3, "--micro-batch-size 1 --global-batch-size 6", "dp3"),
        slow(8, f"{TP} 2 {PP} 2 {CP} 2 {SP} {ZERO_1} --muon-nesterov", "tp2-pp2-cp2"),
        slow(4, f"{PP} 2 --use-tp-pp-dp-mapping {ZERO_1}", "pp before dp"),
        slow(4, f"{TP} 4 {LLAMA} --attention-output-gate", "copies of KV heads"),
        slow(4, f"{TP} 4 {LLAMA} --attention-output-gate --muon-no-split-qkv", "joined qkv"),
        slow(2, f"{TP} 2 {LATENT}", "latent"),
        slow(8, f"{SPARSE} {TP} 2 {SP} {EP} 2 {ZERO_1}", "tp2-ep2-zero1"),
        slow(4, f"{SPARSE} {TP} 2 {SP} {ETP} 1 --moe-router-skip-muon", "TP ranks share experts"),
        slow(4, f"{SPARSE} {EP} 2 {ETP} 2 --freeze *.experts.[01].* *.experts.2.up.*", "frozen"),
        slow(4, f"{LLAMA} {ZERO_1} --freeze layers.0.* *.1.a* *.gate.* *.down.*", "one matrix"),
        slow(8, f"{TP} 2 {INSTANCES} {HYBRID}", "instances that share the update"),
        slow(4, f"{SPARSE} {EP} 2 {ZERO_1} {INSTANCES}", "instances"),
        slow(2, f"{LLAMA} {ZERO_1} --muon-scalar-optimizer lion", "lion"),
        slow(2, f"{TP} 2 --swiglu --muon-tp-mode distributed", "distributed"),
        slow(4, f"{TP} 2 --swiglu --muon-tp-mode blockwise", "blockwise"),
    ],
)
def test_every_layout_gives_the_plain_update_and_orthogonalises_each_matrix_once(ranks, flags):
    assert_follows_plain_muon(config_of(flags, ranks))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [f"{TP} 4 {LLAMA}", f"{SPARSE} {EP} 2 {ETP} 2 {ZERO_1}"], ids=["tp4", "experts"]
)
def test_each_of_loras_factors_is_a_matrix(flags):
    assert_follows_plain_muon(with_lora(config_of(flags, 4)))


def assert_follows_plain_muon(config):
    (state, matrices), ranks = plain_run(config), config.layout.world_size
    # With several ranks, a workspace so small that they need several rounds.
    results = run_on_ranks(ranks, observed_run, config, 3000 * (ranks > 1))
    shards = [shard for own, _, _ in results for shard in own]
    assert not any(np.isnan(tensor).any() for tensor in whole(shards, state).values())
    for name, offset, values in shards:  # every rank's own copy
        expected = state[name][box(offset, values)]
        np.testing.assert_allclose(values, expected, rtol=0, atol=1e-10, err_msg=name)
    assert find_deadlock([log for _, _, log in results]) == {}

    done = Counter(tuple(shape) for _, own, _ in results for n, *shape in own for _ in range(n))
    shapes = Counter((sum(len(state[n]) for n in m), state[m[0]].shape[1]) for m in matrices)
    if config.optimizer.muon_tp_mode == "blockwise":  # all but the position table are cut in two
        assert done.total() == 2 * shapes.total() - 1
    else:
        assert done == shapes


def test_replicas_share_the_work_and_matrices_of_one_shape_are_batched():
    results = run_on_ranks(2, observed_run, config_of("--num-layers 4 --freeze *position*", 2))
    for _, batches, _ in results:
        assert sorted(batches) == [(2, 32, 128), (2, 128, 32), (8, 32, 32)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "flags", "limit"),
    [
        ("float32", "", 1e-3),
        # The activations' rounding turns the directions in which a gradient is smallest.
        ("float16", "--fp16 --loss-scale 1024", 0.05),
        ("bfloat16", "--bf16", 0.2),
        ("bfloat16", "--bf16 --grad-reduce-in-bf16 --muon-nesterov", 0.2),
    ],
)
def test_narrow_types_stay_close_to_the_plain_update(dtype, flags, limit):
    config = config_of(f"{LLAMA} {TP} 2 {ZERO_1} {flags}", 4, dtype)
    (state, matrices), start = plain_run(config), initial_weights(config)
    ours = whole([s for own, _, _ in run_on_ranks(4, observed_run, config) for s in own], state)
    for name in (name for names in matrices for name in names):
        moved = np.linalg.norm(state[name] - start[name].detach().numpy())
        assert np.linalg.norm(ours[name] - state[name]) < limit * moved, name


@pytest.mark.slow
def test_steps_that_overflow_in_fp16_leave_no_trace(tmp_path):
    flags = f"{JOB} {ZERO_1} --fp16 --initial-loss-scale {2**40} --save-interval 3 --save"
    job = launch(flags, tmp_path, ranks=2)
    assert [record["grad_norm"] for record in job.events("train")] == [None] * STEPS
    tensors, start = tensors_in(iteration(tmp_path, STEPS)), initial_weights(config_of(""))
    assert "momentum.layers.0.mlp.up.weight" in tensors
    for name, tensor in tensors.items():
        expected = start[name].detach().float() if name in start else torch.zeros_like(tensor)
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0, msg=name)
