"""`--show-batch`: print one iteration's global batch as text, with its targets marked."""

import itertools
import re
from collections.abc import Callable, Iterator

from megatron_lite.config import Config
from megatron_lite.data.batch import NO_TARGET, Ids, MicroBatch
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.data.workload import Workload
from megatron_lite.errors import ConfigError
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.schedules.batch_size import samples_after
from megatron_lite.telemetry.metrics_file import append_record

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would act on these


def show_batch(
    config: Config, recipe: Callable[[Config, ParallelContext], Workload], iteration: int
) -> None:
    """One process takes the place of all data-parallel ranks, and so reads every row."""
    if config.training.skip_train:
        raise ConfigError("--show-batch shows a training batch, and --skip-train has none.")
    workload = recipe(config, ParallelContext())
    training = workload.config.training
    if not 1 <= iteration <= (training.train_iters or 0):
        raise ConfigError(
            f"--show-batch {iteration} is outside the run; give 1 to {training.train_iters}."
        )
    batch = next(workload.batches(samples_after(training, iteration - 1), None))
    length = None if config.recipe.packs_samples else training.seq_length
    rows = [row for microbatch in batch.microbatches for row in _rows(microbatch, length)]
    print(f"iteration {iteration}: {len(rows)} samples; targets are between [[ and ]]")
    for number, (tokens, labels) in enumerate(rows, 1):
        print(f"\n--- sample {number}: {len(tokens)} tokens, {(labels != NO_TARGET).sum()} targets")
        print(mark_targets(tokens, labels, workload.tokenizer))
        if config.logging.metrics_file:
            record = {"event": "sample", "tokens": tokens.tolist(), "labels": labels.tolist()}
            append_record(config.logging.metrics_file, record)


def mark_targets(tokens: Ids, labels: Ids, tokenizer: Tokenizer) -> str:
    """The text of a sample, with brackets round what the model is trained to predict."""
    marked = [(int(tokens[0]), False)]
    marked += zip(tokens[1:].tolist(), (labels[:-1] != NO_TARGET).tolist(), strict=True)
    if labels[-1] != NO_TARGET:  # the last target is not among the inputs
        marked.append((int(labels[-1]), True))
    pieces = []
    for is_target, run in itertools.groupby(marked, key=lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run])
        pieces.append(f"[[{text}]]" if is_target else text)
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], "".join(pieces))


def _rows(microbatch: MicroBatch, length: int | None) -> Iterator[tuple[Ids, Ids]]:
    """Samples of one length or, for conversations, the segments. Padding is left out."""
    start = 0
    for size in itertools.repeat(length) if length else microbatch.segments:
        if start == microbatch.work.tokens:
            return
        yield microbatch.tokens[start : start + size], microbatch.labels[start : start + size]
        start += size
