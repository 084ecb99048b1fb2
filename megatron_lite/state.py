"""How far a run has come, and what one step of it did."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

RECENT_GRAD_NORMS = 50  # how many updates --skip-grad-spikes takes its median over

# The keys of the records, and the names in Megatron's lines and in TensorBoard.
_OWN_METRICS = re.compile(
    "event|iteration|loss|grad_norm|lr|consumed_samples|steps|tokens|loss_tokens|flops|seconds|"
    "tokens_per_s|tflops_per_gpu|mfu|skipped_steps|nan_steps|world_size|vocab_row_flops|epoch|"
    "split|dataset|samples|cross_entropy|reward_margin|reward_accuracy|z_loss|max_expert_load|"
    r"dropped_token_fraction|\w*load_balancing_loss|mtp_\d+_\w+|"
    "learning-rate|batch-size|loss-scale|grad-norm|num-zeros|params-norm|tokens-per-second|"
    "world-size|iteration-time|throughput"
)


@dataclass(frozen=True)
class TokenCounts:
    """The size of a batch, without padding: all that its FLOPs depend on."""

    samples: int = 0
    tokens: int = 0
    loss_tokens: int = 0
    squared_lengths: int = 0  # summed over the segments that attention stays within
    outside_window: int = 0  # the part of that sum which the model's sliding window hides

    @classmethod
    def of(cls, lengths: Sequence[int], window: int | None = None) -> TokenCounts:
        """Samples of one segment each, in which every token has a target."""
        squares = sum(n * n for n in lengths)
        hidden = 0 if window is None else sum(max(n - window - 1, 0) ** 2 for n in lengths)
        return cls(len(lengths), sum(lengths), sum(lengths), squares, hidden)

    def __add__(self, other: TokenCounts) -> TokenCounts:
        return TokenCounts(
            self.samples + other.samples,
            self.tokens + other.tokens,
            self.loss_tokens + other.loss_tokens,
            self.squared_lengths + other.squared_lengths,
            self.outside_window + other.outside_window,
        )


@dataclass(frozen=True)
class Routing:
    """Where the routers of a sparse model sent one global batch, and their auxiliary losses."""

    layers: tuple[int, ...]  # the numbers of the sparse layers
    expert_tokens: Sequence[Sequence[int]]  # for each of those and each expert, after dropping
    assignments: int  # tokens x top-k: what each layer's counts sum to if none is dropped
    losses: Mapping[str, Sequence[float]]  # by logged key, for each layer, without the coefficient
    own_extra_flops: float  # what this rank's experts computed beyond an even share; may be < 0

    @property
    def max_loads(self) -> list[float]:
        """For each layer, its busiest expert's tokens over the mean."""
        return [max(counts) * len(counts) / max(sum(counts), 1) for counts in self.expert_tokens]

    @property
    def metrics(self) -> dict[str, float]:
        """Losses are means over the layers, as in Megatron. The load is the worst layer's."""
        kept, total = sum(map(sum, self.expert_tokens)), self.assignments * len(self.layers)
        return {
            **{key: sum(values) / len(values) for key, values in self.losses.items()},
            "max_expert_load": max(self.max_loads),
            "dropped_token_fraction": (total - kept) / max(total, 1),
        }


@dataclass(frozen=True)
class Step:
    """One finished iteration. Every rank has the same values, except for those named `own`."""

    iteration: int
    consumed_samples: int  # this step's included
    work: TokenCounts  # of the whole global batch
    flops: float  # of the whole job
    own_flops: float  # of this rank
    loss: float | None  # None where the batch had no targets
    grad_norm: float | None  # before clipping; None where no update was made
    lr: float  # the rate that the next step will use, as in Megatron's log
    loss_scale: float
    updated: bool  # False after an overflow, and for a batch that was passed over
    metrics: Mapping[str, float] = field(default_factory=dict)  # the objective's and the routers'
    routing: Routing | None = None
    own_tokens: int = 0  # of this rank's data-parallel replica
    num_zeros: int | None = None
    epoch: float | None = None
    stop_reason: str | None = None  # agreed by all ranks; completes "exiting program ..."
    out_of_time: bool = False  # a rank has had a stop signal, or has reached the time limit
    unclipped_norm: float = 0.0  # `grad_norm`, which is logged as 0 when clipping is off
    is_spike: bool = False  # no update was made, because of --skip-grad-spikes
    schedule_samples: int | None = None  # what an update adds to that clock; None: its samples
    hook_metrics: Mapping[str, float] = field(default_factory=dict)
    save_requested: bool = False  # by a hook


