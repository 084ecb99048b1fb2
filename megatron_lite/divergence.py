"""What the loop does about gradient spikes, and about a loss or gradient that is not finite.

The cause is found by experiment. If the same weights do well on other batches, the batch is bad,
and can be skipped. Otherwise the weights are ruined, and the run has to go back. All ranks call
these functions together, and all reach the same verdict.
"""

import math
import shlex
import statistics
from collections.abc import Iterator, Sequence
from itertools import islice

from megatron_lite.data.batch import StepBatch
from megatron_lite.errors import TrainingError
from megatron_lite.formats.folders import iteration_folder
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.optim.health import (
    EXTREME_WEIGHT,
    describe_extreme_weights,
    largest_weight,
    locate_non_finite,
)
from megatron_lite.parallel.shared_errors import mark_shared
from megatron_lite.parallel.transfers import all_reduce_scalars
from megatron_lite.pipeline.executor import run_pipeline
from megatron_lite.run import Run
from megatron_lite.state import Evaluation, Progress, Step

MIN_NORMS_FOR_A_MEDIAN = 5
MAX_SPIKES_IN_A_ROW = 10
_TRIAL_BATCHES = 3  # weights that fail on so many other batches are at fault
_WORST_SOUND_LOSS = 10  # as a multiple of the loss of a uniform guess
_LARGE_WEIGHT = 100  # no model that has learnt nothing has a weight above this


def is_grad_spike(run: Run, progress: Progress, grad_norm: float, loss: float) -> bool:
    """Whether --skip-grad-spikes skips the next update. Raises after too many in a row."""
    factor, norms = run.config.training.skip_grad_spikes, progress.recent_grad_norms
    if factor is None or len(norms) < MIN_NORMS_FOR_A_MEDIAN:
        return False
    median, iteration = statistics.median(norms), progress.iteration + 1
    if not 0 < factor * median < grad_norm:
        return False
    run.log.print_rank_0(
        f"WARNING: skipping the update of iteration {iteration}: its gradient norm of "
        f"{grad_norm:.4g} is {grad_norm / median:.3g} times the recent median, at a loss of "
        f"{loss:.4g}. Look at the batch with --show-batch {iteration}"
    )
    if len(spikes := (*progress.spikes, iteration)) < MAX_SPIKES_IN_A_ROW:
        return True
    run.finish_saving(progress.iteration)
    _, earlier = run.checkpoints.find_rollback(progress)
    raise TrainingError(
        f"--skip-grad-spikes {factor:g} has skipped {len(spikes)} updates in a row, at iterations "
        f"{spikes[0]} to {iteration}. If a stretch of the data is bad, cover it with "
        "--iterations-to-skip. If the data has changed for good, give a larger factor or leave "
        f"the flag out. If the run has diverged, {_go_back_advice(run, earlier)}"
    )


def check_weights(run: Run, progress: Progress, step: Step, batch: StepBatch) -> bool:
    """Before a save: raise if the weights are ruined, and return whether they are sound.

    The step's own loss says nothing of its update, so one microbatch is run forward again.
    """
    is_good_batch = step.loss is not None and math.isfinite(step.loss)
    loss = _trial_loss(run, [batch] if is_good_batch else _first_batches(run, step.iteration))
    if not math.isfinite(loss):
        fault = "the loss is not finite"
    elif _has_overflowed(run, loss, EXTREME_WEIGHT):
        fault = "the activations overflow and all tokens get the same probability"
    elif (hidden := _weight_that_a_trial_misses(run)) == math.inf:
        fault = "a weight is not finite"
    else:
        return hidden <= EXTREME_WEIGHT and _is_sound(run, loss)
    finding = f"after iteration {step.iteration}, {fault}, so nothing is saved"
    raise _bad_weights_error(run, progress, finding)


