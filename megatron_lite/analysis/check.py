"""What every check of the regression gate takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

LOSS_RTOL = 0.01
THROUGHPUT_RTOL = 0.05


class Outcome(Enum):
    """A check's result. The value is the word shown in the table."""

    PASS = "pass"
    FAIL = "FAIL"
    SKIP = "skipped"  # one side does not record this
    NO_DATA = "NO DATA"  # the check is required, but could not be made


@dataclass(frozen=True)
class Check:
    """The result of one check: a row of the table that `compare` prints."""

    name: str
    outcome: Outcome
    detail: str
    baseline: float | None = None
    candidate: float | None = None
    limit: float | None = None


@dataclass(frozen=True)
class Tolerances:
    """The limits of a comparison, named as their flags. Giving one makes its check required."""

    loss_rtol: float | None = None
    throughput_rtol: float | None = None
    warmup_iters: int | None = None  # None: the first tenth of the run
    validation_rtol: float | None = None  # None: that of the loss
    flops_rtol: float | None = None  # None: rounding alone
    # These checks are made only when their tolerance is given.
    grad_norm_rtol: float | None = None
    memory_rtol: float | None = None
    stall_rtol: float | None = None


def exit_code(checks: Sequence[Check]) -> int:
    """0 for a pass, 1 for a regression, 2 where there was nothing to compare."""
    outcomes = {check.outcome for check in checks}
    if Outcome.FAIL in outcomes:
        return 1
    compared = any(check.outcome is Outcome.PASS and check.limit is not None for check in checks)
    return 0 if compared and Outcome.NO_DATA not in outcomes else 2
