"""Settles and checks the flags of multi-token prediction (MTP)."""

from dataclasses import replace

from megatron_lite.config import ModelConfig
from megatron_lite.errors import ConfigError


def with_checked_mtp(model: ModelConfig) -> ModelConfig:
    if not model.mtp_num_layers:
        return replace(model, mtp_use_repeated_layer=False)
    if model.position_embedding_type == "learned_absolute":
        raise ConfigError(
            f"--mtp-num-layers {model.mtp_num_layers} cannot go with learned positions; it needs a "
            "model with --position-embedding-type rope or none."
        )
    return model
