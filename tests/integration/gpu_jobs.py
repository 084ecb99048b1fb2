"""The small jobs that the GPU tests run."""

from tests.support import TINY_JOB

JOB = f"""{TINY_JOB} --hidden-size 256 --ffn-hidden-size 512 --seq-length 128 --train-iters 8
    --max-position-embeddings 128 --split 1,0,0 --transformer-impl local"""
MODELS = {
    "gpt": "",
    "packed llama": """--swiglu --normalization RMSNorm --position-embedding-type rope
        --disable-bias-linear --group-query-attention --num-query-groups 2
        --reset-attention-mask --reset-position-ids""",
    "sparse": """--swiglu --disable-bias-linear --num-experts 8 --moe-ffn-hidden-size 128
        --moe-aux-loss-coeff 0.01""",
}
TE = "--transformer-impl transformer_engine"
