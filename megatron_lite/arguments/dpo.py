"""DPO's flags, and its checks of the others, so that the policy starts equal to the reference."""

from dataclasses import replace

from megatron_lite.arguments.flag import Flag, Flags
from megatron_lite.arguments.values import ABOVE_ZERO, NUMBER, Choice
from megatron_lite.config import Config, DpoConfig
from megatron_lite.errors import ConfigError

DPO = (
    Flag("--dpo-beta", ABOVE_ZERO, "the factor on the log-ratios; a larger one keeps the model "
         "closer to its reference", only=DpoConfig, ours=True),
    Flag("--dpo-loss", Choice("sigmoid", "ipo", "hinge"), "the loss of a pair, as in TRL",
         only=DpoConfig, ours=True),
    Flag("--dpo-sft-weight", NUMBER, "add this many times the chosen reply's mean cross-entropy",
         only=DpoConfig, ours=True),
)  # fmt: skip

_DROPOUT_FLAGS = ("--hidden-dropout", "--attention-dropout", "--lora-dropout")


def settle_dpo(flags: Flags, config: Config) -> Config:
    """Turn dropout off, as TRL does: the reference scores are computed without it."""
    if not isinstance(recipe := config.recipe, DpoConfig):
        return config
    if recipe.train_on == "all" or recipe.sft_tokenizer_prompt_format == "default":
        name = "--train-on" if recipe.train_on == "all" else "--sft-tokenizer-prompt-format"
        raise ConfigError(
            f"{flags.as_typed(name)} makes a target of every token, and DPO compares only the "
            "replies; leave the flag out."
        )
    if config.model.mtp_num_layers and not config.training.skip_train:
        raise ConfigError(
            "DPO has no loss for the model's multi-token prediction layers; leave them out with "
            "--mtp-num-layers 0."
        )
    model, router, lora = config.model, config.router, config.lora
    given = [name for name in flags.present(*_DROPOUT_FLAGS) if flags.given[name]]
    if given or model.hidden_dropout or model.attention_dropout or (lora and lora.dropout):
        unused = f", so {' and '.join(map(flags.as_typed, given))} is not used" if given else ""
        flags.notes.append(f"dropout is off in DPO{unused}")
    noisy = {
        "--moe-input-jitter-eps": router.moe_input_jitter_eps,
        "--moe-expert-capacity-factor": router.moe_expert_capacity_factor,
        "--moe-router-load-balancing-type": "sinkhorn" in router.moe_router_load_balancing_type,
    }
    flags.notes += [
        f"WARNING: {name} routes tokens otherwise in training than for the reference scores, "
        "which adds noise to every margin; leave the flag out"
        for name, is_on in noisy.items()
        if is_on and model.num_experts
    ]
    model = replace(model, hidden_dropout=0.0, attention_dropout=0.0)
    return replace(config, model=model, lora=replace(lora, dropout=0.0) if lora else None)
