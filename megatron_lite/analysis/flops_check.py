"""The check that the same tokens count as the same FLOPs, on which every rate rests."""

import math
from dataclasses import replace

from megatron_lite.analysis.check import Check, Outcome
from megatron_lite.analysis.history import History, Point, Series
from megatron_lite.analysis.pairs import Pair, judge_pairs, mean, pair_iterations, pair_windows

_FLOAT_ROUNDING = 1e-6  # TensorBoard keeps float32
_PRINTED_RATE_ROUNDING = 0.005  # a log has at least three digits
_OTHER_CONVENTIONS = 0.25  # how far a Megatron version's count is taken to be from ours
# By default the vocabulary is padded to a multiple of 128 x TP rows, and those rows are counted.
_PADDING_ROWS = range(128, 8 * 128, 128)


def check_flops(baseline: History, candidate: History, rtol: float) -> Check | None:
    """Fail if a window's FLOPs differ beyond rounding, where both count them alike."""
    runs, writers = (baseline, candidate), {baseline.written_by, candidate.written_by}
    if unsigned := [run.source for run in runs if run.is_golden and run.written_by is None]:
        detail = f'{unsigned[0]} has no "written_by", so it is taken to be another program\'s'
        return Check("flops", Outcome.SKIP, detail)
    if None in writers or len(writers - {"unknown"}) > 1:
        return None
    limit = rtol + sum(map(_rounding, runs)) + _OTHER_CONVENTIONS * ("unknown" in writers)
    totals = pair_windows(baseline.flops.known, candidate.flops.known)
    per_gpu = pair_windows(*(_flops_per_gpu(run) for run in runs))
    if not (totals or per_gpu):
        return None
    comparable = _SameTokens(baseline, candidate)
    ranks = baseline.world_size or candidate.world_size or _implied_ranks(candidate)
    checks = []
    for pairs, share, what in ((totals, 1, "a step"), (per_gpu, ranks, "a step on one GPU")):
        if pairs is per_gpu:
            pairs = _on_equal_ranks(pairs, baseline, candidate, required=bool(totals))
        if pairs := [pair for pair in pairs if comparable(pair)]:
            off = [pair for pair in pairs if pair.error > limit]
            misses = [pair for pair in off if not _is_padding(pair, share, limit, *runs)]
            check = judge_pairs("flops", pairs, misses, limit)
            checks.append(replace(check, detail=f"FLOPs of {what}; {check.detail}"))
    if not checks:
        return Check("flops", Outcome.SKIP, "the two have no window of the same tokens")
    return next((check for check in checks if check.outcome is Outcome.FAIL), checks[0])


def _rounding(run: History) -> float:
    if run.format != "log":
        return _FLOAT_ROUNDING
    shortest = min((p.value for p in run.step_seconds.known if p.value > 0), default=math.inf)
    true_time = max(shortest - run.time_rounding, shortest / 2)  # the least that it can have been
    return _PRINTED_RATE_ROUNDING + run.time_rounding / true_time


def _flops_per_gpu(run: History) -> list[Point]:
    """Each window's FLOPs per GPU, as rate times time, which is all that some files have."""
    if run.format == "metrics" and not (run.is_golden or run.flops.known):
        return []
    pairs = pair_iterations(run.tflops.known, run.step_seconds.known)
    points = (Point(start, end, 1e12 * rate * time) for start, end, rate, time, _ in pairs)
    return [point for point in points if 0 < point.value < math.inf]


def _implied_ranks(run: History) -> float:
    pairs = pair_iterations(_flops_per_gpu(run), run.flops.known)
    return pairs[-1].candidate / pairs[-1].baseline if pairs else 0


def _on_equal_ranks(
    pairs: list[Pair], baseline: History, candidate: History, required: bool
) -> list[Pair]:
    """The pairs of FLOPs per GPU, as if both jobs had the baseline's number of ranks."""
    theirs, ours = baseline.world_size, candidate.world_size
    if not (theirs and ours):
        if required or not pairs:
            return []
        # A smaller share that more ranks explain is taken so. A larger one could be a miscount.
        share = sum(pair.candidate for pair in pairs) / sum(pair.baseline for pair in pairs)
        if not 0 < share < 0.9:
            return pairs
        ours = ours or round(_implied_ranks(candidate)) or round((theirs or 1) / share)
        theirs = theirs or max(1, round(ours * share))
    return [pair._replace(candidate=pair.candidate * ours / theirs) for pair in pairs]


class _SameTokens:
    """Whether the two runs trained on the same tokens in a window, as far as their files say."""

    def __init__(self, baseline: History, candidate: History) -> None:
        self._tokens, self._targets, self._samples = (
            {pair.end: pair for pair in pair_up(ours.known, theirs.known)}
            for pair_up, ours, theirs in (
                (pair_windows, baseline.tokens, candidate.tokens),
                (pair_windows, baseline.loss_tokens, candidate.loss_tokens),
                (pair_iterations, baseline.consumed_samples, candidate.consumed_samples),
            )
        )

    def __call__(self, flops: Pair) -> bool:
        tokens, targets = self._tokens.get(flops.end), self._targets.get(flops.end)
        if not any(pair and pair.error > _FLOAT_ROUNDING for pair in (tokens, targets)):
            return True
        # Exactly twice the tokens and FLOPs for the same samples: both were counted twice.
        samples = self._samples.get(flops.end)
        return (
            tokens is not None
            and samples is not None
            and samples.error == 0
            and 1 <= tokens.error < math.inf
            and math.isclose(tokens.error, round(tokens.error))
            and math.isclose(tokens.error, flops.error)
        )


def _is_padding(pair: Pair, ranks: float, limit: float, *runs: History) -> bool:
    """Whether the difference is that of a vocabulary padded for another TP."""
    row = next(filter(None, (_mean_over(run.vocab_row_flops, pair) for run in runs)), 0)
    extra = abs(pair.candidate - pair.baseline)
    return ranks > 0 and any(
        abs(extra - rows * row / ranks) <= limit * pair.baseline for rows in _PADDING_ROWS
    )


def _mean_over(series: Series, pair: Pair) -> float:
    points, end = [], pair.end
    while end > pair.start and (point := series.get(end)) and point.start < end:
        points.append(point)
        end = point.start
    return mean(points) if points and end == pair.start else 0
