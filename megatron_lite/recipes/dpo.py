"""Direct preference optimization: SFT's batches and sets, of pairs, with another objective."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from megatron_lite.config import Config, DpoConfig
from megatron_lite.data.batch import MicroBatch, StepBatch
from megatron_lite.data.dpo.encoding import PairEncoder
from megatron_lite.data.dpo.objective import DpoObjective
from megatron_lite.data.pairs import ReferenceScores
from megatron_lite.data.workload import Reference, Workload
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.recipes import sft


def build_workload(config: Config, parallel: ParallelContext) -> Workload:
    return with_objective(sft.build_workload(config, parallel, encoder_type=PairEncoder))


def with_objective(pairs: Workload) -> Workload:
    """Give batches of pairs the DPO loss, and a table for their reference scores."""
    config, scores = pairs.config, ReferenceScores()
    assert isinstance(config.recipe, DpoConfig)

    def batches(consumed: int, state: dict[str, Any] | None) -> Iterator[StepBatch]:
        found = pairs.batches(consumed, state)
        return (replace(batch, expected_targets=batch.global_batch_size) for batch in found)

    return replace(
        pairs,
        batches=batches,
        objective=DpoObjective(config.recipe, config.kernels.dtype, scores),
        reference=Reference(scores, partial(_until_all_are_seen, pairs)),
    )


def _until_all_are_seen(
    pairs: Workload, consumed: int, state: dict[str, Any] | None
) -> Iterator[Sequence[MicroBatch]]:
    """The coming steps' microbatches, up to the end of a whole epoch of every file."""
    ends = None
    for batch in pairs.batches(consumed, state):
        yield batch.microbatches
        files = [file for file in batch.data_state.get("sources", ()) if file["weight"]]
        if ends is None:  # a resumed run may start within an epoch, and then needs the next too
            places = ((file["cursor"], file["conversations"]) for file in files)
            ends = [(at // size + 2) * size if consumed else size for at, size in places]
        if files and all(file["cursor"] >= end for file, end in zip(files, ends, strict=True)):
            return
