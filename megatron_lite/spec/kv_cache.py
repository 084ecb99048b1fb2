"""The sizes of the key-value cache that decoding and the planner share."""

from megatron_lite.config import Config

MAX_EVAL_ROWS = 64  # of a replica's batch, each of which has logits for the whole vocabulary
MIN_SPARE_COLUMNS = 64


def spare_columns(columns: int) -> int:
    """The cache grows by a quarter, so that memory follows the text and not --max-new-tokens."""
    return max(MIN_SPARE_COLUMNS, columns // 4)


def eval_batch_shape(config: Config, longest_prompt: int) -> tuple[int, int]:
    """The rows that a replica decodes together for --eval-prompts, and the most tokens in each.

    They hold no more tokens than an evaluation microbatch, unless one row alone does.
    """
    evaluation = config.evaluation
    length = min(longest_prompt + evaluation.max_new_tokens, config.model.max_position_embeddings)
    rows = evaluation.micro_batch_size * config.training.seq_length // length
    return max(1, min(rows, MAX_EVAL_ROWS)), length
