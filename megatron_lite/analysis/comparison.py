"""The regression gate: every check of a candidate run against a baseline, as pure functions."""

from dataclasses import replace

from megatron_lite.analysis.check import LOSS_RTOL, THROUGHPUT_RTOL, Check, Outcome, Tolerances
from megatron_lite.analysis.cost_checks import check_memory, check_stalls, check_throughput
from megatron_lite.analysis.drift import MIN_REPORTS, find_runaway
from megatron_lite.analysis.flops_check import check_flops
from megatron_lite.analysis.history import History
from megatron_lite.analysis.loss_checks import (
    check_grad_norm,
    check_loss,
    check_margin,
    check_validation,
)

_MARGIN_FACTOR = 10  # on the loss's tolerance; a margin is far noisier
STALE = "a later run started and logged no step, so these records are an earlier run's"


def compare_runs(baseline: History, candidate: History, tolerances: Tolerances) -> list[Check]:
    runs, given = (baseline, candidate), tolerances
    loss_rtol = _or_default(given.loss_rtol, LOSS_RTOL)
    throughput_rtol = _or_default(given.throughput_rtol, THROUGHPUT_RTOL)
    throughput = check_throughput(*runs, throughput_rtol, given.warmup_iters)
    validation = check_validation(*runs, _or_default(given.validation_rtol, loss_rtol))
    flops = check_flops(*runs, given.flops_rtol or 0.0)
    checks = [
        _require(check_loss(*runs, loss_rtol), given.loss_rtol),
        _require(throughput, given.throughput_rtol),
        check_length(*runs),
        check_drift(candidate),
    ]
    for check, tolerance, name, lack in (
        (validation, given.validation_rtol, "validation", "the baseline has no validation loss"),
        (flops, given.flops_rtol, "flops", "the two do not both have our count of FLOPs"),
    ):
        if check or tolerance is not None:
            checks.append(_require(check or Check(name, Outcome.SKIP, lack), tolerance))
    if margin := check_margin(*runs, _MARGIN_FACTOR * loss_rtol):
        checks.append(margin)
    if given.grad_norm_rtol is not None:
        checks.append(check_grad_norm(*runs, given.grad_norm_rtol))
    if given.memory_rtol is not None:
        checks.append(check_memory(*runs, given.memory_rtol))
    if given.stall_rtol is not None:
        checks.append(check_stalls(*runs, given.stall_rtol, given.warmup_iters))
    return checks


def _or_default(tolerance: float | None, default: float) -> float:
    return default if tolerance is None else tolerance


def _require(check: Check, tolerance: float | None) -> Check:
    if check.outcome is Outcome.SKIP and tolerance is not None:
        return replace(check, outcome=Outcome.NO_DATA)
    return check


def check_length(baseline: History, candidate: History) -> Check:
    """Fail a run that ends early: one that crashed would match on every iteration that it has."""
    if candidate.is_stale:
        return Check("length", Outcome.FAIL, STALE)
    expected, points = baseline.loss.last_iteration, candidate.loss.points
    if not points or not baseline.loss.points or points[-1].end <= baseline.loss.points[0].start:
        return Check("length", Outcome.SKIP, "the two have no iterations in common")
    last = points[-1].end
    interval = last - (points[-2].end if len(points) > 1 else points[-1].start)
    if last < expected and last + interval <= expected:
        return Check("length", Outcome.FAIL, "the candidate ends early", expected, last)
    return Check("length", Outcome.PASS, "the last iteration logged", expected, last)


def check_drift(history: History) -> Check:
    """Fail if a rate climbs without bound, which means that it is miscounted."""
    rates = {
        "Etpt": history.etpt.known,
        "TFLOP/s": history.tflops.known,
        "tokens/s": history.tokens_per_s.known,
    }
    for name, points in rates.items():
        if stretch := find_runaway(points, history.breaks):
            detail = (
                f"{name} runs away, from {stretch[0].value:.4g} to {stretch[-1].value:.4g} in "
                f"{len(stretch)} reports: its work and its time are not reset together"
            )
            return Check("drift", Outcome.FAIL, detail)
    checked = [name for name, points in rates.items() if len(points) >= MIN_REPORTS]
    if not checked:
        return Check("drift", Outcome.SKIP, f"no rate is reported {MIN_REPORTS} times")
    return Check("drift", Outcome.PASS, f"no steady climb in {', '.join(checked)}")
