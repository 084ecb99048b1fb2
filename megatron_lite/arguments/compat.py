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
        --verify-integrity --no-one-logger --disable-msc --mla-down-proj-fusion"""
    ),
    "No random state exists to save or load": _ignored(
        "--no-save-rng --no-load-rng --te-rng-tracker"
    ),
    "Kernels": _ignored(
        """--no-gradient-accumulation-fusion --attention-softmax-in-fp32
        --apply-query-key-layer-scaling --cross-entropy-loss-fusion --no-rope-fusion
        --no-masked-softmax-fusion --no-persist-layer-norm --no-bias-swiglu-fusion
        --no-bias-dropout-fusion --use-flash-attn --use-cpu-initialization --openai-gelu
        --use-transformer-engine-op-fuser --use-te-activation-func --use-fused-weighted-squared-relu
        --fp16-lm-cross-entropy --use-legacy-models --export-te-mcore-model
        --export-force-local-attention --init-model-with-meta-device --no-initialization
        --no-clone-scatter-output-in-embedding --no-gradient-reduce-div-fusion
        --fused-residual-rmsnorm --disable-jit-fuser --use-grouped-gemm-for-dense-mlp
        --no-pad-vocab-size --use-gigatoken""",
        with_value="--cross-entropy-fusion-impl --fp8-interval --flash-attention-version",
    ),
    "CUDA graphs": _ignored(
        """--enable-cuda-graph --external-cuda-graph --optimizer-cuda-graph --moe-paged-stash
        --cuda-graph-pair-hybrid-layers""",
        with_value="""--cuda-graph-impl --cuda-graph-warmup-steps --moe-expert-rank-capacity-factor
        --moe-paged-stash-page-size --moe-paged-stash-buffer-size-factor-cuda
        --moe-paged-stash-buffer-size-factor-cpu --cuda-graph-thd-max-packed-sequences""",
        with_list="--cuda-graph-scope --cuda-graph-modules",
    ),
    "Memory (where tensors are at stake, a warning gives their bytes)": _ignored(
        """--distribute-saved-activations --reuse-grad-buf-for-mxfp8-param-ag
        --eval-empty-cuda-cache --mtp-loss-early-backward""",
        with_value="--empty-unused-memory-level",
    ),
    "Communication": _ignored(
        """--overlap-param-gather-with-optimizer-step --tp-comm-overlap --ddp-average-in-collective
        --defer-embedding-wgrad-compute --no-overlap-p2p-communication
        --overlap-p2p-communication-warmup-flush --disable-gloo-process-groups
        --no-async-tensor-model-parallel-allreduce --no-scatter-gather-tensors-in-pipeline
        --tp-comm-overlap-rs-dgrad --no-align-grad-reduce --no-align-param-gather
        --ddp-pad-buckets-for-high-nccl-busbw
        --use-ring-exchange-p2p --use-nccl-ub --disable-symmetric-registration --use-sharp
        --no-tp-comm-bulk-wgrad --no-tp-comm-bulk-dgrad --no-tp-comm-overlap-ag
        --no-tp-comm-overlap-rs --no-tp-comm-split-ag --no-tp-comm-split-rs
        --create-separate-param-all-gather-groups --skip-sync-grad-norm-across-mp""",
        with_value="""--tp-comm-overlap-cfg --wgrad-deferral-limit --local-rank --DDP-impl
        --tp-comm-bootstrap-backend --ddp-num-buckets --sharp-enabled-group
        --nccl-communicator-config-path --pipeline-model-parallel-comm-backend --symmetric-ar-type
        --attention-cp-layout""",
        with_list="""--cp-comm-type --hierarchical-context-parallel-sizes
        --high-priority-stream-groups""",
    ),
    "Tuning of FSDP (a layer is gathered at a time, one ahead)": _ignored(
        """--fsdp-double-buffer --fsdp-manual-registration --keep-fp8-transpose-cache
        --no-strict-fsdp-dtensor-load --overlap-outer-communication""",
        with_value="--suggested-communication-unit-size",
    ),
    "Tuning of Muon (one rank orthogonalises each matrix, in batches)": _ignored(
        "--no-use-layer-wise-param-layout --muon-use-syrk --muon-no-concurrent-groups",
        with_value="--layer-wise-param-layout --muon-ns-batch-size",
    ),
    "Checkpoint and data I/O": _ignored(
        """--use-persistent-ckpt-worker --no-ckpt-fully-parallel-save --use-dist-ckpt
        --ckpt-assume-constant-structure --async-ckpt-use-cpu-shm --no-mmap-bin-files
        --dist-ckpt-save-pre-mcore-014 --distrib-optim-fully-reshardable-mem-efficient
        --load-main-params-from-ckpt --exit-signal-handler-for-dataloader
        --dataloader-fast-cache-load --dataloader-defer-npy-index-mmap --no-pin-memory
        --no-persistent-workers --ckpt-fully-parallel-load-per-rank-objects
        --ckpt-pg-tensors-cache-create --no-ckpt-load-validate-sharding-integrity
        --no-save-tokenizer-assets --ckpt-drop-redundant-extra-state""",
        with_value="""--dist-ckpt-strictness --dist-ckpt-format --async-strategy --num-workers
        --num-dataset-builder-threads --async-ckpt-cpu-priority --async-ckpt-io-priority
        --ckpt-fully-parallel-load-exchange-algo --ckpt-fully-parallel-load-process-group
        --ckpt-fully-parallel-save-process-group --per-dataset-sequences-path
        --async-write-results-mp-mode --ckpt-pg-tensors-cache-path --dist-ckpt-workers""",
    ),
    "Experts (one dispatcher and one grouped product serve all)": _ignored(
        """--moe-grouped-gemm --moe-use-legacy-grouped-gemm --moe-permute-fusion --moe-router-fusion
        --moe-shared-expert-overlap --moe-enable-deepep --moe-pad-expert-input-to-capacity
        --moe-router-padding-for-fp8 --moe-router-padding-for-quantization
        --overlap-moe-expert-parallel-comm --delay-wgrad-compute --moe-use-grouped-tensor
        --no-moe-grouped-gemm --use-grouped-gemm-for-shared-expert --moe-single-grouped-weight
        --moe-single-grouped-bias --moe-router-aux-loss-fusion --moe-permute-fusion-into-hybridep
        --moe-hybridep-pad-uneven-dispatch-inputs --moe-ncclep-zero-copy
        --moe-virtual-expert-load-balance --high-priority-a2a-comm-stream
        --overlap-dispatch-backward-with-experts-wgrad --ep-overlap-early-attn-memory-release""",
        with_value="""--moe-token-dispatcher-type --moe-flex-dispatcher-backend --moe-deepep-num-sms
        --moe-hybridep-num-sms --moe-flex-dispatcher-num-sms --moe-hybridep-num-blocks-permute
        --moe-hybridep-num-blocks-unpermute --moe-hybridep-num-sms-preprocessing
        --moe-hybridep-routing-map-mode --moe-megakernel-backend --moe-megakernel-backend-config""",
    ),
    "Watchdogs (hangs and NaNs are detected by other means)": _ignored(
        """--enable-ft-package --calc-ft-timeouts --check-for-spiky-loss --check-for-large-grads
        --no-check-optimizer-step-success --exit-signal-handler-for-training""",
        with_value="""--rerun-mode --result-rejected-tracker-filename
        --distributed-timeout-seconds-after-init --ft-num-warmup-iters --spiky-loss-factor
        --gpu-sniff-test-interval""",
    ),
    "Logs that are not written": _ignored(
        """--log-progress --log-energy --log-device-memory-used --log-max-attention-logit
        --record-memory-history --one-logger-async --run-workload-inspector-server --nvtx-ranges
        --record-shapes --pytorch-profiler-collect-shapes --pytorch-profiler-collect-callstack
        --pytorch-profiler-collect-chakra --otel-enabled""",
        with_value="""--memory-snapshot-path --config-logger-dir --one-logger-project
        --one-logger-run-name --app-tag-run-name --app-tag-run-version --otel-service-name
        --otel-span-groups""",
        with_list="--tensor-metrics",
    ),
    "Tuning of activation offloading, which itself draws a warning": _ignored(
        "--delay-offload-until-cuda-graph --cpu-offloading-retain-pinned-cpu-buffers",
        with_value="""--min-offloaded-tensor-size --delta-offload-bytes-across-pp-ranks
        --activation-offload-fraction --fine-grained-offloading-max-inflight-offloads
        --fine-grained-offloading-buffer-size-gib""",
        with_list="--offload-modules",
    ),
    "Other": _ignored(
        """--test-mode --no-barrier-with-level-1-timing --enable-experimental
        --no-log-loss-scale-to-tensorboard""",
        with_value="--tensorboard-queue-size",
    ),
}
IGNORED_FLAGS = tuple(flag for group in IGNORED_FLAG_GROUPS.values() for flag in group)

# Reason -> shell patterns of flags. Ignoring these would change the model, the numbers or the data.
REFUSED = {
    "experts work at the full hidden size, and routing weights apply to their outputs": (
        "--moe-latent-size --moe-apply-probs-on-input --moe-use-norm-before-up-proj"
    ),
    "attention is dense and causal, with plain, grouped or latent heads": (
        """--experimental-attention-variant --dsa-* --linear-* --qk-l2-norm --qk-clip* --no-dsa-*
        --csa-* --gdn-* --gdp-* --output-projection-*"""
    ),
    "the model is a GPT-2, Llama or Qwen-style decoder": (
        """--hybrid-* --mamba-* --heterogeneous-layers-* --use-mup --mup-*
        --apply-residual-connection-post-layernorm --init-method-xavier-uniform --is-hybrid-model
        --disable-mamba-mem-eff-path --mrope-section --relative-attention-* --wide-residual* --*mhc*
        --residual-stream-* --activation-func-tanh-* --rmsnorm-impl"""
    ),
    "that belongs to Megatron's BERT, T5, Retro, retrieval or vision models": (
        """--bert-* --retro-* --decoder-num-layers --decoder-seq-length --vocab-extra-ids
        --mask-prob --short-seq-prob --biencoder-* --ict-* --retriever-* --vision-* --dino-* --img-h
        --img-w --patch-dim --output-bert-embeddings --sample-rate --num-classes --num-channels
        --data-per-class-fraction --classes-fraction --head-lr-mult --swin-* --mask-type
        --mask-factor --iter-per-epoch"""
    ),
    "that belongs to Megatron's inference engine": (
        """--inference-* --flash-decode --max-tokens-to-oom --cache-mla-latents --*-prefill
        --*-inference --use-legacy-static-engine --decode-only-cuda-graphs --num-speculative-tokens
        --use-same-sampling-seed-* --host --coordinator-host --disagg-* --stream-ckpt-dequant
        --batch-invariant-* --moe-ep-invariant-combine --refit-* --onnx-safe"""
    ),
    "low precision is --bf16, --fp16 and the FP8 flags that --help lists": (
        """--fp8-* --no-fp8-wgrad --fp4-* --kitchen-* --fp32-residual-connection
        --use-kitchen-attention --te-precision-config-file --output-logit-dtype
        --cross-entropy-mxfp8-grad --moe-dispatch-fwd-dtype --moe-combine-bwd-dtype
        --ddp-param-name-patterns-*"""
    ),
    "the optimizer's state stays on the device; shard it, or store its moments in bf16": (
        """--optimizer-cpu-offload --optimizer-offload-fraction --no-pin-cpu-*
        --use-torch-optimizer-for-cpu-offload --overlap-cpu-optimizer-d2h-h2d"""
    ),
    "the optimizers are AdamW, SGD and Muon, with the flags that --help lists": (
        "--muon-split-* --rmsnorm-weight-decay-mult --embedding-min-norm"
    ),
    "sharding is set by --use-megatron-fsdp and the flags that --help lists with it": (
        """--megatron-fsdp-* --no-megatron-fsdp-* --expert-*-sharding-strategy --hfsdp-* --fsdp-db-*
        --gtp-* --*-parallel-num-*-shards"""
    ),
    "use --reset-attention-mask": "--dataloader-inter-document-masking",
    "name the sets, as in --valid-data-path a=PATH b=PATH": (
        "--multiple-validation-sets --validation-set-names"
    ),
    "use --config": "--yaml-cfg",
    "a checkpoint loads under any layout, so give the one you want": (
        "--use-mp-args-from-checkpoint-args"
    ),
    "code that comes with a model is never run": "--trust-remote-code",
    "there is no such mode of training": (
        """--fim-* --start-eval-at-iter --decrease-batch-size-if-needed
        --phase-transition-iterations --non-persistent-* --error-injection-* --export-*
        --perform-rl-step --rl-* --grpo-* --langrl-* --data-parallel-random-init
        --allow-ambiguous-pad-tokens --logits-save-* --logits-load-* --train-full-dataset
        --step-lr-rescale-* --override-ckpt-iteration --fake-process-group --lazy-mpu-init
        --external-gpu-device-mapping"""
    ),
    "a job that is started again resumes its own --save; see --exit-status-file": (
        "--inprocess-* --adlr-autoresume* --replication*"
    ),
    "use tools/convert_checkpoint.py": "--ckpt-convert-*",
    "datasets are read from a file system": "--object-storage-cache-path --enable-msc",
    "--tokenizer-type and the flags that --help lists with it describe a tokenizer": (
        """--legacy-tokenizer --tokenizer-metadata --no-use-tokenizer-model-from-checkpoint-args
        --tokenizer-hf-* --*tokenizer-sentencepiece-* --null-tokenizer-pad-id"""
    ),
    "use --apply-wd-to-qk-layernorm": "--no-weight-decay-cond-type",
    "use --expert-tensor-parallel-size": "--moe-extended-tp",
    "use --micro-batch-size": "--batch-size",
    "use --lr-warmup-fraction": "--warmup",
    "use --tensor-model-parallel-size": "--model-parallel-size",
    "use --recompute-activations": "--checkpoint-activations",
    "the routers are those that --help lists, and gates and up matrices are not interleaved": (
        """--moe-shortcut-* --moe-num-hash-layers --moe-router-quantile-* --moe-router-qb-*
        --moe-router-force-biased --moe-enable-routing-replay --moe-*-glu-interleave-size"""
    ),
    "multi-token prediction has one cross-entropy loss, in the model's precision": (
        """--mtp-ce-* --mtp-kl-* --mtp-kd-* --mtp-detach-heads --mtp-hsm --mtp-hybrid-*
        --mtp-standalone --mtp-normalize-loss-by-main-tokens --keep-mtp-in-bf16"""
    ),
    "tensors and traces are not dumped; a hook can write your own": (
        """--save-*grads-interval --save-params-interval --save-activations-interval
        --save-tokens-per-expert-interval --moe-routing-trace-* --dump-param-to-param-group-map"""
    ),
    "samples are packed one way, at a fixed context-parallel size": (
        """--*dynamic-context-parallel* --max-seqlen-per-dp-cp-rank --max-seq-length-per-sample
        --sequence-packing-scheduler --pad-packed-seq-alignment --*varlen*
        --sft-mock-dataset-config-json --sft-loss-log-mode"""
    ),
    "set torch's own TORCH_NCCL_* variables": "--flight-recorder-* --no-flight-recorder-*",
    "use --freeze, or --skip-train": "--freeze-all-layers --freeze-base-model-for-mtp",
    "use --recompute-modules mlp": "--mlp-chunks-for-training",
    "the kernels choose their own block sizes": "--triton-autotune-*",
    "set WANDB_RUN_ID": "--wandb-run-id",
}


def refusal_reason(name: str) -> str | None:
    """Why a flag that is not in the table is refused, if it is one of Megatron's."""
    spellings = {name, name.replace("--disable-", "--no-", 1)}
    for reason, patterns in REFUSED.items():
        if any(fnmatchcase(each, pattern) for each in spellings for pattern in patterns.split()):
            return reason
    return None
