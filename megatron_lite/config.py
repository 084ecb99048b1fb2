"""The frozen configuration of a run. A field that a flag sets directly has that flag's name.

Values are derived and checked by `arguments`. Two are known only once files have been opened, and
are filled in by the recipe: the size of the vocabulary, and the length of a run given in epochs.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

from megatron_lite.errors import ConfigError
from megatron_lite.user_code import Extension

RecipeName = Literal["pretrain", "sft", "dpo"]
FP32_MAX, FP32_TINY = (2 - 2**-23) * 2.0**127, 2.0**-126  # the range of its normal numbers


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's RoPE scaling, which stretches the long wavelengths."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


@dataclass(frozen=True)
class YarnScaling:
    """YaRN, which stretches the long wavelengths of RoPE and scales its cosines and sines."""

    factor: float = 1.0
    original_max_position_embeddings: int = 4096
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 1.0
    mscale_all_dim: float = 0.0
    round_to_int: bool = True
    attention_factor: float | None = None  # on cosines and sines; None derives it from the mscales

    def gain(self, mscale: float) -> float:
        """YaRN's factor on queries and keys, which keeps attention sharp in the longer context."""
        return 1 + 0.1 * mscale * math.log(self.factor) if self.factor > 1 else 1.0


@dataclass(frozen=True)
class BlockTensor:
    """A parameter of a user's block. Checkpoints store it, so its names never change."""

    name: str  # within the block
    shape: tuple[int, ...]  # of the logical tensor
    tp_axis: int | None = None
    init_std: float | None = None  # None: the block's constructor gives its values
    trains: bool = True


@dataclass(frozen=True)
class BlockConfig:
    """A user's attention or MLP block, as far as it can be known without its code."""

    layer: int
    slot: Literal["attention", "mlp"]
    name: str  # of its class, as module:name
    tensors: tuple[BlockTensor, ...] = ()
    flops_per_token: int | None = None  # of the forward pass; None: counted from its matrices
    flops_per_pair: int | None = None  # None: those of the attention that it replaces
    loss_names: tuple[str, ...] = ()
    loss_coefficients: tuple[float, ...] = ()

    @property
    def place(self) -> str:
        """The prefix of its tensors' logical names."""
        return f"layers.{self.layer}.{self.slot}"

    @property
    def is_parallel(self) -> bool:
        return any(tensor.tp_axis is not None for tensor in self.tensors)

    def __str__(self) -> str:
        return f"the block {self.name} at {self.place}"


