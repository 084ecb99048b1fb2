"""The reference pass: scores a run's pairs under its starting weights, so no second model is held.

It covers the pairs that the run's steps will reach, in their own microbatches, and the evaluation
sets. Checkpoints carry the scores. If a resumed run has pairs with none, it loads the starting
weights again for as long as it takes to score them. All ranks call these functions together.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, islice, product

import torch
from tqdm import tqdm

from megatron_lite.checkpoint.reference_scores import (
    ScoreJournal,
    StoredReference,
    weights_fingerprint,
)
from megatron_lite.config import ModelSource
from megatron_lite.data.batch import MicroBatch
from megatron_lite.data.objective import PairObjective
from megatron_lite.data.pairs import ReferenceScores, ScoredPair, pair_keys
from megatron_lite.data.workload import Reference
from megatron_lite.errors import ConfigError, Error, StorageError
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.model.init import initialize_model
from megatron_lite.parallel.transfers import all_reduce_scalars
from megatron_lite.pipeline.executor import run_pipeline
from megatron_lite.run import Run

JOURNAL_SECONDS = 60  # the most scoring that a kill loses
_PHASE = "reference pass"
_ROUNDINGS = (torch.bfloat16, torch.float16)


def score_starting_weights(run: Run) -> str | None:
    """Fill the recipe's reference scores, if it has any. Returns the reason for an early stop."""
    if (reference := run.workload.reference) is None:
        return None
    scores, checkpoints, restored = reference.scores, run.checkpoints, run.checkpoints.restored
    if stored := restored.reference if restored else None:
        scores.add_bytes(stored.content)
    missing = _missing_keys(run, reference)
    if stored and not missing:
        run.log.print_info(f"the checkpoint has the reference scores, of {len(scores):,} pairs")
        checkpoints.reference = stored
        return None

    if stored:
        weights = _load_starting_weights(run, stored, len(missing))
        fingerprint = stored.entry.fingerprint
    else:
        weights, fingerprint = _starting_weights(run), _fingerprint(run, run.model.dtype)
    journal = ScoreJournal(run.config, fingerprint)
    with run.untimed_barrier():
        earlier = journal.read() if run.parallel.rank == 0 else None
    known = len(scores)
    if earlier := run.parallel.host.broadcast_object(earlier):
        scores.add_bytes(earlier)
    if len(scores) > known:
        run.log.print_info(f"an earlier start has scored {len(scores) - known:,} pairs")
    name = weights.location if weights else "the initial weights"
    run.log.print_info(f"the reference model is {name}")
    stop_reason = _score_missing(run, reference, sum(key not in scores for key in missing), journal)
    if stored:
        run.supervisor.set_phase("start-up", run.start.iteration)
        checkpoints.reload_weights()
        run.store.publish()
    seed = run.config.training.seed
    checkpoints.reference = StoredReference.of(weights, fingerprint, scores.to_bytes(), seed)
    return stop_reason


def _rounds(run: Run, reference: Reference) -> Iterator[list[MicroBatch]]:
    """All that the rest of the run will score. Each round counts as progress, and so as no hang."""
    workload, start, restored = run.workload, run.start, run.checkpoints.restored
    passes: list[Iterator[Sequence[MicroBatch]]] = []
    if not run.config.training.skip_train:
        steps = reference.training_rounds(
            start.consumed_samples, restored.data_state if restored else None
        )
        passes.append(islice(steps, max(run.last_iteration - start.iteration, 0)))
    sets = (
        (*workload.valid.values(), *workload.test.values()) if run.config.evaluation.enabled else ()
    )
    for rounds in chain(passes, (each() for each in sets)):
        for microbatches in run.in_lockstep(rounds):
            run.supervisor.set_phase(_PHASE, start.iteration)
            yield microbatches


def _missing_keys(run: Run, reference: Reference) -> set[int]:
    batches = chain.from_iterable(_rounds(run, reference))
    own = {key for batch in batches for key in reference.scores.missing(batch)}
    return set[int]().union(*run.parallel.host.all_gather_object(own if run.counts_tokens else ()))


