"""Sets up everything that the training loop uses, and closes it in reverse order."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.distributed as dist

from megatron_lite.arguments.environment import read_launch
from megatron_lite.checkpoint.fp8_scales import Fp8Scales
from megatron_lite.checkpoint.manager import Checkpoints
from megatron_lite.checkpoint.run_tokenizer import settle_sources
from megatron_lite.checkpoint.writer import Saved
from megatron_lite.clock import Clock, Stopwatch
from megatron_lite.config import Config
from megatron_lite.data.batch import MicroBatch, StepBatch
from megatron_lite.data.prefetch import Prefetcher
from megatron_lite.data.workload import Workload
from megatron_lite.extensions import describe_extensions, load_extensions, with_user_loss
from megatron_lite.generation.eval_prompts import EvalPrompts
from megatron_lite.hooks import HookSet, TrainingHooks
from megatron_lite.kernels.choose import choose_kernels
from megatron_lite.model.blocks.host import blaming_backward
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.init import initialize_model
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.optim.user.optimizer import UserOptimizer
from megatron_lite.parallel.context import ParallelContext, init_distributed
from megatron_lite.parallel.launch import choose_device, overlap_warnings
from megatron_lite.parallel.lockstep import in_lockstep
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.parallel.rendezvous import rendezvous
from megatron_lite.parallel.shared_errors import sharing_errors
from megatron_lite.run_handle import HookRequests, RunHandle
from megatron_lite.spec.freeze import describe_frozen
from megatron_lite.spec.model import count_active_parameters, count_parameters
from megatron_lite.spec.stages import layers_per_stage
from megatron_lite.state import Evaluation, Progress, Step, is_due
from megatron_lite.supervision.agreement import check_same_inputs, check_same_platform
from megatron_lite.supervision.supervisor import Supervisor
from megatron_lite.telemetry.log import RunLog
from megatron_lite.telemetry.manual_gc import ManualGC
from megatron_lite.telemetry.profiler import Profiler
from megatron_lite.telemetry.recorder import SpanRecorder
from megatron_lite.telemetry.stragglers.detector import StragglerDetector
from megatron_lite.telemetry.time_left import TimeLeft
from megatron_lite.telemetry.timers import Timers

WorkloadBuilder = Callable[[Config, ParallelContext], Workload]


@dataclass(frozen=True)
class Telemetry:
    """What measures and reports a run."""

    log: RunLog
    timers: Timers
    time_left: TimeLeft
    stragglers: StragglerDetector
    profiler: Profiler


@dataclass(frozen=True, kw_only=True)
class Run:
    config: Config
    parallel: ParallelContext
    workload: Workload
    model: GPTModel
    store: ParamStore
    optimizer: Optimizer | None  # None under --skip-train
    start: Progress
    batches: Iterator[StepBatch]
    checkpoints: Checkpoints
    supervisor: Supervisor
    stopwatch: Stopwatch
    telemetry: Telemetry
    manual_gc: ManualGC
    hooks: HookSet
    requests: HookRequests
    eval_prompts: EvalPrompts
    last_scores: dict[str, Sequence[Evaluation]] = field(default_factory=dict)  # by split

    @property
    def log(self) -> RunLog:
        return self.telemetry.log

    @property
    def last_iteration(self) -> int:
        return self.config.training.train_iters or 0

    @property
    def counts_tokens(self) -> bool:
        """All ranks of a replica see the same batch. One of them reports it."""
        return self.parallel.tp.rank == self.parallel.cp.rank == self.parallel.pp.rank == 0

    def is_log_event(self, step: Step) -> bool:
        """Every log interval, and where the run ends, so that no step goes unreported."""
        ends = step.iteration == self.last_iteration or step.stop_reason is not None
        return ends or step.iteration % self.config.logging.log_interval == 0

    def is_validation_due(self, step: Step) -> bool:
        """At each interval, and before the last save if that could be kept as the best."""
        may_be_best = (
            self.config.checkpoint.keep_best_checkpoint and step.iteration == self.last_iteration
        )
        return may_be_best or is_due(step.iteration, self.config.evaluation.interval)

    def should_stop_early(self, progress: Progress) -> bool:
        patience = self.config.evaluation.early_stopping_patience
        return patience is not None and progress.evaluations_since_best >= patience

    def warn_of_other_validation_data(self, progress: Progress, score: Evaluation) -> None:
        """Warn that the validation data has changed, which resets the best loss."""
        best, before = progress.best_validation_loss, progress.validation_tokens
        if best is None or score.loss_tokens == before:
            return
        files = self.config.data.valid_data_path or self.config.data.data_path
        self.log.print_rank_0(
            f"WARNING: validation scored {score.loss_tokens:,} targets, and {before:,} the last "
            f"time, so its data ({', '.join(files.paths if files else self.workload.valid)}) or "
            f"its cap has changed. The best loss so far, {best:.6E}, no longer counts for "
            "--keep-best-checkpoint or early stopping"
        )

    def generate_for_prompts(self, iteration: int) -> None:
        """Log what these weights make of any --eval-prompts. Its time counts as evaluation's."""
        if self.eval_prompts.is_due(iteration):
            with self.paused("eval", iteration), self.manual_gc.around_evaluation():
                self.eval_prompts.generate(self.model, self.supervisor, iteration)

    def synchronize(self) -> None:
        _synchronize(self.parallel.device)

    @contextmanager
    def untimed_barrier(self) -> Iterator[None]:
        """Run a block with no time limit, then wait for all ranks."""
        with self.supervisor.unlimited(), self.parallel.barrier.sync_errors():
            yield

    @contextmanager
    def running_hooks(self, iteration: int) -> Iterator[None]:
        """For hooks outside a step. These have no time limit; their metrics are logged at once."""
        with self.supervisor.unlimited(), self.requests.outside_step():
            yield
        self.log.log_hook_metrics(iteration, self.requests.gather())

    def after_step_hooks(self, step: Step, seconds: float) -> Step:
        """Run `on_train_step_end`. Returns the step with what any rank's hooks added to it."""
        self.requests.before_hooks()
        self.hooks.on_train_step_end(step.iteration, step.loss, seconds)
        return self.with_requests(replace(step, hook_metrics=self.requests.gather()))

    def with_requests(self, step: Step) -> Step:
        return self.requests.applied_to(step, is_last=step.iteration == self.last_iteration)

    def run_checkpoint_hooks(self, checkpoints: Sequence[Saved]) -> None:
        for saved in checkpoints:
            with self.running_hooks(saved.iteration):
                self.hooks.on_checkpoint_saved(saved.iteration, saved.path)

    def finish_saving(self, iteration: int) -> None:
        """Wait until the background save, if there is one, is published."""
        with self.paused("checkpoint", iteration):
            self.run_checkpoint_hooks(self.checkpoints.finish())

    def in_lockstep(self, rounds: Iterator[Sequence[MicroBatch]]) -> Iterator[list[MicroBatch]]:
        """An evaluation's rounds. If one rank cannot read its own, all ranks raise together."""
        filler = MicroBatch.pack([], self.config.token_multiple)
        with sharing_errors():
            yield from in_lockstep(rounds, self.parallel.host, filler)

    @contextmanager
    def paused(self, phase: str, iteration: int) -> Iterator[None]:
        """Keep a block out of every measurement of training."""
        self.store.finish_param_sync()  # the end of the step before
        self.supervisor.set_phase(phase, iteration)
        with self.stopwatch.paused(phase), self.parallel.recorder.suspended():
            yield


