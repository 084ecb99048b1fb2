"""The memory estimate against the tensors that real jobs hold."""

import re
from functools import partial

import pytest

from megatron_lite.planner.savings import BF16_GRADS, BF16_MOMENTS, ZERO_2, ZERO_3
from tests.planner.estimates import JOB, PP2, TP2, estimated_over_measured
from tests.planner.peaks import report_fake_peak, report_peak
from tests.support import launch

LLAMA = """
    --position-embedding-type rope --normalization RMSNorm --swiglu --ffn-hidden-size 192
    --group-query-attention --num-query-groups 2 --disable-bias-linear
    --untie-embeddings-and-output-weights
"""
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(1, "--hidden-dropout 0.1 --attention-dropout 0.1", id="dropout"),
        pytest.param(2, f"{LLAMA} {TP2} --sequence-parallel", id="sequence-parallel"),
        pytest.param(2, f"{PP2} --num-layers 5", id="uneven-pipeline"),
        pytest.param(
            2,
            f"{LLAMA} --use-distributed-optimizer --hidden-size 256 --seq-length 16",
            id="mostly-optimizer",
        ),
        pytest.param(1, f"{LLAMA} --recompute-granularity full --num-layers 6", id="recomputed"),
        pytest.param(2, f"{LLAMA} --context-parallel-size 2 --qk-layernorm", id="context-parallel"),
        pytest.param(1, f"{LLAMA} --skip-train --eval-iters 1", id="skip-train"),
        pytest.param(1, f"{LLAMA} --freeze embedding.* layers.[01].* *.mlp.*", id="frozen"),
        pytest.param(
            2,
            f"{PP2} --skip-train --eval-iters 1 --bf16 --hidden-size 1024 --seq-length 16",
            id="skip-train-mostly-weights",
            marks=slow,
        ),
        pytest.param(
            2,
            f"{PP2} --freeze embedding.* layers.[012].* --recompute-granularity full",
            id="frozen-stage",
            marks=slow,
        ),
        pytest.param(1, f"{LLAMA} --bf16 --global-batch-size 2", id="bf16", marks=slow),
        pytest.param(1, "--fp16 --global-batch-size 2 --loss-scale 8", id="fp16", marks=slow),
        pytest.param(1, "--vocab-size 20000 --optimizer sgd", id="mostly-logits", marks=slow),
        pytest.param(1, f"{LLAMA} --recompute-granularity selective", id="selective", marks=slow),
        pytest.param(
            1,
            "--attention-dropout 0.1 --recompute-activations --squared-relu",
            id="selective-dropout",
            marks=slow,
        ),
        pytest.param(
            1,
            "--recompute-granularity full --recompute-method block --recompute-num-layers 2",
            id="block",
            marks=slow,
        ),
        pytest.param(
            2,
            f"{LLAMA} {PP2} --num-layers 8 --num-virtual-stages-per-pipeline-rank 2",
            id="interleaved",
            marks=slow,
        ),
        pytest.param(
            4,
            f"{LLAMA} --tensor-model-parallel-size 4 --global-batch-size 2",
            id="shared-kv-heads",
            marks=slow,
        ),
        pytest.param(8, f"{TP2} {PP2} --use-distributed-optimizer", id="3d", marks=slow),
    ],
)
def test_the_estimate_is_within_15_percent_on_every_rank(ranks, flags):
    job = launch(JOB, flags, ranks=ranks, main=report_peak)
    assert estimated_over_measured(flags, ranks, job) == pytest.approx([1] * ranks, abs=0.15)


@slow
def test_the_estimate_is_within_15_percent_on_one_rank_of_a_70b_job():
    flags = f"""{LLAMA} --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672
        --num-attention-heads 64 --num-query-groups 8 --seq-length 8192 --vocab-size 128256
        --max-position-embeddings 8192 --bf16 --micro-batch-size 1 --global-batch-size 64
        --tensor-model-parallel-size 8 --pipeline-model-parallel-size 4 --sequence-parallel
        --use-distributed-optimizer"""
    second_stage = 128
    job = launch(JOB, flags, main=partial(report_fake_peak, second_stage, 512))
    assert estimated_over_measured(flags, 512, job) == pytest.approx([1], abs=0.15)


