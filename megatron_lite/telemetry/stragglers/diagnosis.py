"""Finds why a job is slow from every rank's times. A pure function.

Time spent waiting never counts against a rank. A rank is judged by its compute time per FLOP, and
by its time in the data loader. A link is judged by the group member that waited least: that rank
arrived last, so its wait was only the transfer. Under expert parallelism those checks see the times
that even routing would have given, and the difference is a finding of its own.

Shapes: T steps, R ranks, S pipeline stages, P ranks of a stage, G groups, M members of a group.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from megatron_lite.config import ParallelConfig
from megatron_lite.spec.ranks import Axis, rank_groups
from megatron_lite.telemetry.findings import Cause, StragglerFinding, name_hosts, name_ranks
from megatron_lite.telemetry.stragglers.experts import expert_seconds, fit_prices, with_even_routing
from megatron_lite.telemetry.stragglers.outliers import (
    DEVICE_SPREAD,
    at_median,
    healthy_spread,
    is_significant,
    lower_median,
    seconds_per_flop,
    slow_outliers,
)
from megatron_lite.telemetry.stragglers.timings import AXIS_GROUPS, AnyArray, JobTimings

MIN_STEPS = 6  # three to show a slowdown, and three more to show that it lasts

_END_STAGE_ALLOWANCE = 0.25  # the embedding and the loss take time that the FLOPs leave out
_IMBALANCE_RATIO = 1.1
_SLOW_LINK_RATIO = 1.5
_MIN_LOST_FRACTION = 0.05  # of a step
_MIN_STALL_SECONDS = 0.002  # fetching a batch that is already prepared can take this long

_AXIS_NAMES = {"tp": "tensor", "cp": "context", "dp": "data", "pp": "pipeline"}


def diagnose(
    timings: JobTimings, layout: ParallelConfig, hosts: Sequence[str]
) -> list[StragglerFinding]:
    """The problems that show in both halves of the steps, the costliest first."""
    if len(timings) < MIN_STEPS or not timings.step_seconds > 0:
        return []
    ranks_SP = np.array(rank_groups(layout, "tp", "cp", "dp"))
    checks = (
        *(_slow_devices, _slow_stages, _slow_data, _slow_links),
        *(_uneven_lengths, _uneven_routing),
    )
    # A rank with no work has no speed. It becomes NaN, which never compares as slow.
    with np.errstate(divide="ignore", invalid="ignore"):
        prices = (
            fit_prices(timings, ranks_SP, healthy_spread(len(timings))) if layout.ep > 1 else None
        )
        job = _Job(timings, layout, hosts, ranks_SP, prices)
        findings = [finding for check in checks for finding in check(job)]
    return sorted(findings, key=lambda finding: -finding.lost_fraction)


@dataclass(frozen=True)
class _Job:
    measured: JobTimings
    layout: ParallelConfig
    hosts: Sequence[str]
    ranks_SP: AnyArray  # the ranks of each pipeline stage
    prices: AnyArray | None  # from `fit_prices`; None without expert parallelism

    @cached_property
    def estimates(self) -> list[JobTimings]:
        """The timings under even routing: the likeliest, and then the two extremes."""
        if self.prices is None:
            return [self.measured]
        return [with_even_routing(self.measured, self.layout, price_R) for price_R in self.prices]

    @property
    def timings(self) -> JobTimings:
        return self.estimates[0]

    def in_both_halves(self, test: Callable[[JobTimings], AnyArray]) -> AnyArray:
        half = len(self.timings) // 2
        now = test(self.timings[half:])
        return now & test(self.timings[:half]) if now.any() else now

    def finding(
        self, cause: Cause, ranks: AnyArray, lost_seconds: float, evidence: str, advice: str
    ) -> StragglerFinding:
        """Build a finding. {ranks} and {hosts} in the two texts are filled in from `ranks`."""
        listed = tuple(sorted(ranks.ravel().tolist()))
        names = {"ranks": name_ranks(listed, self.hosts), "hosts": name_hosts(listed, self.hosts)}
        lost = float(np.clip(np.nan_to_num(lost_seconds / self.timings.step_seconds), 0, 1))
        evidence, advice = evidence.format(**names), advice.format(**names)
        return StragglerFinding(cause, listed, lost, evidence, advice)

    def slow_device(self, ranks: AnyArray, slowdown: AnyArray, peers: str) -> StragglerFinding:
        """A `slow_device` finding. Its cost is the time saved if `ranks` ran at normal speed."""
        parts = self.measured.compute[None]
        if self.prices is not None:  # ranks meet before and after the experts, so wait for each
            experts_TR = expert_seconds(self.measured, self.prices[0])
            parts = np.stack([experts_TR, self.measured.compute - experts_TR])
        repaired = parts.copy()
        repaired[..., ranks] /= slowdown
        now_T, then_T = (
            times[..., self.ranks_SP].max(axis=-1).sum(axis=0).max(axis=-1)
            for times in (parts, repaired)
        )
        lost = (now_T - then_T).mean()
        verb = "computes" if ranks.size == 1 else "compute"
        evidence = f"{{ranks}} {verb} {_factor(slowdown.max())} slower than {peers}"
        return self.finding("slow_device", ranks, lost, evidence, "Check or exclude {hosts}.")


def _slow_devices(job: _Job) -> Iterator[StragglerFinding]:
    """Ranks that are slower than the others of their own stage, whatever their experts cost."""
    estimates = [(t.compute[:, job.ranks_SP], t.flops[:, job.ranks_SP]) for t in job.estimates]
    if (slow_SP := np.all([slow_outliers(*estimate) for estimate in estimates], axis=0)).any():
        cost_SP = seconds_per_flop(*estimates[0])
        slowdown = (cost_SP / lower_median(cost_SP))[slow_SP]
        peers = "its peers" if slow_SP.sum() == 1 else "their peers"
        yield job.slow_device(job.ranks_SP[slow_SP], slowdown, peers)


def _slow_stages(job: _Job) -> Iterator[StragglerFinding]:
    """Stages that take longer than the others: they are slow as a whole, or have more work."""
    if job.layout.pp == 1:
        return
    allowance_S = np.full(job.layout.pp, _END_STAGE_ALLOWANCE)
    if job.layout.pp > 3 and _middle_stages_are_alike(job):
        allowance_S[1:-1] = 0
    slowdown_S = np.ones(job.layout.pp)
    # A whole stage of slow devices is plausible only if its replicas share one or two hosts.
    hosts_S = np.array([len({job.hosts[rank] for rank in stage}) for stage in job.ranks_SP])
    suspect_S = (hosts_S <= 2) | (job.layout.dp == 1)
    compute_TS, flops_TS = _by_stage(job, job.timings)
    if (slow_S := suspect_S & slow_outliers(compute_TS, flops_TS, allowance_S)).any():
        cost_S = seconds_per_flop(compute_TS, flops_TS)
        slowdown_S[slow_S] = (cost_S / lower_median(cost_S))[slow_S]
        yield job.slow_device(job.ranks_SP[slow_S], slowdown_S[slow_S, None], "the other stages")
    yield from _heavy_stage(job, slowdown_S, flops_TS.mean(axis=0))


def _middle_stages_are_alike(job: _Job) -> bool:
    """Whether the middle stages have the same mix of dense and sparse layers, and so one speed."""
    if not job.timings.has_experts:
        return True
    experts_S, flops_S = (
        column[:, job.ranks_SP[1:-1]].sum(axis=(0, 2))
        for column in (job.timings.expert_flops, job.timings.flops)
    )
    return bool(np.ptp(experts_S / flops_S) < DEVICE_SPREAD)


def _heavy_stage(job: _Job, slowdown_S: AnyArray, flops_S: AnyArray) -> Iterator[StragglerFinding]:
    """The busiest stage, after dividing out the `slowdown_S` that is already reported."""

    def compute(timings: JobTimings) -> AnyArray:
        return _by_stage(job, timings)[0] / slowdown_S

    compute_S = compute(job.timings).mean(axis=0)
    stage = int(compute_S.argmax())

    def heavy(timings: JobTimings) -> AnyArray:
        compute_TS = compute(timings)
        own_T, others_T = compute_TS[:, stage], np.delete(compute_TS, stage, axis=1).mean(axis=1)
        return (own_T.sum() > _IMBALANCE_RATIO * others_T.sum()) & is_significant(own_T - others_T)

    if not job.in_both_halves(heavy):
        return
    time, work = (by_S[stage] / np.delete(by_S, stage).mean() for by_S in (compute_S, flops_S))
    if work**2 >= time:  # its FLOPs explain at least as much as its speed does
        share = f"{_factor(work)} the work of the others" if math.isfinite(work) else "all the work"
        evidence, advice = f"has {share}", _balance_advice(job.layout, stage)
    elif math.isfinite(time / work):
        evidence = f"({{hosts}}) takes {_factor(time / work)} as long for its FLOPs as the others"
        advice = f"Check {{hosts}}, or {_rebalance_advice(job.layout, stage)}"
    else:
        return
    ranks, lost = job.ranks_SP[stage], compute_S[stage] - compute_S.mean()
    yield job.finding("stage_imbalance", ranks, lost, f"stage {stage} {evidence}", advice)


def _by_stage(job: _Job, timings: JobTimings) -> tuple[AnyArray, AnyArray]:
    """Each stage's compute time and mean FLOPs. The time is its median rank's for those FLOPs."""
    compute_TSP, flops_TSP = timings.compute[:, job.ranks_SP], timings.flops[:, job.ranks_SP]
    cost_SP, flops_TS = seconds_per_flop(compute_TSP, flops_TSP), flops_TSP.mean(axis=-1)
    more_TSP = (flops_TS[..., None] - flops_TSP) * np.nan_to_num(cost_SP)
    return at_median(compute_TSP + more_TSP, cost_SP)[..., 0], flops_TS


def _balance_advice(layout: ParallelConfig, stage: int) -> str:
    if layout.balance_pipeline_stages:
        return _rebalance_advice(layout, stage).capitalize()
    ends = (layout.decoder_first_pipeline_num_layers, layout.decoder_last_pipeline_num_layers)
    is_split_by_flags = (
        ends != (None, None)
        or layout.account_for_embedding_in_pipeline_split
        or layout.account_for_loss_in_pipeline_split
        or layout.pipeline_model_parallel_layout is not None
    )
    instead = " in place of the flags that split the layers now" * is_split_by_flags
    return f"Try --balance-pipeline-stages{instead}."


def _rebalance_advice(layout: ParallelConfig, stage: int) -> str:
    if layout.pipeline_model_parallel_layout:
        return "give the stage fewer layers in --pipeline-model-parallel-layout."
    if end := {0: "first", layout.pp - 1: "last"}.get(stage):
        return f"give the stage fewer layers with --decoder-{end}-pipeline-num-layers."
    return "try a --pipeline-model-parallel-size that the layers fill more evenly."


def _slow_data(job: _Job) -> Iterator[StragglerFinding]:
    """Ranks that wait for their batches. The limit is absolute, so all ranks can be named."""

    def stalled(timings: JobTimings) -> AnyArray:
        limit = max(_MIN_LOST_FRACTION * timings.step_seconds, _MIN_STALL_SECONDS)
        # Leave out the slowest fetch, so that a single outlier is not reported.
        return (timings.data.sum(axis=0) - timings.data.max(axis=0)) / (len(timings) - 1) > limit

    if (ranks := np.flatnonzero(job.in_both_halves(stalled))).size:
        lost = job.timings.data[:, ranks].max(axis=1).mean()
        evidence = f"loading a batch holds up {{ranks}} for {1000 * lost:.0f} ms"
        advice = "Check the storage and the CPU load of {hosts}."
        yield job.finding("slow_data", ranks, lost, evidence, advice)


def _slow_links(job: _Job) -> Iterator[StragglerFinding]:
    for axis in AXIS_GROUPS:
        # A group needs another to compare with: one of the same stage, or another whole pipeline.
        comparable = job.ranks_SP.size if axis == "pp" else len(job.ranks_SP[0])
        if 1 < getattr(job.layout, axis) < comparable:
            yield from _slow_groups(job, axis)


def _slow_groups(job: _Job, axis: Axis) -> Iterator[StragglerFinding]:
    """Groups whose transfers take longer than those of the groups that move the same tensors."""
    ranks_SGM = _groups_by_stage(job, axis)

    def transfers(timings: JobTimings) -> tuple[AnyArray, AnyArray]:
        transfer_TSG = timings.wait(axis)[:, ranks_SGM].min(axis=-1)
        work_TSG = timings.flops[:, ranks_SGM].sum(axis=-1)
        order_SG = transfer_TSG.sum(axis=0)
        # Allow for extra work: more tokens mean larger transfers and a longer pipeline bubble.
        more_TSG = np.nan_to_num(work_TSG / at_median(work_TSG, order_SG), nan=1, posinf=1)
        return transfer_TSG, at_median(transfer_TSG, order_SG) * np.maximum(1, more_TSG)

    def slow(timings: JobTimings) -> AnyArray:
        transfer_TSG, usual_TSG = transfers(timings)
        transfer_SG, usual_SG = transfer_TSG.mean(axis=0), usual_TSG.mean(axis=0)
        limit_SG = np.maximum(
            _SLOW_LINK_RATIO * usual_SG, usual_SG + _MIN_LOST_FRACTION * timings.step_seconds
        )
        return (transfer_SG > limit_SG) & is_significant(transfer_TSG - usual_TSG)

    if (slow_SG := job.in_both_halves(slow)).any():
        transfer_TSG, usual_TSG = transfers(job.timings)
        lost = (transfer_TSG - usual_TSG).mean(axis=0)[slow_SG].max()
        evidence = (
            f"{_AXIS_NAMES[axis]}-parallel transfers between {{ranks}} take {1000 * lost:.0f} ms "
            f"longer than in other groups"
        )
        advice = "Check the network and the GPU links of {hosts}."
        yield job.finding("slow_link", ranks_SGM[slow_SG], lost, evidence, advice)


def _groups_by_stage(job: _Job, axis: Axis) -> AnyArray:
    ranks_GM = np.array(rank_groups(job.layout, axis))
    if axis == "pp":
        return ranks_GM[None]
    return np.stack([ranks_GM[np.isin(ranks_GM[:, 0], stage)] for stage in job.ranks_SP])


def _uneven_lengths(job: _Job) -> Iterator[StragglerFinding]:
    """Replicas with more FLOPs than others. Checked per step, since totals can hide it."""
    if job.layout.dp == 1:
        return
    ranks_GM = np.array(rank_groups(job.layout, "tp", "cp", "pp"))

    def loads(timings: JobTimings) -> AnyArray:
        flops_TG = timings.flops[:, ranks_GM].sum(axis=-1)
        return flops_TG / flops_TG.mean(axis=1, keepdims=True)

    def overloaded(timings: JobTimings) -> AnyArray:
        load_TG = loads(timings)
        on_average = load_TG.max(axis=1).mean() > _IMBALANCE_RATIO
        return (load_TG > _IMBALANCE_RATIO).any(axis=0) & on_average

    if (heavy_G := job.in_both_halves(overloaded)).any():
        load_TG = loads(job.timings)
        busiest_T, load_T = load_TG.argmax(axis=1), load_TG.max(axis=1)
        compute_TM = np.take_along_axis(job.timings.compute, ranks_GM[busiest_T], axis=1)
        lost = (compute_TM.max(axis=1) * (1 - 1 / load_T)).mean()
        evidence = f"longer sequences give {{ranks}} {_factor(load_T.mean())} the average work"
        advice = "Try a larger --global-batch-size, or split the longest documents."
        yield job.finding("length_imbalance", ranks_GM[heavy_G], lost, evidence, advice)


def _uneven_routing(job: _Job) -> Iterator[StragglerFinding]:
    """Ranks whose experts receive more tokens than others', in the stages that this holds up."""
    if job.prices is None:
        return
    price_S = job.prices[0][job.ranks_SP[:, 0]]

    def flops(timings: JobTimings) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Each stage's mean FLOPs: in experts, waited for due to imbalance, and all others."""
        experts_S, excess_S, other_S = (
            column[:, job.ranks_SP].mean(axis=(0, 2))
            for column in (timings.expert_flops, timings.expert_excess, timings.other_flops)
        )
        return experts_S, job.layout.ep * excess_S, other_S

    def delay(timings: JobTimings, price_S: AnyArray) -> AnyArray:
        experts_S, excess_S, other_S = flops(timings)
        return np.nan_to_num(price_S * excess_S / (other_S + price_S * experts_S), posinf=0)

    def held_up(timings: JobTimings) -> AnyArray:  # in FLOPs or in time
        return 1 + delay(timings, np.maximum(price_S, 1)) > _IMBALANCE_RATIO

    experts_S, excess_S, _ = flops(job.timings)
    if not (uneven_S := job.in_both_halves(held_up) & (experts_S > 0)).any():
        return
    own_SP = job.timings.expert_excess.mean(axis=0)[job.ranks_SP]
    popular_SP = uneven_S[:, None] & (own_SP >= own_SP.max(axis=-1, keepdims=True) / 2)
    compute_SP = job.timings.compute.mean(axis=0)[job.ranks_SP]
    slowest_S, usual_S = compute_SP.max(axis=-1), lower_median(compute_SP)[:, 0]
    lost = (slowest_S + usual_S * delay(job.timings, price_S)).max() - slowest_S.max()
    load = 1 + excess_S[uneven_S].sum() / experts_S[uneven_S].sum()
    evidence = (
        f"the popular experts are on {{ranks}}, and a layer's busiest rank receives "
        f"{_factor(load)} the average tokens"
    )
    advice = "Try a larger --moe-aux-loss-coeff, or a smaller --expert-model-parallel-size."
    yield job.finding("expert_imbalance", job.ranks_SP[popular_SP], lost, evidence, advice)


def _factor(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 1.25 else f"{ratio:.1f}x"