@dataclass(frozen=True)
class ModelConfig:
    num_layers: int
    hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    ffn_hidden_size: int
    max_position_embeddings: int
    vocab_size: int = 0  # without padding; 0 until the tokenizer is known
    padded_vocab_size: int = 0
    position_embedding_type: Literal["learned_absolute", "rope", "none"] = "learned_absolute"
    rotary_base: float = 10000.0
    rotary_percent: float = 1.0
    rotary_interleaved: bool = False
    rotary_seq_len_interpolation_factor: float | None = None
    rope_scaling: RopeScaling | None = None
    normalization: Literal["LayerNorm", "RMSNorm"] = "LayerNorm"
    norm_epsilon: float = 1e-5
    apply_layernorm_1p: bool = False
    qk_layernorm: bool = False
    activation: Literal[
        "gelu_tanh", "gelu", "squared_relu", "swiglu", "geglu_tanh", "geglu", "quick_geglu"
    ] = "gelu_tanh"
    qkv_bias: bool = True
    projection_bias: bool = True
    mlp_bias: bool = True
    tied_embeddings: bool = True
    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    init_method_std: float = 0.02
    embedding_init_method_std: float = 0.02
    qk_layernorm_across_heads: bool = False
    # The form of a layer.
    norm_placement: Literal["pre", "post", "sandwich"] = "pre"  # of a branch: input, output, both
    parallel_residual: bool = False
    parallel_residual_shared_norm: bool = False  # the MLP reads the output of attention's norm
    glu_linear_offset: float = 0.0
    activation_func_clamp_value: float | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    final_logit_softcapping: float | None = None
    # Attention's scores.
    window_size: int | None = None  # the earlier keys that a query sees: `sliding_window` - 1
    window_attn_skip_freq: tuple[int, ...] = ()  # for each layer, 1 if windowed; empty if all are
    softmax_type: Literal["vanilla", "off-by-one", "learnable"] = "vanilla"
    softmax_scale: float | None = None  # None: one over the root of the head size
    attn_logit_softcapping: float | None = None
    attention_output_gate: bool = False
    # Rotary positions.
    yarn: YarnScaling | None = None
    no_rope_freq: tuple[int, ...] = ()  # for each layer, 1 if it has no RoPE; empty if all have it
    window_rotary_base: float | None = None  # windowed layers use this base, and no scaling
    # Multi-latent attention (MLA). Without it, the fields below keep their defaults. With it,
    # `kv_channels` is `qk_head_dim + qk_pos_emb_head_dim`, and `qkv_bias` is the down projections'.
    multi_latent_attention: bool = False
    q_lora_rank: int | None = None
    kv_lora_rank: int = 32
    qk_head_dim: int = 128
    qk_pos_emb_head_dim: int = 64
    v_head_dim: int = 128
    latent_norm_epsilon: float | None = None  # None is `norm_epsilon`
    # Multi-token prediction (MTP).
    mtp_num_layers: int = 0
    mtp_use_repeated_layer: bool = False
    # Mixture of experts.
    num_experts: int = 0  # 0 is a dense model, in which the fields below keep their defaults
    moe_ffn_hidden_size: int = 0
    moe_layer_freq: tuple[int, ...] = ()  # for each layer, 1 if it has experts; empty if all do
    moe_router_topk: int = 2
    moe_router_score_function: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    moe_router_pre_softmax: bool = False
    moe_router_topk_scaling_factor: float | None = None
    moe_router_num_groups: int | None = None
    moe_router_group_topk: int | None = None
    moe_router_group_score_topk: int | None = None  # None is `topk // group_topk`, as in Megatron
    moe_router_enable_expert_bias: bool = False
    moe_shared_expert_intermediate_size: int | None = None
    moe_shared_expert_gate: bool = False
    blocks: tuple[BlockConfig, ...] = ()  # the user's own, once --spec has been called

    @property
    def gated_linear_unit(self) -> bool:
        """Whether an MLP has a gate matrix beside its up projection."""
        return self.activation in ("swiglu", "geglu_tanh", "geglu", "quick_geglu")

    @property
    def has_plain_swiglu(self) -> bool:
        is_plain = not (self.glu_linear_offset or self.activation_func_clamp_value)
        return self.activation == "swiglu" and is_plain

    def without_experts(self) -> Self:
        """The dense model that has an MLP in place of each layer's experts."""
        names = [name for name in vars(self) if name.startswith("moe_")]
        return replace(self, num_experts=0, **{name: getattr(ModelConfig, name) for name in names})


# These leave the meaning of trained weights alone, so a run may differ in them from its checkpoint.
TRAINING_ONLY_FIELDS = frozenset(
    {"hidden_dropout", "attention_dropout", "init_method_std", "embedding_init_method_std"}
)


MAX_LORA_RANK = 2**14


@dataclass(frozen=True)
class LoraTarget:
    """The adapters of one kind of linear layer. Checkpoints store it, so its names never change."""

    module: str  # its name within a layer, such as "attention.q" or "mlp.experts.up"
    rank: int
    alpha: float
    layers: tuple[int, ...] = ()  # empty: all that have the module, and those of MTP


@dataclass(frozen=True)
class LoraConfig:
    """LoRA. Only an adapter from PEFT has targets with a rank or an alpha of their own."""

    rank: int
    alpha: float
    targets: tuple[LoraTarget, ...]
    dropout: float = 0.0
    token_ids: tuple[int, ...] = ()  # ascending: the tokens whose rows train too


# Each load-balancing loss, and the key under which Megatron logs it.
BALANCING_LOSSES = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}


@dataclass(frozen=True)
class RouterConfig:
    """How the routers of a sparse model train. A run never inherits these from a checkpoint."""

    moe_router_load_balancing_type: tuple[str, ...] = ("aux_loss",)
    moe_aux_loss_coeff: tuple[float, ...] = (0.0,)  # one for each type
    moe_z_loss_coeff: float | None = None
    moe_input_jitter_eps: float | None = None
    moe_router_bias_update_rate: float = 1e-3
    moe_expert_capacity_factor: float | None = None  # None drops no token
    moe_token_drop_policy: Literal["probs", "position"] = "probs"
    moe_router_dtype: Literal["fp32", "fp64"] | None = None
    moe_router_force_load_balancing: bool = False

    @property
    def loss_coefficients(self) -> dict[str, float]:
        """The coefficients of the auxiliary losses in use, by logged key."""
        types = zip(self.moe_router_load_balancing_type, self.moe_aux_loss_coeff, strict=True)
        losses = {BALANCING_LOSSES[kind]: c for kind, c in types if c and kind in BALANCING_LOSSES}
        return losses | ({"z_loss": self.moe_z_loss_coeff} if self.moe_z_loss_coeff else {})