MOE = f"{LLAMA} --num-experts 8 --moe-ffn-hidden-size 96 --moe-aux-loss-coeff 0.01"
EVEN = f"{MOE} --moe-router-force-load-balancing"  # as the estimate assumes
EP2, ZERO1 = "--expert-model-parallel-size 2", "--use-distributed-optimizer"
SHARED = "--moe-shared-expert-intermediate-size 192 --moe-shared-expert-gate"
NARROW = "--num-experts 32 --moe-router-topk 8 --moe-ffn-hidden-size 16 --num-layers 2"
WEIGHTS = "--hidden-size 128 --moe-ffn-hidden-size 256 --seq-length 16 --num-layers 2"
SPARSE_JOBS = {
    "experts": (1, f"{MOE} {SHARED} --moe-layer-freq 2"),
    "expert-parallel": (2, f"{EVEN} {EP2} {NARROW}"),
    "learned-routes": (2, f"{MOE} {EP2}"),
    "gelu-and-biases": (1, "--num-experts 4 --moe-router-topk 1 --moe-router-pre-softmax"),
    "expert-tensor-parallel": (2, f"{EVEN} {TP2} --sequence-parallel {SHARED}"),
    "folded": (2, f"{EVEN} {TP2} --sequence-parallel {EP2} --expert-tensor-parallel-size 1 "
               "--qk-layernorm --qk-layernorm-across-heads"),
    "context-parallel": (2, f"{EVEN} {EP2} --context-parallel-size 2"),
    "mostly-experts": (4, f"{EVEN} {EP2} {ZERO1} {WEIGHTS}"),
    "unreplicated-experts": (2, f"{EVEN} {EP2} {ZERO1} {WEIGHTS}"),
    "layer-recomputed": (1, f"{MOE} {SHARED} --moe-layer-recompute"),
    "all-recomputed": (2, f"{EVEN} {EP2} --recompute-granularity full --moe-layer-freq 2"),
    "wide-recomputed": (1, f"{MOE} --recompute-granularity full --num-experts 2 "
                        "--moe-ffn-hidden-size 512 --num-layers 2"),
    "selective": (1, f"{MOE} {SHARED} --recompute-granularity selective"),
    "modules": (1, f"""{MOE} {SHARED} --moe-layer-freq 2 --recompute-activations
        --recompute-modules layernorm mlp moe_act shared_experts"""),
    "selective-and-layer": (1, f"{MOE} {SHARED} --recompute-activations --moe-layer-recompute"),
    "frozen-experts": (1, f"{MOE} --freeze *.experts.*"),
    "only-experts-train": (1, f"{MOE} --freeze embedding.* layers.0.* *.attention* *.router.*"),
    "capacity": (2, f"{EVEN} {EP2} {NARROW} --moe-expert-capacity-factor 0.5"),
    "large-router": (1, f"""{MOE} --num-experts 128 --moe-ffn-hidden-size 2 --num-layers 2
        --moe-router-score-function sqrtsoftplus --moe-router-dtype fp64 --moe-z-loss-coeff 0.01
        --moe-input-jitter-eps 0.01 --moe-router-load-balancing-type seq_aux_loss"""),
    "interleaved": (4, f"""{EVEN} {EP2} {PP2} --num-layers 8 --moe-layer-freq [0]*3+[1]*5
        --num-virtual-stages-per-pipeline-rank 2 --balance-pipeline-stages"""),
    "bf16": (1, f"{MOE} {NARROW} --bf16 --global-batch-size 2 --moe-router-dtype fp32"),
    "skip-train": (1, f"{MOE} {NARROW} --skip-train --eval-iters 1"),
}  # fmt: skip


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (name != "experts")) for name in SPARSE_JOBS]
)
def test_the_estimate_of_a_sparse_model_is_within_10_percent_on_every_rank(name):
    ranks, flags = SPARSE_JOBS[name]
    job = launch(JOB, flags, ranks=ranks, main=report_peak)
    assert estimated_over_measured(flags, ranks, job) == pytest.approx([1] * ranks, abs=0.1)


