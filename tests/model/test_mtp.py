"""Multi-token prediction in one process, against plain torch in fp64."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config import KernelConfig, RouterConfig
from megatron_lite.data.batch import NO_TARGET, MicroBatch, Sample
from megatron_lite.data.objective import Objective
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.pipeline.executor import run_pipeline
from megatron_lite.state import TokenCounts
from megatron_lite.verify.probe import probe_samples
from tests.oracle import build, initial_weights, plain_logits, plain_router_losses, plain_routing
from tests.support import DEEPSEEK, GPT, LATENT, LLAMA, tiny_config

ALONE = ParallelContext()
FACTOR, VOCABULARY = 0.7, 11  # so small that some guesses are right
WORDS = "embedding.word.weight"


def config_of(model, freeze=(), **changes):
    model = replace(model, **{"mtp_num_layers": 2, "init_method_std": 0.1} | changes)
    config = tiny_config(model, VOCABULARY)
    return replace(
        config,
        training=replace(config.training, mtp_loss_scaling_factor=FACTOR, freeze=freeze),
        kernels=KernelConfig("float64"),
        router=RouterConfig(("seq_aux_loss",), (0.5,), moe_router_bias_update_rate=0.25),
    )


def random_weights(config):
    weights, generator = initial_weights(config), torch.Generator().manual_seed(0)
    for weight in (weight for weight in weights.values() if weight.ndim == 1):
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return weights


def plain_depths(model, weights, tokens, positions, router_logits):
    """One segment's logits at depth 0, 1, ... An identity output matrix yields hidden states."""
    identity = {"output.weight": torch.eye(model.hidden_size, dtype=torch.float64)}
    output = weights.get("output.weight", weights[WORDS])
    bare = replace(model, logits_divisor=1, final_logit_softcapping=None)
    states = [plain_logits(bare, weights | identity, tokens, positions, router_logits)]

    def norm(x, name):
        x = x - x.mean(-1, keepdim=True) * (model.normalization == "LayerNorm")
        x = x / (x.square().mean(-1, keepdim=True) + model.norm_epsilon).sqrt()
        gain = weights[f"{name}.weight"] + model.apply_layernorm_1p
        return x * gain + weights.get(f"{name}.bias", 0)

    for depth in range(1, model.mtp_num_layers + 1):
        number = 0 if model.mtp_use_repeated_layer else depth - 1
        name, like = f"mtp.{number}", min(number, model.num_layers - 1)
        later = model.embedding_multiplier * weights[WORDS][F.pad(tokens, (0, depth))[depth:]]
        both = torch.cat([norm(later, f"{name}.enorm"), norm(states[-1], f"{name}.hnorm")], -1)
        # The rest is a model of one layer, whose embedding of position i is row i of this.
        own = {WORDS: both @ weights[f"{name}.eh_proj.weight"].T, **identity}
        for key, weight in weights.items():
            own[key.replace(f"{name}.layer", "layers.0").removeprefix(f"{name}.")] = (
                weight if key.startswith(name) else own.get(key)
            )
        own, seen = {key: weight for key, weight in own.items() if weight is not None}, {}
        one_layer = replace(
            bare,
            num_layers=1,
            embedding_multiplier=1,
            window_attn_skip_freq=model.window_attn_skip_freq[like:],
            no_rope_freq=model.no_rope_freq[like:],
        )
        states.append(plain_logits(one_layer, own, torch.arange(len(tokens)), positions, seen))
        for logits in seen.values():
            router_logits.setdefault(f"depth {depth}", []).extend(logits)
    logits = [state @ output.T / model.logits_divisor for state in states]
    cap = model.final_logit_softcapping
    return [cap * (each / cap).tanh() for each in logits] if cap else logits


