"""The linear layers of all kernels: their order of events in backward, and frozen parameters."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite.config import Fp8Config, KernelConfig
from megatron_lite.kernels.choose import choose_kernels
from megatron_lite.kernels.fused import with_bias
from megatron_lite.kernels.gradients import attach_main_grad
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.mappings import TPRegion
from megatron_lite.schedules.pipeline import Task, plan_pipeline
from tests.kernels import doubles
from tests.support import tiny_config

KINDS = ["local", "transformer_engine", "fp8"]
TOKENS, INPUTS, OUTPUTS = 16, 32, 48


class Events(TorchDispatchMode):
    """Records the two products of a linear layer's backward pass."""

    def __init__(self):
        super().__init__()
        self.log = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = operation(*args, **(kwargs or {}))
        if "mm" in operation.__name__:
            self.log.append("wgrad" if out.shape == (OUTPUTS, INPUTS) else "dgrad")
        return out


class Twins(Group):
    """Two ranks with equal tensors. As on a GPU, a result is garbage until it is waited for."""

    def __init__(self, log):
        super().__init__("tp", ranks=(0, 1))
        self.log = log

    def all_gather_async(self, whole, part):
        return self.Handle(self.log, "gather", whole, part.repeat(2, 1))

    def reduce_scatter_async(self, part, whole):
        return self.Handle(self.log, "reduce", part, 2 * whole[: len(part)])

    def all_reduce_async(self, tensor):
        return self.Handle(self.log, "reduce", tensor, 2 * tensor)

    class Handle:
        def __init__(self, log, name, target, value):
            self.log, self.name, self.target, self.value = log, name, target, value
            target.fill_(torch.nan)
            log.append(f"start {name}")

        def wait(self):
            self.target.copy_(self.value)
            self.log.append(f"wait {self.name}")


def whole_numbers(*shape, seed):
    """FP8 holds these exactly."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed)).float()


def build(monkeypatch, kind, tp=1, trains=(True, True)):
    doubles.install(monkeypatch, *[doubles.TRANSFORMER_ENGINE] * (kind != "local"))
    fp8 = Fp8Config(recipe="tensorwise") if kind == "fp8" else None
    config = replace(tiny_config(tp=tp), kernels=KernelConfig(fp8=fp8))
    kernels = choose_kernels(config, torch.device("cpu"), None)
    layer = kernels.linear(INPUTS, OUTPUTS, bias=True)
    for parameter, trained in zip((layer.weight, layer.bias), trains, strict=True):
        parameter.data = whole_numbers(*parameter.shape, seed=1)
        if parameter.requires_grad_(trained).requires_grad:
            attach_main_grad(parameter, torch.zeros_like(parameter))
    return kernels, layer


@pytest.mark.parametrize(("kind", "sequence_parallel"), list(product(KINDS, [False, True])))
def test_the_collectives_of_backward_overlap_its_products(monkeypatch, kind, sequence_parallel):
    kernels, layer = build(monkeypatch, kind, tp=2)
    events, x = Events(), whole_numbers(TOKENS, INPUTS, seed=2).requires_grad_()
    with kernels.forward_region(is_first_microbatch=True):
        out = with_bias(layer(x, TPRegion(Twins(events.log), sequence_parallel)))
    events.log.clear()
    with events:
        out.backward(torch.ones_like(out))
    # In FP8 the gathered input was saved, in 8 bits.
    gathers = sequence_parallel and kind != "fp8"
    first = ["start gather", "dgrad", "wait gather"] if gathers else ["dgrad"]
    assert events.log == [*first, "start reduce", "wgrad", "wait reduce"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("role", ["alone", "row", "column", "sequence-parallel column"])
def test_any_of_input_weight_and_bias_may_need_no_gradient(monkeypatch, kind, role):
    for needs_dgrad, *trains in list(product([True, False], repeat=3))[:-1]:
        kernels, layer = build(monkeypatch, kind, tp=1 if role == "alone" else 2, trains=trains)
        region = TPRegion(Twins([]), "sequence" in role) if "column" in role else None
        x = whole_numbers(TOKENS, INPUTS, seed=2).requires_grad_(needs_dgrad)
        whole = x.detach().repeat(2 if "sequence" in role else 1, 1)
        grad, events, saved = whole_numbers(len(whole), OUTPUTS, seed=3), Events(), set()

        def save(tensor, saved=saved):
            saved.add(tensor.shape)
            return tensor

        for microbatch in range(2):
            hooks = torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor)
            with kernels.forward_region(microbatch == 0), hooks:
                out = with_bias(layer(x, region))
            with events:
                out.backward(grad)

        assert events.log == 2 * (["dgrad"] * needs_dgrad + ["wgrad"] * trains[0])
        kept = whole.shape if kind == "fp8" else x.shape
        assert saved - {layer.weight.shape} == ({kept} if trains[0] else set())
        expected = [
            2 * (grad @ layer.weight)[:TOKENS] * (2 if region else 1) if needs_dgrad else None,
            2 * grad.T @ whole if trains[0] else None,
            2 * grad.sum(dim=0) if trains[1] else None,
        ]
        actual = [x.grad, *(vars(p).get("main_grad") for p in (layer.weight, layer.bias))]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert layer.weight.grad is None and layer.bias.grad is None


@pytest.mark.parametrize("kind", KINDS)
def test_recomputation_trains_a_layer_whose_input_needs_no_gradient(monkeypatch, kind):
    kernels, layer = build(monkeypatch, kind)
    x = whole_numbers(TOKENS, INPUTS, seed=2)
    with kernels.forward_region(is_first_microbatch=True):
        out = kernels.recompute(lambda x: with_bias(layer(x)), x)
    out.sum().backward()
    assert torch.equal(layer.weight.main_grad, x.sum(dim=0).expand(OUTPUTS, -1))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(2, 4), st.integers(1, 3), st.integers(1, 3), st.integers(0, 2))
def test_the_microbatch_that_overwrites_main_grad_is_the_first_in_both_directions(
    stages, chunks, rounds, extra
):
    group = stages + extra
    for plan in plan_pipeline(stages, chunks, rounds * group, group, False):
        firsts = {}
        for task in (action for action in plan if isinstance(action, Task)):
            firsts.setdefault((task.chunk, task.backward), task.microbatch)
        assert list(firsts.values()) == [0] * 2 * chunks
