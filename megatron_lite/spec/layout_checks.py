"""Whether a layout can cut a model and its batches. A refusal names values that would work."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

from megatron_lite.config import Config, ModelConfig, ParallelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.attention import AttentionSpec
from megatron_lite.spec.model import spec_of
from megatron_lite.spec.stages import layers_per_stage


def check_layout(config: Config, batch_sizes: Sequence[int]) -> None:
    """Refuse a layout that cannot split the model, or one of the run's global batch sizes."""
    _check_tensor_parallel(config)
    _check_context_parallel(config)
    _check_expert_parallel(config)
    _check_fp8(config)
    layers_per_stage(config)
    _check_sequence(config)
    if not config.recipe.packs_samples:  # packed samples go to ranks by cost, in any number
        _check_batches(config, batch_sizes)


def tensor_parallel_sizes(model: ModelConfig) -> list[int]:
    """Ranks hold whole query heads, and either whole KV groups or copies of a single one."""
    groups = model.num_query_groups
    sizes = divisors(math.gcd(model.num_attention_heads, *_dense_widths(model).values()))
    return [size for size in sizes if groups % size == 0 or size % groups == 0]


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def one_of(numbers: Iterable[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last


def nearest_multiples(value: int, multiple: int) -> str:
    below = value - value % multiple
    return one_of(n for n in (below, below + multiple) if n)


def _dense_widths(model: ModelConfig) -> dict[str, int]:
    """The widths of the MLPs that TP splits, by flag."""
    has_dense_layers = not model.num_experts or 0 in model.moe_layer_freq
    widths = {
        "--ffn-hidden-size": model.ffn_hidden_size * has_dense_layers,
        "--moe-shared-expert-intermediate-size": model.moe_shared_expert_intermediate_size,
    }
    return {flag: width for flag, width in widths.items() if width}


def _check_tensor_parallel(config: Config) -> None:
    model, tp = config.model, config.layout.tp
    flag = f"--tensor-model-parallel-size {tp}"
    if tp not in (sizes := tensor_parallel_sizes(model)):
        if model.num_attention_heads % tp:
            fault = f"does not divide --num-attention-heads {model.num_attention_heads}"
        elif uneven := [f"{name} {n}" for name, n in _dense_widths(model).items() if n % tp]:
            fault = f"does not divide {uneven[0]}"
        else:
            fault = f"is no divisor or multiple of --num-query-groups {model.num_query_groups}"
        raise ConfigError(f"{flag} {fault}; choose {one_of(sizes)}.")
    if model.mtp_num_layers and model.hidden_size % tp:
        raise ConfigError(
            f"{flag} does not divide --hidden-size {model.hidden_size}, as --mtp-num-layers needs; "
            f"choose {one_of(size for size in sizes if model.hidden_size % size == 0)}."
        )
    if (padded := config.tokenizer.padded_vocab_size) and padded % tp:
        raise ConfigError(
            f"{flag} does not divide --padded-vocab-size {padded}; make that "
            f"{padded + -padded % tp} or leave it out."
        )


def _check_context_parallel(config: Config) -> None:
    layout = config.layout
    heads = config.model.num_attention_heads // layout.tp
    if heads % layout.cp:
        raise ConfigError(
            f"--context-parallel-size {layout.cp} does not divide the {heads} heads that each rank "
            f"has of --num-attention-heads {config.model.num_attention_heads} at "
            f"--tensor-model-parallel-size {layout.tp}; choose {one_of(divisors(heads))}."
        )


def _check_expert_parallel(config: Config) -> None:
    model, layout = config.model, config.layout
    ep_flag, etp = f"--expert-model-parallel-size {layout.ep}", layout.expert_tp
    if not model.num_experts:
        if layout.ep > 1:
            raise ConfigError(f"{ep_flag} needs experts; add --num-experts, or leave it out.")
        return
    if layout.tp > 1 and not layout.sequence_parallel:
        raise ConfigError(
            f"--num-experts with --tensor-model-parallel-size {layout.tp} needs "
            "--sequence-parallel, so that each token is routed once; add that flag."
        )
    ranks = layout.world_size // layout.pp
    etp_flag = f"--expert-tensor-parallel-size {etp}" + " (by default TP)" * (layout.etp is None)
    if etp > 1 and model.mlp_bias:
        raise ConfigError(
            f"{etp_flag} cannot split experts that have biases; give "
            "--expert-tensor-parallel-size 1, or --disable-bias-linear."
        )
    if model.moe_ffn_hidden_size % etp or ranks % etp:
        sizes = divisors(math.gcd(model.moe_ffn_hidden_size, ranks))
        sizes = [n for n in sizes if _places_experts(layout, layout.ep * n)] or sizes
        raise ConfigError(
            f"{etp_flag} must divide --moe-ffn-hidden-size {model.moe_ffn_hidden_size} and the "
            f"{ranks} ranks of a pipeline stage; choose {one_of(sizes)}."
        )
    sizes = divisors(math.gcd(model.num_experts, ranks // etp))
    offered = one_of([n for n in sizes if _places_experts(layout, n * etp)] or sizes)
    if model.num_experts % layout.ep:
        raise ConfigError(
            f"{ep_flag} does not divide --num-experts {model.num_experts}; choose {offered}."
        )
    if layout.ep not in sizes:
        multiple = math.lcm(layout.ep * etp, layout.tp * layout.cp) * layout.pp
        raise ConfigError(
            f"{ep_flag} with {etp_flag} needs a multiple of {multiple} ranks in this layout, and "
            f"the world size is {layout.world_size}; use "
            f"{nearest_multiples(layout.world_size, multiple)} ranks, or an "
            f"--expert-model-parallel-size of {offered}."
        )
    if not _places_experts(layout, layout.ep * etp):
        raise ConfigError(
            f"--use-tp-pp-dp-mapping needs EP x ETP, which is {layout.ep * etp}, to equal TP x CP, "
            f"which is {layout.tp * layout.cp}, or a layer's experts would lie on other pipeline "
            "stages; leave the mapping out."
        )


def _places_experts(layout: ParallelConfig, ranks: int) -> bool:
    """Whether each pipeline stage falls into groups of `ranks` = EP x ETP."""
    if layout.use_tp_pp_dp_mapping and layout.pp > 1:
        return ranks == layout.tp * layout.cp
    return layout.world_size // layout.pp % ranks == 0


def _check_fp8(config: Config) -> None:
    if (fp8 := config.kernels.fp8) is None:
        return
    model, tp, etp = config.model, config.layout.tp, config.layout.expert_tp
    cause = "--fp8-recipe mxfp8" if fp8.recipe == "mxfp8" else "--fp8-format"
    sizes = (
        (
            "--hidden-size",
            model.hidden_size,
            fp8.size_multiple * (tp if model.mtp_num_layers else 1),
        ),
        *((flag, width, fp8.size_multiple * tp) for flag, width in _dense_widths(model).items()),
        ("--moe-ffn-hidden-size", model.moe_ffn_hidden_size, fp8.size_multiple * etp),
        *_latent_sizes(model, fp8.size_multiple, tp),
    )
    for flag, size, multiple in sizes:
        if size % multiple:
            raise ConfigError(
                f"{cause} needs {flag} to be a multiple of {multiple} in this layout, and it "
                f"is {size}; use {nearest_multiples(size, multiple)}, or train without FP8."
            )
    attentions = (layer.attention for layer in spec_of(config).layers)
    for attention in (each for each in attentions if isinstance(each, AttentionSpec)):
        for width in _attention_widths(attention, tp):
            if width % fp8.size_multiple:
                raise ConfigError(
                    f"{cause} needs each rank's attention projections to be a multiple of "
                    f"{fp8.size_multiple} wide, and one is {width} with heads of --kv-channels "
                    f"{model.kv_channels} at --tensor-model-parallel-size {tp}; use --kv-channels "
                    f"{nearest_multiples(model.kv_channels, fp8.size_multiple)}, or train without "
                    "FP8."
                )


def _latent_sizes(model: ModelConfig, multiple: int, tp: int) -> list[tuple[str, int, int]]:
    """The flag, value and multiple of each size that makes up a side of one of MLA's matrices."""
    if not model.multi_latent_attention:
        return []
    for_a_head = multiple // math.gcd(multiple, model.num_attention_heads // tp)
    return [
        ("--q-lora-rank", model.q_lora_rank or 0, multiple),
        ("--kv-lora-rank", model.kv_lora_rank, multiple),
        ("--qk-pos-emb-head-dim", model.qk_pos_emb_head_dim, multiple),
        ("--qk-head-dim", model.qk_head_dim, for_a_head),
        ("--v-head-dim", model.v_head_dim, for_a_head),
    ]


def _attention_widths(attention: AttentionSpec, tp: int) -> list[int]:
    """A rank's inputs of the output projection, and its rows of QKV, which --freeze can split."""
    qkv = (attention.q, attention.k, attention.v)
    fused = groupby(qkv, lambda linear: linear.what_trains)
    rows = [sum(linear.weight.local_shape(tp)[0] for linear in alike) for _, alike in fused]
    return [attention.proj.weight.local_shape(tp)[1], *rows]


def _check_sequence(config: Config) -> None:
    layout, length, multiple = config.layout, config.training.seq_length, config.token_multiple
    if length % multiple:
        causes = {
            f"--context-parallel-size {layout.cp}": layout.cp > 1,
            f"--sequence-parallel over {layout.tp} ranks": layout.sequence_parallel,
            "--fp8-format": config.kernels.fp8 is not None,
        }
        named = " and ".join(cause for cause, applies in causes.items() if applies)
        raise ConfigError(
            f"--seq-length {length} must be a multiple of {multiple} under {named}; "
            f"use {nearest_multiples(length, multiple)}."
        )


def _check_batches(config: Config, sizes: Sequence[int]) -> None:
    training, dp = config.training, config.layout.dp
    multiple = training.micro_batch_size * dp
    size = next((size for size in sizes if size % multiple), None)
    if size is None:
        return
    what = f"--global-batch-size {size}"
    if training.step_batch_size_schedule:
        what = f"the batch size {size} in --step-batch-size-schedule"
    elif training.rampup_batch_size and size != training.global_batch_size:
        what = f"the batch size {size} that --rampup-batch-size passes through"
    fix = f"use {nearest_multiples(size, multiple)}"
    if (common := math.gcd(*sizes)) % dp == 0:
        fix += f", or a --micro-batch-size of {one_of(divisors(common // dp))}"
    raise ConfigError(
        f"{what} is not a multiple of --micro-batch-size {training.micro_batch_size} times the "
        f"data-parallel size {dp}; {fix}."
    )