# What --recompute-modules can name. Without that flag, selective recomputation covers attention and
# the activation function of every kind of MLP.
RECOMPUTE_MODULES = (
    "core_attn", "layernorm", "mla_up_proj", "mlp", "moe", "moe_act", "shared_experts",
)  # fmt: skip
_SELECTIVE_DEFAULT = ("core_attn", "mlp_act", "moe_act", "shared_experts_act")


@dataclass(frozen=True)
class ParallelConfig:
    """The parallel layout, gradient communication and recomputation. None changes the maths."""

    tp: int = 1
    cp: int = 1
    dp: int = 1
    pp: int = 1
    use_tp_pp_dp_mapping: bool = False
    ep: int = 1
    etp: int | None = None  # None is `tp`
    sequence_parallel: bool = False
    pipeline_schedule: Literal["1f1b", "zero-bubble"] = "1f1b"
    virtual_stages: int = 1  # model chunks on each pipeline rank
    microbatch_group_size: int | None = None  # of the interleaved schedule; None is `pp`
    decoder_first_pipeline_num_layers: int | None = None
    decoder_last_pipeline_num_layers: int | None = None
    account_for_embedding_in_pipeline_split: bool = False
    account_for_loss_in_pipeline_split: bool = False
    balance_pipeline_stages: bool = False
    pipeline_model_parallel_layout: str | None = None  # written out, as in "Ett|ttt|tmL"
    use_distributed_optimizer: bool = False  # ZeRO-1, 2 and 3
    shards_grads: bool = False  # ZeRO-2 and 3
    shards_params: bool = False  # ZeRO-3
    fp8_param_gather: bool = False  # shard the 16-bit weights of which each rank has FP8 copies
    num_distributed_optimizer_instances: int = 1  # copies of the sharded state
    expert_num_distributed_optimizer_instances: int | None = None  # None is the same
    shards_outer_optimizer: bool = False  # across those copies; only with `shards_grads`
    overlap_grad_reduce: bool = False
    overlap_param_gather: bool = False
    ddp_bucket_size: int | None = None
    ddp_reduce_scatter_with_fp32_accumulation: bool = False
    recompute_granularity: Literal["full", "selective"] | None = None
    recompute_method: Literal["uniform", "block"] = "uniform"
    recompute_num_layers: int = 1
    recompute_modules: tuple[str, ...] = ()
    moe_layer_recompute: bool = False
    # Activation offloading is not done. These only size the warning that says so.
    fine_grained_activation_offloading: bool = False
    cpu_offloading_num_layers: int = 0

    def recomputes(self, module: str) -> bool:
        """Whether this part of a layer is recomputed by itself, and not within a larger one."""
        is_selective = self.recompute_granularity == "selective"
        chosen = {*(self.recompute_modules or _SELECTIVE_DEFAULT)} if is_selective else set()
        if self.moe_layer_recompute and self.recompute_granularity != "full":
            chosen.add("moe")
        is_inside_moe = module.startswith(("moe_", "shared_experts"))
        return module in chosen and not (is_inside_moe and "moe" in chosen)

    @property
    def world_size(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    @property
    def expert_tp(self) -> int:
        """ETP: the ranks that split each expert."""
        return self.etp or self.tp

    @property
    def expert_dp(self) -> int:
        """EDP: the replicas of each expert. Experts use the same ranks, cut up a second time."""
        return self.tp * self.cp * self.dp // (self.expert_tp * self.ep)

    @property
    def optimizer_instances(self) -> int:
        """The copies of the dense parameters' sharded state: as many as divide the replicas."""
        return math.gcd(self.num_distributed_optimizer_instances, self.dp * self.cp)

    @property
    def expert_optimizer_instances(self) -> int:
        wanted = self.expert_num_distributed_optimizer_instances
        return math.gcd(wanted or self.num_distributed_optimizer_instances, self.expert_dp)


@dataclass(frozen=True)
class Fp8Config:
    format: Literal["e4m3", "hybrid"] = "hybrid"
    recipe: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] = "delayed"
    margin: int = 0
    amax_history_len: int = 1
    amax_compute_algo: Literal["most_recent", "max"] = "most_recent"

    @property
    def size_multiple(self) -> int:
        """Both sides of each matrix that a rank multiplies must be multiples of this."""
        return 32 if self.recipe == "mxfp8" else 16


