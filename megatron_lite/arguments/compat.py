"""Megatron's flags that are not implemented: some are ignored, the rest are refused by name."""

from fnmatch import fnmatchcase

from megatron_lite.arguments.flag import Flag
from megatron_lite.arguments.values import WORD


def _ignored(switches: str = "", with_value: str = "", with_list: str = "") -> tuple[Flag, ...]:
    return (
        *(Flag(name) for name in switches.split()),
        *(Flag(name, WORD) for name in with_value.split()),
        *(Flag(name, WORD, nargs="+") for name in with_list.split()),
    )


# The manual's "hints". Ignoring one can change speed, memory, rounding or logs, never the maths.
IGNORED_FLAG_GROUPS = {
    "Always so here": _ignored(
        """--calculate-per-token-loss --accumulate-allreduce-grads-in-fp32 --use-mcore-models
        --no-create-attention-mask-in-dataloader --dist-ckpt-optim-fully-reshardable
        --ckpt-fully-parallel-save --ckpt-fully-parallel-load --auto-detect-ckpt-format
        --verify-integrity --no-one-logger"""
    ),
    "No random state exists to save or load": _ignored("--no-save-rng --no-load-rng"),
    "Kernels": _ignored(
        """--no-gradient-accumulation-fusion --attention-softmax-in-fp32
        --apply-query-key-layer-scaling --cross-entropy-loss-fusion --no-rope-fusion
        --no-masked-softmax-fusion --no-persist-layer-norm --no-bias-swiglu-fusion
        --no-bias-dropout-fusion --use-flash-attn --use-cpu-initialization --openai-gelu""",
        with_value="--cross-entropy-fusion-impl --fp8-interval",
    ),
    "Memory (a job that needed one to fit may not fit here)": _ignored(
        "--distribute-saved-activations --grad-reduce-in-bf16 --fp8-param-gather",
        with_value="--empty-unused-memory-level --num-distributed-optimizer-instances",
    ),
    "Communication": _ignored(
        """--overlap-param-gather-with-optimizer-step --tp-comm-overlap --ddp-average-in-collective
        --defer-embedding-wgrad-compute --no-overlap-p2p-communication
        --overlap-p2p-communication-warmup-flush --disable-gloo-process-groups
        --no-async-tensor-model-parallel-allreduce --no-scatter-gather-tensors-in-pipeline""",
        with_value="--tp-comm-overlap-cfg --wgrad-deferral-limit --local-rank --DDP-impl",
        with_list="--cp-comm-type --hierarchical-context-parallel-sizes",
    ),
    "Checkpoint and data I/O": _ignored(
        """--use-persistent-ckpt-worker --no-ckpt-fully-parallel-save --use-dist-ckpt
        --ckpt-assume-constant-structure --async-ckpt-use-cpu-shm --no-mmap-bin-files""",
        with_value="""--dist-ckpt-strictness --dist-ckpt-format --async-strategy --num-workers
        --num-dataset-builder-threads""",
    ),
    "Experts (one dispatcher and one grouped product serve all)": _ignored(
        """--moe-grouped-gemm --moe-use-legacy-grouped-gemm --moe-permute-fusion --moe-router-fusion
        --moe-shared-expert-overlap --moe-enable-deepep --moe-pad-expert-input-to-capacity
        --moe-router-padding-for-fp8 --moe-router-padding-for-quantization
        --overlap-moe-expert-parallel-comm --delay-wgrad-compute""",
        with_value="""--moe-token-dispatcher-type --moe-flex-dispatcher-backend --moe-deepep-num-sms
        --moe-hybridep-num-sms""",
    ),
    "Other": _ignored(
        "--test-mode --log-progress --no-barrier-with-level-1-timing --enable-experimental",
        with_value="--rerun-mode --tensorboard-queue-size",
    ),
}
IGNORED_FLAGS = tuple(flag for group in IGNORED_FLAG_GROUPS.values() for flag in group)

# Reason -> shell patterns of flags. Ignoring these would change the model, the numbers or the data.
REFUSED = {
    "experts work at the full hidden size, and routing weights apply to their outputs": (
        "--moe-latent-size --moe-apply-probs-on-input"
    ),
    "attention is dense and causal, with plain, grouped or latent heads": """
        --experimental-attention-variant --dsa-* --qk-clip --qk-l2-norm""",
    "the model is a GPT-2, Llama or Qwen-style decoder": """--hybrid-* --mamba-* --spec
        --heterogeneous-layers-* --use-mup --mup-* --quick-geglu
        --apply-residual-connection-post-layernorm --init-method-xavier-uniform
        --use-legacy-models""",
    "low precision is --bf16, --fp16 and the FP8 flags that --help lists": """--fp8-* --no-fp8-wgrad
        --fp4-* --use-precision-aware-optimizer""",
    "use --use-distributed-optimizer to shard the optimizer": """--use-torch-fsdp2
        --use-megatron-fsdp --megatron-fsdp-* --data-parallel-sharding-strategy""",
    "use --reset-attention-mask": "--dataloader-inter-document-masking",
    "name the sets, as in --valid-data-path a=PATH b=PATH": "--multiple-validation-sets",
    "use --config": "--yaml-cfg",
    "a checkpoint loads under any layout, so give the one you want": (
        "--use-mp-args-from-checkpoint-args"
    ),
    "code that comes with a model is never run": "--trust-remote-code",
    "there is no such mode of training": """--fim-* --start-eval-at-iter
        --decrease-batch-size-if-needed --phase-transition-iterations --non-persistent-*
        --error-injection-* --export-* --perform-rl-step""",
    "use --micro-batch-size": "--batch-size",
    "use --lr-warmup-fraction": "--warmup",
    "use --tensor-model-parallel-size": "--model-parallel-size",
    "use --recompute-activations": "--checkpoint-activations",
}


def refusal_reason(name: str) -> str | None:
    """Why a flag that is not in the table is refused, if it is one of Megatron's."""
    for reason, patterns in REFUSED.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return reason
    return None
