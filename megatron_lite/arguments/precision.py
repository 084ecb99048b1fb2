"""Parses the flags that choose how gradients and Adam's moments are stored."""

from megatron_lite.arguments.flag import Flags
from megatron_lite.errors import ConfigError

_SWITCH = "--use-precision-aware-optimizer"
_NEED_THE_SWITCH = (
    "--main-grads-dtype",
    "--main-params-dtype",
    "--exp-avg-dtype",
    "--exp-avg-sq-dtype",
)


def main_grads_dtype(flags: Flags) -> str:
    """The type of the gradient buffer. Only a bf16 model has bf16 gradients."""
    narrow = [name for name in flags.present(*_NEED_THE_SWITCH) if flags.given[name] == "bf16"]
    if narrow and not flags.use_precision_aware_optimizer:
        raise ConfigError(f"{flags.as_typed(narrow[0])} needs {_SWITCH}; add that flag.")
    is_asked_for = flags.grad_reduce_in_bf16 or flags.main_grads_dtype == "bf16"
    return "bf16" if is_asked_for and flags.bf16 else "fp32"
