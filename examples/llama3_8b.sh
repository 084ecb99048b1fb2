#!/bin/bash
# Llama 3 8B on one node of eight 80 GB GPUs. Run it from the root of the repository; flags after
# its name override those below.
#
#   DATA=corpus_text_document TOKENIZER=llama3-tokenizer bash examples/llama3_8b.sh
set -euo pipefail

DATA=${DATA:-data/corpus_text_document}
OUT=${OUT:-runs/llama3-8b}

exec torchrun --standalone --nproc-per-node "${GPUS:-8}" pretrain_gpt.py \
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 \
    --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm \
    --position-embedding-type rope --rotary-base 500000 \
    --disable-bias-linear --untie-embeddings-and-output-weights \
    --seq-length 8192 --max-position-embeddings 8192 --hidden-dropout 0 --attention-dropout 0 \
    --tensor-model-parallel-size 2 --sequence-parallel \
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
    --micro-batch-size 1 --global-batch-size 128 --train-iters 100000 --bf16 \
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --lr-warmup-iters 2000 \
    --weight-decay 0.1 --adam-beta2 0.95 \
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "${TOKENIZER:-meta-llama/Meta-Llama-3-8B}" \
    --padded-vocab-size 128256 --data-path "$DATA" --split 990,9,1 \
    --eval-interval 1000 --eval-iters 10 --log-interval 10 --log-throughput --log-straggler \
    --save "$OUT" --load "$OUT" --save-interval 1000 --metrics-file "$OUT/metrics.jsonl" \
    "$@"
