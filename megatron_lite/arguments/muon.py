"""The flags of the Muon optimizer, and what cannot go with it."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.arguments.flag import Flag, Flags
from megatron_lite.arguments.values import ABOVE_ZERO, FRACTION, Choice, Integer
from megatron_lite.config import LoraConfig, ModelConfig, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.muon import COEFFICIENTS

_MUON, _LION = "--optimizer muon", "--muon-scalar-optimizer lion"

MUON = (
    Flag("--muon-momentum", FRACTION, "decay of the momentum", needs=_MUON),
    Flag("--muon-nesterov", None, "use Nesterov momentum", needs=_MUON),
    Flag("--muon-num-ns-steps", Integer(1, 100), "Newton-Schulz iterations", needs=_MUON),
    Flag("--muon-coefficient-type", Choice(*COEFFICIENTS), "their coefficients", needs=_MUON),
    Flag("--muon-scale-mode", Choice("spectral", "unit_rms_norm", "shape_scaling"),
         "how a matrix's shape scales its update", needs=_MUON),
    Flag("--muon-extra-scale-factor", ABOVE_ZERO,
         "multiplies that scale; 0.2 gives about AdamW's update size", needs=_MUON),
    Flag("--muon-fp32-matmul-prec", Choice("low", "medium", "high"),
         "on a GPU, iterate in bf16, or with `high` in TF32; a CPU iterates in fp32", needs=_MUON),
    Flag("--muon-no-split-qkv", None, "treat Q, K and V as one matrix", needs=_MUON),
    Flag("--muon-tp-mode", Choice("duplicated", "distributed", "blockwise"),
         "`blockwise` treats each TP shard as a matrix; the others, the whole", needs=_MUON),
    Flag("--muon-scalar-optimizer", Choice("adam", "lion"),
         "for the word embedding, the output layer, norms and biases", needs=_MUON),
    Flag("--moe-router-skip-muon", None, "leave the routers to that optimizer too", needs=_MUON),
    Flag("--lion-beta1", FRACTION, "weight of the momentum in Lion's update", needs=_LION),
    Flag("--lion-beta2", FRACTION, "decay of Lion's momentum", needs=_LION),
)  # fmt: skip


def without_dist_muon(given: Mapping[str, Any]) -> dict[str, Any]:
    """`--optimizer dist_muon` is Megatron's older name for Muon with the distributed optimizer."""
    meant = {"--optimizer": "muon", "--use-distributed-optimizer": True}
    return {**given, **(meant if given.get("--optimizer") == "dist_muon" else {})}


def check_muon(
    flags: Flags, model: ModelConfig, layout: ParallelConfig, lora: LoraConfig | None
) -> None:
    uses_lion = flags.muon_scalar_optimizer == "lion"
    if flags.optimizer != "muon":
        unused = flags.present("--lion-beta1", "--lion-beta2") if uses_lion else []
        flags.notes += [f"{name} has no effect without {_MUON}" for name in unused]
        return
    if layout.shards_grads:
        switch = "--use-torch-fsdp2" if flags.use_torch_fsdp2 else "--use-megatron-fsdp"
        raise ConfigError(
            f"{_MUON} cannot go with {switch} (ZeRO-{2 + layout.shards_params}); give "
            "--use-distributed-optimizer in its place, which shards Muon's state, or use "
            "--optimizer adam."
        )
    if uses_lion:
        of_adam = ("--adam-beta1", "--adam-beta2", "--adam-eps", "--exp-avg-sq-dtype")
        flags.notes += [f"{name} has no effect with {_LION}" for name in flags.present(*of_adam)]
    if flags.moe_router_skip_muon and not model.num_experts:
        flags.notes.append("--moe-router-skip-muon has no effect without --num-experts")
    if flags.muon_no_split_qkv and (model.multi_latent_attention or lora):
        other = "LoRA" if lora else "--multi-latent-attention"
        flags.notes.append(f"--muon-no-split-qkv has no effect with {other}")