PP4 = "--pipeline-model-parallel-size 4 --global-batch-size 10"
ZERO_BUBBLE_JOBS = {
    "deep": (4, f"{LLAMA} {PP4}"),
    "interleaved": (2, "--num-virtual-stages-per-pipeline-rank 2 --global-batch-size 10"),
    "selective": (4, f"{LLAMA} {TP2} --sequence-parallel --recompute-activations"),
    "experts": (4, f"{EVEN} {EP2} --num-layers 4 --use-megatron-fsdp --global-batch-size 12"),
}


@slow
@pytest.mark.parametrize("name", ZERO_BUBBLE_JOBS)
def test_zero_bubble_needs_about_the_memory_of_1f1b_and_is_estimated_within_10_percent(name):
    ranks, flags = ZERO_BUBBLE_JOBS[name]
    peaks = []
    for schedule in ("1f1b", "zero-bubble"):
        whole = f"{PP2} --num-layers 8 --train-iters 1 {flags} --pipeline-schedule {schedule}"
        job = launch(JOB, whole, ranks=ranks, main=report_peak)
        peaks.append(max(map(int, re.findall(r"rank \d+ peak (\d+)", job.output))))
    print(f"zero-bubble / 1F1B: {peaks[1] / peaks[0]:.3f}, {peaks[1] - peaks[0]} bytes more")
    assert estimated_over_measured(whole, ranks, job) == pytest.approx([1] * ranks, abs=0.1)
    # The last stage now holds as many microbatches as the first, and the loss's buffer besides.
    logits = 2 * 128 * 1024 * 4
    assert peaks[1] <= peaks[0] + logits


LONG = f"""{LLAMA} --seq-length 512 --max-position-embeddings 512 --num-layers 2
    --micro-batch-size 1 --global-batch-size 2"""
ATTENTION_JOBS = {
    "windows": (1, "--window-size 63,0 --window-attn-skip-freq 2 --attention-output-gate"),
    "windows-dropout": (1, "--window-size 63,0 --window-attn-skip-freq 2 --attention-dropout 0.1"),
    "cap": (1, "--attn-logit-softcapping 50 --attention-dropout 0.1"),
    "skip-train": (1, "--attn-logit-softcapping 50 --skip-train --eval-iters 1 --split 1,1,0"),
    "sinks": (2, "--softmax-type learnable --context-parallel-size 2 --recompute-activations"),
}


@slow
@pytest.mark.parametrize("name", ATTENTION_JOBS)
def test_the_estimate_with_attention_options_is_within_10_percent(name):
    ranks, flags = ATTENTION_JOBS[name]
    job = launch(JOB, LONG, flags, ranks=ranks, main=report_peak)
    ratios = estimated_over_measured(f"{LONG} {flags}", ranks, job)
    assert ratios == pytest.approx([1] * ranks, abs=0.1)


MLA = """--multi-latent-attention --position-embedding-type rope --normalization RMSNorm --swiglu
    --ffn-hidden-size 192 --qk-head-dim 32 --qk-pos-emb-head-dim 16 --v-head-dim 32
    --kv-lora-rank 32 --disable-bias-linear --global-batch-size 4"""
LATENTS = "--q-lora-rank 96 --qk-layernorm"
LATENT_JOBS = {
    "latents": (1, f"{LATENTS} --num-layers 2"),
    "equal-heads": (1, "--v-head-dim 48 --num-attention-heads 16"),
    "sequence-parallel": (2, f"{LATENTS} --q-lora-rank 512 {TP2} --sequence-parallel"),
    "context-parallel": (2, f"{LATENTS} --context-parallel-size 2"),
    "recomputed": (1, f"{LATENTS} --recompute-granularity full --num-attention-heads 16"),
    "up-projections": (1, f"{LATENTS} --recompute-activations --recompute-modules mla_up_proj"),
    "skip-train": (1, "--skip-train --eval-iters 1 --num-attention-heads 16"),
}


