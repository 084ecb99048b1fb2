"""Sizes past which a GPU kernel is not used, which the memory planner must know as well."""

from megatron_lite.config import Config, ModelConfig

MAX_GROUPED_EXPERTS = 1023  # torch prepares the experts' products in one block of threads
# Elements that are widened at a time: few enough for a CPU's cache, or many for a GPU's launches.
UPDATE_CHUNK = {"cpu": 2**18, "cuda": 2**24}


def max_add_norm_width(model: ModelConfig, itemsize: int) -> int:
    """The largest hidden size of the fused residual add, dropout and norm.

    Its backward holds a whole row in registers, and a sum over rows for each gain and bias.
    """
    has_bias = model.normalization == "LayerNorm" or model.mlp_bias or model.projection_bias
    return (16384 if has_bias or model.hidden_dropout else 32768) // itemsize


def grouped_mm_obstacle(config: Config) -> str | None:
    """What in the job's flags rules out torch's grouped matrix product, on any GPU."""
    model, layout = config.model, config.layout
    if config.kernels.dtype != "bfloat16":
        return "it needs --bf16"
    if model.hidden_size % 8:  # its rows start at multiples of 16 bytes
        return "--hidden-size is not a multiple of 8"
    if model.moe_ffn_hidden_size % (8 * layout.expert_tp):
        return f"--moe-ffn-hidden-size is not a multiple of {8 * layout.expert_tp}"
    if model.num_experts // layout.ep > MAX_GROUPED_EXPERTS:
        return f"a rank has more than {MAX_GROUPED_EXPERTS} experts"
    return None
