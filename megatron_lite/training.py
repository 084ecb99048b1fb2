"""The training loop, to be read from top to bottom. Its functions are Megatron's, in their order.

Two rules keep the logged rates true. Work and time are added to one immutable `LogWindow`, and are
reset together when `post_training_step_callbacks` returns a new one. And whatever is not training
(evaluation, saves) runs with the stopwatch paused.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import astuple, replace

import torch

from megatron_lite import divergence
from megatron_lite.clock import Clock
from megatron_lite.config import Config
from megatron_lite.data.batch import StepBatch, total_work
from megatron_lite.errors import DataError
from megatron_lite.hooks import TrainingHooks
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.optim.health import check_replicas
from megatron_lite.parallel.shared_errors import is_shared, mark_shared, sharing_errors
from megatron_lite.parallel.transfers import all_reduce_scalars
from megatron_lite.pipeline.executor import run_pipeline
from megatron_lite.reference import score_starting_weights
from megatron_lite.run import Run, WorkloadBuilder, start_run
from megatron_lite.schedules.batch_size import batch_size_at
from megatron_lite.schedules.learning_rate import rates_at
from megatron_lite.spec.flops import model_flops
from megatron_lite.spec.stages import rank_flops
from megatron_lite.state import (
    Evaluation,
    Progress,
    RunResult,
    Step,
    TokenCounts,
    is_due,
    scores_by_name,
)
from megatron_lite.telemetry.window import LogWindow


def pretrain(
    config: Config,
    build_workload: WorkloadBuilder,
    hooks: Sequence[TrainingHooks] = (),
    clock: Clock = time.perf_counter,
    notes: Sequence[str] = (),
    listing: str = "",
) -> RunResult:
    """Train on a recipe's batches, from a checkpoint where there is one, and score the result."""
    with start_run(config, build_workload, hooks, clock, notes, listing) as run:
        progress, stop_reason = run.start, score_starting_weights(run)
        trains = not (config.training.skip_train or stop_reason)
        scores: Sequence[Evaluation] = ()
        with run.running_hooks(progress.iteration):
            run.hooks.on_train_start(progress.iteration)
        if trains:
            if progress.validation_due or (config.evaluation.at_start and progress.iteration == 0):
                first = evaluate(run, progress, "valid")
                progress = replace(progress, validation_due=False).after_validation(first)
                run.checkpoints.add_validation(progress, first)
            run.log.print_datetime("before the start of training step")
        run.stopwatch.lap("startup", synchronize=True)
        if trains:
            progress, scores, stop_reason = train(run, progress)

        run.finish_saving(progress.iteration)
        if stop_reason:
            run.log.print_datetime(f"exiting program {stop_reason}")
        else:
            run.log.print_datetime("after training is done")
            if scores:  # of these very weights, so there is no need to compute them again
                run.log.log_evaluations(
                    scores, progress.consumed_samples, final=True, repeated=True
                )
            else:
                evaluate(run, progress, "valid", final=True)
            evaluate(run, progress, "test", final=True)

        status = "stopped" if stop_reason else "finished"
        with run.paused("checkpoint", progress.iteration), run.running_hooks(progress.iteration):
            run.hooks.on_train_end(progress.iteration, status)
        run.log.log_summary(status, run.stopwatch)
        run.supervisor.write_exit_status(status)
    saved, last_scores = run.checkpoints.latest, scores_by_name(run.last_scores)
    return RunResult(status, progress.iteration, last_scores, saved.path if saved else None)