@dataclass(frozen=True)
class KernelConfig:
    # No flag selects float64: `verify` and the tests use it to compare layouts.
    dtype: Literal["float32", "bfloat16", "float16", "float64"] = "float32"
    transformer_impl: Literal["local", "transformer_engine"] | None = None  # None: TE if it runs
    attention_backend: Literal["auto", "flash", "fused"] = "auto"
    fp8: Fp8Config | None = None
    first_last_layers_bf16: bool = False
    num_layers_at_start_in_bf16: int = 1
    num_layers_at_end_in_bf16: int = 1
    deterministic_mode: bool = False
    disable_bf16_reduced_precision_matmul: bool = False


@dataclass(frozen=True)
class TrainingConfig:
    seq_length: int
    micro_batch_size: int
    global_batch_size: int  # the flag's value; a ramp-up or a schedule can vary the real size
    train_iters: int | None = None  # None until the recipe converts `train_epochs`
    train_samples: int | None = None  # if this flag is given, `train_iters` is derived from it
    train_epochs: float | None = None
    rampup_batch_size: tuple[int, int, int] | None = None
    step_batch_size_schedule: tuple[tuple[int, int], ...] = ()  # (consumed samples, batch size)
    seed: int = 1234
    skip_train: bool = False
    freeze: tuple[str, ...] = ()  # shell patterns over logical tensor names
    lora_tokens: tuple[str, ...] = ()  # under LoRA, those that this command adds
    iterations_to_skip: tuple[int, ...] = ()
    skip_grad_spikes: float | None = None  # a multiple of the recent median gradient norm
    mtp_loss_scaling_factor: float = 0.1
    check_for_nan_in_loss_and_grad: bool = True
    check_weight_hash_across_dp_replicas_interval: int | None = None
    train_sync_interval: int | None = None
    manual_gc: bool = False
    manual_gc_interval: int = 0
    manual_gc_eval: bool = True
    hooks: tuple[str, ...] = ()


@dataclass(frozen=True)
class ScheduleConfig:
    """Learning rate and weight decay, as the flags gave them."""

    lr: float = 0.0
    min_lr: float = 0.0
    decoupled_lr: float | None = None
    decoupled_min_lr: float | None = None
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "linear"
    lr_decay_iters: int | None = None
    lr_decay_samples: int | None = None
    lr_warmup_init: float = 0.0
    lr_warmup_fraction: float | None = None
    lr_warmup_iters: int = 0
    lr_warmup_samples: int = 0
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"
    lr_wsd_decay_iters: int | None = None
    lr_wsd_decay_samples: int | None = None
    weight_decay_incr_style: Literal["constant", "linear", "cosine"] = "constant"
    start_weight_decay: float = 0.01  # both are --weight-decay under the constant style
    end_weight_decay: float = 0.01
    # Set where the batch size varies and the lengths are in iterations: the schedule then counts
    # every update as this many samples. None: it counts the samples that each update really had.
    samples_per_iteration: int | None = None


StorageDtype = Literal["fp32", "bf16"]
OptimizerName = Literal["adam", "sgd", "muon", "user"]  # the last is `Extensions.optimizer`


@dataclass(frozen=True)
class OptimizerConfig:
    optimizer: OptimizerName = "adam"
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_eps: float = 1e-8
    sgd_momentum: float = 0.9
    muon_momentum: float = 0.9
    muon_nesterov: bool = False
    muon_num_ns_steps: int = 5
    muon_coefficient_type: str = "quintic"
    muon_scale_mode: Literal["spectral", "unit_rms_norm", "shape_scaling"] = "spectral"
    muon_extra_scale_factor: float = 1.0
    muon_fp32_matmul_prec: Literal["low", "medium", "high"] = "medium"
    muon_no_split_qkv: bool = False
    muon_tp_mode: Literal["duplicated", "distributed", "blockwise"] = "duplicated"
    muon_scalar_optimizer: Literal["adam", "lion"] = "adam"  # for what Muon does not take
    moe_router_skip_muon: bool = False
    lion_beta1: float = 0.95
    lion_beta2: float = 0.98
    apply_wd_to_qk_layernorm: bool = False
    clip_grad: float = 1.0
    loss_scale: float | None = None
    initial_loss_scale: float = 2.0**32
    min_loss_scale: float = 1.0
    loss_scale_window: int = 1000
    hysteresis: int = 2
    # How the state is stored. The update is always computed in fp32, as the master weights are.
    main_grads_dtype: StorageDtype = "fp32"  # "bf16" only in a bf16 model
    exp_avg_dtype: StorageDtype = "fp32"
    exp_avg_sq_dtype: StorageDtype = "fp32"


