#!/bin/bash
# Fine-tune an 8B model on two nodes, with one torchrun on each. Ten minutes before its time limit
# the job saves and requeues itself. Flags after the script's name override those below.
#
#   bash examples/sft.sbatch --dry-run --world-size 16
#   DATA=chats.jsonl sbatch examples/sft.sbatch
#
#SBATCH --job-name=sft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

MODEL=${MODEL:-meta-llama/Llama-3.1-8B-Instruct}
DATA=${DATA:-data/chats.jsonl}
OUT=${OUT:-runs/sft-8b}

flags=(
    --pretrained-checkpoint "$MODEL" --data-path "$DATA"
    --tensor-model-parallel-size 2 --sequence-parallel
    --use-distributed-optimizer --overlap-grad-reduce
    --seq-length 8192 --micro-batch-size 1 --global-batch-size 128 --train-epochs 2 --bf16
    --lr 1e-5 --lr-decay-style cosine --lr-warmup-fraction 0.03
    --eval-interval 100 --log-interval 10
    --save "$OUT" --load "$OUT" --save-interval 200 --metrics-file "$OUT/metrics.jsonl"
    --exit-signal-handler
    "$@"
)

# A dry run needs no ranks, and must not requeue the allocation of a shell inside salloc.
if [[ -z ${SLURM_JOB_ID:-} || " $* " =~ " --"(dry-run|show-batch)[\ =] ]]; then
    exec python finetune_sft.py "${flags[@]}"
fi

# SLURM runs a copy of this script on the first node, in the folder from which it was submitted.
source examples/requeue.sh
torchrun=(
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_PER_NODE##*:}"
    --master-addr "${MASTER_ADDR:-$(hostname)}"
    --master-port "${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
)
# SLURM sends USR1 to torchrun as well as its workers. It would kill torchrun, which ignores it here.
run_and_requeue srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'trap "" USR1; exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    "${torchrun[@]}" finetune_sft.py "${flags[@]}"
