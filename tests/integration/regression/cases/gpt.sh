#!/bin/bash
# A GPT in one process, with evaluations inside the log windows.
set -euo pipefail

exec python -m tests.integration.regression.steady_clock \
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 \
    --seq-length 32 --max-position-embeddings 32 --hidden-dropout 0 --attention-dropout 0 \
    --micro-batch-size 4 --global-batch-size 8 --train-iters 40 \
    --lr 3e-3 --lr-decay-style cosine --lr-warmup-iters 4 \
    --tokenizer-type NullTokenizer --vocab-size 1000 \
    --data-path tests/golden/data/a_u16 --split 70,25,5 --eval-interval 7 --eval-iters 2 \
    --log-interval 4 --log-throughput --log-straggler --distributed-backend gloo \
    "$@"