TIKTOKEN_VOCAB_SIZE = 2**17  # without --vocab-size; special tokens included


@dataclass(frozen=True)
class TokenizerConfig:
    tokenizer_type: str = "GPT2BPETokenizer"
    vocab_file: str | None = None
    merge_file: str | None = None
    tokenizer_model: str | None = None
    vocab_size: int | None = None
    null_tokenizer_eod_id: int | None = None
    make_vocab_size_divisible_by: int = 128
    padded_vocab_size: int | None = None
    chat_template: str | None = None  # a file
    add_special_tokens: tuple[str, ...] = ()
    tiktoken_pattern: Literal["v1", "v2"] = "v2"
    tiktoken_num_special_tokens: int = 1000
    tiktoken_special_tokens: tuple[str, ...] = ()  # empty: Megatron's seven
    eos_token: str | None = None  # of a Hugging Face tokenizer, in place of what its files name


@dataclass(frozen=True)
class ModelSource:
    """Where a Hugging Face model's files are: in a folder, or at one commit on the Hub."""

    location: str
    commit: str | None = None  # None for a folder
    files: tuple[str, ...] | None = None  # those of the commit, once the Hub has listed them


@dataclass(frozen=True)
class Blend:
    """Dataset prefixes (files, in SFT) with their unnormalised weights."""

    paths: tuple[str, ...]
    weights: tuple[float, ...] | None = None
    names: tuple[str, ...] | None = None  # given as NAME=PATH: each is then a set of its own


@dataclass(frozen=True)
class DataConfig:
    data_path: Blend | None = None
    split: tuple[float, float, float] | None = None  # train, valid, test; not normalised
    train_data_path: Blend | None = None
    valid_data_path: Blend | None = None
    test_data_path: Blend | None = None
    mock_data: bool = False
    data_cache_path: str | None = None
    dataloader_type: Literal["single", "cyclic"] = "single"
    data_sharding: bool = True
    mid_level_dataset_surplus: float = 0.005
    eod_mask_loss: bool = False
    reset_position_ids: bool = False
    reset_attention_mask: bool = False


@dataclass(frozen=True)
class RecipeConfig:
    """A kind of training. Class attributes say how it differs; fields are its own flags' values.

    Other modules read these facts, and never test which recipe they have. A new recipe is a
    subclass in `RECIPES`, and a module of `recipes` with a `build_workload`.
    """

    name: ClassVar[RecipeName]  # its command, its module in `recipes`, and its name in a checkpoint
    title: ClassVar[str]  # its name in messages
    summary: ClassVar[str]  # for --help
    flag: ClassVar[str | None] = None  # selects it under another recipe's command
    packs_samples: ClassVar[bool] = False  # of any length, and any number in a microbatch
    sequences_per_sample: ClassVar[int] = 1  # --seq-length limits each
    metric_names: ClassVar[tuple[str, ...]] = ()  # logged beside the loss
    default_split: ClassVar[tuple[float, float, float] | None] = None  # None: left to its module
    default_epochs: ClassVar[float | None] = None  # None: the run's length must be given
    default_eval_steps: ClassVar[int] = 0
    evaluates_by_default: ClassVar[bool] = False
    needs_save_interval: ClassVar[bool] = False
    takes_user_sets: ClassVar[bool] = False  # validation sets passed from Python, with no flag
    logs_training: ClassVar[bool] = True  # start-up names the first iteration and MFU's basis
    model_advice: ClassVar[str] = ""  # for --help, and for the error that the model is missing

    def loss_settings(self) -> dict[str, object]:
        """Its flags that change the loss. Stored in checkpoints, which all have `train_on`."""
        return {"train_on": None}


