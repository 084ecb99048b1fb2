"""The checks of what a run computed: its training loss, validation losses and gradient norms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from megatron_lite.analysis.check import Check, Outcome
from megatron_lite.analysis.history import History, Point, Series
from megatron_lite.analysis.pairs import (
    Pair,
    format_range,
    judge_pairs,
    mean,
    pair_iterations,
    pair_windows,
)

_PRINTED_NORM_ROUNDING = 0.0005
_MARGIN_ROUNDING = 1e-4  # a margin is a small difference of large sums


def check_loss(baseline: History, candidate: History, rtol: float) -> Check:
    """Fail if any loss that both runs have differs by more than the tolerance, up or down."""
    if not baseline.loss.points:
        return Check("loss", Outcome.SKIP, "the baseline records no loss")
    if (at := first_nan_loss(baseline) or _first_unmatched_gap(baseline, candidate)) is not None:
        detail = f"the baseline's loss is not finite at iteration {at}; record a healthy run"
        return Check("loss", Outcome.FAIL, detail)
    if not (candidate.loss.known if candidate.is_golden else candidate.loss.points):
        return Check("loss", Outcome.NO_DATA, "the candidate records no loss")
    if not any(point.value for point in baseline.loss.known):
        return Check("loss", Outcome.NO_DATA, "the baseline's losses are all zero or unknown")
    pairs = pair_windows(baseline.loss.known, candidate.loss.points)
    if misses := [pair for pair in pairs if pair.error > rtol or pair.error == math.inf]:
        return judge_pairs("loss", pairs, misses, rtol)
    if at := first_nan_loss(candidate) or _first_hidden_nan(baseline, candidate):
        return Check("loss", Outcome.FAIL, f"the candidate's loss is not finite at iteration {at}")
    if not _cover_enough(pairs, baseline.loss.known, candidate.loss.points):
        detail = (
            f"too few losses ({len(pairs)}) cover the same iterations in the baseline "
            f"({format_range(baseline.loss.points)}) and the candidate "
            f"({format_range(candidate.loss.points)}); --log-interval 1 fits any"
        )
        return Check("loss", Outcome.NO_DATA, detail)
    return judge_pairs("loss", pairs, [], rtol)


def first_nan_loss(history: History) -> int | None:
    """The iteration of the first loss that is NaN or infinite, and not just missing.

    A window whose steps were all skipped has no loss either, as when fp16 looks for its scale.
    Where the file does not say which it was, a loss that never comes back has diverged.
    """
    nan_steps = {point.end: point.value for point in history.nan_steps.known}
    last_finite = max((point.end for point in history.loss.known), default=-1)
    gaps = (point.end for point in history.loss.points if not math.isfinite(point.value))
    return next((end for end in gaps if nan_steps.get(end, end > last_finite)), None)


def _first_unmatched_gap(baseline: History, candidate: History) -> int | None:
    """The first unexplained gap in the baseline's losses behind which a regression could hide."""
    known, skipped = baseline.loss.known, {point.end for point in baseline.nan_steps.known}
    gaps = [p for p in baseline.loss.points if not math.isfinite(p.value) and p.end not in skipped]
    if gaps and baseline.format == "tensorboard":  # Megatron's golden files mark unlogged steps so
        inner = [gap.end for gap in gaps if gap.end > known[0].end]
        return inner[0] if len(inner) > len(known) else None
    if candidate.format == "tensorboard":  # it has a loss for a skipped step too
        return None
    trained = {(point.start, point.end) for point in candidate.loss.known}
    return next((gap.end for gap in gaps if (gap.start, gap.end) in trained), None)


def _first_hidden_nan(baseline: History, candidate: History) -> int | None:
    """A window's mean leaves out its NaN steps, so the candidate must have no more of them."""
    allowed, found = ([p for p in run.nan_steps.known if p.value] for run in (baseline, candidate))
    more = sum(point.value for point in found) > sum(point.value for point in allowed)
    return found[0].end if found and more else None


def _cover_enough(pairs: Sequence[Pair], *sides: Sequence[Point]) -> bool:
    """Whether the pairs reach the end of the common range, and cover most of its sparser side."""
    if not pairs:
        return False
    start = max(min(point.start for point in side) for side in sides)
    end = min(side[-1].end for side in sides)
    common = [[p for p in side if start <= p.start and p.end <= end] for side in sides]
    last = pairs[-1].end
    # The range may end inside a window, but that window must not be most of it.
    reach_the_end = any(last == side[-1].end for side in common if side)
    most = 2 * sum(pair.points for pair in pairs) > min(map(len, common))
    return reach_the_end and end - last < last - start and most