def train(run: Run, progress: Progress) -> tuple[Progress, Sequence[Evaluation], str | None]:
    """Step until the end or an agreed stop. Also returns the last step's scores, and any stop."""
    window = LogWindow()
    scores: Sequence[Evaluation] = ()
    while progress.iteration < run.last_iteration and not run.should_stop_early(progress):
        run.supervisor.set_phase("training", progress.iteration + 1)
        run.telemetry.profiler.before_step(progress.iteration)
        with run.parallel.recorder.span("batch-generator"):
            batch = next(run.batches)
        step = train_step(run, progress, batch)
        progress = progress.after(step)

        # The device runs behind the host. Whoever is about to see a time must see finished work.
        report = run.is_log_event(step)
        seconds = run.stopwatch.lap(synchronize=report or bool(run.hooks))
        if run.requests.is_active:  # hooks that can log or stop come before the step's line
            step = run.after_step_hooks(step, seconds)
            report = run.is_log_event(step)
        window = window.add(step, seconds)
        training_log(run, step, window, report)
        if not run.requests.is_active:
            run.after_step_hooks(step, seconds)

        scores = validate(run, progress, step, batch) if run.is_validation_due(step) else ()
        progress, step = progress.after_validation(scores), run.with_requests(step)
        if run.should_stop_early(progress):
            run.log.print_rank_0(
                f"stopping early: no better validation loss in {progress.evaluations_since_best} "
                "evaluations"
            )
        if not report and (step.stop_reason or run.should_stop_early(progress)):
            report = True
            run.log.log_window(step, window, None)

        window = post_training_step_callbacks(run, step, window, report)
        if checkpoint_and_decide_exit(run, progress, step, batch, scores):
            return progress, scores, step.stop_reason
    return progress, scores, None


def train_step(run: Run, progress: Progress, batch: StepBatch) -> Step:
    """One update. One all-reduce sums the loss, norm and stop requests: the only device read."""
    config, parallel, store, optimizer = run.config, run.parallel, run.store, run.optimizer
    assert optimizer is not None
    iteration, objective = progress.iteration + 1, run.workload.objective
    microbatches = () if iteration in config.training.iterations_to_skip else batch.microbatches
    own_work = total_work(microbatches, config.model.window_size)

    scale = optimizer.loss_scale.value / max(batch.expected_targets, 1)
    forward_step = ForwardStep(run.model, microbatches, objective, iteration, scale)
    with parallel.recorder.span("forward-backward"):
        store.begin_step(len(microbatches))
        run_pipeline(forward_step, parallel.pp, config.layout)
        store.finish_grad_sync()

    with parallel.recorder.span("optimizer"):
        own_loss, count_zeros = forward_step.loss, config.logging.log_num_zeros_in_grad
        own_zeros = optimizer.count_zero_grads() if count_zeros else torch.zeros_like(own_loss)
        (loss_sum, squared_norm, zeros, *sums), counts, votes = all_reduce_scalars(
            parallel.world,
            [own_loss, optimizer.squared_grad_norm(), own_zeros, *forward_step.sums()],
            astuple(own_work if run.counts_tokens else TokenCounts()),
            run.supervisor.stop_requests(),
        )
        work = TokenCounts(*map(round, counts))
        metrics, routing = forward_step.report(sums, work)
        normalizer = max(objective.normalizer(work), 1)
        grad_factor = 1 / (scale * normalizer)
        grad_norm = math.sqrt(squared_norm) * grad_factor

        finite = math.isfinite(grad_norm) and math.isfinite(loss_sum)
        if work.loss_tokens:
            optimizer.update_loss_scale(finite)
        checked = config.training.check_for_nan_in_loss_and_grad
        if checked and not finite and not optimizer.loss_scale.can_recover:
            raise divergence.non_finite_step_error(run, progress, own_loss.item())
        loss, usable = loss_sum / normalizer, finite and work.loss_tokens > 0
        is_spike = usable and divergence.is_grad_spike(run, progress, grad_norm, loss)
        if updated := usable and not is_spike:
            optimizer.step(rates_at(config, progress.schedule_samples), grad_factor, grad_norm)
            run.model.after_update(routing)

    ends = iteration == run.last_iteration
    schedule_samples = config.schedule.samples_per_iteration or batch.global_batch_size
    return Step(
        iteration=iteration,
        consumed_samples=progress.consumed_samples + batch.global_batch_size,
        work=work,
        flops=model_flops(run.model.spec, work),
        own_flops=rank_flops(config, parallel.pp.rank, own_work, routing),
        loss=loss if work.loss_tokens else None,
        metrics=metrics,
        routing=routing,
        own_tokens=own_work.tokens,
        grad_norm=(grad_norm if config.optimizer.clip_grad else 0.0) if updated else None,
        lr=rates_at(config, progress.schedule_samples + updated * schedule_samples).lr,
        loss_scale=optimizer.loss_scale.value,
        updated=updated,
        num_zeros=round(zeros) if count_zeros and updated else None,
        epoch=batch.epoch,
        stop_reason=None if ends else run.supervisor.stop_reason(votes, iteration),
        out_of_time=any(votes),
        unclipped_norm=grad_norm,
        is_spike=is_spike,
        schedule_samples=schedule_samples,
    )


