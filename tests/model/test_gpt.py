"""One process against a plain-torch model and against Megatron's own outputs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_lite.arguments.parse import parse
from megatron_lite.config import (
    KernelConfig,
    OptimizerConfig,
    ParallelConfig,
    RopeScaling,
    ScheduleConfig,
    YarnScaling,
)
from megatron_lite.data.batch import MicroBatch, Sample
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.pipeline.executor import run_pipeline
from megatron_lite.spec import loss_chunks
from megatron_lite.spec.flops import model_flops
from megatron_lite.spec.model import spec_of
from megatron_lite.verify.probe import probe_samples
from megatron_lite.verify.traces import trace_rank, whole_tensors
from tests.oracle import build, initial_weights, logits_of, plain_logits, plain_loss
from tests.support import GOLDEN, GPT, LATENT, LLAMA, MLA, golden, tiny_config, with_lora

ALONE = ParallelContext()
MODELS = {
    "gpt2": GPT,
    "llama3": replace(
        LLAMA, rotary_base=500000.0, rope_scaling=RopeScaling(), tied_embeddings=True
    ),
    "qwen": replace(LLAMA, qkv_bias=True, qk_layernorm=True, kv_channels=12),
    "norm across heads": replace(LLAMA, qk_layernorm=True, qk_layernorm_across_heads=True),
    "nemotron": replace(
        GPT,
        activation="squared_relu",
        apply_layernorm_1p=True,
        qk_layernorm=True,
        position_embedding_type="rope",
        rotary_percent=0.5,
        rotary_interleaved=True,
        rotary_seq_len_interpolation_factor=2,
    ),
    "latent": replace(LATENT, latent_norm_epsilon=1e-3),
    "latent with biases and sinks": replace(
        GPT,
        **MLA | {"q_lora_rank": None, "v_head_dim": 16, "yarn": None, "rotary_percent": 0.5},
        softmax_type="learnable",
        no_rope_freq=(0, 1),
    ),
    "three kinds of RoPE": replace(
        LLAMA,
        num_layers=3,
        yarn=YarnScaling(8.0, 64, round_to_int=False),
        no_rope_freq=(0, 0, 1),
        window_size=2,
        window_attn_skip_freq=(1, 0, 1),
        window_rotary_base=50.0,
    ),
    "no positions": replace(GPT, activation="gelu", position_embedding_type="none"),
}


def gradients(config, microbatches, scale=1.0):
    model, store = build(config, ALONE)
    step = ForwardStep(model, microbatches, iteration=1, scale=scale)
    run_pipeline(step, ALONE.pp, config.layout)
    return step.loss.item(), torch.cat([bucket.grads for bucket in store.trained])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_steps_match_plain_torch(name, optimizer, monkeypatch):
    monkeypatch.setattr(loss_chunks, "CPU_ROWS", 8)
    config = tiny_config(replace(MODELS[name], init_method_std=0.1))
    config = replace(
        config,
        training=replace(config.training, train_iters=3),
        kernels=KernelConfig("float64"),
        optimizer=OptimizerConfig(optimizer, clip_grad=0.05, adam_eps=1e-6),
        schedule=ScheduleConfig(
            1e-2, decoupled_lr=3e-2, decoupled_min_lr=0.0, lr_decay_style="constant"
        ),
    )
    ours = whole_tensors(config, trace_rank(config))

    weights = initial_weights(config)
    groups = [
        {
            "params": [weight],
            "lr": 3e-2 if name in ("embedding.word.weight", "output.weight") else 1e-2,
            "weight_decay": 0.01 if weight.ndim == 2 else 0.0,
        }
        for name, weight in weights.items()
    ]
    adam = optimizer == "adam"
    plain = (
        torch.optim.AdamW(groups, betas=(0.0, 0.999), eps=1e-6) if adam else torch.optim.SGD(groups)
    )
    for step in (1, 2, 3):
        plain.zero_grad()
        loss = plain_loss(config.model, weights, probe_samples(config, step))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.05)
        assert norm > 0.05
        assert ours["loss", step, "training loss"] == pytest.approx(loss.item(), rel=1e-12)
        assert ours["norm", step, "gradient norm"] == pytest.approx(norm.item(), rel=1e-11)
        for name, weight in weights.items() if adam else ():
            np.testing.assert_allclose(ours["gradients", step, name], weight.grad, atol=1e-13)
        plain.step()
        for name, weight in weights.items():
            np.testing.assert_allclose(ours["weights", step, name], weight.detach(), atol=1e-11)
    held_out = plain_loss(config.model, weights, probe_samples(config, 0)).item()
    assert ours["loss", 3, "validation loss"] == pytest.approx(held_out, rel=1e-12)


@pytest.mark.parametrize("name", MODELS)
def test_calling_the_model_gives_logits_that_can_be_differentiated(name):
    config = replace(tiny_config(MODELS[name]), kernels=KernelConfig("float64"))
    (model, store), weights = build(config, ALONE), initial_weights(config)
    ids = torch.tensor([[5, 256, 0, 9], [1, 2, 3, 4]])
    logits = model(ids)
    plain = torch.stack([plain_logits(config.model, weights, row, torch.arange(4)) for row in ids])
    torch.testing.assert_close(logits, plain, rtol=0, atol=1e-13)

    logits.square().sum().backward()
    plain.square().sum().backward()
    for bucket in store.trained:
        for grad in bucket.sharded_tensors(bucket.grads, unique=True):
            torch.testing.assert_close(grad.tensor, weights[grad.name].grad, rtol=0, atol=1e-10)


def logical_weights(model, stored):
    """Megatron's tensors under our names. Its QKV rows go group by group."""
    named = {
        "embedding.word.weight": stored["embedding.word_embeddings.weight"],
        "embedding.position.weight": stored.get("embedding.position_embeddings.weight"),
        "output.weight": stored.get("output_layer.weight"),
    }
    heads = model.num_attention_heads // model.num_query_groups
    for kind in ("weight", "bias"):
        named[f"final_norm.{kind}"] = stored.get(f"decoder.final_layernorm.{kind}")
        for layer in range(model.num_layers):
            if kind == "bias" and not model.mlp_bias:
                continue
            of = {k.removeprefix("decoder.layers."): v[layer] for k, v in stored.items()}
            qkv, fc1 = of[f"self_attention.linear_qkv.{kind}"], of[f"mlp.linear_fc1.{kind}"]
            grouped = qkv.unflatten(0, (model.num_query_groups, heads + 2, -1))
            q, k, v = (x.flatten(0, 2) for x in grouped.split([heads, 1, 1], dim=1))
            ours = {
                "attention_norm": of[f"self_attention.linear_qkv.layer_norm_{kind}"],
                "attention.q": q,
                "attention.k": k,
                "attention.v": v,
                "attention.proj": of[f"self_attention.linear_proj.{kind}"],
                "mlp_norm": of[f"mlp.linear_fc1.layer_norm_{kind}"],
                "mlp.gate": fc1[: model.ffn_hidden_size],
                "mlp.up": fc1[-model.ffn_hidden_size :],
                "mlp.down": of[f"mlp.linear_fc2.{kind}"],
            }
            named |= {f"layers.{layer}.{name}.{kind}": value for name, value in ours.items()}
    return named