@dataclass(frozen=True)
class PretrainConfig(RecipeConfig):
    name, title = "pretrain", "pretraining"
    summary = "pretrain a GPT, with Megatron's flags"
    default_split, default_eval_steps = (969.0, 30.0, 1.0), 100
    evaluates_by_default = needs_save_interval = True


@dataclass(frozen=True)
class SftConfig(RecipeConfig):
    name: ClassVar[RecipeName] = "sft"
    title = "SFT"
    flag: ClassVar[str | None] = "--sft"
    summary = "fine-tune a model on conversations"
    default_epochs = 1.0
    packs_samples = takes_user_sets = True
    model_advice = "--pretrained-checkpoint supplies the architecture, dropout and tokenizer."

    train_on: Literal["assistant", "last-turn", "all"] = "assistant"
    sft_tokenizer_prompt_format: Literal["default", "identity"] | None = None
    skip_bad_rows: bool = False
    valid_streaming: bool = False

    def loss_settings(self) -> dict[str, object]:
        return {"train_on": self.train_on}


@dataclass(frozen=True)
class DpoConfig(SftConfig):
    name, title, flag = "dpo", "DPO", None
    summary = "tune a model on pairs of a chosen and a rejected reply"
    sequences_per_sample = 2
    metric_names = ("reward_margin", "reward_accuracy")
    takes_user_sets = False

    dpo_beta: float = 0.1
    dpo_loss: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    dpo_sft_weight: float = 0.0

    def loss_settings(self) -> dict[str, object]:
        own = {name: value for name, value in vars(self).items() if name.startswith("dpo_")}
        return super().loss_settings() | own


RECIPES = {recipe.name: recipe for recipe in (PretrainConfig, SftConfig, DpoConfig)}


@dataclass(frozen=True)
class EvalConfig:
    enabled: bool = True  # False: nothing is scored, not even at the end
    interval: int | None = None
    steps: int = 100  # a cap, in global batches; 0 scores each set whole
    global_batch_size: int = 1
    micro_batch_size: int = 1
    at_start: bool = False
    early_stopping_patience: int | None = None
    prompts: str | None = None  # a file to generate for, also where nothing is scored
    max_new_tokens: int = 128


@dataclass(frozen=True)
class GenerationConfig:
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all tokens
    top_p: float = 1.0
    seed: int = 1234
    micro_batch_size: int = 8  # the prompts that a replica decodes together


@dataclass(frozen=True)
class CheckpointConfig:
    save: str | None = None
    load: str | None = None
    pretrained_checkpoint: str | None = None  # --lora-adapter, where that is given
    continues_adapter: bool = False  # its adapter trains on; otherwise that is merged
    lora_base: tuple[str, ...] = ()  # places to look first for the base of an adapter
    save_interval: int | None = None
    save_retain_interval: int | None = None
    keep_last_checkpoints: int | None = None
    keep_best_checkpoint: bool = False
    async_save: bool = False
    save_optim: bool = True
    load_optim: bool = True
    finetune: bool = False  # --moe-use-upcycling implies it, unless --load is the --save folder
    moe_use_upcycling: bool = False
    ckpt_step: int | None = None
    exit_on_missing_checkpoint: bool = False
    override_opt_param_scheduler: bool = False
    use_checkpoint_opt_param_scheduler: bool = False


@dataclass(frozen=True)
class LoggingConfig:
    log_interval: int = 100
    logging_level: int | None = None  # as in Python's `logging`
    log_throughput: bool = False
    log_params_norm: bool = False
    log_num_zeros_in_grad: bool = False
    metrics_file: str | None = None
    timing_log_level: int = 0
    timing_log_option: Literal["minmax", "max", "all"] = "minmax"
    tensorboard_dir: str | None = None
    tensorboard_log_interval: int = 1
    log_timers_to_tensorboard: bool = False
    log_memory_to_tensorboard: bool = False
    log_validation_ppl_to_tensorboard: bool = False
    log_world_size_to_tensorboard: bool = False
    moe_per_layer_logging: bool = False
    log_memory_interval: int | None = None
    wandb_project: str | None = None
    wandb_exp_name: str | None = None
    wandb_entity: str | None = None
    wandb_save_dir: str | None = None
    log_straggler: bool = False
    disable_straggler_on_startup: bool = False
    straggler_minmax_count: int = 1
    straggler_ctrlr_port: int | None = None  # None: no port is opened
    profile: bool = False
    use_pytorch_profiler: bool = False
    profile_step_start: int = 10
    profile_step_end: int = 12
    profile_ranks: tuple[int, ...] = ()  # empty: all of them

    @property
    def is_quiet(self) -> bool:
        """Above INFO, a run prints only its results and warnings."""
        return (self.logging_level or 0) > 20


