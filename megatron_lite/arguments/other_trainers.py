"""What to give here for the flags and config keys of other trainers. None of them is accepted.

The names are those of transformers and TRL, DeepSpeed, torchtitan, nanoGPT and axolotl. A name with
a dot matches only inside that section, as in torchtitan's `--training.steps` or a nested config.
"""

from megatron_lite.arguments.parser import normalize_name

# fmt: off
ADVICE = {
    # Batches and lengths
    "give --global-batch-size, which is micro-batch size x DP x accumulation steps":
        """gradient-accumulation-steps gradient-accumulation grad-accum-steps grad-accum
        accumulation-steps accumulate-grad-batches""",
    "use --global-batch-size": "train-batch-size",
    "use --micro-batch-size": """per-device-train-batch-size per-gpu-train-batch-size
        train-micro-batch-size-per-gpu local-batch-size""",
    "use --eval-micro-batch-size": "per-device-eval-batch-size eval-batch-size",
    "use --seq-length":
        "max-length max-seq-length max-seq-len model-max-length block-size seq-len sequence-len",
    "use --train-iters": "max-steps max-iters steps total-num-steps",
    "use --train-epochs in SFT, and --train-iters or --train-samples in pretraining":
        "num-train-epochs num-epochs epochs",
    # The optimizer and its schedule
    "use --lr": "learning-rate warmup-max-lr",
    "use --lr-decay-style": "lr-scheduler-type lr-scheduler decay-lr decay-type scheduler.type",
    "use --lr-warmup-iters": "warmup-steps warmup-iters warmup-num-steps",
    "use --lr-warmup-fraction": "warmup-ratio",
    "use --lr-warmup-init": "warmup-min-lr",
    "use --min-lr, which is a rate and not a ratio": "min-lr-factor cosine-min-lr-ratio",
    "use --lr-decay-style WSD and --lr-wsd-decay-iters": "decay-ratio",
    "use --clip-grad": "max-grad-norm gradient-clipping grad-clip max-norm",
    "use --optimizer; its `adam` is AdamW": "optim optimizer.name optimizer.type",
    "use --adam-beta1 and --adam-beta2": "beta1 beta2 betas",
    "use --adam-eps": "adam-epsilon eps",
    # Precision, memory and parallelism
    "use --bf16 or --fp16; with neither, training is in fp32": """dtype torch-dtype mixed-precision
        mixed-precision-param bfloat16 float16 bf16.enabled fp16.enabled""",
    "use --initial-loss-scale, which is the scale and not its exponent": "initial-scale-power",
    "use --recompute-granularity full --recompute-method uniform --recompute-num-layers 1":
        "gradient-checkpointing activation-checkpointing activation-checkpoint.mode",
    "use --use-distributed-optimizer (ZeRO-1) or --use-megatron-fsdp (ZeRO-2 and 3), and give the "
    "other settings as flags":
        """deepspeed deepspeed-config zero-stage zero-optimization zero-optimization.stage fsdp
        fsdp-config""",
    "use --tensor-model-parallel-size": "tensor-parallel-degree tensor-parallel-size tp-size",
    "use --pipeline-model-parallel-size": "pipeline-parallel-degree pipeline-parallel-size pp-size",
    "use --context-parallel-size": "context-parallel-degree sequence-parallel-degree cp-size",
    "use --expert-model-parallel-size": "expert-parallel-degree expert-parallel-size ep-size",
    "leave it out: DP is the number of ranks over TP x CP x PP":
        "data-parallel-size data-parallel-replicate-degree data-parallel-shard-degree dp-size",
    "use --distributed-backend": "ddp-backend backend",
    "use --distributed-timeout-minutes, which is not in seconds": "ddp-timeout",
    "use --deterministic-mode": "full-determinism deterministic",
    "leave it out: the device and the kernels are chosen at start-up, and the log names them":
        """attn-implementation flash-attention use-liger-kernel torch-compile compile compile.enable
        device""",
    # The model
    "use --pretrained-checkpoint": "model-name-or-path base-model init-from initial-load-path",
    "use --tokenizer-model": "tokenizer-name tokenizer-name-or-path tokenizer-path hf-assets-path",
    "use --num-layers": "n-layer n-layers num-hidden-layers",
    "use --num-attention-heads": "n-head n-heads",
    "use --hidden-size": "n-embd dim",
    "use --ffn-hidden-size": "intermediate-size",
    "use --group-query-attention and --num-query-groups": "num-key-value-heads n-kv-heads",
    "use --hidden-dropout and --attention-dropout": "dropout",
    "use --disable-bias-linear for a model without biases": "bias",
    "use --lora-rank, which turns LoRA on": "use-peft use-lora adapter lora-r",
    "use --lora-target-modules": "target-modules lora-target lora-target-linear",
    "use --lora-adapter": "adapter-name-or-path lora-model-dir",
    "there are no quantized weights; under --lora-rank and --bf16 the base takes 2 bytes a weight":
        "load-in-4bit load-in-8bit",
    # Data
    "use --data-path, which takes local files":
        "dataset datasets dataset-name dataset-path train-file",
    "use --valid-data-path": "validation-file test-datasets",
    "use --split": "val-set-size validation-split-percentage",
    "use --data-cache-path": "dataset-prepared-path",
    "use --seed": "data-seed",
    "leave it out: samples are always packed": "packing sample-packing padding-free",
    "use --train-on, in SFT": "assistant-only-loss completion-only-loss train-on-inputs",
    "use --chat-template, in SFT": "chat-template-path",
    # Evaluation, checkpoints and logs
    "use --eval-interval":
        "eval-strategy evaluation-strategy evals-per-epoch do-eval validation.freq",
    "use --eval-interval; here --eval-steps caps the batches that are scored": "eval-steps",
    "use --eval-iters": "validation.steps",
    "use --eval-at-start": "eval-on-start",
    "use --skip-train": "eval-only",
    "use --save": "output-dir out-dir dump-folder checkpoint.folder checkpoint.enable",
    "use --save-interval": "save-steps save-strategy saves-per-epoch checkpoint.interval",
    "use --keep-last-checkpoints": "save-total-limit keep-latest-k",
    "use --keep-best-checkpoint": "load-best-model-at-end",
    "use --no-save-optim": "save-only-model",
    "use --async-save": "async-mode",
    "use --load; a command that is run again also resumes its own --save": "resume-from-checkpoint",
    "use --ckpt-step": "load-step",
    "use --log-interval": "logging-steps steps-per-print log-freq",
    "use --tensorboard-dir or --wandb-project":
        "report-to logging-dir enable-tensorboard use-tensorboard enable-wandb wandb-log",
    "use --wandb-exp-name": "run-name wandb-run-name wandb-name",
    "use --config, with a YAML file of this trainer's flags": "config-file",
}
# fmt: on
_BY_NAME = {name: advice for advice, names in ADVICE.items() for name in names.split()}


def advice_for(name: str) -> str | None:
    """What to do about another trainer's flag, in any spelling and with or without its section."""
    parts = normalize_name(name).split(".")
    return _BY_NAME.get(".".join(parts[-2:])) or _BY_NAME.get(parts[-1])