@pytest.mark.parametrize("case", golden("models")["cases"], ids=lambda case: case["name"])
def test_logits_loss_and_gradient_norm_are_megatrons(case):
    stored = {k: torch.from_numpy(v) for k, v in np.load(GOLDEN / case["file"]).items()}
    flags = [*case["flags"], "--micro-batch-size", "2"]
    config = parse(flags, world_size=1, planning=True).config.with_vocabulary(128)
    named = logical_weights(config.model, stored)

    def fill(store):
        for shard in store.sharded_weights():
            shard.tensor.copy_(named[shard.name])

    rows = stored["io.tokens"].long().numpy()
    logits = logits_of(config, ALONE, fill, rows[:, :-1])
    torch.testing.assert_close(logits, stored["io.logits"], atol=2e-5, rtol=0)

    model, store = build(config, ALONE, fill)
    batch = MicroBatch.pack([Sample.whole(row[:-1], row[1:]) for row in rows])
    step = ForwardStep(model, [batch], iteration=1, scale=1 / batch.work.tokens)
    run_pipeline(step, ALONE.pp, config.layout)
    assert step.loss.item() / batch.work.tokens == pytest.approx(case["mean_loss"], rel=1e-6)
    grad_norm = torch.cat([bucket.grads for bucket in store.trained]).double().norm()
    assert grad_norm.item() == pytest.approx(case["grad_norm"], rel=1e-6)


