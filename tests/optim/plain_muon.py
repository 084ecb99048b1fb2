"""Muon written once more, a whole matrix at a time, with nothing from the package's own."""

import re
from collections import defaultdict

import torch

QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def plain_newton_schulz(matrix, steps=QUINTIC):
    """The iteration acts on each singular value alone, so this needs no product of matrices."""
    u, values, v = torch.linalg.svd(matrix / matrix.norm().clamp(min=1e-7), full_matrices=False)
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    return u * values @ v


def megatron_matrices(weights, split_qkv=True, skip_routers=False):
    """The names of the tensors in each of Megatron's matrices, told from names and shapes alone."""
    found = defaultdict(list)
    for name, weight in weights.items():
        is_vocabulary = name in ("embedding.word.weight", "output.weight")
        if weight.ndim == 2 and not is_vocabulary and not (skip_routers and ".router." in name):
            whole = re.sub(r"(?<!attention)\.(gate|up)\.weight", ".fc1", name)
            if not split_qkv:
                whole = re.sub(r"attention\.(q|k|v|gate)\.weight", "qkv", whole)
            found[whole].append(name)
    return list(found.values())


class PlainMuon:
    """Muon for the matrices among `weights`, and AdamW or Lion for the rest.

    Under --muon-tp-mode blockwise, `blocks` is the TP size.
    """

    def __init__(self, weights, settings, weight_decay, blocks=1):
        self.weights, self.settings, self.decay = weights, settings, weight_decay
        self.blocks, self.steps, self.moments = blocks, 0, defaultdict(float)
        self.matrices = megatron_matrices(
            weights, not settings.muon_no_split_qkv, settings.moe_router_skip_muon
        )

    @torch.no_grad()
    def step(self, lr):
        self.steps += 1
        updates = {name: u for names in self.matrices for name, u in self._muon(names).items()}
        rest = self._lion if self.settings.muon_scalar_optimizer == "lion" else self._adam
        for name, weight in self.weights.items():
            update = updates[name] if name in updates else rest(name, weight.grad)
            weight -= lr * (update + self.decay * (weight.ndim == 2) * weight)

    def _average(self, key, value, beta):
        self.moments[key] = beta * self.moments[key] + (1 - beta) * value
        return self.moments[key]

    def _muon(self, names):
        beta, parts = self.settings.muon_momentum, []
        for name in names:
            grad = self.weights[name].grad
            momentum = self._average(f"momentum.{name}", grad, beta)
            parts.append(grad.lerp(momentum, beta) if self.settings.muon_nesterov else momentum)
        axis = int(names[0].endswith(("proj.weight", "down.weight")))
        blocks, done = 1 if "position" in names[0] else self.blocks, []
        for rows in zip(*(part.chunk(blocks, axis) for part in parts), strict=True):
            matrix = torch.cat(rows)
            scale = max(matrix.shape) ** 0.5 * self.settings.muon_extra_scale_factor
            done.append((scale * plain_newton_schulz(matrix)).split([len(part) for part in rows]))
        return {name: torch.cat(each, axis) for name, *each in zip(names, *done, strict=True)}

    def _adam(self, name, grad):
        beta1, beta2 = self.settings.adam_beta1, self.settings.adam_beta2
        mean = self._average(f"exp_avg.{name}", grad, beta1) / (1 - beta1**self.steps)
        square = self._average(f"exp_avg_sq.{name}", grad**2, beta2) / (1 - beta2**self.steps)
        return mean / (square.sqrt() + self.settings.adam_eps)

    def _lion(self, name, grad):
        beta1, key = self.settings.lion_beta1, f"exp_avg.{name}"
        update = (beta1 * self.moments[key] + (1 - beta1) * grad).sign()
        self._average(key, grad, self.settings.lion_beta2)
        return update
