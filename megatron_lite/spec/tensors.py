"""The specs of single parameters, linear layers and norms, from which a model's is built.

A parameter here is a *logical tensor*: the same in every layout, [out, in] if it is a matrix, with
heads in their natural order and no padding rows. Its name is its key in checkpoints and seeds its
initial values, so names never change.
"""

import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from megatron_lite.config import LoraConfig, ModelConfig, OptimizerConfig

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
    # group (always, or only under sequence parallelism), the ETP group, a KV head's copies, or a
    # pipeline's ends.
    replica_group: Literal["tp", "sp", "etp", "kv", "embedding"] | None = None
    init_std: float | None = None  # None fills it with `init_value`
    init_value: float = 0.0
    init_uniform: bool = False  # False draws from a normal distribution
    is_adapter: bool = False  # added by LoRA: a factor, or the rows of the tokens that it trains
    is_expert: bool = False  # held by one EP rank, and split by ETP in place of TP
    in_qk_norm: bool = False  # for --apply-wd-to-qk-layernorm
    # For Muon. Tensors with the same `fused_name` are rows of one matrix in Megatron.
    fused_name: str | None = None
    in_qkv: bool = False
    is_router: bool = False
    in_user_block: bool = False

    def has_weight_decay(self, settings: OptimizerConfig) -> bool:
        is_decayed_norm = self.in_qk_norm and settings.apply_wd_to_qk_layernorm
        return self.role in ("vocabulary", "matrix") or is_decayed_norm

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
class LoraSpec:
    """The adapter of one frozen matrix, to whose output it adds `scale * B @ A @ dropout(x)`."""

    a: ParamSpec
    b: ParamSpec
    scale: float
    dropout: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@dataclass(frozen=True)
class LinearSpec:
    weight: ParamSpec
    bias: ParamSpec | None
    needs_dgrad: bool  # whether anything before it trains, so that its input needs a gradient
    lora: LoraSpec | None = None

    @property
    def parameters(self) -> list[ParamSpec]:
        factors = (self.lora.a, self.lora.b) if self.lora else ()
        return [parameter for parameter in (self.weight, self.bias, *factors) if parameter]

    @property
    def trains(self) -> bool:
        return any(parameter.trains for parameter in self.parameters)

    @property
    def saves_input(self) -> bool:
        """Whether a weight gradient needs the input: that of the matrix, or of LoRA's A."""
        return self.weight.trains or (self.lora is not None and self.lora.a.trains)

    @property
    def what_trains(self) -> tuple[bool, bool]:
        """Whether the weight and the bias train. Matrices are fused only if these match."""
        return self.weight.trains, self.bias is not None and self.bias.trains


class TensorBuilder:
    """Describes tensors. Call it in the order of the forward pass."""

    def __init__(
        self,
        model: ModelConfig,
        freeze: tuple[str, ...],
        lora: LoraConfig | None,
        dgrad: bool = False,
    ) -> None:
        self.model, self.freeze, self.lora = model, freeze, lora
        self.upstream_trains = dgrad  # whether any parameter described so far trains

    def column_linear(
        self, name: str, rows: int, bias: bool, dgrad: bool, columns: int = 0, **tp: Any
    ) -> LinearSpec:
        shape, std = (rows, columns or self.model.hidden_size), self.model.init_method_std
        return self._linear(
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
        return self._linear(
            self.param(f"{name}.weight", (hidden, columns), "matrix", init_std=std, **split),
            self.param(f"{name}.bias", (hidden,), "bias", **copied) if bias else None,
            dgrad,
        )

    def replicated_linear(self, name: str, rows: int, bias: bool, **kind: Any) -> LinearSpec:
        shape, dgrad = (rows, self.model.hidden_size), self.upstream_trains
        details = {"init_std": self.model.init_method_std, "replica_group": "sp", **kind}
        return self._linear(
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
        is_base = self.lora is not None and not details.get("is_adapter")
        trains = details.pop("trains", True) and not (is_base or is_frozen(name, self.freeze))
        self.upstream_trains |= trains
        return ParamSpec(name, shape, role, trains, **details)

    def _linear(self, weight: ParamSpec, bias: ParamSpec | None, dgrad: bool) -> LinearSpec:
        return LinearSpec(weight, bias, dgrad, self._adapter(weight))

    def _adapter(self, weight: ParamSpec) -> LoraSpec | None:
        """TP splits the factor on the side where it splits the matrix, and copies the other one."""
        if self.lora is None or (place := module_of(weight.name, self.model)) is None:
            return None
        (layer, module), targets = place, self.lora.targets
        matching = (t for t in targets if t.module == module and layer in (t.layers or [layer]))
        if (target := next(matching, None)) is None:
            return None
        split = {key: getattr(weight, key) for key in ("tp_axis", "max_tp_shards", "replica_group")}
        # B beside a row-parallel layer multiplies partial sums, so it always has partial gradients.
        group = "etp" if weight.is_expert else "tp" if weight.tp_axis == 1 else "sp"
        copied = {"replica_group": group}
        of_a, of_b = (split, copied) if weight.tp_axis == 1 else (copied, split)
        kind = {"is_adapter": True, "is_expert": weight.is_expert, "is_router": weight.is_router}
        name, (rows, columns) = weight.name.removesuffix(".weight"), weight.shape
        init = {"init_std": (3 * columns) ** -0.5, "init_uniform": True}  # within 1 / sqrt(columns)
        return LoraSpec(
            self.param(f"{name}.lora_a", (target.rank, columns), "matrix", **kind, **of_a, **init),
            self.param(f"{name}.lora_b", (rows, target.rank), "matrix", **kind, **of_b),
            target.alpha / target.rank,
            self.lora.dropout,
        )


def module_of(weight: str, model: ModelConfig) -> tuple[int, str] | None:
    """A matrix's layer number and its module in that layer, without an expert's number.

    MTP's layers are numbered on from the last. None is a tensor outside all layers.
    """
    if not (match := re.fullmatch(r"(?:layers\.(\d+)|mtp\.(\d+)\.layer)\.(.+)\.weight", weight)):
        return None
    layer = int(match[1]) if match[1] else model.num_layers + int(match[2])
    return layer, re.sub(r"\.\d+\.", ".", match[3])


def is_frozen(name: str, freeze: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in freeze)