def plain_step(model, weights, samples):
    """For each depth, the logits and labels of the whole batch; and every router's logits."""
    logits, labels, router_logits = [], [], {}
    for sample in samples:
        arrays = (sample.tokens, sample.positions, sample.labels)
        columns = (torch.from_numpy(a).split(list(sample.segments)) for a in arrays)
        for tokens, positions, targets in zip(*columns, strict=True):
            logits.append(plain_depths(model, weights, tokens, positions, router_logits))
            depths = range(model.mtp_num_layers + 1)
            labels.append([F.pad(targets, (0, j), value=NO_TARGET)[j:] for j in depths])
    by_depth = ([torch.cat(each) for each in zip(*rows, strict=True)] for rows in (logits, labels))
    return *by_depth, router_logits


def our_step(config, weights, samples, objective=None):
    def fill(store):
        for shard in store.sharded_weights():
            shard.tensor.copy_(weights[shard.name].detach())

    model, store = build(config, ALONE, fill)
    objective = objective or Objective()
    batches = [
        MicroBatch.pack(samples[:3], 4),
        MicroBatch.pack(samples[3:], 4),
        MicroBatch.pack([]),
    ]
    work = sum((batch.work for batch in batches), TokenCounts())
    step = ForwardStep(model, batches, objective, 1, scale=1 / objective.normalizer(work))
    run_pipeline(step, ALONE.pp, config.layout)
    metrics, routing = step.report(torch.cat([s.flatten() for s in step.sums()]).tolist(), work)
    grads = {s.name: s.tensor for b in store.trained for s in b.sharded_tensors(b.grads, False)}
    model.after_update(routing)
    updated = {shard.name: shard.tensor for shard in store.sharded_weights()}
    return metrics | {"loss": step.loss.item() / objective.normalizer(work)}, grads, updated


def assert_gradients(grads, weights, frozen=()):
    expected = {
        name: weight.grad for name, weight in weights.items() if not name.startswith(frozen)
    }
    expected = {name: grad for name, grad in expected.items() if "expert_bias" not in name}
    torch.testing.assert_close(grads, expected, rtol=1e-9, atol=1e-12)


PATTERNS = {"window_size": 2, "window_attn_skip_freq": (1, 0), "no_rope_freq": (0, 1)}
CASES = {
    "untied": config_of(LLAMA),
    "tied, with biases": config_of(GPT, position_embedding_type="none", mtp_num_layers=1),
    "latent": config_of(LATENT, mtp_num_layers=1),
    "patterns": config_of(LLAMA, **PATTERNS, mtp_num_layers=3),
    "patterns, repeated": config_of(LLAMA, **PATTERNS, mtp_use_repeated_layer=True),
    "multipliers and a cap": config_of(
        LLAMA,
        norm_placement="sandwich",
        parallel_residual=True,
        apply_layernorm_1p=True,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        logits_divisor=2.0,
        final_logit_softcapping=0.3,
    ),
    "sparse": config_of(DEEPSEEK),
    "sparse and repeated": config_of(DEEPSEEK, mtp_use_repeated_layer=True),
    "dense after sparse": config_of(DEEPSEEK, moe_layer_freq=(1, 0), mtp_num_layers=1),
    "only MTP trains": config_of(LLAMA, freeze=("[elfo]*",), mtp_use_repeated_layer=True),
}


@pytest.mark.parametrize("name", CASES)
def test_losses_and_gradients_match_plain_torch(name):
    config = CASES[name]
    model, weights, samples = config.model, random_weights(config), probe_samples(config, 1)[:5]
    metrics, grads, updated = our_step(config, weights, samples)

    logits, labels, router_logits = plain_step(model, weights, samples)
    losses = [F.cross_entropy(*pair) for pair in zip(logits, labels, strict=True)]
    total = losses[0] + FACTOR * sum(losses[1:]) / model.mtp_num_layers
    if router_logits:
        lengths = [len(sample.tokens) for sample in samples]
        balance = plain_router_losses(model, router_logits, lengths)["seq_load_balancing_loss"]
        total = total + 0.5 * balance
        assert metrics["seq_load_balancing_loss"] == pytest.approx(
            balance.item() / len(router_logits)
        )
        assert metrics["dropped_token_fraction"] == 0
    total.backward()
    assert_gradients(grads, weights, tuple("elfo") if config.training.freeze else ())

    assert metrics["loss"] == pytest.approx(losses[0].item(), rel=1e-12)
    for depth in range(1, model.mtp_num_layers + 1):
        assert metrics[f"mtp_{depth}_loss"] == pytest.approx(losses[depth].item(), rel=1e-12)

    if (bias := "mtp.0.layer.mlp.router.expert_bias") in weights:
        uses = router_logits["depth 1"] + router_logits["depth 2"] * model.mtp_use_repeated_layer
        tokens = (plain_routing(model, torch.cat(uses), weights[bias]) > 0).sum(0).double()
        moved = weights[bias] + 0.25 * (tokens.mean() - tokens).sign()
        torch.testing.assert_close(updated[bias], moved.detach())


