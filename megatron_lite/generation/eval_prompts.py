"""--eval-prompts: greedy generation from the weights that are being trained."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from megatron_lite.config import Config, GenerationConfig
from megatron_lite.data.stop_ids import stop_ids
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.formats.manifest import HuggingFaceOrigin
from megatron_lite.generation.engine import generate
from megatron_lite.generation.prompts import Prompt, read_prompts
from megatron_lite.model.gpt import GPTModel
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.spec.kv_cache import eval_batch_shape
from megatron_lite.supervision.supervisor import Supervisor
from megatron_lite.telemetry.log import RunLog

T = TypeVar("T")


class EvalPrompts:
    """Generates for a run's --eval-prompts, if it has any. All ranks make the same calls."""

    def __init__(
        self, config: Config, tokenizer: Tokenizer, parallel: ParallelContext, log: RunLog
    ) -> None:
        """Reads the file. That comes before the weights are loaded, so a mistake shows at once."""
        self._config, self._tokenizer, self._parallel, self._log = config, tokenizer, parallel, log
        self._prompts: list[Prompt] = []
        self._stops: list[int] = []
        self._generated_at: int | None = None
        if path := config.evaluation.prompts:
            positions = config.model.max_position_embeddings
            self._prompts = self._on_rank_0(
                lambda: read_prompts(path, tokenizer, positions, log.print_rank_0)
            )
            log.print_rank_0(_describe(config, self._prompts))

    def find_stops(self, origin: HuggingFaceOrigin | None) -> None:
        """Settle the stop tokens, which include those of the model that the run descends from."""
        if self._prompts:
            say = self._log.print_rank_0
            self._stops = self._on_rank_0(lambda: stop_ids(self._tokenizer, origin, None, say))

    def is_due(self, iteration: int) -> bool:
        """Whether there are prompts that this iteration's weights have not answered yet."""
        return bool(self._prompts) and iteration != self._generated_at

    def generate(self, model: GPTModel, supervisor: Supervisor, iteration: int) -> None:
        """Generate and log. A stop signal ends it at once, so that it never delays a save."""

        def should_stop() -> bool:
            supervisor.set_phase("generation", iteration)  # so each token counts as progress
            return supervisor.has_stop_signal()

        self._generated_at, prompts = iteration, self._prompts
        settings = generation_settings(self._config, prompts)
        results = generate(
            model, self._tokenizer, prompts, self._stops, settings, should_stop=should_stop
        )
        reasons = [result.finish_reason for result in results]
        with self._parallel.barrier.sync_errors():  # rank 0 may write for a long time
            if len(results) < len(prompts) or "interrupted" in reasons:
                self._log.print_rank_0(f"a stop signal ended --eval-prompts at step {iteration}")
            else:
                self._log.log_generations([result.record(iteration) for result in results], reasons)

    def _on_rank_0(self, read: Callable[[], list[T]]) -> list[T]:
        with self._parallel.barrier.sync_errors():
            found = read() if self._parallel.rank == 0 else []
        return self._parallel.host.broadcast_object(found)


def generation_settings(config: Config, prompts: Sequence[Prompt]) -> GenerationConfig:
    """Greedy, in batches that hold no more tokens than a microbatch, so that they fit in memory."""
    rows, _ = eval_batch_shape(config, max(len(prompt.ids) for prompt in prompts))
    return GenerationConfig(config.evaluation.max_new_tokens, micro_batch_size=rows)


def _describe(config: Config, prompts: Sequence[Prompt]) -> str:
    chats = sum(prompt.is_chat for prompt in prompts)
    counts = {"conversations to reply to": chats, "texts to continue": len(prompts) - chats}
    note = (
        f"--eval-prompts {config.evaluation.prompts}: "
        f"{', '.join(f'{kind}: {count:,}' for kind, count in counts.items() if count)}; "
        f"at most {config.evaluation.max_new_tokens:,} new tokens for each"
    )
    if config.recipe.packs_samples and not chats:
        note += '. To ask through the chat template, give JSONL rows such as {"instruction": "..."}'
    return note