@contextmanager
def start_run(
    config: Config,
    build_workload: WorkloadBuilder,
    hooks: Sequence[TrainingHooks],
    clock: Clock,
    notes: Sequence[str],
    listing: str = "",
) -> Iterator[Run]:
    launch = read_launch()
    device = choose_device(config, launch)
    stopwatch = Stopwatch(clock, partial(_synchronize, device))
    recorder = SpanRecorder(config, device, clock)
    with ExitStack() as stack:
        barrier = stack.enter_context(rendezvous(config.cluster, launch))
        supervisor = stack.enter_context(Supervisor(config, barrier, clock))
        check_same_platform(device, barrier)
        notes = [*notes, *overlap_warnings(config.layout, device, os.environ)]
        with barrier.sync_errors():  # a module may be missing on only one node
            given = load_extensions(config, notes.append)
        config = settle_sources(given, barrier, launch.rank, notes.append)
        check_same_inputs(given, config, barrier)

        groups = init_distributed(config, launch, device, recorder, barrier)
        parallel = supervisor.connect(device, partial(stack.enter_context, groups))
        log = stack.enter_context(closing(RunLog(config, parallel)))
        for note in notes:
            log.print_rank_0(note)
        hook_set = HookSet(config, hooks, parallel, log.print_rank_0)

        workload = with_user_loss(build_workload(config, parallel))
        config = supervisor.config = _with_new_tokens(workload, config.model.vocab_size)
        eval_prompts = EvalPrompts(config, workload.tokenizer, parallel, log)
        kernels = choose_kernels(
            config, device, parallel.stage.process_group, parallel.host.all_gather_object
        )
        model = GPTModel(config, parallel, kernels)
        stack.enter_context(blaming_backward(model))
        for note in (*_describe(model), *describe_extensions(config), *workload.notes):
            log.print_info(note)

        store = ParamStore(model.blocks, config.layout, parallel, config.optimizer.main_grads_dtype)
        model.pre_forward_hook = store.pre_forward_hook
        trains = not config.training.skip_train
        optimizer: Optimizer | None = None
        if trains and config.extensions.optimizer:
            optimizer = UserOptimizer(store, config, parallel, log.print_rank_0)
        elif trains:
            optimizer = Optimizer(store, config, parallel, kernels.adam)
        checkpoints = Checkpoints(
            config,
            parallel,
            workload.tokenizer,
            store,
            optimizer,
            log.print_rank_0,
            Fp8Scales.of(model),
        )
        stack.callback(checkpoints.close)
        if restored := checkpoints.restore():
            config, start, data_state = restored.config, restored.progress, restored.data_state
        else:
            initialize_model(store.sharded_weights(), config, config.training.seed)
            start, data_state = Progress(), None
        store.publish()
        if optimizer:
            optimizer.start()
        eval_prompts.find_stops(restored.huggingface if restored else None)
        supervisor.begin_run(checkpoints.pending_write)

        batches: Iterator[StepBatch] = iter(())
        with parallel.barrier.sync_errors():
            if trains:
                source = workload.batches(start.consumed_samples, data_state)
                batches = stack.enter_context(closing(Prefetcher(source)))
            log.open(start, config)
            stragglers = stack.enter_context(
                closing(StragglerDetector(config, parallel, recorder, log))
            )
        profiler = stack.enter_context(closing(Profiler(config, parallel)))
        requests = HookRequests(model, store, hook_set.has_on_attach)
        with supervisor.unlimited(), requests.outside_step():
            hook_set.on_attach(RunHandle(config, model, requests))
        log.begin(start, listing)  # last, so that no mistake in a flag or a path comes after it
        timers = Timers(config, parallel, recorder, log)
        time_left = TimeLeft(config, start, stopwatch, supervisor.time_to_limit, workload.valid)
        yield Run(
            config=config,
            parallel=parallel,
            workload=workload,
            model=model,
            store=store,
            optimizer=optimizer,
            start=start,
            batches=batches,
            checkpoints=checkpoints,
            supervisor=supervisor,
            stopwatch=stopwatch,
            telemetry=Telemetry(log, timers, time_left, stragglers, profiler),
            manual_gc=stack.enter_context(ManualGC(config)),
            hooks=hook_set,
            requests=requests,
            eval_prompts=eval_prompts,
        )
        store.finish_param_sync()


