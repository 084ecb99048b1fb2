"""The model written once more, in plain torch, with nothing from the package's own layers."""

import math

import torch
import torch.nn.functional as F

from megatron_lite.kernels.local import LocalKernels
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.init import initialize, initialize_model
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.model import logical_shapes, model_spec

GATES = {
    "swiglu": F.silu,
    "geglu": F.gelu,
    "geglu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_geglu": lambda x: x * (1.702 * x).sigmoid(),
}


def initial_weights(config):
    weights = {
        n: torch.empty(s, dtype=torch.float64)
        for n, s in logical_shapes(config.model, config.lora).items()
    }
    shards = [ShardedTensor(name, tuple(w.shape), (0,) * w.ndim, w) for name, w in weights.items()]
    initialize(shards, model_spec(config.model, (), config.lora), config.training.seed)
    return {name: weight.requires_grad_() for name, weight in weights.items()}


def plain_logits(model, weights, tokens, positions, router_logits=None):
    """One segment, start to end. Each router appends its logits to a list in `router_logits`."""

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(x, name, epsilon=None):
        if model.normalization == "LayerNorm":
            x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + (epsilon or model.norm_epsilon)).sqrt()
        gain = weights[f"{name}.weight"] + model.apply_layernorm_1p
        return x * gain + weights.get(f"{name}.bias", 0)

    def turn(x, name):
        layer = int(name.split(".")[1]) if name.startswith("layers.") else -1
        if model.no_rope_freq and model.no_rope_freq[layer]:
            return x
        windowed = not model.window_attn_skip_freq or model.window_attn_skip_freq[layer]
        own_base = windowed and model.window_rotary_base
        r, yarn = int(x.shape[-1] * model.rotary_percent), None if own_base else model.yarn
        channels = list(x.unbind(-1))
        for j in range(r // 2):
            omega, gain = model.rotary_base ** (-2 * j / r), 1
            if yarn:
                omega, gain = plain_yarn(yarn, model.rotary_base, r, j)
            if model.rope_scaling:
                t = min(max((8192 * omega / (2 * math.pi) - 1) / 3, 0), 1)
                omega *= t + (1 - t) / model.rope_scaling.factor
            omega /= model.rotary_seq_len_interpolation_factor or 1
            angle = positions[:, None].double() * (own_base ** (-2 * j / r) if own_base else omega)
            a, b = (2 * j, 2 * j + 1) if model.rotary_interleaved else (j, j + r // 2)
            u, v = gain * channels[a], gain * channels[b]
            channels[a] = u * angle.cos() - v * angle.sin()
            channels[b] = v * angle.cos() + u * angle.sin()
        return torch.stack(channels, -1)

    def latent_attention(x, name):
        def expand(c, part):
            if model.qk_layernorm:
                c = norm(c, f"{name}.{part}_norm", model.latent_norm_epsilon)
            return linear(c, f"{name}.{part}_up")

        n, r, heads = model.qk_head_dim, model.kv_lora_rank, (model.num_attention_heads, -1)
        q = (
            expand(linear(x, f"{name}.q_down"), "q")
            if model.q_lora_rank
            else linear(x, f"{name}.q")
        )
        down = linear(x, f"{name}.kv_down")
        q, kv = q.unflatten(1, heads), expand(down[:, :r], "kv").unflatten(1, heads)
        shared = turn(down[:, None, r:], name).repeat(1, heads[0], 1)
        q, k = (
            torch.cat([q[..., :n], turn(q[..., n:], name)], -1),
            torch.cat([kv[..., :n], shared], -1),
        )
        gain = (
            1 + 0.1 * model.yarn.mscale_all_dim * math.log(model.yarn.factor) if model.yarn else 1
        )
        scale = model.softmax_scale or gain**2 / math.sqrt(q.shape[-1])
        return linear(core_attention(q, k, kv[..., n:], name, scale), f"{name}.proj")

    def attention(x, name):
        if model.multi_latent_attention:
            return latent_attention(x, name)
        q, k, v = (linear(x, f"{name}.{m}").unflatten(1, (-1, model.kv_channels)) for m in "qkv")
        if model.qk_layernorm_across_heads:
            q = norm(q.flatten(1), f"{name}.q_norm").view_as(q)
            k = norm(k.flatten(1), f"{name}.k_norm").view_as(k)
        elif model.qk_layernorm:
            q, k = norm(q, f"{name}.q_norm"), norm(k, f"{name}.k_norm")
        if model.position_embedding_type == "rope":
            q, k = turn(q, name), turn(k, name)
        group = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
        mixed = core_attention(q, k[:, group], v[:, group], name, model.softmax_scale)
        gate = linear(x, f"{name}.gate").sigmoid() if model.attention_output_gate else 1
        return linear(mixed * gate, f"{name}.proj")

    def core_attention(q, k, v, name, scale):
        pattern = model.window_attn_skip_freq or [1] * model.num_layers
        windowed = pattern[int(name.split(".")[1]) if name.startswith("layers.") else -1]
        sinks = None if model.softmax_type == "vanilla" else torch.zeros_like(q[0, :, 0])
        sinks = weights.get(f"{name}.softmax_offset", sinks)
        window = model.window_size if windowed else None
        return plain_attention(q, k, v, scale, window, model.attn_logit_softcapping, sinks)

    def mlp(x, name):
        up = linear(x, f"{name}.up")
        if model.activation in GATES:
            limit = model.activation_func_clamp_value or math.inf
            gate, up = linear(x, f"{name}.gate").clamp(max=limit), up.clamp(-limit, limit)
            hidden = GATES[model.activation](gate) * (up + model.glu_linear_offset)
        elif model.activation == "squared_relu":
            hidden = up.clamp(min=0) ** 2
        else:
            hidden = F.gelu(up, approximate="tanh" if model.activation == "gelu_tanh" else "none")
        return linear(hidden, f"{name}.down")

    def moe(x, name):
        logits = linear(x, f"{name}.router")
        if router_logits is not None:
            router_logits.setdefault(name, []).append(logits)
        shares = plain_routing(model, logits, weights.get(f"{name}.router.expert_bias", 0))
        experts = range(model.num_experts)
        out = sum(shares[:, e, None] * mlp(x, f"{name}.experts.{e}") for e in experts)
        if not model.moe_shared_expert_intermediate_size:
            return out
        gate = linear(x, f"{name}.shared_gate").sigmoid() if model.moe_shared_expert_gate else 1
        return out + gate * mlp(x, f"{name}.shared_expert")

    def branch(x, name, part, function):
        shared = model.parallel_residual_shared_norm
        if model.norm_placement != "post":
            x = norm(x, f"{name}.attention_norm" if shared else f"{name}.{part}_norm")
        x = function(x, f"{name}.{part}")
        x = x if model.norm_placement == "pre" else norm(x, f"{name}.{part}_post_norm")
        return model.residual_multiplier * x

    x = model.embedding_multiplier * weights["embedding.word.weight"][tokens]
    if model.position_embedding_type == "learned_absolute":
        x = x + weights["embedding.position.weight"][positions]
    for name in (f"layers.{layer}" for layer in range(model.num_layers)):
        attended = x + branch(x, name, "attention", attention)
        block = moe if f"{name}.mlp.router.weight" in weights else mlp
        x = attended + branch(x if model.parallel_residual else attended, name, "mlp", block)
    output = weights.get("output.weight", weights["embedding.word.weight"])
    logits, cap = (
        norm(x, "final_norm") @ output.T / model.logits_divisor,
        model.final_logit_softcapping,
    )
    return cap * (logits / cap).tanh() if cap else logits


def plain_attention(q, k, v, scale=None, window=None, softcap=None, sinks=None):
    """One segment, with a key and a value for each head: [tokens, heads, size] each."""
    scores = torch.einsum("ihd,jhd->hij", q, k) * (scale or 1 / math.sqrt(q.shape[-1]))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    back = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores = scores.where((back >= 0) & (back <= (len(q) if window is None else window)), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1)[..., : len(q)], v).flatten(1)


def plain_yarn(yarn, base, channels, pair):
    """One pair's frequency, and the gain on its channels."""
    turns = yarn.original_max_position_embeddings / (2 * math.pi)  # of the first pair
    low, high = (channels / 2 * math.log(turns / b, base) for b in (yarn.beta_fast, yarn.beta_slow))
    low, high = (math.floor(low), math.ceil(high)) if yarn.round_to_int else (low, high)
    low, high = max(low, 0), min(high, channels - 1)
    ramp = min(max((pair - low) / (high - low), 0), 1)
    a, b = (1 + 0.1 * m * math.log(yarn.factor) for m in (yarn.mscale, yarn.mscale_all_dim))
    omega = base ** (-2 * pair / channels) * (1 - ramp + ramp / yarn.factor)
    return omega, yarn.attention_factor or a / b


def plain_scores(model, logits):
    if model.moe_router_score_function == "softmax":
        return logits.softmax(-1)
    sigmoid = model.moe_router_score_function == "sigmoid"
    return logits.sigmoid() if sigmoid else F.softplus(logits).sqrt()


def is_top(values, k):
    return values >= values.sort(dim=-1).values[..., -k, None]


def plain_routing(model, logits, bias):
    """[tokens, experts] weights, 0 where a token does not go."""
    k, scores = model.moe_router_topk, plain_scores(model, logits)
    choice = scores + bias
    if model.moe_router_num_groups:
        groups = choice.unflatten(1, (model.moe_router_num_groups, -1))
        counted = model.moe_router_group_score_topk or k // model.moe_router_group_topk
        merit = (groups * is_top(groups, counted)).sum(-1)
        allowed = is_top(merit, model.moe_router_group_topk)[..., None]
        choice = groups.where(allowed, -math.inf).flatten(1)
    shares = scores * is_top(choice, k)
    if k > 1 and not model.moe_router_pre_softmax:
        shares = shares / shares.sum(-1, keepdim=True)
    return shares * (model.moe_router_topk_scaling_factor or 1)


def plain_router_losses(model, router_logits, sample_lengths):
    """By logged key and summed over the layers, for a batch that is one microbatch."""

    def balance(logits):
        probs = plain_scores(model, logits)
        probs, k = probs / probs.sum(-1, keepdim=True), model.moe_router_topk
        return model.num_experts / k * (is_top(probs, k).double().mean(0) * probs.mean(0)).sum()

    layers = [torch.cat(segments) for segments in router_logits.values()]
    by_sample = [balance(sample) for logits in layers for sample in logits.split(sample_lengths)]
    return {
        "load_balancing_loss": sum(map(balance, layers)),
        "global_load_balancing_loss": sum(map(balance, layers)),
        "seq_load_balancing_loss": sum(by_sample) / len(sample_lengths),
        "z_loss": sum(logits.logsumexp(-1).square().mean() for logits in layers),
    }


def plain_loss(model, weights, samples):
    """The mean over all targets."""
    losses, labels = plain_token_losses(model, weights, samples)
    return losses.sum() / (labels >= 0).sum()


def plain_token_losses(model, weights, samples, router_logits=None):
    """Each position's loss and label, with each segment of each sample run by itself."""
    logits, labels = [], []
    for sample in samples:
        arrays = (sample.tokens, sample.positions, sample.labels)
        columns = (torch.from_numpy(a).split(list(sample.segments)) for a in arrays)
        for tokens, positions, targets in zip(*columns, strict=True):
            logits.append(plain_logits(model, weights, tokens, positions, router_logits))
            labels.append(targets)
    return F.cross_entropy(torch.cat(logits), torch.cat(labels), reduction="none"), torch.cat(
        labels
    )


def build(config, parallel, fill=None):
    """Our model and its parameter store. `fill(store)` replaces the initial weights."""
    kernels = LocalKernels(config.model, getattr(torch, config.kernels.dtype), parallel.device)
    model = GPTModel(config, parallel, kernels)
    store = ParamStore(model.blocks, config.layout, parallel, config.optimizer.main_grads_dtype)
    if fill:
        fill(store)
    else:
        initialize_model(store.sharded_weights(), config, config.training.seed)
    store.publish()
    store.finish_param_sync()
    return model, store


@torch.no_grad()
def logits_of(config, parallel, fill, tokens):
    """Our model's logits for [rows, length] tokens; None on all but the last pipeline stage."""
    model, pp = build(config, parallel, fill)[0].eval(), parallel.pp
    ids = torch.as_tensor(tokens, dtype=torch.int64, device=parallel.device)
    length, hidden = ids.shape[1], None
    ids = F.pad(ids, (0, -length % config.token_multiple))
    if pp.rank > 0:
        shape = (ids.numel() // config.token_multiple, config.model.hidden_size)
        hidden = torch.empty(shape, dtype=model.dtype, device=parallel.device)
        pp.batch_isend_irecv([], [(pp.rank - 1, hidden)]).wait()
    output = model(ids, hidden_states=hidden)
    if pp.rank == pp.size - 1:
        return output[:, :length].cpu()
    pp.batch_isend_irecv([(pp.rank + 1, output)], []).wait()
    return None
