"""The straggler detector's findings, as printed and as stored in the metrics file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Cause = Literal[
    "slow_device",
    "slow_data",
    "slow_link",
    "stage_imbalance",
    "length_imbalance",
    "expert_imbalance",
]


@dataclass(frozen=True)
class StragglerFinding:
    """One cause of lost time: the ranks responsible, the cost, and what to do about it."""

    cause: str  # a `Cause`, unless it was read from a file
    ranks: tuple[int, ...]
    lost_fraction: float  # of each step
    evidence: str
    advice: str

    @property
    def line(self) -> str:
        cost = f"this costs {self.lost_fraction:.0%} of each step"
        return f"straggler: {self.evidence}; {cost}. {self.advice}"

    @property
    def record(self) -> dict[str, Any]:
        keys = ("cause", "ranks", "lost_fraction", "advice", "evidence")
        return {key: getattr(self, key) for key in keys}


def name_hosts(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    return join_first_few(list(dict.fromkeys(hosts[rank] for rank in ranks)))


def name_ranks(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    """For example "rank 5 (node2)", or "ranks 4, 5 (node2)"."""
    return f"rank{'s' * (len(ranks) > 1)} {join_first_few(ranks)} ({name_hosts(ranks, hosts)})"


def join_first_few(items: Sequence[object], limit: int = 8) -> str:
    shown = ", ".join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"
