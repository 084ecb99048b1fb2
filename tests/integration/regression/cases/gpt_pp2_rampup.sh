#!/bin/bash
# A GPT in two pipeline stages, on a blend, with a batch size that ramps up.
set -euo pipefail

exec python -m torch.distributed.run --standalone --nproc-per-node 2 \
    -m tests.integration.regression.steady_clock \
    --num-layers 4 --hidden-size 64 --num-attention-heads 4 \
    --seq-length 32 --max-position-embeddings 32 --hidden-dropout 0 --attention-dropout 0 \
    --pipeline-model-parallel-size 2 \
    --micro-batch-size 4 --rampup-batch-size 4 4 64 --global-batch-size 12 --train-samples 232 \
    --lr 3e-3 --lr-warmup-samples 16 \
    --tokenizer-type NullTokenizer --vocab-size 1000 \
    --data-path 0.7 tests/golden/data/a_u16 0.3 tests/golden/data/b_u16 --split 80,20,0 \
    --eval-interval 5 --eval-iters 1 \
    --log-interval 2 --log-throughput --log-straggler --distributed-backend gloo \
    "$@"
