#!/bin/bash
# Llama 3 70B on 16 nodes, with one srun task for each GPU. Ten minutes before its time limit the
# job saves and requeues itself. Flags after the script's name override those below.
#
#   bash examples/llama3_70b.sbatch --dry-run --world-size 128
#   DATA=corpus_text_document TOKENIZER=llama3-tokenizer sbatch examples/llama3_70b.sbatch
#
#SBATCH --job-name=llama3-70b
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

DATA=${DATA:-data/corpus_text_document}
OUT=${OUT:-runs/llama3-70b}

flags=(
    --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64
    --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm
    --position-embedding-type rope --rotary-base 500000
    --disable-bias-linear --untie-embeddings-and-output-weights
    --seq-length 8192 --max-position-embeddings 8192 --hidden-dropout 0 --attention-dropout 0
    --tensor-model-parallel-size 8 --sequence-parallel --pipeline-model-parallel-size 4
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
    --micro-batch-size 1 --global-batch-size 512 --train-iters 250000 --bf16
    --lr 1.5e-4 --min-lr 1.5e-5 --lr-decay-style cosine --lr-warmup-iters 2000
    --weight-decay 0.1 --adam-beta2 0.95
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "${TOKENIZER:-meta-llama/Meta-Llama-3-70B}"
    --padded-vocab-size 128256 --data-path "$DATA" --split 990,9,1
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
