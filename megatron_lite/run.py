"""Everything that a run is made of, set up in order and closed in reverse."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from megatron_lite.arguments.environment import read_launch
from megatron_lite.checkpoint.manager import Checkpoints, Saved
from megatron_lite.clock import Clock, Stopwatch
from megatron_lite.config import Config
from megatron_lite.data.batch import StepBatch
from megatron_lite.data.prefetch import Prefetcher
from megatron_lite.data.workload import Workload
from megatron_lite.hooks import HookSet, TrainingHooks
from megatron_lite.kernels.choose import choose_kernels
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.init import initialize
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.context import ParallelContext, init_distributed
from megatron_lite.parallel.launch import choose_device
from megatron_lite.spec.model import count_parameters
from megatron_lite.spec.stages import layers_per_stage
from megatron_lite.state import Progress, Step, is_due
from megatron_lite.supervision.supervisor import Supervisor
from megatron_lite.telemetry.log import RunLog
from megatron_lite.telemetry.manual_gc import ManualGC
from megatron_lite.telemetry.profiler import Profiler
from megatron_lite.telemetry.recorder import SpanRecorder
from megatron_lite.telemetry.stragglers import StragglerDetector
from megatron_lite.telemetry.timers import Timers

Recipe = Callable[[Config, ParallelContext], Workload]


@dataclass(frozen=True)
class Run:
    config: Config
    parallel: ParallelContext
    workload: Workload
    model: GPTModel
    optimizer: Optimizer
    start: Progress
    batches: Iterator[StepBatch]
    checkpoints: Checkpoints
    supervisor: Supervisor
    stopwatch: Stopwatch
    recorder: SpanRecorder
    log: RunLog
    timers: Timers
    stragglers: StragglerDetector
    profiler: Profiler
    manual_gc: ManualGC
    hooks: HookSet

    @property
    def last_iteration(self) -> int:
        return self.config.training.train_iters or 0

    @property
    def counts_work(self) -> bool:
        """All ranks of a replica see the same batch. One of them reports it."""
        return self.parallel.tp.rank == self.parallel.cp.rank == self.parallel.pp.rank == 0

    def is_log_event(self, step: Step) -> bool:
        """Every log interval, and where the run ends, so that no step goes unreported."""
        ends = step.iteration == self.last_iteration or step.stop_reason is not None
        return ends or step.iteration % self.config.logging.log_interval == 0

    def is_validation_due(self, step: Step) -> bool:
        """The last weights are scored after they are saved, unless they may be kept as the best."""
        contends = (
            self.config.checkpoint.keep_best_checkpoint and step.iteration == self.last_iteration
        )
        return contends or is_due(step.iteration, self.config.evaluation.interval)

    def should_stop_early(self, progress: Progress) -> bool:
        patience = self.config.evaluation.early_stopping_patience
        return patience is not None and progress.evaluations_since_best >= patience

    def synchronize(self) -> None:
        _synchronize(self.parallel.device)

    def untimed_barrier(self) -> AbstractContextManager[None]:
        """For what may take any time, such as a hook that uploads: it is no hang, and all wait."""
        return self.parallel.barrier.sync_errors()

    def announce(self, checkpoints: Sequence[Saved]) -> None:
        for saved in checkpoints:
            with self.untimed_barrier():
                self.hooks.on_checkpoint_saved(saved.iteration, saved.path)

    @contextmanager
    def paused(self, phase: str, iteration: int) -> Iterator[None]:
        """Keep a block out of every measurement of training."""
        self.optimizer.data_parallel.finish_param_sync()  # the end of the step before
        self.supervisor.set_phase(phase, iteration)
        with self.stopwatch.paused(phase), self.recorder.suspended():
            yield


@contextmanager
def start_run(
    config: Config,
    recipe: Recipe,
    hooks: Sequence[TrainingHooks],
    clock: Clock,
    notes: Sequence[str],
) -> Iterator[Run]:
    launch = read_launch()
    device = choose_device(config, launch)
    stopwatch = Stopwatch(clock, partial(_synchronize, device))
    recorder = SpanRecorder(config, device, clock)
    with ExitStack() as stack:
        parallel = stack.enter_context(init_distributed(config, launch, device, recorder))
        supervisor = stack.enter_context(Supervisor(config, parallel, clock))
        log = stack.enter_context(closing(RunLog(config, parallel)))
        for note in notes:
            log.print_rank_0(note)
        hook_set = HookSet(config, hooks, parallel)

        workload = recipe(config, parallel)
        config = supervisor.config = workload.config
        model = GPTModel(
            config, parallel, choose_kernels(config, device, parallel.stage.process_group)
        )
        for note in (*_describe(model), *workload.notes):
            log.print_rank_0(note)

        optimizer = Optimizer(model.blocks, config, parallel)
        checkpoints = Checkpoints(config, parallel, workload.tokenizer, optimizer, log.print_rank_0)
        stack.callback(checkpoints.close)
        if restored := checkpoints.restore():
            config, start, data_state = restored.config, restored.progress, restored.data_state
        else:
            initialize(optimizer.weight_shards(), config.model, config.training.seed)
            start, data_state = Progress(), None
        optimizer.publish_weights()

        batches: Iterator[StepBatch] = iter(())
        with parallel.barrier.sync_errors():
            if not config.training.skip_train:
                source = workload.batches(start.consumed_samples, data_state)
                batches = stack.enter_context(closing(Prefetcher(source)))
            log.open(start, config)
            stragglers = stack.enter_context(
                closing(StragglerDetector(config, parallel, recorder, log))
            )
        yield Run(
            config,
            parallel,
            workload,
            model,
            optimizer,
            start,
            batches,
            checkpoints,
            supervisor,
            stopwatch,
            recorder,
            log,
            Timers(config, parallel, recorder, log),
            stragglers,
            stack.enter_context(closing(Profiler(config, parallel))),
            stack.enter_context(ManualGC(config)),
            hook_set,
        )
        optimizer.data_parallel.finish_param_sync()


def _describe(model: GPTModel) -> list[str]:
    config, device = model.config, model.parallel.device
    layout = config.layout
    name = f"CUDA ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "CPU"
    ranks = "one process"
    if layout.world_size > 1:
        sizes = f"TP {layout.tp}, CP {layout.cp}, DP {layout.dp}, PP {layout.pp}"
        ranks = f"{layout.world_size} ranks ({sizes}) over {dist.get_backend()}"
    stages = f"; layers per stage: {layers_per_stage(config)}" if layout.pp > 1 else ""
    return [
        f"running on {name}, {ranks}, in {config.kernels.dtype}; "
        f"kernels: {model.kernels.description}",
        f"model: {count_parameters(config.model):,} parameters, vocabulary "
        f"{config.model.vocab_size} (padded to {config.model.padded_vocab_size}){stages}",
    ]


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