def _score_missing(run: Run, reference: Reference, count: int, journal: ScoreJournal) -> str | None:
    parallel, scores, stopwatch = run.parallel, reference.scores, run.stopwatch
    known, started, stop_reason = len(scores), stopwatch.elapsed, None
    journal_due = started + JOURNAL_SECONDS
    hidden = None if parallel.rank == 0 else True  # None: unless stderr is a terminal
    bar = tqdm(desc="reference scores", total=count, unit="pair", leave=False, disable=hidden)

    def write_journal() -> None:
        with run.untimed_barrier():
            if parallel.rank == 0 and len(scores) > known:
                journal.write(scores.to_bytes())

    with closing(bar), parallel.recorder.suspended():
        for microbatches in _rounds(run, reference) if count else ():
            is_missing = [bool(scores.missing(batch)) for batch in microbatches]
            _, (anywhere, is_due), votes = all_reduce_scalars(
                parallel.world,
                [torch.zeros((), device=parallel.device)],
                [any(is_missing), parallel.rank == 0 and stopwatch.elapsed > journal_due],
                run.supervisor.stop_requests(),
            )
            if any(votes):
                stop_reason = run.supervisor.stop_reason(votes, run.start.iteration)
                break
            if is_due:
                write_journal()
                journal_due = stopwatch.elapsed + JOURNAL_SECONDS
                if bar.disable:
                    run.log.print_info(f"reference scores: {len(scores) - known:,} of {count:,}")
            if anywhere:
                filler = MicroBatch.pack([], run.config.token_multiple)
                wanted = zip(microbatches, is_missing, strict=True)
                before = len(scores)
                _score_round(run, [batch if new else filler for batch, new in wanted], scores)
                bar.update(len(scores) - before)
    write_journal()
    run.log.print_info(
        f"scored {len(scores) - known:,} of {count:,} pairs under the reference model in "
        f"{stopwatch.elapsed - started:.1f} s"
    )
    return stop_reason


def _score_round(run: Run, microbatches: Sequence[MicroBatch], scores: ReferenceScores) -> None:
    """Add these pairs, and those of the other replicas, to every rank's table."""
    parallel, forward_step = run.parallel, ForwardStep(run.model, microbatches, PairObjective())
    run_pipeline(forward_step, parallel.pp, run.config.layout)
    own: list[ScoredPair] = []
    for index, scores_P2 in forward_step.pair_scores.items():
        own += zip(pair_keys(microbatches[index]), map(tuple, scores_P2.tolist()), strict=True)
    scores.add(chain.from_iterable(parallel.host.all_gather_object(own)))


def _fingerprint(run: Run, dtype: torch.dtype) -> str:
    return weights_fingerprint(run.store.sharded_weights(unique=True), dtype, run.parallel)


def _starting_weights(run: Run) -> ModelSource | None:
    """Where the weights that the run now holds came from. None if they are random."""
    if (restored := run.checkpoints.restored) is None:
        return None
    found = run.config.pretrained_source
    return found if found and found.location == restored.source else ModelSource(restored.source)


def _places_to_look(run: Run, stored: StoredReference) -> list[ModelSource | None]:
    """What the flags name, the recorded place, and LoRA's base. None stands for random weights."""
    flags, restored, recorded = run.config.checkpoint, run.checkpoints.restored, stored.weights
    given = filter(None, [flags.pretrained_checkpoint, flags.load if flags.finetune else None])
    named = (recorded if recorded and recorded.location == at else ModelSource(at) for at in given)
    places = [*named, recorded, *([restored.base.source] if restored and restored.base else [])]
    # Ranks may have their own paths, but must make the same attempts: rank 0 drops the repeats.
    firsts = sorted({places.index(place) for place in places})
    return [places[index] for index in run.parallel.host.broadcast_object(firsts)]


def _load_starting_weights(run: Run, stored: StoredReference, missing: int) -> ModelSource | None:
    """Load them from where they were, or from where the flags now say. Returns that place."""
    problems, has_lora = [], run.config.lora is not None
    run.supervisor.set_phase("start-up", run.start.iteration)
    # A run with LoRA may have trained on with an adapter there, or merged it and begun a new one.
    for place, continues_adapter in product(_places_to_look(run, stored), {has_lora, False}):
        try:
            source = place and run.checkpoints.load_weights(place, continues_adapter, stored.seed)
        except StorageError:
            raise
        except Error as error:
            problems.append(str(error).rstrip("."))
            continue
        if source is None:
            initialize_model(run.store.sharded_weights(), run.config, stored.seed)
        run.store.publish()
        # The run may have begun in another precision, of which only fp16 changes the fingerprint.
        if any(_fingerprint(run, dtype) == stored.entry.fingerprint for dtype in _ROUNDINGS):
            return source
        # The fingerprint covers all ranks' shards, so any rank's copy may be the changed one.
        names = run.parallel.host.all_gather_object(source.location if source else "the seed")
        problems.append(f"{' or '.join(dict.fromkeys(names))} now gives other weights")
    raise ConfigError(
        f"{missing:,} pairs have no reference scores in the checkpoint, since the data or the "
        f"run's length has changed, and the weights that the run started from are needed to score "
        f"them: {'; '.join(dict.fromkeys(problems))}. Name those weights with "
        "--pretrained-checkpoint, or take the change back, or make this checkpoint the reference "
        "of a new run with --finetune."
    )
