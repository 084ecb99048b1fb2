"""Time under a test's control: exact on a clock of its own, or real and mostly asleep."""

import time
from dataclasses import dataclass, field

from megatron_lite import TrainingHooks, api, cli
from megatron_lite.arguments.environment import read_launch
from megatron_lite.arguments.parse import parse
from megatron_lite.config import RECIPES
from megatron_lite.data.prefetch import Prefetcher
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.spec.stages import rank_flops

TFLOPS = 1e-6  # the speed of a device under `on_exact_clock`: a tiny step takes some seconds


class ManualClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


def before_each_forward(action):
    """Call `action(rank, flops)` in this process's forward passes, those of evaluation too."""
    forward = ForwardStep.forward

    def wrapped(self, chunk, microbatch, x):
        model, work = self.model, self.microbatches[microbatch].work
        action(model.parallel.rank, rank_flops(model.config, model.parallel.pp.rank, work))
        return forward(self, chunk, microbatch, x)

    ForwardStep.forward = wrapped


class SlowSaves(TrainingHooks):
    def __init__(self, clock):
        self.clock = clock

    def on_checkpoint_saved(self, step, path):
        self.clock.advance(1000)


def on_exact_clock(argv, hooks=()):
    """A `main` for `launch`, under which only FLOPs and saves take time."""
    clock = ManualClock()
    before_each_forward(lambda rank, flops: clock.advance(flops / TFLOPS / 1e12))
    command, *flags = argv
    invocation = parse(flags, recipe=RECIPES[command], world_size=read_launch().world_size)
    api.run_invocation(invocation, [SlowSaves(clock), *hooks], clock)


@dataclass(frozen=True)
class Sleepy:
    """A `main` for `launch` on the real clock. Sleep outweighs compute, so load matters little."""

    seconds_per_flop: float
    slow_devices: dict = field(default_factory=dict)  # rank: factor
    slow_loaders: dict = field(default_factory=dict)  # rank: seconds a batch

    def __call__(self, argv):
        pace = self.seconds_per_flop
        before_each_forward(
            lambda rank, flops: time.sleep(flops * pace * self.slow_devices.get(rank, 1))
        )
        if delay := self.slow_loaders.get(read_launch().rank):
            fetch = Prefetcher.__next__
            Prefetcher.__next__ = lambda batches: time.sleep(delay) or fetch(batches)
        return cli.main(argv)
