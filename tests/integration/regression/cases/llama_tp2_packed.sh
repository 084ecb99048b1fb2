#!/bin/bash
# A Llama under tensor and sequence parallelism, attending within documents.
set -euo pipefail

exec python -m torch.distributed.run --standalone --nproc-per-node 2 \
    -m tests.integration.regression.steady_clock \
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --ffn-hidden-size 128 \
    --group-query-attention --num-query-groups 2 --swiglu --normalization RMSNorm \
    --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights \
    --seq-length 32 --max-position-embeddings 32 --hidden-dropout 0 --attention-dropout 0 \
    --tensor-model-parallel-size 2 --sequence-parallel \
    --micro-batch-size 8 --global-batch-size 8 --train-iters 20 --lr 3e-3 \
    --tokenizer-type NullTokenizer --vocab-size 1000 \
    --data-path tests/golden/data/a_u16 --split 1,0,0 --eval-iters 0 \
    --reset-attention-mask --reset-position-ids --eod-mask-loss \
    --log-interval 1 --log-throughput --log-straggler --distributed-backend gloo \
    "$@"
