"""A checkpoint of each kind that format version 2 adds. Never make one anew.

Each was made in an empty folder by `python -m tests.checkpoint.test_version_2 KIND`, which also
prints the losses of the unbroken run.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

from megatron_lite import cli
from tests.checkpoint.samples import MODEL, PLAN, make, write_inputs
from tests.checkpoint.support import iteration, train
from tests.support import launch

FREEZE = "--freeze embedding.* *.k.*"
SPARSE = """
    --num-layers 2 --num-experts 4 --moe-layer-freq [0,1] --moe-ffn-hidden-size 6
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-z-loss-coeff 0.01
    --moe-router-bias-update-rate 0.02 --moe-shared-expert-intermediate-size 4
    --moe-shared-expert-gate
"""
TIKTOKEN = """
    --tokenizer-type TikTokenizer --tokenizer-model tiktoken.json --vocab-size 260
    --tiktoken-pattern v1 --tiktoken-num-special-tokens 3 --tiktoken-special-tokens <s> </s>
"""
OPTIONS = """
    --num-layers 2 --window-size 2,0 --window-attn-skip-freq 2 --window-rotary-base 50
    --softmax-type learnable --softmax-scale 0.7 --attn-logit-softcapping 2 --attention-output-gate
    --qk-layernorm --qk-layernorm-across-heads --no-rope-freq 2 --norm-placement sandwich
    --parallel-residual --glu-linear-offset 1 --activation-func-clamp-value 0.5
    --embedding-multiplier 3 --residual-multiplier 0.5 --logits-divisor 2
    --final-logit-softcapping 3
"""
LATENT = """
    --multi-latent-attention --qk-layernorm --q-lora-rank 6 --kv-lora-rank 4 --qk-head-dim 2
    --qk-pos-emb-head-dim 4 --v-head-dim 3 --rotary-scaling-factor 4 --mscale-all-dim 1
    --mtp-num-layers 1
"""
MUON = "--optimizer muon --muon-nesterov --muon-extra-scale-factor 0.2"
# The flags of each kind, the layout that saved it on two ranks, and the losses that followed.
SAMPLES = {
    "tiktoken": (TIKTOKEN, "", [5.1353923, 4.7670264, 4.6909005, 4.4932886, 4.3154723]),
    "frozen": (
        FREEZE,
        "--use-distributed-optimizer",
        [5.5160624, 5.5080596, 5.5279378, 5.5189430, 5.5079016],
    ),
    "options": (
        OPTIONS,
        "--context-parallel-size 2",
        [5.4048001, 5.2462071, 5.1857726, 5.086626, 4.9303864],
    ),
    "latent": (
        LATENT,
        "--tensor-model-parallel-size 2",
        [5.1118106, 4.7598924, 4.6794935, 4.5056741, 4.3132636],
    ),
    "muon": (
        MUON,
        "--use-distributed-optimizer",
        [5.1246412, 4.7559581, 4.6854498, 4.494123, 4.3157234],
    ),
    "sparse": (
        SPARSE,
        "--use-distributed-optimizer --expert-model-parallel-size 2",
        [5.1120521, 4.8037775, 4.7235616, 4.5164012, 4.3445486],
    ),
}


def sample(kind):
    return Path(__file__).parent / f"version_2_{kind}"


@pytest.mark.parametrize("kind", SAMPLES)
def test_it_resumes_with_the_losses_of_the_run_that_saved_it(tmp_path, monkeypatch, kind):
    flags, _, losses = SAMPLES[kind]
    monkeypatch.chdir(tmp_path)
    write_inputs()
    job = launch(MODEL, PLAN, flags, "--load", sample(kind))
    assert job.losses == pytest.approx(losses, rel=1e-5)


# Its base is the sample "frozen", which it finds beside itself. It was saved under TP 2.
LORA = "--lora-rank 2 --lora-alpha 3 --add-special-tokens <|end|> --chat-template chat.jinja"
SFT = "--sft --data-path sums.jsonl --seq-length 64 --max-position-embeddings 64"
LORA_LOSSES = [5.3736299, 5.2788616, 5.1937934, 5.0481914, 4.9632981]


def test_an_adapter_resumes_on_its_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    job = launch(PLAN, SFT, "--use-checkpoint-args --load", sample("lora"))
    assert job.losses == pytest.approx(LORA_LOSSES, rel=1e-5)


def test_it_can_be_exported(tmp_path):
    assert cli.main(["convert", "--load", str(sample("frozen")), "--save", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "config.json").read_text())["vocab_size"] == 258


@pytest.mark.parametrize(
    ("flags", "version"), [("", 1), ("--quick-geglu", 2), (FREEZE, 2), (SPARSE, 2), (MUON, 2)]
)
def test_only_what_older_releases_would_misread_gets_the_new_version(tmp_path, flags, version):
    train(tmp_path, flags, "--train-iters 1")
    manifest = json.loads((iteration(tmp_path, 1) / "checkpoint.json").read_text())
    assert manifest["format_version"] == version


if __name__ == "__main__":
    write_inputs()
    if sys.argv[1] == "lora":
        base = shutil.copytree(sample("frozen"), sample("frozen").name)
        flags = (SFT, LORA, "--tensor-model-parallel-size 2 --pretrained-checkpoint", base)
    else:
        flags = SAMPLES[sys.argv[1]][:2]
    make(sample(sys.argv[1]).name, MODEL, PLAN, *flags, ranks=2)
