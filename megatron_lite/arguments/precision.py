"""Parses the flags that choose how gradients and Adam's moments are stored."""

from collections.abc import Iterator

from megatron_lite.arguments.flag import Flags
from megatron_lite.config import ParallelConfig, StorageDtype
from megatron_lite.errors import ConfigError

_SWITCH = "--use-precision-aware-optimizer"
_OF_MOMENTS = ("--exp-avg-dtype", "--exp-avg-sq-dtype")
_FP32_SUM = "--ddp-reduce-scatter-with-fp32-accumulation"
_FP32_GRADIENTS = "--accumulate-allreduce-grads-in-fp32"
_FSDP_GRADS, _FSDP_COMM = "--megatron-fsdp-main-grads-dtype", "--megatron-fsdp-grad-comm-dtype"


def check_storage_flags(flags: Flags, layout: ParallelConfig) -> None:
    given = flags.present("--main-grads-dtype", *_OF_MOMENTS)
    narrow = [name for name in given if flags.given[name] == "bf16"]
    if narrow and not flags.use_precision_aware_optimizer:
        raise ConfigError(f"{flags.as_typed(narrow[0])} needs {_SWITCH}; add that flag.")
    if flags.use_precision_aware_optimizer and not narrow:
        flags.notes.append(
            f"{_SWITCH} has no effect without bf16 in --main-grads-dtype, --exp-avg-dtype or "
            "--exp-avg-sq-dtype"
        )
    if flags.optimizer == "sgd":
        flags.notes += [
            f"{n} has no effect with --optimizer sgd" for n in _OF_MOMENTS if n in given
        ]
    has_bf16_grads = main_grads_dtype(flags) == "bf16"
    if _FP32_SUM in flags.given and not (has_bf16_grads and layout.use_distributed_optimizer):
        missing = "--use-distributed-optimizer" if has_bf16_grads else "bf16 gradients"
        flags.notes.append(f"{_FP32_SUM} has no effect without {missing}")
    if flags.use_megatron_fsdp:
        flags.notes += _fsdp_notes(flags)
    if has_bf16_grads and not _fsdp_grads_dtype(flags):
        winner = "--grad-reduce-in-bf16" if flags.grad_reduce_in_bf16 else "--main-grads-dtype bf16"
        losers = flags.present(_FP32_GRADIENTS, "--main-grads-dtype")
        flags.notes += [
            f"{winner} overrides {flags.as_typed(name)}" for name in losers if name not in narrow
        ]


def main_grads_dtype(flags: Flags) -> StorageDtype:
    """The type of the gradient buffer. Only a bf16 model has bf16 gradients."""
    is_asked_for = flags.grad_reduce_in_bf16 or flags.main_grads_dtype == "bf16"
    if of_fsdp := _fsdp_grads_dtype(flags):
        is_asked_for = of_fsdp == "bf16"
    return "bf16" if is_asked_for and flags.bf16 else "fp32"


def _fsdp_grads_dtype(flags: Flags) -> str | None:
    dtype = flags.megatron_fsdp_main_grads_dtype
    return dtype if flags.use_megatron_fsdp and dtype != "auto" else None


def _fsdp_notes(flags: Flags) -> Iterator[str]:
    dtype, asked = main_grads_dtype(flags), _fsdp_grads_dtype(flags)
    if asked and asked != dtype:
        yield f"{_FSDP_GRADS} {asked} has no effect without --bf16"
    elif asked and asked != main_grads_dtype(flags.without(_FSDP_GRADS)):
        for name in flags.present("--grad-reduce-in-bf16", "--main-grads-dtype", _FP32_GRADIENTS):
            yield f"{_FSDP_GRADS} {asked} overrides {flags.as_typed(name)}"
    if flags.megatron_fsdp_grad_comm_dtype not in ("auto", dtype):
        remedy = f"; {_FP32_SUM} sums them in fp32" if dtype == "bf16" else ""
        yield f"{flags.as_typed(_FSDP_COMM)} is ignored: gradients travel in {dtype}{remedy}"