def training_log(run: Run, step: Step, window: LogWindow, report: bool) -> None:
    """Write the step's scalars and, at a log event, the window's line, record and timers."""
    params_norm = None
    is_logged = report or run.log.is_scalar_step(step.iteration)
    if run.config.logging.log_params_norm and is_logged and run.optimizer:
        params_norm = run.optimizer.params_norm()
    run.log.log_step(step, params_norm)
    if report:
        run.log.log_window(step, window, params_norm)
        run.telemetry.timers.report(step.iteration, window)
        run.log.print_progress(run.telemetry.time_left.line(step, window))


def validate(run: Run, progress: Progress, step: Step, batch: StepBatch) -> list[Evaluation]:
    """The evaluation after a step, which never costs a checkpoint that is due."""

    def save_unscored(may_prune: bool) -> None:
        save_checkpoint(run, replace(progress, validation_due=True), step, batch, (), may_prune)
        run.finish_saving(step.iteration)

    if step.stop_reason or step.out_of_time:  # the job may be killed before the evaluation ends
        save_unscored(may_prune=True)
    try:
        return evaluate(run, progress, "valid")
    except Exception as error:
        if is_shared(error):  # no rank is left in a collective, so together they can still save
            if is_save_due(run, progress, step, batch):
                save_unscored(may_prune=isinstance(error, DataError))
            run.finish_saving(step.iteration)
        raise


def evaluate(run: Run, progress: Progress, split: str, final: bool = False) -> list[Evaluation]:
    """Score each set of a split, every sample once. The last result covers all of the sets."""
    if split == "valid":
        run.generate_for_prompts(progress.iteration)
    sets = run.workload.valid if split == "valid" else run.workload.test
    if not sets or not run.config.evaluation.enabled:
        return []
    parallel, objective = run.parallel, run.workload.objective
    results, normalizers = [], []
    with run.paused("eval", progress.iteration), run.manual_gc.around_evaluation():
        with sharing_errors(), run.running_hooks(progress.iteration):
            run.hooks.on_evaluation_start(progress.iteration)
        for name, rounds in sets.items():
            started = run.stopwatch.elapsed
            names = objective.metric_names
            own_sums = torch.zeros(1 + len(names), dtype=torch.float64, device=parallel.device)
            own_work = TokenCounts()
            for microbatches in run.in_lockstep(rounds()):
                run.supervisor.set_phase("eval", progress.iteration)
                forward_step = ForwardStep(run.model, microbatches, objective)
                run_pipeline(forward_step, parallel.pp, run.config.layout)
                own_sums += torch.stack([forward_step.loss, *forward_step.sums()])
                if run.counts_tokens:
                    own_work = sum((microbatch.work for microbatch in microbatches), own_work)
            # Replicas may finish far apart, and a collective would time out on the first.
            with run.untimed_barrier():
                run.synchronize()
            sums, counts = all_reduce_scalars(parallel.world, [own_sums], astuple(own_work))
            work = TokenCounts(*map(round, counts))
            if not work.loss_tokens:
                message = (
                    f"the {split} set {name!r} has no target tokens in its {work.samples} samples; "
                    "give it more data, or turn evaluation off with --eval-iters 0."
                )
                raise mark_shared(DataError(message))
            normalizers.append(objective.normalizer(work))
            loss, *means = (total / normalizers[-1] for total in sums)
            counted = (work.samples, work.loss_tokens, run.stopwatch.elapsed - started)
            metrics = dict(zip(names, means, strict=True))
            results.append(Evaluation(progress.iteration, split, name, loss, *counted, metrics))

        if len(results) > 1:
            results.append(Evaluation.of_all(results, normalizers))
        run.log.log_evaluations(results, progress.consumed_samples, final=final, repeated=False)
        if split == "valid" and not final:
            run.warn_of_other_validation_data(progress, results[-1])
        run.telemetry.timers.report_once("evaluate", results[-1].seconds)
        run.last_scores[split] = results
        with sharing_errors(), run.running_hooks(progress.iteration):
            run.hooks.on_evaluation_end(progress.iteration, [result.record for result in results])
        divergence.check_scores(run, progress, results)
    return results


