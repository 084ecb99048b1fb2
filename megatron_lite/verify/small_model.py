"""The model of a miniature: tiny sizes, with every kind of layer and of frozen tensor kept."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any, TypeVar

from megatron_lite.config import Config, LoraConfig, LoraTarget, ModelConfig, ParallelConfig
from megatron_lite.spec.model import LayerSpec, MlpSpec, MoeSpec, spec_of
from megatron_lite.spec.rotary import has_rope

T = TypeVar("T")

SEQ_LENGTH = 16
VOCABULARY = 257  # a prime: some ranks get padding rows, and some may get nothing else
LORA_RANK = 3


def small_model(
    config: Config, layout: ParallelConfig, layers: int
) -> tuple[ModelConfig, tuple[str, ...], LoraConfig | None]:
    """A model of so many layers that `layout` can split, its frozen tensors, and its adapters."""
    originals = original_layers(config, layers)
    model = _shrink_model(config.model, config.layout.tp, layout, layers)
    model = _shrink_scores(_shrink_positions(_shrink_latents(model)))
    model = _shrink_experts(_shrink_limits(model), layout.ep, originals)
    freeze = _shrink_freeze(config, originals, model.num_experts)
    return model, freeze, _shrink_lora(config, originals)


def original_layers(config: Config, layers: int) -> list[LayerSpec]:
    """The layer that each of a miniature's stands for."""
    return _thinned(spec_of(config).layers, _layer_kind, layers)


def count_kinds_with_blocks(config: Config) -> int:
    """The layers that a miniature needs, to have each of the user's blocks."""
    layers = spec_of(config).layers
    return len(set(map(_layer_kind, layers))) if config.model.blocks else 0


def _shrink_lora(config: Config, originals: Sequence[LayerSpec]) -> LoraConfig | None:
    """Each layer has its original's adapters. Trained tokens are on all ranks, and in batches."""
    if config.lora is None:
        return None
    layers = [*originals, *(depth.layer for depth in spec_of(config).mtp[:2])]
    targets = (
        LoraTarget(module, LORA_RANK, 5.0, (number,))
        for number, layer in enumerate(layers)
        for module in _adapted_in(layer)
    )
    has_rows = config.lora.token_ids or config.training.lora_tokens
    token_ids = tuple(range(0, VOCABULARY, 8)) if has_rows else ()
    return LoraConfig(LORA_RANK, 5.0, tuple(targets), token_ids=token_ids)


def _adapted_in(layer: LayerSpec) -> tuple[str, ...]:
    names = (p.name.removeprefix(f"{layer.name}.") for p in layer.tally if p.is_adapter)
    return tuple(sorted({re.sub(r"\.\d+\.", ".", name).rpartition(".")[0] for name in names}))


def _shrink_model(model: ModelConfig, tp: int, layout: ParallelConfig, layers: int) -> ModelConfig:
    heads = groups = 2 * layout.tp * layout.cp
    if model.num_query_groups < model.num_attention_heads:
        groups = 1 if model.num_query_groups < tp else layout.tp
        groups *= 2 if model.num_query_groups > tp else 1
        heads = math.lcm(2 * groups, layout.tp * layout.cp)
    rotated = (n for n in count(8, 2) if int(n * model.rotary_percent) in range(2, n + 1, 2))
    size = next(rotated) if has_rope(model) else 8
    usual_width = model.num_attention_heads * model.kv_channels == model.hidden_size
    return replace(
        model,
        num_layers=layers,
        mtp_num_layers=min(model.mtp_num_layers, 2),
        hidden_size=heads * size + (0 if usual_width else 8),
        num_attention_heads=heads,
        num_query_groups=groups,
        kv_channels=size,
        ffn_hidden_size=48,
        max_position_embeddings=SEQ_LENGTH,
        vocab_size=0,
        blocks=(),  # the spec is called again for these sizes
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.1,  # large enough for attention to be far from uniform
        embedding_init_method_std=0.1,
    )


def _shrink_latents(model: ModelConfig) -> ModelConfig:
    """No two sizes are equal, so that mixing them up shows. The head so far is the rotated part."""
    if not model.multi_latent_attention:
        return model
    return replace(
        model,
        q_lora_rank=model.q_lora_rank and 12,
        kv_lora_rank=10,
        qk_head_dim=6,
        qk_pos_emb_head_dim=model.kv_channels,
        kv_channels=model.kv_channels + 6,
        v_head_dim=4,
    )


