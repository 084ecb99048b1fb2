#!/bin/bash
# Fine-tune a small Hugging Face model on conversations, in one process, with or without a GPU.
# Run it from the root of the repository; flags after its name override those below.
#
#   DATA=chats.jsonl bash examples/sft.sh
set -euo pipefail

MODEL=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
DATA=${DATA:-data/chats.jsonl}
OUT=${OUT:-runs/sft}

exec python finetune_sft.py \
    --pretrained-checkpoint "$MODEL" --data-path "$DATA" \
    --seq-length 1024 --micro-batch-size 1 --global-batch-size 16 --train-epochs 2 \
    --lr 2e-5 --lr-decay-style cosine --lr-warmup-fraction 0.03 \
    --eval-interval 100 --log-interval 10 \
    --save "$OUT" --load "$OUT" --save-interval 100 --metrics-file "$OUT/metrics.jsonl" \
    "$@"
