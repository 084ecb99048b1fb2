#!/bin/bash
# Qwen3-30B-A3B on two nodes of eight 80 GB GPUs. Each node is a pipeline stage and each of its GPUs
# holds 16 of a layer's 128 experts, so the all-to-all stays within a node. Ten minutes before its
# time limit the job saves and requeues itself. Flags after the script's name override those below.
#
#   bash examples/qwen3_30b_a3b.sbatch --dry-run --world-size 16
#   DATA=corpus_text_document TOKENIZER=qwen3-tokenizer sbatch examples/qwen3_30b_a3b.sbatch
#
#SBATCH --job-name=qwen3-30b-a3b
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

DATA=${DATA:-data/corpus_text_document}
OUT=${OUT:-runs/qwen3-30b-a3b}

flags=(
    --num-layers 48 --hidden-size 2048 --num-attention-heads 32 --kv-channels 128 --qk-layernorm
    --group-query-attention --num-query-groups 4 --swiglu --normalization RMSNorm
    --norm-epsilon 1e-6 --position-embedding-type rope --rotary-base 1000000
    --disable-bias-linear --untie-embeddings-and-output-weights
    --num-experts 128 --moe-ffn-hidden-size 768 --moe-router-topk 8 --moe-router-dtype fp32
    --moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 0.001
    --seq-length 4096 --max-position-embeddings 32768 --hidden-dropout 0 --attention-dropout 0
    --expert-model-parallel-size 8 --pipeline-model-parallel-size 2
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
    --micro-batch-size 1 --global-batch-size 256 --train-iters 250000 --bf16
    --lr 1e-4 --min-lr 1e-5 --lr-decay-style cosine --lr-warmup-iters 2000
    --weight-decay 0.1 --adam-beta2 0.95
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "${TOKENIZER:-Qwen/Qwen3-30B-A3B-Base}"
    --padded-vocab-size 151936 --data-path "$DATA" --split 990,9,1
    --eval-interval 1000 --eval-iters 10 --log-interval 10 --log-throughput --log-straggler
    --save "$OUT" --load "$OUT" --save-interval 250 --metrics-file "$OUT/metrics.jsonl"
    --exit-signal-handler
    "$@"
)

# A dry run needs no ranks, and must not requeue the allocation of a shell inside salloc.
if [[ -z ${SLURM_JOB_ID:-} || " $* " =~ " --"(dry-run|show-batch)[\ =] ]]; then
    exec python pretrain_gpt.py "${flags[@]}"
fi

# SLURM runs a copy of this script, in the folder from which it was submitted.
source examples/requeue.sh
run_and_requeue srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    python pretrain_gpt.py "${flags[@]}"