def _shrink_positions(model: ModelConfig) -> ModelConfig:
    """Every third layer goes without RoPE, if any does, and YaRN stretches angles that matter."""
    pattern = tuple(int(n % 3 == 1 or all(model.no_rope_freq)) for n in range(model.num_layers))
    yarn = model.yarn and replace(model.yarn, original_max_position_embeddings=4 * SEQ_LENGTH)
    return replace(model, no_rope_freq=model.no_rope_freq and pattern, yarn=yarn)


def _shrink_scores(model: ModelConfig) -> ModelConfig:
    """A window that most segments outgrow, in every other layer unless in all; a cap that bites."""
    pattern = tuple(1 - n % 2 for n in range(model.num_layers))
    return replace(
        model,
        window_size=None if model.window_size is None else 2,
        window_attn_skip_freq=model.window_attn_skip_freq and pattern,
        softmax_scale=model.softmax_scale and 0.9,
        attn_logit_softcapping=model.attn_logit_softcapping and 0.25,
    )


def _shrink_limits(model: ModelConfig) -> ModelConfig:
    """A gate's clamp and the cap on the logits come down to the size of the values they act on."""
    size = model.init_method_std * math.sqrt(model.hidden_size)
    return replace(
        model,
        activation_func_clamp_value=model.activation_func_clamp_value and size,
        final_logit_softcapping=model.final_logit_softcapping and size / model.logits_divisor,
    )


def _shrink_experts(model: ModelConfig, ep: int, originals: Sequence[LayerSpec]) -> ModelConfig:
    if not model.num_experts:
        return model
    pattern = tuple(int(isinstance(layer.mlp, MoeSpec)) for layer in originals)
    return replace(
        model,
        num_experts=max(8, 2 * ep),
        moe_ffn_hidden_size=24,
        moe_layer_freq=() if all(pattern) else pattern,
        moe_router_topk=min(model.moe_router_topk, 2),
        moe_router_num_groups=model.moe_router_num_groups and 4,
        moe_router_group_topk=model.moe_router_group_topk and min(model.moe_router_group_topk, 2),
        moe_router_group_score_topk=model.moe_router_group_score_topk and 2,
        moe_shared_expert_intermediate_size=model.moe_shared_expert_intermediate_size and 40,
    )


def _shrink_freeze(config: Config, originals: Sequence[LayerSpec], experts: int) -> tuple[str, ...]:
    """The names of the tensors that are frozen as those of the layers' originals are."""
    if config.training.skip_train:
        return ()
    ends = spec_of(config).end_parameters(first=True, last=True)
    names = sorted(p.name for p in ends if not p.trains)
    layers = {f"layers.{number}": layer for number, layer in enumerate(originals)}
    layers |= {depth.layer.name: depth.layer for depth in spec_of(config).mtp}
    for name, layer in layers.items():
        names += [f"{name}{end}" for end in _frozen_in(layer) if ".experts." not in end]
        if isinstance(moe := layer.mlp, MoeSpec):
            for place, expert in enumerate(_thinned(moe.experts, _frozen_in_expert, experts)):
                prefix = f"{name}.mlp.experts.{place}"
                names += [f"{prefix}.{end}" for end in _frozen_in_expert(expert)]
    return tuple(names)


def _frozen_in(layer: LayerSpec) -> tuple[str, ...]:
    moves_bias = isinstance(layer.mlp, MoeSpec) and layer.mlp.updates_expert_bias
    fixed = (p for p in layer.parameters if not (moves_bias if p.role == "buffer" else p.trains))
    return tuple(p.name.removeprefix(layer.name) for p in fixed)


def _frozen_in_expert(expert: MlpSpec) -> tuple[str, ...]:
    return tuple(".".join(p.name.split(".")[-2:]) for p in expert.parameters if not p.trains)


def _layer_kind(layer: LayerSpec) -> tuple[object, ...]:
    """Sparse layers sort last, then those with blocks or adapters, then those frozen least."""
    frozen, blocks = _frozen_in(layer), tuple((b.config.slot, b.config.name) for b in layer.blocks)
    return isinstance(layer.mlp, MoeSpec), blocks, _adapted_in(layer), -len(frozen), frozen


def _thinned(items: Sequence[T], kind: Callable[[T], Any], number: int) -> list[T]:
    """So many of the items that each run of one kind keeps a share.

    Of too many runs, one of each kind is kept; of too many kinds, those that sort last.
    """
    runs = [next(run) for _, run in groupby(items, kind)]
    if len(runs) > number:
        runs = sorted({kind(item): item for item in runs}.values(), key=kind)[-number:]
    return [runs[n * len(runs) // number] for n in range(number)]