class ByLabel(Objective):
    def normalizer(self, counts):
        return counts.loss_tokens + 3 * counts.samples

    def token_weights(self, batch):
        return batch.labels / 4


def test_each_depth_takes_the_recipes_weights_and_normaliser():
    config = CASES["untied"]
    weights, samples = random_weights(config), probe_samples(config, 1)[:5]
    metrics, grads, _ = our_step(config, weights, samples, ByLabel())
    losses = [
        (F.cross_entropy(logits, labels, reduction="none") * labels / 4).sum()
        / ((labels >= 0).sum() + 3 * len(samples))
        for logits, labels in zip(*plain_step(config.model, weights, samples)[:2], strict=True)
    ]
    (losses[0] + FACTOR * (losses[1] + losses[2]) / 2).backward()
    assert_gradients(grads, weights)
    assert metrics["mtp_2_loss"] == pytest.approx(losses[2].item(), rel=1e-12)


def test_the_acceptance_rate_is_the_share_of_targets_with_the_largest_logit():
    config = CASES["untied"]
    weights = random_weights(config)
    samples = [sample for step in (1, 2, 3) for sample in probe_samples(config, step)]
    metrics = our_step(config, weights, samples)[0]
    logits, labels, _ = plain_step(config.model, weights, samples)
    for depth in (1, 2):
        right = (logits[depth].argmax(-1) == labels[depth]).sum() / (labels[depth] >= 0).sum()
        assert metrics[f"mtp_{depth}_acceptance_rate"] == pytest.approx(100 * right.item()) != 0


def test_a_depth_with_no_targets_adds_nothing():
    config, ids = CASES["untied"], np.array([3, 5])
    metrics, grads, _ = our_step(config, random_weights(config), [Sample.whole(ids, ids)] * 4)
    assert metrics["mtp_2_loss"] == 0 < metrics["mtp_1_loss"]
    assert not grads["mtp.1.eh_proj.weight"].any() and grads["mtp.0.eh_proj.weight"].any()
    assert all(grad.isfinite().all() for grad in grads.values())


def test_evaluation_and_logits_are_those_of_the_model_without_mtp():
    results = []
    for config in (CASES["untied"], config_of(LLAMA, mtp_num_layers=0)):
        model, _ = build(config, ALONE)
        for layer in model.mtp:
            layer.register_forward_pre_hook(lambda *_: pytest.fail("MTP ran"))
        step = ForwardStep(model, [MicroBatch.pack(probe_samples(config, 0))])
        run_pipeline(step, ALONE.pp, config.layout)
        results.append((step.loss, model(torch.arange(8)[None])))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@given(st.lists(st.integers(1, 6), max_size=5), st.integers(0, 7), st.integers(1, 4))
def test_a_shift_stays_inside_each_segment(lengths, places, multiple):
    ids = [100 * n + np.arange(1, length + 1) for n, length in enumerate(lengths)]
    batch = MicroBatch.pack([Sample.whole(row, row + 1) for row in ids], multiple)
    shifted, padding = batch.shifted(places), len(batch.tokens) - sum(lengths)
    tokens = [t for row in ids for t in [*row[places:], *[0] * len(row[:places])]] + [0] * padding
    assert shifted.tokens.tolist() == tokens
    assert shifted.labels.tolist() == [token + 1 if token else NO_TARGET for token in tokens]
    assert shifted.work == replace(batch.work, loss_tokens=np.count_nonzero(tokens))