def check_validation(baseline: History, candidate: History, rtol: float) -> Check | None:
    """Compare each validation and test set's losses. None if the baseline has none."""
    for side, run in (("baseline", baseline), ("candidate", candidate)):
        for name, series in (*run.evaluations.items(), ("valid", run.final_validation)):
            if bad := [point.end for point in series.points if not math.isfinite(point.value)]:
                detail = f"the {side}'s loss on {name} is not finite at iteration {bad[0]}"
                return Check("validation", Outcome.FAIL, detail)
    if not (expected := baseline.evaluations_by_set):
        return None
    sets, pairs, lacking = candidate.evaluations_by_set, dict[Pair, str](), []
    for name, series in expected.items():
        actual = sets.get(name) or _same_set(name, expected, sets)
        pairs |= dict.fromkeys(pair_iterations(series.points, actual.points), name)
        if (at := _first_lacking(name, series, actual, candidate)) is not None:
            lacking.append(f"the candidate has no loss on {name} at iteration {at}")
    finals = baseline.final_validation.points, candidate.final_validation.points
    pairs |= dict.fromkeys(pair_iterations(*finals), "valid")

    misses = [pair for pair in pairs if pair.error > rtol]
    # Golden values need not include validation, and another program's log may have been filtered.
    same_kind = candidate.format == baseline.format and not baseline.is_golden
    if lacking and not misses and not candidate.is_golden and (candidate.written_by or same_kind):
        return Check("validation", Outcome.NO_DATA, lacking[0])
    if not pairs:
        return Check("validation", Outcome.SKIP, "the two score no set at the same iteration")
    check = judge_pairs("validation", list(pairs), misses, rtol)
    worst = pairs[max(pairs, key=lambda pair: pair.error)]
    return replace(check, detail=f"{check.detail}, on {worst}")


def _same_set(name: str, ours: Mapping[str, Series], theirs: Mapping[str, Series]) -> Series:
    """A split's only set is its own total, and only a metrics file gives it a name."""
    split = name.partition(": ")[0]
    mine, others = (
        [key for key in sets if key.partition(": ")[0] == split] for sets in (ours, theirs)
    )
    return theirs[others[0]] if len(mine) == len(others) == 1 else Series()


def _first_lacking(name: str, expected: Series, actual: Series, candidate: History) -> int | None:
    """Evaluation intervals may differ, but a set may not vanish, nor its score at the end."""
    if not (losses := candidate.loss.points):
        return None if actual.points else expected.last_iteration
    if expected.last_iteration == losses[-1].end != actual.last_iteration:
        return expected.last_iteration
    if actual.points or name.startswith("test"):  # a longer run is tested at its own end
        return None
    return next((p.end for p in expected.points if losses[0].start < p.end <= losses[-1].end), None)


def check_margin(baseline: History, candidate: History, rtol: float) -> Check | None:
    """Compare DPO's mean reward margins. None unless both runs have some, for the same steps.

    DPO's loss stays near ln 2 for long, so by its loss alone a run that learns nothing would pass.
    """
    sides = (run.rewards.get(("reward_margin", "train"), Series()) for run in (baseline, candidate))
    if not (pairs := pair_windows(*(series.known for series in sides))):
        return None
    theirs = mean([Point(pair.start, pair.end, pair.baseline) for pair in pairs])
    ours = mean([Point(pair.start, pair.end, pair.candidate) for pair in pairs])
    fails = not abs(ours - theirs) <= max(rtol * abs(theirs), _MARGIN_ROUNDING)
    detail = f"the mean reward margin over iterations {pairs[0].start + 1} to {pairs[-1].end}"
    return Check("margin", Outcome.FAIL if fails else Outcome.PASS, detail, theirs, ours, rtol)


def check_grad_norm(baseline: History, candidate: History, rtol: float) -> Check:
    """Fail if the norm differs, up or down, at any iteration for which both runs have one."""
    pairs = pair_iterations(baseline.grad_norm.known, candidate.grad_norm.points)
    if not any(pair.baseline for pair in pairs):
        detail = "the two have no gradient norm in common; none is logged under --clip-grad 0"
        return Check("grad-norm", Outcome.NO_DATA, detail)
    rounding = _PRINTED_NORM_ROUNDING * sum(run.format == "log" for run in (baseline, candidate))
    misses = [p for p in pairs if not abs(p.candidate - p.baseline) <= rtol * p.baseline + rounding]
    return judge_pairs("grad-norm", pairs, misses, rtol)
