"""SGD with momentum on real ranks, against `torch.optim.SGD` over the plain-torch model."""

import time
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from megatron_lite import training
from megatron_lite.arguments.parse import parse
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.config import KernelConfig
from megatron_lite.run import start_run
from megatron_lite.verify.probe import probe_recipe, probe_samples
from tests.oracle import initial_weights, plain_loss
from tests.support import TINY_JOB, words

STEPS, LR, MOMENTUM, WEIGHT_DECAY, CLIP = 5, 0.3, 0.8, 0.1, 2.4
JOB = f"""{TINY_JOB} --optimizer sgd --sgd-momentum {MOMENTUM} --weight-decay {WEIGHT_DECAY}
    --clip-grad {CLIP} --train-iters {STEPS} --lr {LR} --lr-decay-style linear
    --init-method-std 0.1"""


def config_of(flags="", ranks=1):
    config = parse(words(JOB, flags), world_size=ranks).config.with_vocabulary(1000)
    return replace(config, kernels=KernelConfig("float64", "local"))


@cache
def expected():
    """The weights and the momenta after each step, named as in a checkpoint."""
    config = config_of()
    weights = initial_weights(config)
    groups = [
        {"params": [w], "weight_decay": WEIGHT_DECAY * (w.ndim == 2)} for w in weights.values()
    ]
    sgd = torch.optim.SGD(groups, lr=LR, momentum=MOMENTUM)
    schedule = torch.optim.lr_scheduler.LambdaLR(sgd, lambda done: 1 - done / STEPS)
    states, norms = [], []
    for step in range(1, STEPS + 1):
        sgd.zero_grad()
        plain_loss(config.model, weights, probe_samples(config, step)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), CLIP).item())
        sgd.step()
        schedule.step()
        momenta = {f"momentum.{n}": sgd.state[w]["momentum_buffer"] for n, w in weights.items()}
        states.append({name: x.detach().numpy().copy() for name, x in (weights | momenta).items()})
    assert min(norms) < CLIP < max(norms), f"some steps should be clipped, and some not: {norms}"
    return states


def shards_after_each_step(config):
    steps = []
    with start_run(config, probe_recipe, (), time.perf_counter, ()) as run:
        progress = run.start
        for _ in range(STEPS):
            progress = progress.after(training.train_step(run, progress, next(run.batches)))
            shards = run.store.sharded_weights() + run.optimizer.sharded_moments()
            steps.append([(s.name, s.offset, s.tensor.cpu().numpy().copy()) for s in shards])
    return steps


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ""),
        (2, "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"),
        (4, "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2"),
    ],
    ids=["one process", "dp2", "tp2-pp2"],
)
def test_weights_and_momenta_follow_torch_with_decay_clipping_and_a_schedule(ranks, flags):
    results = run_on_ranks(ranks, shards_after_each_step, config_of(flags, ranks))
    for state, shards_by_rank in zip(expected(), zip(*results, strict=True), strict=True):
        compared = {name: np.zeros(whole.shape, bool) for name, whole in state.items()}
        for name, offset, values in (shard for shards in shards_by_rank for shard in shards):
            box = tuple(slice(at, at + n) for at, n in zip(offset, values.shape, strict=True))
            np.testing.assert_allclose(values, state[name][box], rtol=0, atol=1e-12, err_msg=name)
            compared[name][box] = True
        assert all(mask.all() for mask in compared.values())
