"""The state of FP8 delayed scaling, stored as logical tensors beside each matrix's weights.

Transformer Engine reduces every amax over all ranks of a pipeline stage. Those ranks thus hold the
same state, which describes the whole matrix and loads under any layout. Matrices that run as one
product, such as q, k and v, share their state, and each stores a copy of it. An expert's
state is stored by one of the ranks that hold that expert.
"""

from collections import defaultdict

import torch
from torch import Tensor

from megatron_lite.checkpoint.chunks import StoredChunks, read_rows
from megatron_lite.config import Fp8Config, ModelConfig
from megatron_lite.formats.manifest import DelayedScaling
from megatron_lite.kernels.te_linear import DelayedScales
from megatron_lite.model.gpt import GPTModel
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.model import model_spec
from megatron_lite.spec.tensors import ParamSpec, Shape

SCALE, AMAX_HISTORY = "fp8_scale", "fp8_amax_history"  # prefixes of the weight's name
COLUMNS = 3  # the input, the weight and the output's gradient
E4M3_MAX, E5M2_MAX = 448.0, 57344.0


def fp8_shapes(model: ModelConfig, recipe: DelayedScaling) -> dict[str, Shape]:
    kinds = {SCALE: (COLUMNS,), AMAX_HISTORY: (recipe.amax_history_len, COLUMNS)}
    linears = model_spec(model).linears
    return {f"{kind}.{each.weight.name}": kinds[kind] for each in linears for kind in kinds}


class Fp8Scales:
    """The delayed scales of this rank's linear layers."""

    def __init__(self, model: GPTModel, fp8: Fp8Config) -> None:
        self.recipe = DelayedScaling(fp8.format, fp8.margin, fp8.amax_history_len)
        parallel, etp = model.parallel, model.config.layout.expert_tp
        self._saves_dense = parallel.stage.rank == 0
        self._saves_experts = parallel.expert_dp.rank == 0 and parallel.ep.rank % etp == 0
        specs: dict[Tensor, list[ParamSpec]] = defaultdict(list)
        for shard in (shard for block in model.blocks for shard in block.shard_specs()):
            specs[shard.parameter].append(shard.spec)
        # For each layer, the matrices of each of its products.
        self._matrices = {
            module: [specs[weight] for weight in module.weights]
            for module in model.modules()
            if isinstance(module, DelayedScales)
        }

    @staticmethod
    def of(model: GPTModel) -> "Fp8Scales | None":
        """None unless the model trains under delayed scaling. The other recipes have no state."""
        fp8, trains = model.config.kernels.fp8, not model.config.training.skip_train
        return Fp8Scales(model, fp8) if fp8 and fp8.recipe == "delayed" and trains else None

    def sharded_tensors(self) -> list[ShardedTensor]:
        """Copies to save. Each is saved by one rank."""
        return [
            ShardedTensor(f"{kind}.{matrix.name}", tuple(values.shape), (0,) * values.ndim, values)
            for linear, products in self._matrices.items()
            if (self._saves_experts if products[0][0].is_expert else self._saves_dense)
            for kind, of_all in zip((SCALE, AMAX_HISTORY), linear.delayed_scales(), strict=True)
            for matrices, values in zip(products, of_all.contiguous(), strict=True)
            for matrix in matrices
        ]

    def load(self, chunks: StoredChunks, saved: DelayedScaling) -> None:
        """Load the state, converted to this run's format, margin and history length."""
        history_shape = (saved.amax_history_len, COLUMNS)
        # A scale is the format's largest value over amax * 2**margin, so this is a power of two.
        factor = _largest_values(self.recipe) / _largest_values(saved)
        factor *= torch.tensor(2.0) ** (saved.margin - self.recipe.margin)

        def read(kind: str, matrices: list[ParamSpec], shape: Shape) -> Tensor:
            """Stack the matrices' saved values, which differ only after another --freeze."""
            return torch.stack([read_rows(chunks[f"{kind}.{m.name}"], shape) for m in matrices])

        for linear, products in self._matrices.items():
            scales = [read(SCALE, each, (COLUMNS,)).amin(dim=0) * factor for each in products]
            histories = [read(AMAX_HISTORY, each, history_shape).amax(dim=0) for each in products]
            resized = [self._resized(history) for history in histories]
            linear.load_delayed_scales(torch.stack(scales), torch.stack(resized))

    def reset(self) -> None:
        for linear in self._matrices:
            linear.module.reset_fp8_meta_tensors()

    def _resized(self, history: Tensor) -> Tensor:
        """Row 0 collects the next amax, and the other rows run from the oldest to the newest."""
        length = self.recipe.amax_history_len
        past = torch.cat([torch.zeros(length, COLUMNS), history[1:]])
        return torch.cat([history[:1], past[len(past) - (length - 1) :]])


def _largest_values(recipe: DelayedScaling) -> Tensor:
    """The largest finite value of each column's FP8 type."""
    return torch.tensor([E4M3_MAX, E4M3_MAX, E5M2_MAX if recipe.format == "hybrid" else E4M3_MAX])
