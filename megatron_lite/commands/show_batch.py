"""`--show-batch`: print one iteration's global batch as text, with its targets marked."""

from megatron_lite.config import Config
from megatron_lite.data.batch import NO_TARGET
from megatron_lite.data.batch_text import mark_targets, unpack_samples
from megatron_lite.errors import ConfigError
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.recipes import build_workload
from megatron_lite.schedules.batch_size import samples_after
from megatron_lite.telemetry.metrics_file import append_record


def show_batch(config: Config, iteration: int) -> None:
    """One process takes the place of all data-parallel ranks, and so reads every row."""
    if config.training.skip_train:
        raise ConfigError("--show-batch shows a training batch, and --skip-train has none.")
    workload = build_workload(config, ParallelContext())
    training = workload.config.training
    if not 1 <= iteration <= (training.train_iters or 0):
        raise ConfigError(
            f"--show-batch {iteration} is outside the run; give 1 to {training.train_iters}."
        )
    batch = next(workload.batches(samples_after(training, iteration - 1), None))
    length = None if config.recipe.packs_samples else training.seq_length
    rows = [row for microbatch in batch.microbatches for row in unpack_samples(microbatch, length)]
    for note in workload.notes:
        print(note)
    sides = (", chosen", ", rejected") if config.recipe.sequences_per_sample == 2 else ("",)
    unit, count = "pair" if len(sides) > 1 else "sample", len(rows) // len(sides)
    print(f"iteration {iteration}: {count} {unit}s; targets are between [[ and ]]")
    titles = (f"{unit} {number}{side}" for number in range(1, count + 1) for side in sides)
    for title, (tokens, labels) in zip(titles, rows, strict=True):
        print(f"\n--- {title}: {len(tokens)} tokens, {(labels != NO_TARGET).sum()} targets")
        print(mark_targets(tokens, labels, workload.tokenizer))
        if config.logging.metrics_file:
            record = {"event": "sample", "tokens": tokens.tolist(), "labels": labels.tolist()}
            append_record(config.logging.metrics_file, record)
