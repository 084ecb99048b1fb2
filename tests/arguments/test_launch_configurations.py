"""Megatron-LM's launch configurations pass --dry-run, but for a few that are refused by name.

`golden` holds twenty in full, and the flags of the others. Here those flags are also tried in the
combinations that could be refused, each on the nearest of the twenty.
"""

import re

import pytest

from megatron_lite import cli
from megatron_lite.arguments.parse import parse
from megatron_lite.planner.memory import memory_per_stage, peak_memory
from tests.support import golden, words

SCRIPTS = {
    script["name"]: script
    for file in ("flagsets", "flagsets_moe")
    for script in golden(file)["flagsets"]
}
TP, PP, CP = (f"--{axis}-parallel-size" for axis in ("tensor-model", "pipeline-model", "context"))
EP, ETP = "--expert-model-parallel-size", "--expert-tensor-parallel-size"
LAYOUT, CHUNK = "--pipeline-model-parallel-layout", "--num-layers-per-virtual-pipeline-stage"
ZERO1 = "--use-distributed-optimizer"
FSDP = f"{ZERO1} --use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params"
FP8 = "--fp8-format hybrid --fp8-recipe tensorwise"
DENSE, SPARSE = "gpt3_mcore_te_tp2_pp2", "gpt3_mcore_tp2_cp2_pp2_ep2_te_4experts2parallel"
DEEPSEEK = "deepseekv3_proxy_flex_tp1pp4emp16etp1cp1_release"
SMALL_DEEPSEEK = f"{PP} 2 {EP} 4 --num-experts 32 --moe-router-topk 4 --num-layers 16"
PAPER = """--DDP-impl local --activations-checkpoint-method uniform --loss-scale 8192
    --no-scatter-gather-tensors-in-pipeline --seq-length 2048 --max-position-embeddings 2048"""

# The script, its world size, and the flags that differ.
VARIANTS = {
    "uneven_pipeline": (DENSE, 8, f"""{TP} 1 {PP} 4 --decoder-first-pipeline-num-layers 2
        --decoder-last-pipeline-num-layers 2"""),
    "tunable_overlap": (DENSE, 8, f"""{TP} 1 {PP} 4 {CHUNK} 1 --global-batch-size 40
        --microbatch-group-size-per-virtual-pipeline-stage 5
        --overlap-p2p-communication-warmup-flush"""),
    "account_for_ends": (DENSE, 8, f"""{TP} 1 {PP} 4 --num-layers 6
        --num-virtual-stages-per-pipeline-rank 2 --account-for-embedding-in-pipeline-split
        --account-for-loss-in-pipeline-split"""),
    "etp_without_experts": (DENSE, 8, f"{CP} 2 {ETP} 4 --use-tp-pp-dp-mapping"),
    "optimizer_instances": (DENSE, 4, f"{PP} 1 {ZERO1} --num-distributed-optimizer-instances 2"),
    "mla": (DENSE, 8, """--multi-latent-attention --q-lora-rank 192 --kv-lora-rank 64
        --qk-head-dim 16 --qk-pos-emb-head-dim 8 --v-head-dim 16 --sequence-parallel"""),
    "fp8_cp": (DENSE, 8, f"""{TP} 4 {CP} 2 {PP} 1 --sequence-parallel {FP8} --fp8-param-gather
        {ZERO1}"""),
    "fp8_fsdp": (DENSE, 8, f"{PP} 1 {FSDP} {FP8} --first-last-layers-bf16 --fp8-param-gather"),
    "gradient_check": (DENSE, 4, f"""--adam-beta1 0.0 --adam-beta2 0.0 --lr-warmup-samples 0
        --recompute-num-layers 1 --eval-iters 0 --finetune --no-load-optim {ZERO1}
        --override-opt_param-scheduler --rerun-mode validate_results"""),
    "tied_fp16_fsdp2": ("gpt3_mcore_tp1_pp2_fp16", 8, f"{PP} 1 --use-torch-fsdp2"),
    "paper": ("gpt3_mcore_tp1_pp2_fp16", 96, f"""{PAPER} {TP} 8 {PP} 12 {CHUNK} 2 --num-layers 96
        --hidden-size 12288 --num-attention-heads 96 --micro-batch-size 1
        --global-batch-size 12"""),
    "experts_dp_last": (SPARSE, 8, "--use-tp-pp-dp-mapping"),
    "etp_dp_last": (SPARSE, 8, f"{TP} 4 {CP} 1 {ETP} 2 --use-tp-pp-dp-mapping"),
    "expert_instances": (SPARSE, 8, f"""{CP} 1 {PP} 1 {ZERO1}
        --num-distributed-optimizer-instances 2"""),
    "experts_fsdp": (SPARSE, 8, f"{CP} 1 {PP} 1 {FSDP} --ckpt-format fsdp_dtensor"),
    "scoped_cuda_graph": (SPARSE, 8, f"""{TP} 4 {CP} 1 {ETP} 2 --num-layers 13 --mtp-num-layers 1
        --position-embedding-type rope {LAYOUT} Et|(tt|)*6mL --moe-layer-freq ([0]*4+[1]*9)
        --moe-router-load-balancing-type global_aux_loss --moe-router-topk 2
        --moe-router-enable-expert-bias --moe-router-score-function sigmoid --fp8-format hybrid
        --fp8-recipe blockwise --first-last-layers-bf16 --recompute-granularity selective
        --recompute-modules moe_act --cuda-graph-impl transformer_engine
        --cuda-graph-modules attn mlp moe_router moe_preprocess"""),
    "deepseek_fp8": (DEEPSEEK, 8, f"""{SMALL_DEEPSEEK} --moe-layer-freq ([0]*3+[1]*13) {FP8}
        {LAYOUT} Et*3|(tt|)*6tmL"""),
    "deepseek_offloading": (DEEPSEEK, 8, f"""{SMALL_DEEPSEEK} --num-layers 15
        --moe-layer-freq ([0]*3+[1]*12) {LAYOUT} Et*3|(tt|)*6mL --recompute-granularity selective
        --recompute-modules layernorm mla_up_proj mlp moe_act --overlap-moe-expert-parallel-comm
        --fine-grained-activation-offloading --offload-modules expert_fc1 moe_act core_attn"""),
    "deepseek_fsdp_dtypes": ("deepseek_proxy_fsdp_ep2_fsdp2", 8, """--bf16 --delay-wgrad-compute
        --megatron-fsdp-main-params-dtype fp32 --megatron-fsdp-main-grads-dtype fp32
        --megatron-fsdp-grad-comm-dtype fp32"""),
    "deepseek_hsdp": ("deepseek_proxy_fsdp_ep2_fsdp2", 8, """--outer-dp-sharding-strategy optim
        --num-distributed-optimizer-instances 2"""),
    "latent_mtp_interleaved": ("deepseek_proxy_fsdp_ep2_fsdp2", 8, f"""{PP} 2 {EP} 4 {FP8}
        --num-virtual-stages-per-pipeline-rank 4 --num-layers 16 --moe-layer-freq ([0]*1+[1]*15)
        --attention-backend unfused --multi-latent-attention --mtp-num-layers 1"""),
    "capacity_and_groups": (DEEPSEEK, 16, f"""{PP} 2 {EP} 8 --num-experts 72
        --moe-expert-capacity-factor 1.0 --overlap-moe-expert-parallel-comm"""),
    "mixtral_interleaved": ("mixtral_8x7b", 64, f"{CHUNK} 1"),
    "gpt_oss": ("mixtral_8x7b", 8, f"""{PP} 8 {EP} 1 --num-layers 12 --hidden-size 512
        --num-attention-heads 64 --num-experts 4 --softmax-type learnable --window-size 127,0
        --window-attn-skip-freq 2 --glu-linear-offset 1.0 --activation-func-clamp-value 7.0
        --rope-type rope --enable-gpt-oss --recompute-activations --fp8-format hybrid
        --fp8-param-gather --disable-bf16-reduced-precision-matmul --eval-iters 0"""),
}  # fmt: skip

