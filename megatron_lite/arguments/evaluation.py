"""Parses the evaluation flags: whether a run evaluates, when, and on how many samples."""

from megatron_lite.arguments.flag import Flags
from megatron_lite.config import DataConfig, EvalConfig, TrainingConfig
from megatron_lite.errors import ConfigError

_LIMIT_FLAGS = ("--eval-steps", "--eval-iters", "--full-validation")
_COMPARE_SCORES = ("--early-stopping-patience", "--keep-best-checkpoint")
_NEED_EVALUATION = ("--skip-train", *_COMPARE_SCORES)
_BATCH_SIZES = ("--eval-global-batch-size", "--eval-micro-batch-size")


def evaluation_from_flags(flags: Flags, training: TrainingConfig, data: DataConfig) -> EvalConfig:
    steps = _eval_steps(flags)
    # Prompts never turn scoring on, which in fine-tuning would hold rows out of training.
    scoring = flags.without("--eval-at-start", "--eval-interval") if flags.eval_prompts else flags
    if steps is None and (names := scoring.present("--eval-at-start", *_NEED_EVALUATION)):
        raise ConfigError(
            f"{names[0]} needs evaluation, which --eval-iters 0 turns off; give --eval-steps 0 to "
            "score each set whole."
        )
    if (names := flags.present(*_COMPARE_SCORES)) and not flags.eval_interval:
        raise ConfigError(f"{names[0]} compares periodic evaluations; add --eval-interval.")
    requested = flags.recipe.evaluates_by_default or _is_requested(flags, data)
    if steps is None:
        if unused := scoring.present("--eval-interval", *_BATCH_SIZES):
            flags.notes.append(f"{unused[0]} has no effect with --eval-iters 0")
    elif not requested and (unused := flags.present(*_LIMIT_FLAGS, *_BATCH_SIZES)):
        flags.notes.append(f"{unused[0]} does not itself turn evaluation on; --eval-interval does")
    return EvalConfig(
        enabled=requested and steps is not None,
        interval=None if steps is None and not flags.eval_prompts else flags.eval_interval,
        steps=steps or 0,
        global_batch_size=flags.eval_global_batch_size or training.global_batch_size,
        micro_batch_size=flags.eval_micro_batch_size or training.micro_batch_size,
        at_start=flags.eval_at_start,
        early_stopping_patience=flags.early_stopping_patience,
        prompts=flags.eval_prompts,
        max_new_tokens=flags.eval_max_new_tokens,
    )


def _eval_steps(flags: Flags) -> int | None:
    """Global batches for each set (0: all; None: no evaluation). The last of three flags wins."""
    given = flags.present(*_LIMIT_FLAGS)
    if not given:
        return flags.recipe.default_eval_steps
    winner = given[-1]
    if winner == "--eval-iters" and flags.eval_iters and flags.full_validation:
        winner = "--full-validation"  # as in Megatron, whatever their order
    if overridden := [flags.as_typed(name) for name in given if name != winner]:
        flags.notes.append(f"{flags.as_typed(winner)} overrides {' and '.join(overridden)}")
    if winner == "--full-validation":
        return 0
    return int(flags.eval_steps) if winner == "--eval-steps" else flags.eval_iters or None


def _is_requested(flags: Flags, data: DataConfig) -> bool:
    """Whether a flag says when to evaluate, or on what data."""
    when = flags.present("--eval-interval", "--eval-at-start", "--skip-train")
    held_out = data.split is not None and any(data.split[1:])
    return bool(when or held_out or data.valid_data_path or data.test_data_path)