@dataclass(frozen=True)
class Progress:
    """The counters that a checkpoint carries."""

    iteration: int = 0
    consumed_samples: int = 0
    schedule_samples: int = 0  # the learning rate's clock: it stands still when no update is made
    lifetime_flops: float = 0.0  # never reset, and never part of a rate
    best_validation_loss: float | None = None
    evaluations_since_best: int = 0
    validation_tokens: int = 0  # the targets of the last score: another count means other data
    validation_due: bool = False  # saved before this iteration's validation, which a resume runs
    recent_grad_norms: tuple[float, ...] = ()  # of the latest updates
    spikes: tuple[int, ...] = ()  # the iterations skipped as spikes since the last update

    def after(self, step: Step) -> Progress:
        samples = step.schedule_samples or step.consumed_samples - self.consumed_samples
        norms, spikes = self.recent_grad_norms, self.spikes + (step.iteration,) * step.is_spike
        if step.updated:
            norms, spikes = (*norms, step.unclipped_norm)[-RECENT_GRAD_NORMS:], ()
        return replace(
            self,
            iteration=step.iteration,
            consumed_samples=step.consumed_samples,
            schedule_samples=self.schedule_samples + (samples if step.updated else 0),
            lifetime_flops=self.lifetime_flops + step.flops,
            recent_grad_norms=norms,
            spikes=spikes,
        )

    def after_validation(self, scores: Sequence[Evaluation]) -> Progress:
        """Judge by the last score, which covers all sets. No scores change nothing."""
        if not scores:
            return self
        loss, tokens = scores[-1].loss, scores[-1].loss_tokens
        if tokens != self.validation_tokens:  # other data, so the best loss so far means nothing
            anew = replace(self, best_validation_loss=None, evaluations_since_best=0)
            return replace(anew, validation_tokens=tokens).after_validation(scores)
        if loss < (math.inf if self.best_validation_loss is None else self.best_validation_loss):
            return replace(self, best_validation_loss=loss, evaluations_since_best=0)
        return replace(self, evaluations_since_best=self.evaluations_since_best + 1)


@dataclass(frozen=True)
class Evaluation:
    """The score of one named set, or of `all` of them."""

    iteration: int
    split: str  # "valid" or "test"
    dataset: str
    loss: float
    samples: int
    loss_tokens: int
    seconds: float
    metrics: Mapping[str, float] = field(default_factory=dict)  # the objective's

    @property
    def record(self) -> dict[str, Any]:
        """The keys of an `eval` record, which hooks get too."""
        return {k: value for k, value in asdict(self).items() if k != "metrics"} | {**self.metrics}

    @classmethod
    def of_all(cls, sets: Sequence[Evaluation], normalizers: Sequence[int]) -> Evaluation:
        """Several sets as one. `normalizers` are what each set's summed loss was divided by."""

        def mean(values: Iterable[float]) -> float:
            return sum(v * n for v, n in zip(values, normalizers, strict=True)) / sum(normalizers)

        return replace(
            sets[0],
            dataset="all",
            loss=mean(one.loss for one in sets),
            metrics={name: mean(one.metrics[name] for one in sets) for name in sets[0].metrics},
            samples=sum(one.samples for one in sets),
            loss_tokens=sum(one.loss_tokens for one in sets),
            seconds=sum(one.seconds for one in sets),
        )


@dataclass(frozen=True)
class RunResult:
    """What `pretrain` and `finetune` return, on every rank."""

    status: str  # "finished", or "stopped" by a signal, a limit or a hook
    iteration: int  # the last one
    # The latest `eval` record of "valid" and of "test", and of each named set, as "valid/NAME".
    scores: Mapping[str, Mapping[str, Any]]
    checkpoint: str | None  # the folder of the last one that the run saved, or else resumed


def scores_by_name(results: Mapping[str, Sequence[Evaluation]]) -> dict[str, dict[str, Any]]:
    """`RunResult.scores`, from the results of each split."""
    scores = {split: sets[-1].record for split, sets in results.items()}
    named = (e for sets in results.values() for e in sets if e.dataset not in ("all", e.split))
    return scores | {f"{each.split}/{each.dataset}": each.record for each in named}


def check_metric_name(name: object) -> None:
    """A user's metric must not pass for one of ours, nor confuse a parser of the log's lines."""
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w./-]{0,63}", name)):
        raise ValueError(f"name a metric with up to 64 letters, digits and _./- and not {name!r}")
    if _OWN_METRICS.fullmatch(name):
        raise ValueError(f"the run logs a {name!r} of its own; choose another name")


def is_due(iteration: int, interval: int | None) -> bool:
    """An interval that is absent or 0 means never."""
    return interval is not None and interval > 0 and iteration % interval == 0