def _with_new_tokens(workload: Workload, old_size: int) -> Config:
    """LoRA trains the rows of the tokens that the command adds, or that the model has none for."""
    config = workload.config
    grown = range(old_size or config.model.vocab_size, config.model.vocab_size)
    added = workload.tokenizer.ids_of(config.training.lora_tokens)
    return config.with_trained_tokens([*grown, *added])


def _describe(model: GPTModel) -> list[str]:
    config, device = model.config, model.parallel.device
    layout = config.layout
    name = f"CUDA ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "CPU"
    ranks = "one process"
    if layout.world_size > 1:
        sizes = f"TP {layout.tp}, CP {layout.cp}, DP {layout.dp}, PP {layout.pp}"
        if config.model.num_experts:
            sizes += f"; EP {layout.ep}, ETP {layout.expert_tp}"
        ranks = f"{layout.world_size} ranks ({sizes}) over {dist.get_backend()}"
    stages = f"; layers per stage: {layers_per_stage(config)}" if layout.pp > 1 else ""
    parameters = f"{count_parameters(config.model):,} parameters"
    if experts := config.model.num_experts:
        active, topk = count_active_parameters(config.model), config.model.moe_router_topk
        parameters += f" ({active:,} active, with {topk} of {experts} experts for each token)"
    return [
        f"running on {name}, {ranks}, in {config.kernels.dtype}; "
        f"kernels: {model.kernels.description}",
        f"model: {parameters}, vocabulary "
        f"{config.model.vocab_size} (padded to {config.model.padded_vocab_size}){stages}"
        f"{describe_frozen(config)}",
    ]


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