def check_scores(run: Run, progress: Progress, scores: Sequence[Evaluation]) -> None:
    """Raise if a validation or test loss is not finite."""
    if (score := next((s for s in scores if not math.isfinite(s.loss)), None)) is None:
        return
    kind = "validation" if score.split == "valid" else score.split
    where = "" if score.dataset == score.split else f" of the set {score.dataset!r}"
    finding = f"at iteration {score.iteration}, the {kind} loss{where} is not finite"
    if not _is_sound(run, _trial_loss(run, _first_batches(run))):
        raise _bad_weights_error(run, progress, finding)
    message = (
        f"{finding}.{describe_extreme_weights(run.store, run.parallel)} The same weights do well "
        f"on a training batch, so look at the {kind} data: give other data, or turn evaluation "
        "off with --eval-iters 0."
    )
    raise mark_shared(TrainingError(message))


def non_finite_step_error(run: Run, progress: Progress, own_loss: float) -> TrainingError:
    """Explain the step after `progress`, whose loss or gradient is not finite."""
    assert run.optimizer is not None
    iteration, scale = progress.iteration + 1, run.optimizer.loss_scale
    place, is_gradient = locate_non_finite(run.store, run.parallel, own_loss)
    finding = f"at iteration {iteration}, {place}"
    run.finish_saving(progress.iteration)
    if scale.dynamic:
        finding += (
            f". That makes {scale.overflows_at_minimum} overflows in a row at --min-loss-scale "
            f"{scale.value:g}"
        )
        if is_gradient:
            return TrainingError(f"{finding}. Resume with a lower minimum or --lr, or with --bf16.")
        return _bad_weights_error(run, progress, finding)

    blames_scale = is_gradient and scale.value > 1
    if blames_scale:
        finding += f". --loss-scale {scale.value:g} may be too large; lower it or leave it out"
    if bad := _bad_batches(run, iteration):
        # Of two mentions of a flag the last one counts, so the advice repeats the user's list.
        skips = sorted({*run.config.training.iterations_to_skip, *bad})
        return TrainingError(
            f"{finding}.{describe_extreme_weights(run.store, run.parallel)} The same weights do "
            f"well on another batch. Look at this one with --show-batch {iteration}, and pass "
            f"over it by adding `--iterations-to-skip {' '.join(map(str, skips))}`."
        )
    if blames_scale:
        return TrainingError(f"{finding}.")
    return _bad_weights_error(run, progress, finding)


def _bad_weights_error(run: Run, progress: Progress, finding: str) -> TrainingError:
    """Mark the checkpoints that hold these weights, and say where the run can go on from."""
    run.finish_saving(progress.iteration)
    checkpoints, config = run.checkpoints, run.config
    message = f"{finding}.{describe_extreme_weights(run.store, run.parallel)}"
    narrow = " --fp16 may be too narrow for them: try --bf16." * (config.kernels.dtype == "float16")
    if progress.schedule_samples == run.start.schedule_samples:  # no update has been made
        if (restored := checkpoints.restored) is None:
            return TrainingError(
                f"{message} The initial weights are at fault; lower --init-method-std.{narrow}"
            )
        if config.training.skip_train or restored.manifest is None:
            return TrainingError(
                f"{message} No update has been made, so the fault is in the weights loaded from "
                f"{restored.source}. Check that model and the flags that describe it, or give "
                f"another.{narrow}"
            )
    notes, iteration = checkpoints.find_rollback(progress, finding)
    message += f" The weights are at fault, and not the data.{narrow}"
    return TrainingError(
        " ".join([message, *notes, f"To recover, {_go_back_advice(run, iteration)}"])
    )


def _go_back_advice(run: Run, iteration: int | None) -> str:
    flags, latest = run.config.checkpoint, run.checkpoints.latest
    if latest is None or iteration is None:
        where = f", and a new folder in place of {latest.root}" if latest else ""
        return f"start again with a lower --lr{where}; there is no checkpoint to go back to."
    # A command that already has this --ckpt-step resumes the checkpoints that it has saved since.
    is_repeated = flags.ckpt_step == iteration < latest.iteration
    folder = iteration_folder(latest.root, iteration) if is_repeated else latest.root
    added = f"--load {shlex.quote(str(folder))} --ckpt-step {iteration}"
    added += " --override-opt-param-scheduler" + " --no-load-optim" * (not flags.save_optim)
    conflicts = {
        "--finetune": flags.finetune,
        "--use-checkpoint-opt-param-scheduler": flags.use_checkpoint_opt_param_scheduler,
    }
    dropped = "".join(f"leave out {flag}, " for flag, given in conflicts.items() if given)
    return f"go back to iteration {iteration}: {dropped}add `{added}`, and give a lower --lr."


