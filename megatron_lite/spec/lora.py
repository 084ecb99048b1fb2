"""Which linear layers LoRA can adapt, by the names that `LoraTarget` gives them."""

import math
from collections import defaultdict

from megatron_lite.config import Config, ModelConfig
from megatron_lite.spec.model import model_spec, spec_of
from megatron_lite.spec.tensors import module_of


def linear_modules(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Each kind of linear layer, such as `attention.q`, and the layers that have one."""
    found = defaultdict(set)
    for parameter in model_spec(model).tally:
        is_linear = parameter.role == "matrix" and not parameter.in_user_block
        if is_linear and (place := module_of(parameter.name, model)):
            found[place[1]].add(place[0])
    return {module: tuple(sorted(layers)) for module, layers in found.items()}


def describe_lora(config: Config) -> str:
    """The end of a line that counts the model's parameters. Empty without LoRA."""
    if not config.lora:
        return ""
    tally = spec_of(config).tally
    size = sum(n * math.prod(p.shape) for p, n in tally.items() if p.is_adapter)
    layers = sum(n for p, n in tally.items() if p.is_adapter and p.role == "matrix") // 2
    ranks = " and ".join(map(str, sorted({target.rank for target in config.lora.targets})))
    rows = f" and the rows of {n} tokens" if (n := len(config.lora.token_ids)) else ""
    trained = sum(n * math.prod(p.shape) for p, n in tally.items() if p.trains)
    some = f" ({trained:,} train)" if 0 < trained < size else ""
    return (
        f"; frozen, with {size:,} more{some} in LoRA of rank {ranks} on {layers:,} matrices{rows}"
    )
