"""The specs of single parameters, linear layers and norms, from which a model's is built.

A parameter here is a *logical tensor*: the same in every layout, [out, in] if it is a matrix, with
heads in their natural order and no padding rows. Its name is its key in checkpoints and seeds its
initial values, so names never change.
"""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from megatron_lite.config import ModelConfig

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ParamSpec:
    name: str
    shape: Shape
    # A buffer is state that is saved with the weights, in fp32, but is no parameter.
    role: Literal["vocabulary", "matrix", "bias", "gain", "buffer"]
    trains: bool  # whether it has a gradient: not a buffer, nor under --freeze or --skip-train
    tp_axis: int | None = None  # the dimension that TP splits; None if every rank holds it all
    max_tp_shards: int | None = None  # under GQA, TP ranks beyond the KV heads hold copies
    padding: int = 0  # rows added to a vocabulary before it is split
    # The ranks of one model replica that hold copies, and whose gradients must be summed: the TP
    # group (always, or only under sequence parallelism), a KV head's copies, or a pipeline's ends.
    replica_group: Literal["tp", "sp", "kv", "embedding"] | None = None
    init_std: float | None = None  # None fills it with `init_value`
    init_value: float = 0.0
    is_expert: bool = False  # held by one EP rank, and split by ETP in place of TP
    in_qk_norm: bool = False  # for --apply-wd-to-qk-layernorm
    # For Muon. Tensors with the same `fused_name` are rows of one matrix in Megatron.
    fused_name: str | None = None
    in_qkv: bool = False
    is_router: bool = False

    @property
    def has_weight_decay(self) -> bool:
        return self.role in ("vocabulary", "matrix")

    @property
    def has_decoupled_lr(self) -> bool:
        return self.role == "vocabulary"

    def tp_shards(self, tp: int) -> int:
        return 1 if self.tp_axis is None else min(tp, self.max_tp_shards or tp)

    def local_shape(self, tp: int) -> Shape:
        """The shape on one of `tp` ranks, padding included."""
        shape = list(self.shape)
        if self.tp_axis is not None:
            shape[self.tp_axis] = (shape[self.tp_axis] + self.padding) // self.tp_shards(tp)
        return tuple(shape)


@dataclass(frozen=True)
class NormSpec:
    weight: ParamSpec
    bias: ParamSpec | None  # LayerNorm has one, and RMSNorm has none
    epsilon: float | None = None  # None is the model's


@dataclass(frozen=True)
class LinearSpec:
    weight: ParamSpec
    bias: ParamSpec | None
    needs_dgrad: bool  # whether anything before it trains, so that its input needs a gradient

    @property
    def what_trains(self) -> tuple[bool, bool]:
        """Whether the weight and the bias train. Matrices are fused only if these match."""
        return self.weight.trains, self.bias is not None and self.bias.trains


class TensorBuilder:
    """Describes tensors. Call it in the order of the forward pass."""

    def __init__(self, model: ModelConfig, freeze: tuple[str, ...], dgrad: bool = False) -> None:
        self.model, self.freeze = model, freeze
        self.upstream_trains = dgrad  # whether any parameter described so far trains

    def column_linear(
        self, name: str, rows: int, bias: bool, dgrad: bool, columns: int = 0, **tp: Any
    ) -> LinearSpec:
        shape, std = (rows, columns or self.model.hidden_size), self.model.init_method_std
        return LinearSpec(
            self.param(f"{name}.weight", shape, "matrix", init_std=std, tp_axis=0, **tp),
            self.param(f"{name}.bias", (rows,), "bias", tp_axis=0, **tp) if bias else None,
            dgrad,
        )

    def row_linear(
        self, name: str, columns: int, bias: bool, is_expert: bool = False
    ) -> LinearSpec:
        """A projection into the residual stream, whose initial scale shrinks with the depth."""
        hidden, dgrad = self.model.hidden_size, self.upstream_trains
        std = self.model.init_method_std / math.sqrt(2 * self.model.num_layers)
        split = {"tp_axis": 1, "is_expert": is_expert}
        copied = {"is_expert": True} if is_expert else {"replica_group": "sp"}
        return LinearSpec(
            self.param(f"{name}.weight", (hidden, columns), "matrix", init_std=std, **split),
            self.param(f"{name}.bias", (hidden,), "bias", **copied) if bias else None,
            dgrad,
        )

    def replicated_linear(self, name: str, rows: int, bias: bool, **kind: Any) -> LinearSpec:
        shape, dgrad = (rows, self.model.hidden_size), self.upstream_trains
        details = {"init_std": self.model.init_method_std, "replica_group": "sp", **kind}
        return LinearSpec(
            self.param(f"{name}.weight", shape, "matrix", **details),
            self.param(f"{name}.bias", (rows,), "bias", **details) if bias else None,
            dgrad,
        )

    def norm(self, name: str, size: int, group: str | None = "sp", **split: Any) -> NormSpec:
        gain, bias = float(not self.model.apply_layernorm_1p), self.model.normalization != "RMSNorm"
        sharding = {"replica_group": group, **split}
        return NormSpec(
            self.param(f"{name}.weight", (size,), "gain", init_value=gain, **sharding),
            self.param(f"{name}.bias", (size,), "bias", **sharding) if bias else None,
        )

    def param(self, name: str, shape: Shape, role: Any, **details: Any) -> ParamSpec:
        trains = not is_frozen(name, self.freeze)
        self.upstream_trains |= trains
        return ParamSpec(name, shape, role, trains, **details)


def is_frozen(name: str, freeze: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in freeze)
