"""Small models that between them have every option that Megatron can express."""

import shlex
from dataclasses import replace

import torch

from megatron_lite import cli
from megatron_lite.arguments.command_line import read_flags
from megatron_lite.arguments.model import model_from_flags
from megatron_lite.arguments.parse import parse
from megatron_lite.checkpoint.manager import Checkpoints
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.parallel.context import ParallelContext
from tests.checkpoint.hf.exports import save_random
from tests.checkpoint.models import PLAN
from tests.oracle import build
from tests.support import words

TOKENS = torch.randint(101, (2, 16), generator=torch.Generator().manual_seed(0))
SIZES = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 16"
_LLAMA = """--position-embedding-type rope --normalization RMSNorm --disable-bias-linear --swiglu
    --ffn-hidden-size 48"""
_GQA = "--group-query-attention --num-query-groups 2"
_MLA = "--multi-latent-attention --kv-lora-rank 12 --qk-head-dim 6 --qk-pos-emb-head-dim 8"
_SPARSE = "--num-experts 4 --moe-ffn-hidden-size 24"
MODELS = {
    "gpt": "",
    "llama": f"""{_LLAMA} {_GQA} --untie-embeddings-and-output-weights --add-qkv-bias
        --kv-channels 12 --rotary-base 500000 --use-rope-scaling --rope-scaling-factor 4
        --norm-epsilon 1e-2""",
    "partial_rope": """--position-embedding-type rope --rotary-percent 0.5 --rotary-interleaved
        --rotary-seq-len-interpolation-factor 2 --no-rope-freq 2 --no-bias-gelu-fusion
        --softmax-type off-by-one --attn-logit-softcapping 2""",
    "gated_attention": f"""{_GQA} --attention-output-gate --qk-layernorm --squared-relu
        --no-bias-gelu-fusion
        --position-embedding-type rope --mtp-num-layers 2 --mtp-use-repeated-layer""",
    "mtp_patterns": f"""{_LLAMA} --mtp-num-layers 2 --window-size 4,0 --window-attn-skip-freq 2
        --no-rope-freq 2""",
    "mixtral": f"{_LLAMA} {_GQA} {_SPARSE} --mtp-num-layers 1",
    "qwen_moe": f"""{_LLAMA} {_SPARSE} --moe-layer-freq 2 --moe-router-pre-softmax
        --moe-shared-expert-intermediate-size 16 --moe-shared-expert-gate""",
    "gpt_oss": f"""{_GQA} {_SPARSE} --normalization RMSNorm --softmax-type learnable
        --quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 0.7 --no-bias-gelu-fusion
        --window-size 4,0 --window-attn-skip-freq 2 --position-embedding-type yarn
        --rotary-scaling-factor 8 --yarn-original-max-position-embeddings 64 --yarn-beta-fast 4
        --no-yarn-correction-range-round-to-int""",
    "deepseek": f"""{_LLAMA} {_MLA} {_SPARSE} --q-lora-rank 10 --v-head-dim 10 --qk-layernorm
        --rotary-scaling-factor 4 --mscale-all-dim 0.7
        --original-max-position-embeddings 64 --moe-layer-freq [0,1] --mtp-num-layers 2
        --moe-router-score-function sigmoid --moe-router-enable-expert-bias
        --moe-router-num-groups 2 --moe-router-group-topk 1 --moe-router-topk-scaling-factor 2.5
        --moe-shared-expert-intermediate-size 16 --untie-embeddings-and-output-weights""",
    "plain_mla": f"""{_MLA} {_SPARSE} --v-head-dim 14 --rope-type rope --ffn-hidden-size 48
        --position-embedding-type rope --swiglu --no-bias-swiglu-fusion --glu-linear-offset 0.5""",
}


def save_model(folder, flags, tokenizer=None, **changes):
    """A checkpoint of ours, in which biases and gains are random too."""
    model = model_from_flags(read_flags(words(SIZES, flags), None))
    save_random(replace(model, **changes), folder, tokenizer)
    return folder


def export(run, folder, *flags):
    """The words of the flags that the export is loaded by."""
    assert cli.main(words("convert --to megatron --load", run, "--save", folder, *flags)) == 0
    return shlex.split((folder / "flags.txt").read_text())


@torch.no_grad()
def our_outputs(*flags):
    """The logits of the model that the flags load, and the hidden states of each MTP depth."""
    config = parse(words(PLAN, "--seq-length 16", *flags), world_size=1).config
    tokenizer, parallel = load_tokenizer(config.tokenizer), ParallelContext()
    config = config.with_vocabulary(tokenizer.vocab_size)

    def restore(store):
        for shard in store.sharded_weights():
            shard.tensor.fill_(torch.nan)
        assert Checkpoints(config, parallel, tokenizer, store, None, print).restore()

    model = build(config, parallel, restore)[0].eval()
    outputs = {"logits": model(TOKENS)}
    if depths := config.model.mtp_num_layers:
        padded = torch.nn.functional.pad(TOKENS, (0, depths))
        ids = [padded[:, j : j + 16].flatten() for j in range(1, depths + 1)]
        hidden = model(TOKENS, mtp_ids=ids, return_logits=False)
        outputs["mtp"] = hidden.view(2, 16, depths + 1, -1).permute(2, 1, 0, 3).flatten(0, 1)
    return outputs