def post_training_step_callbacks(
    run: Run, step: Step, window: LogWindow, report: bool
) -> LogWindow:
    """Periodic duties. Returns the window to go on with: an empty one after a log event."""
    training = run.config.training
    if is_due(step.iteration, training.train_sync_interval):
        run.synchronize()
    if report:
        run.telemetry.stragglers.report(step.iteration, window)
        window = LogWindow()
    if is_due(step.iteration, training.check_weight_hash_across_dp_replicas_interval):
        check_replicas(run.store, run.parallel, step.iteration)
        run.log.print_rank_0(
            f"weight hashes match across replicas after iteration {step.iteration}"
        )
    run.telemetry.profiler.after_step(step.iteration)
    run.manual_gc.after_step(step.iteration)
    return window


def checkpoint_and_decide_exit(
    run: Run, progress: Progress, step: Step, batch: StepBatch, scores: Sequence[Evaluation]
) -> bool:
    """Save if a checkpoint is due, and say whether the run is to stop here. All ranks agree."""
    is_best = bool(scores) and progress.evaluations_since_best == 0
    if is_save_due(run, progress, step, batch, is_best):
        save_checkpoint(run, progress, step, batch, scores)
    elif published := run.checkpoints.poll():
        with run.paused("checkpoint", step.iteration):
            run.run_checkpoint_hooks(published)
    return step.stop_reason is not None


def is_save_due(
    run: Run, progress: Progress, step: Step, batch: StepBatch, is_best: bool = False
) -> bool:
    settings = run.config.checkpoint
    return settings.save is not None and (
        step.stop_reason is not None
        or step.save_requested
        or step.iteration == run.last_iteration
        or run.should_stop_early(progress)
        or is_due(step.iteration, settings.save_interval)
        or batch_size_at(run.config.training, step.consumed_samples) != batch.global_batch_size
        or (settings.keep_best_checkpoint and is_best)
    )


def save_checkpoint(
    run: Run,
    progress: Progress,
    step: Step,
    batch: StepBatch,
    scores: Sequence[Evaluation],
    may_prune: bool = True,
) -> None:
    """Save, unless the weights are ruined. The last checkpoint with sound weights always stays."""
    if not run.config.checkpoint.save:
        return
    with run.paused("checkpoint", step.iteration):
        if run.checkpoints.has_saved(step.iteration):  # before its evaluation
            run.checkpoints.add_validation(progress, scores)
            return
        started = run.stopwatch.elapsed
        is_sound = divergence.check_weights(run, progress, step, batch)
        loss, verdict = scores[-1].loss if scores else None, is_sound and (may_prune or None)
        run.run_checkpoint_hooks(run.checkpoints.save(progress, batch.data_state, loss, verdict))
        run.telemetry.timers.report_once("save-checkpoint", run.stopwatch.elapsed - started)