@pytest.mark.parametrize(
    "freeze",
    [
        (),
        ("layers.1.*",),
        ("embedding.*", "layers.0.*"),
        ("embedding.*", "layers.0.attention*", "layers.0.mlp_norm.*", "*.k.*", "*.up.weight"),
        ("embedding.*", "layers.0.attention_norm.*", "*_down.*", "*.kv_norm.*"),
        ("embedding.*", "layers.*"),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["gpt2", "llama3", "qwen", "latent"])
def test_flops_are_those_that_the_operators_perform(name, freeze):
    config = tiny_config(replace(MODELS[name], v_head_dim=14))  # as the keys, so that SDPA runs
    assert_flops_are_performed(replace(config, training=replace(config.training, freeze=freeze)))


@pytest.mark.parametrize(
    ("name", "modules", "token_ids"),
    [("llama3", (), (3, 9)), ("gpt2", ("mlp.down",), ()), ("latent", (), ())],
)
def test_flops_under_lora(name, modules, token_ids):
    config = tiny_config(replace(MODELS[name], v_head_dim=14))
    assert_flops_are_performed(with_lora(config, *modules, token_ids=token_ids))


def test_an_adapter_starts_as_in_peft():
    weights = initial_weights(with_lora(tiny_config(LLAMA), rank=64))
    a, b = (weights[f"layers.0.mlp.down.lora_{factor}"] for factor in "ab")
    bound = LLAMA.ffn_hidden_size**-0.5
    assert 0.99 * bound < a.abs().max() <= bound and not b.any()
    assert a.std().item() == pytest.approx(bound / 3**0.5, rel=0.03)


def assert_flops_are_performed(config):
    batch = MicroBatch.pack(probe_samples(config, 1))

    def causal_attention(query, *args, **kwargs):
        rows, heads, length, size = query
        return 4 * rows * heads * length * length * size // 2

    aten = torch.ops.aten
    uncounted = {
        aten._scaled_dot_product_flash_attention_for_cpu: causal_attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: (
            lambda grad, *args, **kwargs: 2 * causal_attention(grad)
        ),
        aten.addmm_: lambda total, a, b, **kwargs: 2 * a[0] * a[1] * b[1],
    }
    with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        gradients(config, [batch])
    assert 0 < batch.work.loss_tokens < batch.work.tokens
    # Megatron also counts the norm of each latent, as one more row of the matrix after it.
    ups = [up for layer in spec_of(config).layers for up in getattr(layer.attention, "up", ())]
    norms = sum(2 * (1 + up.needs_dgrad + up.weight.trains) * up.weight.shape[1] for up in ups)
    counted = counter.get_total_flops() + norms * batch.work.tokens
    assert counted == model_flops(spec_of(config), batch.work)


def test_initial_weights_have_megatrons_deviations_and_are_no_copies():
    model = replace(
        LLAMA, num_layers=8, hidden_size=1024, ffn_hidden_size=64, embedding_init_method_std=0.5
    )
    weights = {name: w.detach() for name, w in initial_weights(tiny_config(model)).items()}
    deviations = {
        "embedding.word.weight": 0.5,
        "output.weight": 0.02,
        "layers.3.attention.k.weight": 0.02,
        "layers.3.attention.proj.weight": 0.005,
        "layers.3.mlp.down.weight": 0.005,
    }
    for name, deviation in deviations.items():
        assert weights[name].std().item() == pytest.approx(deviation, rel=0.03)
    assert weights["layers.0.mlp_norm.weight"].eq(1).all()
    tiles = [tile for w in weights.values() if w.ndim == 2 for tile in w.split(512, dim=1)]
    assert len({tile[0, 0].item() for tile in tiles}) == len(tiles)


DROPPING = replace(LLAMA, num_layers=3, hidden_dropout=0.3, attention_dropout=0.3)


@pytest.mark.parametrize(
    "recompute",
    [
        ParallelConfig(recompute_granularity="selective"),
        ParallelConfig(recompute_granularity="full"),
        ParallelConfig(recompute_granularity="full", recompute_num_layers=2),
        ParallelConfig(
            recompute_granularity="full", recompute_method="block", recompute_num_layers=2
        ),
    ],
)
def test_recomputation_replays_dropout_exactly(recompute):
    config = tiny_config(DROPPING)
    batches = [MicroBatch.pack(probe_samples(config, step)) for step in (1, 2)]
    state = torch.get_rng_state()
    loss, grads = gradients(config, batches)
    again, recomputed = gradients(replace(config, layout=recompute), batches)
    assert loss == again and torch.equal(grads, recomputed)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("off", ["hidden_dropout", "attention_dropout"])
def test_dropout_differs_between_samples_microbatches_and_iterations_and_is_off_in_evaluation(off):
    model, _ = build(tiny_config(replace(DROPPING, **{off: 0.0})), ALONE)
    tokens = np.arange(8)
    batch = MicroBatch.pack([Sample.whole(tokens, tokens)] * 2)

    def rows(iteration, microbatch):
        hidden, _ = ForwardStep(model, [batch, batch], iteration=iteration).forward(
            0, microbatch, None
        )
        return [row.square().mul(torch.arange(32)).sum().item() for row in hidden.chunk(2)]

    assert len({*rows(1, 0), *rows(1, 1), *rows(2, 0)}) == 6
    assert rows(1, 0) == rows(1, 0)
    assert len({*rows(None, 0), *rows(None, 1)}) == 1


def test_editing_one_packed_document_leaves_its_neighbours_alone():
    model, _ = build(tiny_config(LLAMA), ALONE)

    def logits(middle):
        ids = torch.tensor([*range(5), *middle, *range(7)])
        return model(ids, seq_lengths=[5, 3, 7]).split([5, 3, 7])

    before, after = logits([1, 2, 3]), logits([9, 8, 7])
    assert [torch.equal(a, b) for a, b in zip(before, after, strict=True)] == [True, False, True]


def test_rotary_angles_stay_in_fp32_under_bf16():
    model, _ = build(replace(tiny_config(LLAMA), kernels=KernelConfig("bfloat16")), ALONE)
    ((cos, _),) = model.rotary(torch.tensor([256, 257])).values()
    torch.testing.assert_close(cos[:, 0, 0], torch.tensor([256.0, 257.0]).cos())


@pytest.mark.parametrize(
    ("dtype", "scale", "error"), [("bfloat16", 1, 3e-2), ("float16", 64, 4e-3)]
)
def test_16_bit_gradients_are_close_and_accumulate_in_fp32(dtype, scale, error):
    config = tiny_config(LLAMA)
    low = replace(config, kernels=KernelConfig(dtype))
    batch = MicroBatch.pack(probe_samples(config, 1)[:1])
    loss, exact = gradients(config, [batch], scale)
    low_loss, once = gradients(low, [batch], scale)
    assert low_loss == pytest.approx(loss, rel=1e-3)
    assert (once - exact).norm() < error * exact.norm()
    # Sums in 16 bits would be off by a part in a thousand or more.
    _, summed = gradients(low, [batch] * 21, scale)
    assert (summed - 21 * once).norm() < 1e-6 * summed.norm()
