"""The state of FP8 delayed scaling, stored as logical tensors beside each matrix's weights.

Transformer Engine reduces every amax over all ranks of a pipeline stage. Those ranks thus hold the
same state, which describes the whole matrix and loads under any layout. Matrices that run as one
product, such as q, k and v, share their state, and each stores a copy of it.
"""

import torch
from torch import Tensor

from megatron_lite.checkpoint.chunks import StoredChunks, read_rows
from megatron_lite.config import Fp8Config, ModelConfig
from megatron_lite.formats.manifest import DelayedScaling
from megatron_lite.kernels.te_linear import TEFp8Linear
from megatron_lite.model.gpt import GPTModel
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.model import Shape, model_spec

SCALE, AMAX_HISTORY = "fp8_scale", "fp8_amax_history"  # prefixes of the weight's name
COLUMNS = 3  # the input, the weight and the output's gradient
E4M3_MAX, E5M2_MAX = 448.0, 57344.0


def fp8_shapes(model: ModelConfig, recipe: DelayedScaling) -> dict[str, Shape]:
    kinds = {SCALE: (COLUMNS,), AMAX_HISTORY: (recipe.amax_history_len, COLUMNS)}
    linears = (linear for layer in model_spec(model).layers for linear in layer.linears)
    return {f"{kind}.{each.weight.name}": kinds[kind] for each in linears for kind in kinds}


class Fp8Scales:
    """The delayed scales of this rank's linear layers."""

    def __init__(self, model: GPTModel, fp8: Fp8Config) -> None:
        self.recipe = DelayedScaling(fp8.format, fp8.margin, fp8.amax_history_len)
        self._is_main_replica = model.parallel.stage.rank == 0
        shards = [shard for block in model.blocks for shard in block.shard_specs()]
        self._names = {
            module: [shard.spec.name for shard in shards if shard.parameter is module.weight]
            for module in model.modules()
            if isinstance(module, TEFp8Linear)
        }

    @staticmethod
    def of(model: GPTModel) -> "Fp8Scales | None":
        """None unless the model trains under delayed scaling. The other recipes have no state."""
        fp8, trains = model.config.kernels.fp8, not model.config.training.skip_train
        return Fp8Scales(model, fp8) if fp8 and fp8.recipe == "delayed" and trains else None

    def sharded_tensors(self) -> list[ShardedTensor]:
        """Copies to save. One rank of each stage has them all."""
        if not self._is_main_replica:
            return []
        return [
            ShardedTensor(f"{kind}.{name}", tuple(values.shape), (0,) * values.ndim, values)
            for linear, names in self._names.items()
            for kind, values in zip((SCALE, AMAX_HISTORY), linear.delayed_scales(), strict=True)
            for name in names
        ]

    def load(self, chunks: StoredChunks, saved: DelayedScaling) -> None:
        """Load the state, converted to this run's format, margin and history length."""
        history_shape = (saved.amax_history_len, COLUMNS)
        # A scale is the format's largest value over amax * 2**margin, so this is a power of two.
        factor = _largest_values(self.recipe) / _largest_values(saved)
        factor *= torch.tensor(2.0) ** (saved.margin - self.recipe.margin)
        for linear, names in self._names.items():
            scales = [read_rows(chunks[f"{SCALE}.{name}"], (COLUMNS,)) for name in names]
            histories = [read_rows(chunks[f"{AMAX_HISTORY}.{n}"], history_shape) for n in names]
            # These differ only if another --freeze kept the matrices apart in the saving run.
            scale, history = torch.stack(scales).amin(dim=0), torch.stack(histories).amax(dim=0)
            linear.load_delayed_scales(scale * factor, self._resized(history))

    def reset(self) -> None:
        for linear in self._names:
            linear.load_delayed_scales(torch.ones(COLUMNS), self._resized(torch.zeros(1, COLUMNS)))

    def _resized(self, history: Tensor) -> Tensor:
        """Row 0 collects the next amax, and the other rows run from the oldest to the newest."""
        length = self.recipe.amax_history_len
        past = torch.cat([torch.zeros(length, COLUMNS), history[1:]])
        return torch.cat([history[:1], past[len(past) - (length - 1) :]])


def _largest_values(recipe: DelayedScaling) -> Tensor:
    """The largest finite value of each column's FP8 type."""
    return torch.tensor([E4M3_MAX, E4M3_MAX, E5M2_MAX if recipe.format == "hybrid" else E4M3_MAX])