@slow
@pytest.mark.parametrize("name", LATENT_JOBS)
def test_the_estimate_of_latent_attention_is_within_10_percent_on_every_rank(name):
    ranks, flags = LATENT_JOBS[name][0], f"{MLA} {LATENT_JOBS[name][1]}"
    job = launch(JOB, flags, ranks=ranks, main=report_peak)
    assert estimated_over_measured(flags, ranks, job) == pytest.approx([1] * ranks, abs=0.1)


MTP_JOBS = {
    "two-depths": (1, "--num-layers 2"),
    "recomputed": (1, "--recompute-granularity full --mtp-use-repeated-layer"),
    "mostly-logits": (2, f"{TP2} --sequence-parallel --vocab-size 20000 --optimizer sgd"),
    "on-a-frozen-model": (1, "--freeze [elfo]* --mtp-num-layers 1"),
    "sparse": (2, f"{EVEN} {PP2}"),
    "own-stage": (3, "--pipeline-model-parallel-size 3 --pipeline-model-parallel-layout Et*4|mm|L"),
}


@slow
@pytest.mark.parametrize("name", MTP_JOBS)
def test_the_estimate_with_multi_token_prediction_is_within_10_percent(name):
    ranks, flags = MTP_JOBS[name][0], f"{LLAMA} --mtp-num-layers 2 {MTP_JOBS[name][1]}"
    job = launch(JOB, flags, ranks=ranks, main=report_peak)
    assert estimated_over_measured(flags, ranks, job) == pytest.approx([1] * ranks, abs=0.1)


NARROW_MLP = "--ffn-hidden-size 64"  # so that each tensor of hidden states counts
CLAMP = "--glu-linear-offset 1 --activation-func-clamp-value 7"
LAYER_FORMS = {
    "sandwich": f"{NARROW_MLP} --norm-placement sandwich --residual-multiplier 0.5",
    "post-norm": f"{NARROW_MLP} --norm-placement post --recompute-activations "
    "--recompute-modules layernorm",
    "parallel": f"{NARROW_MLP} --parallel-residual",
    "shared-norm": f"{NARROW_MLP} --parallel-residual --parallel-residual-shared-norm",
    "clamped-experts": f"--quick-geglu {CLAMP} --num-experts 2 --recompute-granularity full",
    "capped-logits": "--geglu tanh --final-logit-softcapping 30 --vocab-size 20000 --optimizer sgd",
}


@slow
@pytest.mark.parametrize("name", LAYER_FORMS)
def test_the_estimate_of_each_form_of_a_layer_is_within_10_percent(name):
    flags = f"{LAYER_FORMS[name]} --micro-batch-size 8"
    job = launch(JOB, flags, main=report_peak)
    assert estimated_over_measured(flags, 1, job) == pytest.approx([1], abs=0.1)


