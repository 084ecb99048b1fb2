"""Whether a run evaluates, when, and on how much."""

from megatron_lite.arguments.flag import Flags
from megatron_lite.config import DataConfig, EvalConfig, TrainingConfig
from megatron_lite.errors import ConfigError

_CAPS = ("--eval-steps", "--eval-iters", "--full-validation")
_NEED_A_SCORE = (
    "--skip-train",
    "--eval-at-start",
    "--early-stopping-patience",
    "--keep-best-checkpoint",
)
_BATCH_SIZES = ("--eval-global-batch-size", "--eval-micro-batch-size")


def evaluation_from_flags(flags: Flags, training: TrainingConfig, data: DataConfig) -> EvalConfig:
    steps = _steps(flags)
    if steps is None and (needy := flags.among(*_NEED_A_SCORE)):
        raise ConfigError(
            f"{needy[0]} needs evaluation, which --eval-iters 0 turns off; give --eval-steps 0 to "
            "score each set whole."
        )
    if (needy := flags.among(*_NEED_A_SCORE[2:])) and not flags.eval_interval:
        raise ConfigError(f"{needy[0]} compares periodic evaluations; add --eval-interval.")
    enabled = steps is not None and (
        flags.recipe.evaluates_by_default or _is_asked_for(flags, data)
    )
    if steps is None and (idle := flags.among("--eval-interval", *_BATCH_SIZES)):
        flags.notes.append(f"{idle[0]} has no effect with --eval-iters 0")
    elif steps is not None and not enabled and (idle := flags.among(*_CAPS, *_BATCH_SIZES)):
        flags.notes.append(f"{idle[0]} does not itself turn evaluation on; --eval-interval does")
    return EvalConfig(
        enabled=enabled,
        interval=None if steps is None else flags.eval_interval,
        steps=steps or 0,
        global_batch_size=flags.eval_global_batch_size or training.global_batch_size,
        micro_batch_size=flags.eval_micro_batch_size or training.micro_batch_size,
        at_start=flags.eval_at_start,
        early_stopping_patience=flags.early_stopping_patience,
    )


def _steps(flags: Flags) -> int | None:
    """The cap, or None for no evaluation. Its three spellings act as one flag: the last wins."""
    given = flags.among(*_CAPS)
    if not given:
        return flags.recipe.default_eval_steps
    winner = given[-1]
    if winner == "--eval-iters" and flags.eval_iters and flags.full_validation:
        winner = "--full-validation"  # as in Megatron, wherever it stands
    if losers := [flags.typed(name) for name in given if name != winner]:
        flags.notes.append(f"{flags.typed(winner)} overrides {' and '.join(losers)}")
    caps: dict[str, int | None] = {
        "--eval-steps": flags.eval_steps,
        "--eval-iters": flags.eval_iters or None,
        "--full-validation": 0,
    }
    return caps[winner]


def _is_asked_for(flags: Flags, data: DataConfig) -> bool:
    """Fine-tuning holds nothing out, and scores nothing, unless it is told when or on what."""
    when = flags.among("--eval-interval", "--eval-at-start", "--skip-train")
    held_out = data.split is not None and any(data.split[1:])
    return bool(when or held_out or data.valid_data_path or data.test_data_path)