REFUSED = (
    "--experimental-attention-variant gated_delta_net --linear-attention-freq 3",
    "--experimental-attention-variant dsa --dsa-indexer-topk 2048",
    "--error-injection-rate 100 --error-injection-type persistent_error",
    "--export-kd-teacher-load teacher --export-kd-cfg distill.yaml",
    "--fim-data --fim-rate 0.5 --fim-spm-rate 0.5",
    "--use-mup --mup-base-hidden-size 256",
)


def dry_run(script, ranks, flags=""):
    return cli.main(
        ["pretrain", *SCRIPTS[script]["flags"], *words(flags, "--dry-run --world-size", ranks)]
    )


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_sampled_configuration_passes(name, capsys):
    assert dry_run(name, SCRIPTS[name]["world_size"]) == 0, capsys.readouterr().err


@pytest.mark.parametrize("name", VARIANTS)
def test_each_unusual_combination_passes(name, capsys):
    assert dry_run(*VARIANTS[name]) == 0, capsys.readouterr().err


@pytest.mark.parametrize("flags", REFUSED)
def test_the_rest_are_refused_with_a_reason_for_each_flag(flags, capsys):
    assert dry_run(DENSE, 8, flags) == 2
    named = re.findall(r"(--[\w-]+) is not supported: \w", capsys.readouterr().err)
    assert named == re.findall(r"--[\w-]+", flags)


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name.startswith("llama3_8b")])
def test_nvidias_llama_3_8b_scripts_fit_their_80_gb_gpus(name):
    config = parse(SCRIPTS[name]["flags"], world_size=8).config.with_vocabulary(128256)
    assert peak_memory(config) < 81_559 * 2**20  # all that an H100 reports


def test_without_fp8_param_gather_both_kinds_of_weights_are_counted():
    flags = [
        word for word in SCRIPTS["llama3_8b_fp8_mock"]["flags"] if word != "--fp8-param-gather"
    ]
    matrices = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    for more, sharded in (([], 0), (["--fp8-param-gather"], matrices * 7 // 8)):
        config = parse([*flags, *more], world_size=8).config.with_vocabulary(128256)
        (stage,) = memory_per_stage(config)
        assert stage.weights == 2 * (8_030_261_248 - sharded) + 2 * matrices
