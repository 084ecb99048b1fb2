"""Settles and checks the flags of multi-token prediction (MTP)."""

from dataclasses import replace

from megatron_lite.arguments.flag import Flags
from megatron_lite.config import Config, ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.model import spec_of


def with_checked_mtp(model: ModelConfig) -> ModelConfig:
    if not model.mtp_num_layers:
        return replace(model, mtp_use_repeated_layer=False)
    if model.position_embedding_type == "learned_absolute":
        raise ConfigError(
            f"--mtp-num-layers {model.mtp_num_layers} cannot go with learned positions; it needs a "
            "model with --position-embedding-type rope or none."
        )
    return model


def mtp_warnings(flags: Flags, config: Config) -> list[str]:
    """Warn of flags that follow the validation loss, if only the MTP layers train."""
    given = flags.present("--early-stopping-patience", "--keep-best-checkpoint")
    if not (given and (spec := spec_of(config)).mtp):
        return []
    if spec.output.needs_dgrad or spec.output.weight.trains or config.lora:
        return []
    return [
        f"WARNING: {name} follows the validation loss, which is the next token's and cannot "
        "improve while --freeze leaves only multi-token prediction to train; leave the flag out"
        for name in given
    ]