@dataclass(frozen=True)
class ClusterConfig:
    distributed_backend: Literal["nccl", "gloo"] = "nccl"
    distributed_timeout_minutes: float = 10
    hang_timeout_seconds: float = 480
    startup_timeout_seconds: float = 4800
    save_timeout_seconds: float = 4800
    exit_signal_handler: bool = False
    exit_signal: str = "SIGTERM"
    exit_duration_in_mins: float | None = None
    exit_interval: int | None = None
    exit_status_file: str | None = None


# The configs whose fields take the flag of the same name, and give it its default.
FLAG_CONFIGS = (
    ModelConfig, ParallelConfig, KernelConfig, TrainingConfig, ScheduleConfig, OptimizerConfig,
    TokenizerConfig, DataConfig, CheckpointConfig, LoggingConfig, ClusterConfig, RouterConfig,
    *RECIPES.values(),
)  # fmt: skip


@dataclass(frozen=True)
class Extensions:
    """The user's own code in a run, besides hooks. A checkpoint records these fields' names."""

    spec: Extension | None = None
    loss: Extension | None = None
    optimizer: Extension | None = None
    train_data: Extension | None = None

    @property
    def given(self) -> dict[str, Extension]:
        return {kind: extension for kind, extension in vars(self).items() if extension}


@dataclass(frozen=True)
class Config:
    model: ModelConfig
    training: TrainingConfig
    layout: ParallelConfig = ParallelConfig()
    kernels: KernelConfig = KernelConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig = DataConfig()
    recipe: RecipeConfig = PretrainConfig()
    evaluation: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()
    cluster: ClusterConfig = ClusterConfig()
    router: RouterConfig = RouterConfig()
    lora: LoraConfig | None = None
    pretrained_source: ModelSource | None = None  # all ranks take rank 0's at start-up
    extensions: Extensions = Extensions()
    # Each flag's final value, by its attribute in Megatron's `args`. Only hooks read these.
    flag_values: tuple[tuple[str, object], ...] = field(default=(), compare=False, repr=False)

    def with_vocabulary(self, tokenizer_size: int) -> Self:
        """Size the embeddings for a tokenizer. A pretrained model never loses rows."""
        size = max(self.model.vocab_size, tokenizer_size)
        multiple = self.tokenizer.make_vocab_size_divisible_by * self.layout.tp
        padded = self.tokenizer.padded_vocab_size or math.ceil(size / multiple) * multiple
        if padded < size:
            raise ConfigError(
                f"--padded-vocab-size {padded} is smaller than the vocabulary of {size} tokens; "
                f"give {math.ceil(size / multiple) * multiple} or leave the flag out."
            )
        return replace(self, model=replace(self.model, vocab_size=size, padded_vocab_size=padded))

    def with_trained_tokens(self, ids: Iterable[int]) -> Self:
        """Under LoRA, also train these tokens' rows of the frozen embeddings and output layer."""
        if self.lora is None:
            return self
        token_ids = tuple(sorted({*self.lora.token_ids, *ids}))
        return replace(self, lora=replace(self.lora, token_ids=token_ids))

    @property
    def metric_names(self) -> tuple[str, ...]:
        """What a step logs beside its loss, apart from the routers' and MTP's own."""
        of_blocks = dict.fromkeys(name for block in self.model.blocks for name in block.loss_names)
        of_loss = ("cross_entropy",) if self.extensions.loss else ()
        return (*self.recipe.metric_names, *of_loss, *of_blocks)

    @property
    def micro_batch_size(self) -> int:
        """That of training, or under --skip-train that of evaluation."""
        return (self.evaluation if self.training.skip_train else self.training).micro_batch_size

    @property
    def sample_length(self) -> int:
        """The most tokens in one of the samples that batch sizes count."""
        return self.recipe.sequences_per_sample * self.training.seq_length

    @property
    def token_multiple(self) -> int:
        """Microbatch lengths are multiples of this, as CP, sequence parallelism and FP8 need."""
        multiple = self.layout.cp * (self.layout.tp if self.layout.sequence_parallel else 1)
        if self.kernels.fp8:
            multiple *= self.kernels.fp8.size_multiple
        return multiple
