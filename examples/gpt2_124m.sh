#!/bin/bash
# GPT-2 124M on one GPU. Run it from the root of the repository; flags after its name override
# those below. Ctrl-C saves a checkpoint, and the same command resumes from it.
#
#   DATA=corpus_text_document bash examples/gpt2_124m.sh
set -euo pipefail

DATA=${DATA:-data/corpus_text_document}
OUT=${OUT:-runs/gpt2-124m}

exec python pretrain_gpt.py \
    --num-layers 12 --hidden-size 768 --num-attention-heads 12 \
    --seq-length 1024 --max-position-embeddings 1024 \
    --hidden-dropout 0 --attention-dropout 0 \
    --micro-batch-size 16 --global-batch-size 512 --train-iters 20000 --bf16 \
    --lr 6e-4 --min-lr 6e-5 --lr-decay-style cosine --lr-warmup-iters 700 \
    --weight-decay 0.1 --adam-beta2 0.95 \
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "${TOKENIZER:-openai-community/gpt2}" \
    --padded-vocab-size 50304 --data-path "$DATA" --split 990,9,1 \
    --eval-interval 500 --eval-iters 20 --log-interval 10 --log-throughput \
    --save "$OUT" --load "$OUT" --save-interval 1000 --metrics-file "$OUT/metrics.jsonl" \
    "$@"
