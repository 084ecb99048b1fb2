"""The memory flags, by the bytes of tensors that are really alive."""

import time
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_lite.arguments.environment import read_launch
from megatron_lite.clock import Recorder
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.data.batch import MicroBatch, Sample
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.context import init_distributed
from megatron_lite.parallel.launch import choose_device
from megatron_lite.pipeline.executor import run_pipeline
from megatron_lite.run import start_run
from megatron_lite.spec.model import count_parameters
from megatron_lite.verify.probe import probe_recipe
from tests.oracle import build
from tests.support import LLAMA, tiny_config

MODEL = replace(LLAMA, num_layers=8, ffn_hidden_size=128)


class LiveBytes(TorchDispatchMode):
    """Counts each storage that an operator makes, until it is freed."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        old = self._storages((args, kwargs))
        for key, storage in self._storages(result).items():
            if key not in old:
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, size):
        self.now -= size

    @staticmethod
    def _storages(tree):
        storages = [x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]
        return {id(storage): storage for storage in storages}


def measure(config, counts):
    """Bytes held after set-up, and the peak above that for each count of microbatches."""
    launch = read_launch()
    with init_distributed(config, launch, choose_device(config, launch), Recorder()) as parallel:
        with LiveBytes() as setup:
            model, store = build(config, parallel)
            optimizer = None if config.training.skip_train else Optimizer(store, config, parallel)
        batch = MicroBatch.pack([Sample.whole(np.arange(32), np.arange(32))] * 2)
        peaks = []
        for count in counts:
            with LiveBytes() as step:
                run_pipeline(
                    ForwardStep(model, [batch] * count, iteration=1), parallel.pp, config.layout
                )
            peaks.append(step.peak)
        buffers = sum(bucket.weights.nbytes + bucket.grads.nbytes for bucket in store.trained)
        held = setup.now - buffers
        del optimizer
        return held, peaks


def on_ranks(counts=(1,), dtype="float32", **layout):
    config = tiny_config(MODEL, **layout)
    config = replace(config, kernels=replace(config.kernels, dtype=dtype))
    return run_on_ranks(config.layout.world_size, measure, config, counts)


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [1, 2])
def test_peak_memory_does_not_grow_with_the_microbatches(chunks):
    for _, (one, few, many) in on_ranks((1, 6, 18), pp=2, virtual_stages=chunks):
        assert many < 1.03 * few < 3 * one


@pytest.mark.slow
def test_each_memory_flag_lowers_the_peak():
    def peak(**layout):
        return max(peaks[0] for _, peaks in on_ranks(**layout))

    plain = peak()
    assert peak(recompute_granularity="selective") < 0.88 * plain
    assert peak(recompute_granularity="full") < 0.3 * plain
    half = peak(recompute_granularity="full", recompute_method="block", recompute_num_layers=4)
    assert 0.45 * plain < half < 0.65 * plain
    assert peak(tp=2, sequence_parallel=True) < 0.88 * peak(tp=2)
    assert peak(cp=2) < 0.6 * plain


def test_the_distributed_optimizers_memory_falls_with_the_replicas():
    whole = on_ranks((), "bfloat16", dp=2)[0][0]
    for dp in (2, 4):
        for held, _ in on_ranks((), "bfloat16", dp=dp, use_distributed_optimizer=True):
            assert held == pytest.approx(whole / dp, rel=0.01)


def bytes_per_parameter(**training):
    """What a bf16 run holds once it is set up, whatever allocated it."""
    config = tiny_config(replace(MODEL, hidden_size=64, kv_channels=16), vocabulary=256)
    config = replace(
        config,
        kernels=replace(config.kernels, dtype="bfloat16"),
        training=replace(config.training, **training),
    )
    with LiveBytes() as live, start_run(config, probe_recipe, (), time.perf_counter, ()):
        return live.now / count_parameters(config.model)


def test_a_weight_that_does_not_train_costs_only_its_own_two_bytes():
    assert bytes_per_parameter() == pytest.approx(2 + 4 + 4 + 8, rel=0.001)
    assert bytes_per_parameter(skip_train=True) == pytest.approx(2, rel=0.001)
    only_a_norm_trains = ("embedding.*", "layers.*", "output.weight")
    assert bytes_per_parameter(freeze=only_a_norm_trains) == pytest.approx(2, rel=0.002)
