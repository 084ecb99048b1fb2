"""The run's log: stdout, the metrics file, TensorBoard and W&B."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path

from megatron_lite.clock import Stopwatch
from megatron_lite.config import Config
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.spec.flops import output_flops
from megatron_lite.spec.model import spec_of
from megatron_lite.spec.ranks import rank_groups
from megatron_lite.state import Evaluation, Progress, Step, is_due
from megatron_lite.telemetry import generated_text, lines, metrics_file
from megatron_lite.telemetry.console import Console
from megatron_lite.telemetry.device import device_name, read_memory
from megatron_lite.telemetry.peaks import describe_peak, peak_tflops
from megatron_lite.telemetry.routing import RoutingRecords, routing_scalars
from megatron_lite.telemetry.routing_collapse import CollapseWatch
from megatron_lite.telemetry.side_channel import SideChannel
from megatron_lite.telemetry.tensorboard_writer import TensorBoardWriter
from megatron_lite.telemetry.wandb_writer import WandbWriter
from megatron_lite.telemetry.window import LogWindow, rate

_CLOSE_SECONDS = 120  # W&B uploads what is left when it is closed


class RunLog:
    """Only rank 0 writes, but every rank must make the same calls: a few of them gather.

    An output that cannot be opened is refused. One that fails later is dropped with a warning.
    """

    def __init__(self, config: Config, parallel: ParallelContext) -> None:
        self._config, self._parallel = config, parallel
        self._is_rank_0 = parallel.rank == 0
        self._console = Console()
        self._metrics: SideChannel | None = None
        self._writers: dict[TensorBoardWriter | WandbWriter, SideChannel] = {}
        self._peak: float | None = None
        self._routing_records, self._collapse = RoutingRecords(), CollapseWatch(config)
        self._resumed_at = self._consumed_samples = self._batch_size = 0

    def open(self, progress: Progress, config: Config) -> None:
        """Open the outputs. On a resume, set aside what they hold beyond the resumed iteration."""
        self._config, logging = config, config.logging
        self._consumed_samples, self._collapse = progress.consumed_samples, CollapseWatch(config)
        # Evaluating an older checkpoint must not remove what training has logged since.
        self._resumed_at = 0 if config.training.skip_train else progress.iteration
        if not self._is_rank_0:
            return
        if logging.metrics_file:
            if aside := metrics_file.prepare_file(logging.metrics_file, self._resumed_at):
                self.print_rank_0(
                    f"the records after iteration {self._resumed_at} were moved to {aside}"
                )
            self._metrics = SideChannel(f"--metrics-file {logging.metrics_file}")
        if folder := logging.tensorboard_dir:
            tensorboard = TensorBoardWriter(folder, progress, resumed=self._resumed_at > 0)
            self._writers[tensorboard] = SideChannel(f"--tensorboard-dir {folder}")
        if project := logging.wandb_project:
            wandb = WandbWriter(config)
            self._writers[wandb] = SideChannel(f"W&B (--wandb-project {project})")
        if logging.moe_per_layer_logging and config.model.num_experts and not self._writers:
            self.print_rank_0(
                "--moe-per-layer-logging has no effect without --tensorboard-dir or --wandb-project"
            )
        name = device_name(self._parallel.device)
        self._peak = peak_tflops(name, config.kernels)
        if config.recipe.logs_training:
            self.print_info(describe_peak(name, config.kernels))

    def begin(self, progress: Progress, listing: str) -> None:
        """End start-up: list the settings, and on a terminal show the progress bar."""
        training = self._config.training
        if listing:
            self.print_info(listing)
        if self._is_rank_0 and not training.skip_train:
            self._console.start_bar(progress.iteration, training.train_iters or 0)

    def close(self) -> None:
        self._console.close()
        timeout = min(_CLOSE_SECONDS, self._config.cluster.hang_timeout_seconds / 4)
        if self._metrics:
            self._metrics.close(lambda: None, timeout)
            self._metrics = None
        while self._writers:
            writer, channel = self._writers.popitem()
            if not channel.close(writer.close, timeout) and isinstance(writer, WandbWriter):
                writer.abandon()

    def print_rank_0(self, text: str) -> None:
        if self._is_rank_0:
            self._console.print(text)

    def print_info(self, text: str) -> None:
        """Print a line that a --logging-level above INFO leaves out, unless it is a warning."""
        warns = text.startswith(("WARNING", "NOTE")) or " has no effect" in text
        if warns or not self._config.logging.is_quiet:
            self.print_rank_0(text)

    def print_progress(self, line: str) -> None:
        """Print the rate and the time left, where no progress bar shows them."""
        if not self._console.has_bar:
            self.print_info(line)

    def print_datetime(self, what: str) -> None:
        self.print_rank_0(lines.datetime_line(what, datetime.now()))

    def write_record(self, record: metrics_file.MetricsRecord) -> None:
        if self._metrics and (path := self._config.logging.metrics_file):
            self._metrics.write(partial(metrics_file.write_record, Path(path), record))

    def write_scalars(
        self, scalars: Mapping[str, float | None], iteration: int, samples: int | None = None
    ) -> None:
        """Write scalars to TensorBoard and W&B, skipping those that are None."""
        known = {tag: value for tag, value in scalars.items() if value is not None}
        for writer, channel in self._writers.items():
            channel.write(partial(writer.write, known, iteration, samples))

    def check_against_peak(self, what: str, tflops: float | None) -> None:
        if tflops and self._peak and tflops > self._peak:
            self.print_rank_0(
                f"accounting fault: {what} of {tflops:.1f} TFLOP/s is above this device's dense "
                f"peak of {self._peak:g}, so work or time was miscounted. Do not trust this figure."
            )

    def is_scalar_step(self, iteration: int) -> bool:
        """Whether this iteration's scalars go to TensorBoard or W&B. The same on every rank."""
        logging = self._config.logging
        wanted = bool(logging.tensorboard_dir or logging.wandb_project)
        return wanted and iteration % logging.tensorboard_log_interval == 0

    def log_step(self, step: Step, params_norm: float | None) -> None:
        """Log one step's scalars and memory. Call it for every step, before `log_window`."""
        logging = self._config.logging
        self._batch_size = step.consumed_samples - self._consumed_samples
        self._consumed_samples = step.consumed_samples
        self._console.advance(step.loss)
        if is_due(step.iteration, logging.log_memory_interval):
            self._report_memory(step.iteration)
        if self._is_rank_0:
            self._routing_records.add(step)
            if warning := self._collapse.add(step):
                self.print_rank_0(warning)
        if not (self._writers and self.is_scalar_step(step.iteration)):
            return
        world_size = self._parallel.world.size
        scalars = {
            "lm loss": step.loss,
            "learning-rate": step.lr,
            "batch-size": self._batch_size,
            "loss-scale": step.loss_scale,
            "grad-norm": step.grad_norm,
            "num-zeros": step.num_zeros,
            "params-norm": params_norm,
            "world-size": world_size if logging.log_world_size_to_tensorboard else None,
        }
        if step.loss is not None:
            scalars |= {name: step.metrics[name] for name in self._config.metric_names}
        self.write_scalars(scalars | dict(step.hook_metrics), step.iteration, step.consumed_samples)
        if routing := routing_scalars(step.routing, logging.moe_per_layer_logging):
            self.write_scalars(routing, step.iteration)
        if step.loss is not None and (names := lines.mtp_loss_names(self._config)):
            of_mtp = {key: value for key, value in step.metrics.items() if key.startswith("mtp_")}
            self.write_scalars({names.get(k, k): v for k, v in of_mtp.items()}, step.iteration)
        if logging.log_memory_to_tensorboard:
            memory = read_memory(self._parallel.device)
            sizes = {
                "mem-reserved-bytes": memory.reserved,
                "mem-allocated-bytes": memory.allocated,
                "mem-max-allocated-bytes": memory.max_allocated,
                "mem-allocated-count": memory.allocations,
            }
            self.write_scalars(sizes, step.iteration)

    def log_window(self, step: Step, window: LogWindow, params_norm: float | None) -> None:
        """Log the iteration line, `train` record and rates of the window that ends at `step`."""
        if not self._is_rank_0:
            return
        config, now = self._config, datetime.now()
        tflops = window.tflops_per_gpu(config.layout.world_size)
        mfu = tflops / self._peak if tflops and self._peak else None
        line = lines.iteration_line(config, step, window, self._batch_size, params_norm, now)
        self._console.tokens_per_s = window.tokens_per_s
        self.print_rank_0(line)
        self.check_against_peak("a throughput", tflops)
        padded_vocabulary = config.model.padded_vocab_size
        record = {
            "event": "train",
            "iteration": step.iteration,
            "loss": window.loss,
            "grad_norm": step.grad_norm,
            "lr": step.lr,
            "consumed_samples": step.consumed_samples,
            "steps": window.steps,
            "tokens": window.work.tokens,
            "loss_tokens": window.work.loss_tokens,
            "flops": window.flops,
            "seconds": window.seconds,
            "tokens_per_s": window.tokens_per_s,
            "tflops_per_gpu": tflops,
            "mfu": mfu,
            "skipped_steps": window.skipped,
            "nan_steps": window.nan_steps,
            "world_size": config.layout.world_size,
            "vocab_row_flops": output_flops(spec_of(config), window.work) / padded_vocabulary,
            **window.metrics,
            **window.hook_metrics,
            **({} if step.epoch is None else {"epoch": step.epoch}),
        }
        self.write_record(record)
        if routing := self._routing_records.end_window(step):
            self.write_record(routing)
        scalars = {"tokens-per-second": window.tokens_per_s, "mfu": mfu}
        if config.logging.log_timers_to_tensorboard:
            scalars["iteration-time"] = window.seconds / window.steps
            scalars["throughput"] = tflops if config.logging.log_throughput else None
        self.write_scalars(scalars, step.iteration)

    def log_hook_metrics(self, iteration: int, metrics: Mapping[str, float]) -> None:
        """Log what hooks gave outside a step, such as after an evaluation, to every output."""
        if self._is_rank_0 and metrics:
            self.print_rank_0(lines.hook_metrics_line(iteration, metrics))
            self.write_record({"event": "metrics", "iteration": iteration, **metrics})
            self.write_scalars(metrics, iteration)

    def log_evaluations(
        self, results: Sequence[Evaluation], consumed_samples: int, *, final: bool, repeated: bool
    ) -> None:
        """Log one split's results. `repeated` ones were logged before, and are only printed."""
        if not (self._is_rank_0 and results):
            return
        scalars = {}
        for result in results:
            split = lines.split_name(result.split)
            if len(results) == 1 or result.dataset == "all":
                self.print_rank_0(lines.validation_lines(result, final))
                loss_tag, perplexity_tag = f"lm loss {split}", f"lm loss {split} ppl"
                suffix = split
            else:
                self.print_rank_0(lines.named_dataset_line(result))
                loss_tag = f"{split} loss/{result.dataset}"
                perplexity_tag = f"{split} ppl/{result.dataset}"
                suffix = f"{split}/{result.dataset}"
            scalars[loss_tag] = result.loss
            scalars |= {f"{name} {suffix}": value for name, value in result.metrics.items()}
            if self._config.logging.log_validation_ppl_to_tensorboard and not result.metrics:
                scalars[perplexity_tag] = lines.perplexity(result.loss)
        if repeated:
            return
        iteration = results[0].iteration
        sets = [result.dataset for result in results]
        self._set_aside_repeated(iteration, event=["eval"], split=[results[0].split], dataset=sets)
        for result in results:
            self.write_record({"event": "eval", **result.record})
        self.write_scalars(scalars, iteration, consumed_samples)

    def log_generations(
        self, records: Sequence[metrics_file.MetricsRecord], finish_reasons: Sequence[str]
    ) -> None:
        """Log one iteration's `generation` records, to every output."""
        if not self._is_rank_0:
            return
        iteration, texts = records[0]["iteration"], [(r["prompt"], r["text"]) for r in records]
        prompts = [prompt for prompt, _ in texts]
        self._set_aside_repeated(iteration, event=["generation"], prompt=prompts)
        for number, (record, reason) in enumerate(zip(records, finish_reasons, strict=True), 1):
            self.print_rank_0(generated_text.log_lines(record, reason, number, len(records)))
            self.write_record(record)
        for writer, channel in self._writers.items():
            channel.write(partial(writer.write_generations, texts, iteration))

    def log_summary(self, status: str, stopwatch: Stopwatch) -> None:
        own_peak = read_memory(self._parallel.device).max_allocated
        peaks = self._parallel.host.gather_object(own_peak)
        stopwatch.lap(synchronize=True)
        if peaks is None:
            return
        wall = stopwatch.elapsed
        record = {
            "event": "summary",
            "status": status,
            "wall_s": wall,
            **{f"{phase}_s": stopwatch.totals[phase] for phase in lines.PHASES},
            "goodput": rate(stopwatch.totals["train"], wall),
            "peak_memory_bytes": max(peaks),
        }
        self._console.close()
        self.print_rank_0(lines.summary_line(record))
        if routing := self._routing_records.take_unwritten():
            self.write_record(routing)
        self.write_record(record)
        for writer, channel in self._writers.items():
            if isinstance(writer, TensorBoardWriter):
                channel.write(writer.clear_start_mark)

    def _report_memory(self, iteration: int) -> None:
        """Print one line for each pipeline stage: that of its rank with the highest peak."""
        if memories := self._parallel.host.gather_object(read_memory(self._parallel.device)):
            for stage in rank_groups(self._config.layout, "tp", "cp", "dp"):
                fullest = max(stage, key=lambda rank: memories[rank].max_allocated)
                self.print_rank_0(lines.memory_line(fullest, iteration, memories[fullest]))

    def _set_aside_repeated(self, iteration: int, **values: Sequence[str]) -> None:
        """Avoid duplicates: a finished run that is restarted evaluates its last iteration again."""
        path = self._config.logging.metrics_file
        if self._metrics and path and iteration and iteration == self._resumed_at:
            set_aside = metrics_file.set_aside_repeated
            self._metrics.write(partial(set_aside, Path(path), iteration, values))
