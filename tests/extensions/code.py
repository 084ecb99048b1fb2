"""Users' code for the tests: copies of the built-in parts, and parts with planted faults."""

import os
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from megatron_lite import Block, ColumnParallelLinear, Loss, RowParallelLinear

MODULE = __name__
LLAMA = """
    --position-embedding-type rope --swiglu --ffn-hidden-size 48 --disable-bias-linear
    --normalization RMSNorm --untie-embeddings-and-output-weights
"""


class Attention(Block):
    """The built-in attention, with its tensors' names and so with its initial weights."""

    def __init__(self, config):
        super().__init__()
        hidden, self.size = config.hidden_size, config.kv_channels
        width = config.num_attention_heads * self.size
        self.q, self.k, self.v = (ColumnParallelLinear(hidden, width, bias=False) for _ in "qkv")
        self.proj = RowParallelLinear(width, hidden, bias=False)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, self.size)) for f in (self.q, self.k, self.v))
        q, k, v = (each.transpose(1, 2) for each in (*self.apply_rotary_emb(q, k), v))
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.proj(heads.transpose(1, 2).flatten(2))


class SwiGLU(Block):
    """The built-in MLP, likewise."""

    def __init__(self, config):
        super().__init__()
        hidden, width = config.hidden_size, config.ffn_hidden_size
        self.gate, self.up = (ColumnParallelLinear(hidden, width, bias=False) for _ in range(2))
        self.down = RowParallelLinear(width, hidden, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def copies(config, layer):
    return {"attention": Attention(config), "mlp": SwiGLU(config)}


class Mixed(Block):
    """Plain parameters before, between and after the parallel layers, and an auxiliary loss."""

    def __init__(self, config):
        super().__init__()
        hidden, width = config.hidden_size, config.ffn_hidden_size
        self.auxiliary_losses = {"energy": 0.3}
        self.before = nn.Linear(hidden, hidden)
        self.up, self.down = ColumnParallelLinear(hidden, width), RowParallelLinear(width, hidden)
        self.slope, self.gain = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.rand(width))
        self.switch = nn.Linear(hidden, 1)
        self.fixed = nn.Parameter(torch.rand(hidden), requires_grad=False)
        self.register_buffer("features", torch.rand(hidden))
        self.dropout = nn.Dropout(0.2)

    def forward(self, x):
        h = torch.tanh(self.slope * self.up(self.before(x))) * self.local_shard(self.gain)
        h = h * self.switch(x).sigmoid()
        self.add_loss("energy", self.all_reduce(h.square().sum(dim=-1)))
        return self.dropout(self.down(h)) * self.fixed * self.features.to(x.dtype)


class Pooling(Block):
    """Plain torch that mixes tokens in the attention slot, and that does not in the MLP's."""

    def __init__(self, config):
        super().__init__()
        self.auxiliary_losses = {"size": 0.5, "energy": 0.1}
        self.linear = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, x):
        out = self.linear(x.cumsum(dim=1) / 4 if x.ndim == 3 else x).sin()
        self.add_loss("size", out.abs().mean(dim=-1))
        return out


def varied(config, layer):
    """Every kind of block, in the first two layers."""
    kinds = [(Mixed, Pooling), (Pooling, Mixed)]
    if layer < len(kinds):
        return {"attention": kinds[layer][0](config), "mlp": kinds[layer][1](config)}
    return None


class UnreducedNorm(SwiGLU):
    def forward(self, x):
        h = F.silu(self.gate(x)) * self.up(x)
        return self.down(h / h.norm(dim=-1, keepdim=True))  # of this rank's features only


class UnreducedGradient(SwiGLU):
    """Its forward pass is right, but torch's own all-reduce does not reduce the gradient."""

    def forward(self, x):
        h = F.silu(self.gate(x)) * self.up(x)
        squares = h.square().sum(dim=-1, keepdim=True)
        total = squares.detach().clone()
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(total)
        return self.down(h / (squares + (total - squares.detach())).sqrt())


def _in_last_layer(kind, config, layer):
    return {"mlp": kind(config)} if layer == config.num_layers - 1 else None


unreduced_norm = partial(_in_last_layer, UnreducedNorm)
unreduced_gradient = partial(_in_last_layer, UnreducedGradient)


class Faulty(nn.Module):
    """Goes wrong on the last rank, in the way that FAULT names."""

    def __init__(self, config):
        super().__init__()
        self.linear = nn.Linear(config.hidden_size, config.hidden_size)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        out = self.linear(x).exp()
        match os.environ["FAULT"] if is_last else None:
            case "raises":
                return out @ out[:5]
            case "shape":
                return out[:, :5]
            case "tuple":
                return out, None
            case "backward":
                return out.add_(1)
            case "input":
                x.mul_(2)
            case "state":
                self.calls += 1
            case "exits":
                raise SystemExit(0)
        return out


faulty = partial(_in_last_layer, Faulty)


class Weighted(Loss):
    def token_weights(self, tokens, labels):
        return 1 + tokens % 3 + torch.arange(len(labels)) / 8


class Focal(Weighted):
    def token_losses(self, logits, labels):
        losses = F.cross_entropy(logits, labels, reduction="none")
        return (1 - (-losses).exp()).square() * losses + 0.1 * logits.logsumexp(dim=-1).square()


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


class Lion(torch.optim.Optimizer):
    """Keeps every kind of state that a checkpoint must hold, and assigns to `data`."""

    def __init__(self, groups):
        super().__init__(groups, {"weight_decay": 0.0, "calls": 0})

    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state |= {"moments": [torch.zeros_like(p), torch.zeros_like(p)], "steps": 0}
                    state["flips"] = torch.zeros_like(p, dtype=torch.int8)
                state["steps"] += 1
                for moment, beta in zip(state["moments"], (0.5, 0.9), strict=True):
                    moment.lerp_(p.grad, 1 - beta)
                state["flips"] += p.grad > 1e-4
                rate = group["lr"] * (1 + state["flips"]) / (state["steps"] + group["calls"])
                p.data = p.data - rate * torch.tanh(100 * sum(state["moments"]))


def adamw(groups):
    return torch.optim.AdamW(groups)


def normalized(groups):
    """SGD on the gradient over its norm across all tensors."""

    def normalize(optimizer, *_):
        torch.nn.utils.clip_grad_norm_([p for g in groups for p in g["params"]], 1e-3)

    optimizer = torch.optim.SGD(groups)
    optimizer.register_step_pre_hook(normalize)
    return optimizer
