"""What the recorder makes of a step's spans, on the host's clock and on stand-in CUDA events."""

from dataclasses import replace

import pytest
import torch

from megatron_lite.config import LoggingConfig
from megatron_lite.telemetry import recorder as module
from megatron_lite.telemetry.recorder import SpanRecorder
from tests.support import tiny_config
from tests.telemetry.clocks import ManualClock


class Events:
    """Stands in for `torch.cuda.Event`, and counts what is done with it."""

    def __init__(self, clock):
        self.clock, self.made, self.recorded, self.read = clock, 0, 0, 0

    def __call__(self, enable_timing):
        self.made += 1
        return Event(self)


class Event:
    def __init__(self, events):
        self.events = events

    def record(self):
        self.events.recorded += 1
        self.time, self.passed = self.events.clock(), False

    def synchronize(self):
        self.events.read += 1
        self.passed = True

    def elapsed_time(self, end):
        assert end.passed
        return 1000 * (end.time - self.time)


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def events(monkeypatch, clock):
    monkeypatch.setattr(torch.cuda, "Event", Events(clock))
    return torch.cuda.Event


def make(device, clock, **logging):
    config = replace(tiny_config(), logging=LoggingConfig(**logging))
    return SpanRecorder(config, torch.device(device), clock)


def run_step(recorder, clock, sizes=(1, 1, 1, 1), late_peer=0.0, layers=5):
    """A layer computes for 2 s and waits for 1 s, times the size of its microbatch."""
    with recorder.span("batch-generator"):
        clock.advance(0.5)
    for microbatch, size in enumerate(sizes):
        for name in ("forward", "backward"):
            with recorder.span(f"{name}-recv"), recorder.wait("pp"):
                clock.advance(3)
            with recorder.compute(f"{name}-compute", microbatch):
                with recorder.wait("tp"):
                    clock.advance(late_peer)
                    late_peer = 0.0
                for _ in range(layers):
                    clock.advance(2 * size)
                    with recorder.wait("tp"):
                        clock.advance(size)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("late_peer", [0, 50])
def test_a_step_is_split_into_compute_waits_and_data(clock, events, device, late_peer):
    recorder = make(device, clock, log_straggler=True)
    run_step(recorder, clock, sizes=(1, 3, 2), late_peer=late_peer)
    (step,) = recorder.take_steps()
    assert (step.compute, step.data) == pytest.approx((120, 0.5))
    assert step.waits == pytest.approx({"tp": 60 + late_peer, "pp": 18})
    assert recorder.take_steps() == []


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_waiting_for_other_ranks_experts_is_no_compute(clock, events, device):
    """An EP peer that started 50 s late is met after the first tensor-parallel wait."""
    recorder, late = make(device, clock, log_straggler=True), iter([50])
    with recorder.span("batch-generator"):
        pass
    for microbatch in range(8):
        with recorder.compute("forward-compute", microbatch):
            for group in ("tp", "ep"):
                with recorder.wait(group):
                    clock.advance(next(late, 0) if group == "ep" else 0)
            for _ in range(10):
                clock.advance(2)
                with recorder.wait("ep"):
                    clock.advance(1)
    with recorder.wait("edp"):
        clock.advance(7)
    (step,) = recorder.take_steps()
    assert step.compute == pytest.approx(160)
    assert step.waits == pytest.approx({"tp": 0, "ep": 130, "edp": 7})
    assert events.recorded <= 2 * (2 + 8 * 3 + 10)


def test_cuda_times_the_layers_of_one_microbatch_and_reads_only_when_asked(clock, events):
    recorder = make("cuda", clock, log_straggler=True)
    run_step(recorder, clock, sizes=[1] * 8, layers=40)
    # The fetch; for each of 16 passes its receive, itself and its first wait; 2 sampled passes.
    assert (events.recorded, events.read) == (2 * (1 + 16 * 3 + 2 * 40), 0)
    recorder.take_steps()
    made = events.made
    run_step(recorder, clock, sizes=[1] * 8, layers=40)
    assert events.made == made


def test_a_long_window_takes_a_bounded_number_of_events_and_loses_no_time(
    clock, events, monkeypatch
):
    monkeypatch.setattr(module, "MAX_PENDING", 50)
    recorder = make("cuda", clock, log_straggler=True)
    for _ in range(30):
        run_step(recorder, clock)
    assert events.made <= 2 * 50 + 4
    assert [step.compute for step in recorder.take_steps()] == pytest.approx([80] * 30)


def test_evaluation_is_in_no_timer_and_no_step(clock):
    recorder = make("cpu", clock, log_straggler=True, timing_log_level=2)
    run_step(recorder, clock)
    with recorder.suspended():
        run_step(recorder, clock)
    assert recorder.take_timers()["forward-compute"] == 60
    assert [step.compute for step in recorder.take_steps()] == [80]


@pytest.mark.parametrize(
    "flags", [{}, {"log_straggler": True, "disable_straggler_on_startup": True}]
)
def test_with_nothing_asked_for_no_mark_is_made(clock, events, flags):
    run_step(make("cuda", clock, **flags), clock)
    assert events.recorded == 0