WIDE = "--hidden-size 256 --ffn-hidden-size 768 --seq-length 16 --global-batch-size 8"
BF16 = "--bf16 --seq-length 8 --micro-batch-size 1 --global-batch-size 4 --num-layers 2"
INSTANCES = "--num-distributed-optimizer-instances 2"
VOCABULARY = "--vocab-size 16000 --num-layers 2"
STATE_JOBS = {
    "zero-3": (2, f"{LLAMA} {WIDE} {ZERO_3}"),
    "zero-2": (2, f"{LLAMA} {WIDE} {ZERO_2}"),
    "zero-3-of-four": (4, f"{LLAMA} {WIDE} {ZERO_3} --num-layers 2"),
    "mostly-activations": (2, f"{LLAMA} {ZERO_3} --hidden-size 128"),
    "mostly-embeddings": (4, f"{LLAMA} {WIDE} {ZERO_3} {VOCABULARY}"),
    "embeddings-of-two-passes": (2, f"{LLAMA} {WIDE} {ZERO_3} {VOCABULARY}"),
    "tied": (4, f"{WIDE} {ZERO_3} {VOCABULARY}"),
    "tied-zero-2": (2, f"{WIDE} {ZERO_2} {VOCABULARY}"),
    "pipeline": (4, f"{WIDE} {ZERO_3} {PP2} --vocab-size 4000"),
    "zero-bubble": (4, f"{LLAMA} {WIDE} {ZERO_3} {PP2} --pipeline-schedule zero-bubble"),
    "tensor-parallel": (4, f"{LLAMA} {WIDE} {ZERO_3} {TP2} --sequence-parallel"),
    "experts": (4, f"{EVEN} {EP2} {WEIGHTS} {ZERO_3}"),
    "recomputed": (2, f"""{LLAMA} {WIDE} {ZERO_3} --recompute-granularity full
        --recompute-method uniform --recompute-num-layers 2"""),
    "frozen": (2, f"{LLAMA} {WIDE} {ZERO_3} --freeze layers.[01].* *.mlp.*"),
    "skip-train": (2, f"{LLAMA} {WIDE} {ZERO_3} --skip-train --eval-iters 1"),
    "mtp": (2, f"{LLAMA} {WIDE} {ZERO_3} --mtp-num-layers 1 --num-layers 2 --vocab-size 4000"),
    "instances": (4, f"{LLAMA} {WIDE} {ZERO1} {INSTANCES} --num-layers 2"),
    "hsdp": (4, f"{LLAMA} {WIDE} {ZERO_3} {INSTANCES} --num-layers 2"),
    "hsdp-outer": (4, f"{LLAMA} {WIDE} {ZERO_3} {INSTANCES} --outer-dp-sharding-strategy optim"),
    "bf16-gradients": (2, f"{LLAMA} {WIDE} {BF16} {ZERO1} {BF16_GRADS}"),
    "bf16-moments": (1, f"{LLAMA} {WIDE} {BF16} {BF16_MOMENTS}"),
    "bf16-zero-3": (2, f"{LLAMA} {WIDE} {BF16} {ZERO_3} {BF16_GRADS} {BF16_MOMENTS}"),
}  # fmt: skip


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (name != "zero-3")) for name in STATE_JOBS]
)
def test_the_estimate_of_sharded_or_narrow_state_is_within_10_percent_on_every_rank(name):
    ranks, flags = STATE_JOBS[name]
    job = launch(JOB, flags, ranks=ranks, main=report_peak)
    assert estimated_over_measured(flags, ranks, job) == pytest.approx([1] * ranks, abs=0.1)


LORA = "--lora-rank 16"
LORA_JOBS = {
    "dense": (1, LLAMA, f"{LORA} --lora-dropout 0.1"),
    "some-layers": (1, LLAMA, f"{LORA} --lora-target-modules layers.2.q_proj layers.3.down_proj"),
    "sequence-parallel": (2, LLAMA, f"--lora-rank 64 {TP2} --sequence-parallel"),
    "experts": (1, f"{MOE} {SHARED}", f"{LORA} --lora-target-modules all-linear experts"),
    "mostly-weights": (
        2,
        f"{LLAMA} --bf16 --hidden-size 1024 --seq-length 4 --num-layers 12 --global-batch-size 4",
        "--lora-rank 2 --use-megatron-fsdp --train-iters 1",
    ),
}


@pytest.mark.parametrize(
    "name", [name if name == "dense" else pytest.param(name, marks=slow) for name in LORA_JOBS]
)
def test_the_estimate_under_lora(name, tmp_path):
    ranks, model, lora = LORA_JOBS[name]
    base = "--train-iters 1 --global-batch-size 2 --seq-length 4 --no-save-optim --save-interval 1"
    launch(JOB, model, base, "--save", tmp_path)
    flags = f"{model} {lora} --pretrained-checkpoint {tmp_path}"
    job = launch(JOB, flags, ranks=ranks, main=report_peak)
    assert estimated_over_measured(flags, ranks, job) == pytest.approx([1] * ranks, abs=0.15)