def _bad_batches(run: Run, failed: int) -> list[int]:
    """The iterations from `failed` up to the next whose step is finite. Empty if none is found."""
    bad = [failed]
    for iteration, batch in _numbered(run, run.batches, failed + 1):
        if _step_is_finite(run, iteration, batch):
            return bad
        bad.append(iteration)
        if len(bad) > _TRIAL_BATCHES:
            return []
    earlier = enumerate(_first_batches(run, *bad), 1)  # the run ends too soon to tell by later ones
    return bad if any(_step_is_finite(run, *trial) for trial in earlier) else []


def _first_batches(run: Run, *excluded: int) -> list[StepBatch]:
    """Some of the run's first batches, read anew so that training's own stay where they are."""
    if run.config.training.skip_train:
        return []
    with run.untimed_barrier():
        batches = _numbered(run, run.workload.batches(0, None), 1)
        return list(islice((b for i, b in batches if i not in excluded), _TRIAL_BATCHES))


def _numbered(
    run: Run, batches: Iterator[StepBatch], first: int
) -> Iterator[tuple[int, StepBatch]]:
    """Batches with their iterations, to the end of the run, without --iterations-to-skip."""
    numbered = zip(range(first, run.last_iteration + 1), batches, strict=False)
    return (pair for pair in numbered if pair[0] not in run.config.training.iterations_to_skip)


def _trial_loss(run: Run, batches: Sequence[StepBatch]) -> float:
    """The first finite loss on one microbatch a replica of these batches, or else NaN.

    It is computed as in evaluation, which leaves training untouched. Whatever the recipe, it is
    the mean cross-entropy, whose ordinary range is known.
    """
    parallel = run.parallel
    for batch in batches:
        fullest = max(batch.microbatches, key=lambda microbatch: microbatch.work.loss_tokens)
        forward_step = ForwardStep(run.model, [fullest])
        run_pipeline(forward_step, parallel.pp, run.config.layout)
        own_count = fullest.work.loss_tokens * run.counts_tokens
        (loss_sum,), (count,) = all_reduce_scalars(parallel.world, [forward_step.loss], [own_count])
        if math.isfinite(loss_sum):
            return loss_sum / max(count, 1)
    return math.nan


def _weight_that_a_trial_misses(run: Run) -> float:
    """The largest weight if a trial's loss could hide it, by a cap or by leaving MTP out; or 0."""
    may_hide = run.model.spec.mtp or run.config.model.final_logit_softcapping
    return largest_weight(run.store, run.parallel)[0] if may_hide else 0.0


def _is_sound(run: Run, loss: float) -> bool:
    """Weights that have blown up often give a finite loss for some steps, but a huge one."""
    is_huge = not loss <= _WORST_SOUND_LOSS * math.log(run.config.model.vocab_size)
    return not (is_huge or _has_overflowed(run, loss, _LARGE_WEIGHT))


def _has_overflowed(run: Run, loss: float, weight_limit: float) -> bool:
    """RMSNorm gives zeros where its squares overflow, so that the loss is a uniform guess's."""
    sizes = (run.config.model.vocab_size, run.config.model.padded_vocab_size)
    is_uniform = any(math.isclose(loss, math.log(size), rel_tol=1e-5) for size in sizes)
    return is_uniform and largest_weight(run.store, run.parallel)[0] > weight_limit


def _step_is_finite(run: Run, iteration: int, batch: StepBatch) -> bool:
    """Run a step without its update. This changes FP8 scales, so the run must be about to end."""
    assert run.optimizer is not None
    scale = run.optimizer.loss_scale.value / max(batch.expected_targets, 1)
    objective = run.workload.objective
    forward_step = ForwardStep(run.model, batch.microbatches, objective, iteration, scale)
    run.store.begin_step(len(batch.microbatches))
    run_pipeline(forward_step, run.parallel.pp, run.config.layout)
    run.store.finish_grad_sync()
    own = [forward_step.loss, run.optimizer.squared_grad_norm()]
    return all(map(math.isfinite, all_reduce_scalars(run.parallel.world, own)[0]))
