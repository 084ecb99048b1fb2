"""Whole jobs on real ranks, with the doubles in the libraries' place, against `local`."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from megatron_lite import cli
from megatron_lite.arguments.parse import parse
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.kernels import choose
from megatron_lite.kernels.compiled import compile_over_tokens
from megatron_lite.parallel.sharded_module import ShardedModule
from megatron_lite.verify.miniature import miniature
from megatron_lite.verify.traces import trace_rank
from tests.checkpoint.support import tensors_in
from tests.collectives import communication_of, find_deadlock
from tests.kernels import doubles
from tests.kernels.doubles import APEX, TRANSFORMER_ENGINE, With
from tests.support import TINY_JOB, launch, words

# A large epsilon keeps Adam from magnifying the rounding of gradients that are nearly zero.
JOB = f"""{TINY_JOB} --train-iters 4 --adam-eps 1e-4 --init-method-std 0.1 --weight-decay 0.1
    --eval-iters 1 --eval-interval 2 --save-interval 2 --distributed-backend gloo"""
LLAMA = """--swiglu --ffn-hidden-size 64 --normalization RMSNorm --position-embedding-type rope
    --disable-bias-linear --group-query-attention --num-query-groups 2"""
LATENT = """--multi-latent-attention --q-lora-rank 16 --qk-head-dim 16 --qk-pos-emb-head-dim 16
    --v-head-dim 16 --rotary-scaling-factor 4 --mscale-all-dim 1 --position-embedding-type rope
    --qk-layernorm --attention-latent-norm-epsilon 0.1"""
PACKED = "--reset-attention-mask --reset-position-ids"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SPARSE = "--num-experts 4 --moe-ffn-hidden-size 32 --moe-aux-loss-coeff 0.1"
EP = "--expert-model-parallel-size 2"
FP8 = "--bf16 --fp8-format hybrid"


def run(folder: Path, libraries, *flags, ranks=1):
    return launch(
        JOB, "--save", folder, "--load", folder, *flags, ranks=ranks, main=With(libraries)
    )


def seen(job):
    lists = (line[6:] for line in job.output.splitlines() if line.startswith("seen: "))
    return {what for text in lists for what in json.loads(text)}


def all_losses(job):
    return [record["loss"] for record in job.records if "loss" in record]


def assert_same_checkpoints(first, second):
    tensors = [tensors_in(folder / "iter_0000004") for folder in (first, second)]
    torch.testing.assert_close(*tensors, rtol=1e-4, atol=1e-6)


def case(library, ranks, flags, *expected, slow=False):
    name = "te" if library is TRANSFORMER_ENGINE else "apex"
    marks = [pytest.mark.slow] * slow
    return pytest.param(
        library, ranks, flags, expected, id=f"{name}-{flags.split()[-1]}", marks=marks
    )


@pytest.mark.parametrize(
    ("library", "ranks", "flags", "expected"),
    [
        case(TRANSFORMER_ENGINE, 1, "--apply-layernorm-1p --qk-layernorm", "bshd"),
        case(
            TRANSFORMER_ENGINE,
            2,
            f"{LLAMA} {PACKED} --tensor-model-parallel-size 2 --sequence-parallel",
            "thd",
        ),
        case(
            TRANSFORMER_ENGINE,
            4,
            f"{RECOMPUTE} --pipeline-model-parallel-size 2 --use-distributed-optimizer "
            "--ddp-bucket-size 1000 --overlap-grad-reduce",
            "checkpoint",
            slow=True,
        ),
        case(
            TRANSFORMER_ENGINE,
            4,
            f"{LLAMA} {PACKED} --tensor-model-parallel-size 2 --context-parallel-size 2 "
            "--recompute-granularity selective",
            "checkpoint",
            slow=True,
        ),
        case(
            TRANSFORMER_ENGINE,
            1,
            f"{RECOMPUTE} --freeze embedding.* *.0.*norm.* *.k.* *.proj.bias *.up.weight",
            "checkpoint",
        ),
        case(
            TRANSFORMER_ENGINE,
            2,
            f"{LLAMA} {SPARSE} {EP} --freeze *.experts.3.* --moe-layer-recompute",
            "experts in training: NoneType",
            "checkpoint",
            slow=True,
        ),
        case(
            TRANSFORMER_ENGINE,
            2,
            f"""{SPARSE} {EP} --moe-layer-freq 2 --moe-shared-expert-intermediate-size 16
            --multi-latent-attention --disable-bias-linear --recompute-activations
            --recompute-modules layernorm mlp moe_act shared_experts mla_up_proj""",
            "checkpoint",
            slow=True,
        ),
        case(
            TRANSFORMER_ENGINE,
            2,
            f"{LATENT} {PACKED} --tensor-model-parallel-size 2 --recompute-activations "
            "--recompute-modules mla_up_proj",
            "checkpoint",
            "thd",
            slow=True,
        ),
        case(APEX, 1, f"{LATENT} --multi-latent-attention", "apex LayerNorm", slow=True),
        case(
            TRANSFORMER_ENGINE,
            2,
            f"""{LLAMA} {PACKED} --context-parallel-size 2 --recompute-activations --window-size 3,0
            --window-attn-skip-freq 2 --softmax-type learnable --attention-output-gate""",
            "thd",
            "checkpoint",
            slow=True,
        ),
        case(
            TRANSFORMER_ENGINE,
            2,
            f"""{SPARSE} --moe-layer-freq 2 {EP} {RECOMPUTE} --quick-geglu --parallel-residual
            --activation-func-clamp-value 0.5 --norm-placement sandwich""",
            "checkpoint",
            slow=True,
        ),
        case(
            TRANSFORMER_ENGINE,
            2,
            f"{LLAMA} {SPARSE} --moe-layer-freq 2 {RECOMPUTE} --use-megatron-fsdp",
            "checkpoint",
            slow=True,
        ),
        case(APEX, 1, "--freeze embedding.* --norm-placement post", "apex LayerNorm", slow=True),
        case(APEX, 1, "--apply-layernorm-1p", "apex LayerNorm"),
        case(APEX, 1, f"{LLAMA} --qk-layernorm", "apex RMSNorm", slow=True),
    ],
)
def test_losses_and_checkpoints_are_those_of_local(tmp_path, library, ranks, flags, expected):
    local = run(tmp_path / "local", [], flags, ranks=ranks)
    other = run(tmp_path / "other", [library], flags, ranks=ranks)
    assert not seen(local) and seen(other) >= {"adam", *expected}
    assert all_losses(other) == pytest.approx(all_losses(local), rel=1e-6)
    assert_same_checkpoints(tmp_path / "local", tmp_path / "other")


@pytest.mark.slow
@pytest.mark.slow
def test_lora_trains_as_on_the_local_kernels_and_in_fp8(tmp_path):
    model = f"{LLAMA} {SPARSE} --moe-layer-freq 2 --seq-length 32 --max-position-embeddings 32"
    launch(JOB, model, "--save", tmp_path / "base")
    flags = words(
        model,
        "--lora-rank 16 --lora-target-modules all-linear experts --lr 1e-2",
        "--tensor-model-parallel-size 2 --sequence-parallel --pretrained-checkpoint",
        tmp_path / "base",
    )
    local = run(tmp_path / "local", [], *flags, ranks=2)
    job = run(tmp_path / "te", [TRANSFORMER_ENGINE], *flags, RECOMPUTE, ranks=2)
    assert "checkpoint" in seen(job)
    assert all_losses(job) == pytest.approx(all_losses(local), rel=1e-5)
    assert_same_checkpoints(tmp_path / "te", tmp_path / "local")

    in_fp8 = run(tmp_path / "fp8", [TRANSFORMER_ENGINE], *flags, FP8, ranks=2)
    assert all_losses(in_fp8) == pytest.approx(all_losses(local), rel=1e-2)
    shutil.rmtree(tmp_path / "fp8" / "iter_0000004")
    resumed = run(tmp_path / "fp8", [TRANSFORMER_ENGINE], *flags, FP8, ranks=2)
    assert resumed.losses == in_fp8.losses[2:]


def test_scoring_under_fp8_flags_is_that_of_local(tmp_path):
    flags = "--skip-train --fp8-format hybrid --tensor-model-parallel-size 2"
    local = launch(JOB, "--skip-train")
    other = launch(JOB, flags, ranks=2, main=With([TRANSFORMER_ENGINE]))
    assert all_losses(local) and all_losses(other) == pytest.approx(all_losses(local), rel=1e-6)


def on_grouped_mm(argv):
    """On a CPU it also takes float32, in which it can be held closely to the loop."""
    choose.find_grouped_mm_problem = lambda config, device: None
    return With([])(argv)


@pytest.mark.slow
def test_experts_on_grouped_mm_train_as_on_the_loop(tmp_path):
    flags = f"""{SPARSE} {EP} --num-experts 8 --freeze *.1.mlp.experts.[15].* *.experts.2.up.bias
        --use-distributed-optimizer --overlap-param-gather --overlap-grad-reduce
        --recompute-granularity selective"""
    looped = run(tmp_path / "looped", [], flags, ranks=4)
    grouped = launch(JOB, flags, "--save", tmp_path / "grouped", ranks=4, main=on_grouped_mm)
    assert "experts: a loop" in looped.output and "experts: grouped_mm" in grouped.output
    assert all_losses(grouped) == pytest.approx(all_losses(looped), rel=1e-6)
    assert_same_checkpoints(tmp_path / "looped", tmp_path / "grouped")


def with_compiled_functions(argv):
    """Fails if a function needs more than one graph with gradients and one without."""
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._dynamo.config.recompile_limit = 2
    choose.compile_over_tokens = partial(compile_over_tokens, backend="aot_eager")
    choose.choose_compiler = lambda settings, device: (choose.compile_over_tokens, [])
    return cli.main(argv)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "--qk-layernorm --freeze embedding.* layers.0.*"])
def test_a_compiled_pipeline_with_recomputation_is_the_eager_one(tmp_path, more):
    flags = f"""{LLAMA} {PACKED} --eod-mask-loss --pipeline-model-parallel-size 2
        --recompute-granularity selective {more}"""
    run(tmp_path / "eager", [], flags, ranks=2)
    job = launch(JOB, flags, "--save", tmp_path / "compiled", ranks=2, main=with_compiled_functions)
    assert "kernels: local, torch.compile" in job.output
    assert_same_checkpoints(tmp_path / "eager", tmp_path / "compiled")


def trace_for_verify(config):
    doubles.install(pytest.MonkeyPatch(), TRANSFORMER_ENGINE, APEX)
    return len(trace_rank(config)), doubles.state.seen


def test_verify_keeps_its_float64_away_from_the_libraries():
    config = parse(words(TINY_JOB, "--bf16"), recipe=None, world_size=None, planning=True).config
    [(traced, seen_by_the_libraries)] = run_on_ranks(1, trace_for_verify, miniature(config))
    assert traced and not seen_by_the_libraries


@pytest.mark.slow
def test_a_run_changes_its_kernels_at_a_checkpoint(tmp_path):
    run(tmp_path / "local", [])
    run(tmp_path / "mixed", [TRANSFORMER_ENGINE], "--exit-interval 2")
    assert len(run(tmp_path / "mixed", []).losses) == 2
    assert_same_checkpoints(tmp_path / "local", tmp_path / "mixed")


@pytest.mark.slow
def test_recomputation_repeats_the_dropout_masks(tmp_path):
    dropout = f"{PACKED} --attention-dropout 0.3 --hidden-dropout 0.1"
    run(tmp_path / "kept", [TRANSFORMER_ENGINE], dropout)
    run(tmp_path / "recomputed", [TRANSFORMER_ENGINE], dropout, RECOMPUTE)
    assert_same_checkpoints(tmp_path / "kept", tmp_path / "recomputed")


@pytest.mark.parametrize(
    ("ranks", "reductions"),
    [(2, set()), pytest.param(4, {"amax over 2 ranks"}, marks=pytest.mark.slow)],
)
def test_fp8_covers_recomputation_and_not_evaluation_and_reduces_within_a_stage(
    tmp_path, ranks, reductions
):
    flags = f"{FP8} {RECOMPUTE} --pipeline-model-parallel-size 2"
    job = run(tmp_path, [TRANSFORMER_ENGINE], flags, ranks=ranks)
    assert "kernels: transformer_engine, FP8 (hybrid, delayed scaling)" in job.output
    regions = {what.split("(")[0] for what in seen(job) if what.startswith("linear")}
    assert regions == {"linear in training: DelayedScaling", "linear in eval: None"}
    assert {what for what in seen(job) if what.startswith("amax")} == reductions


@pytest.mark.slow
def test_experts_in_fp8_follow_fp32_and_recomputation_changes_no_bit(tmp_path):
    flags = f"{LLAMA} {SPARSE} {EP} --optimizer sgd --freeze *.experts.[03].*"
    fp8 = "--fp8-format hybrid --fp8-recipe tensorwise"
    plain = run(tmp_path / "plain", [], flags, ranks=2)
    jobs = [
        run(tmp_path / str(number), [TRANSFORMER_ENGINE], flags, fp8, recompute, ranks=2)
        for number, recompute in enumerate(("", RECOMPUTE, "--recompute-granularity selective"))
    ]
    assert "; experts: te.GroupedLinear" in jobs[0].output
    assert seen(jobs[0]) >= {
        "experts in training: Float8CurrentScaling",
        "experts in eval: NoneType",
    }
    assert all_losses(jobs[0]) == pytest.approx(all_losses(plain), rel=2e-2)
    kept, *recomputed = (tensors_in(tmp_path / str(number) / "iter_0000004") for number in range(3))
    torch.testing.assert_close(recomputed, [kept, kept], rtol=0, atol=0)


@pytest.mark.slow
def test_ranks_reduce_their_amaxes_together_where_only_one_has_an_expert_that_trains():
    others = "embedding.* *norm* *attention* *.router.* *.experts.[012].* *.gate.*"
    flags = f"{LLAMA} {SPARSE} {EP} --fp8-format hybrid --train-iters 2 --freeze {others}"
    logs = communication_of(
        TINY_JOB, flags, "--distributed-backend gloo", ranks=2, main=With([TRANSFORMER_ENGINE])
    )
    assert find_deadlock(logs) == {}


def listing_fp8_layers(argv):
    """Prints the layers whose products run in an FP8 region, by the names of their weights."""
    names, register = {}, ShardedModule.register_shard

    def register_shard(module, spec, parameter, *rows):
        names[parameter] = spec and spec.name
        register(module, spec, parameter, *rows)

    def report(module, inputs):
        if (
            isinstance(
                module, doubles.transformer_engine.Linear | doubles.transformer_engine.GroupedLinear
            )
            and doubles.state.recipe
        ):
            print(f"in FP8: {names[next(module.parameters())]}", flush=True)

    ShardedModule.register_shard = register_shard
    torch.nn.modules.module.register_module_forward_pre_hook(report)
    return With([TRANSFORMER_ENGINE])(argv)


@pytest.mark.parametrize(
    ("ranks", "flags", "expected"),
    [
        (1, "", "12"),
        pytest.param(
            4,
            f"""{LLAMA} {SPARSE} {EP} {RECOMPUTE} --pipeline-model-parallel-size 2
            --num-layers-at-start-in-bf16 3 --num-layers-at-end-in-bf16 0""",
            "3",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_first_and_last_layers_stay_out_of_fp8(ranks, flags, expected):
    flags += " --num-layers 4 --train-iters 2 --optimizer sgd --lr 0.1"
    fp8 = "--fp8-format hybrid --fp8-recipe tensorwise --first-last-layers-bf16"
    job = launch(JOB, flags, fp8, ranks=ranks, main=listing_fp8_layers)
    found = set(re.findall(r"in FP8: layers\.(\d)\.(attention|mlp)", job.output))
    assert found == {(layer, part) for layer in expected for part in ("attention", "mlp")}
    assert all_losses(job) == pytest.approx(all_losses(launch(JOB, flags, ranks=ranks)), rel=1e-2)


def without_the_weight_cache(argv):
    forward = doubles.transformer_engine.Linear.forward
    doubles.transformer_engine.Linear.forward = lambda module, inp, is_first_microbatch=None: (
        forward(module, inp)
    )
    return With([TRANSFORMER_ENGINE])(argv)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(1, "", id="alone"),
        pytest.param(
            4,
            f"""{RECOMPUTE} --num-layers 4 --pipeline-model-parallel-size 2
            --num-layers-per-virtual-pipeline-stage 1 --global-batch-size 16
            --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather""",
            marks=pytest.mark.slow,
            id="interleaved",
        ),
        pytest.param(
            2,
            """--tensor-model-parallel-size 2 --sequence-parallel --recompute-granularity selective
            --seq-length 32 --max-position-embeddings 32""",
            marks=pytest.mark.slow,
            id="sequence-parallel",
        ),
    ],
)
def test_fp8_weights_are_quantised_once_a_step_and_that_changes_nothing(tmp_path, ranks, flags):
    # Under this recipe a weight's FP8 copy depends on that weight alone.
    flags = f"--fp16 --loss-scale 64 --fp8-format hybrid --fp8-recipe tensorwise {flags}"
    flags += " --iterations-to-skip 2"
    cached = run(tmp_path / "cached", [TRANSFORMER_ENGINE], flags, ranks=ranks)
    folder = tmp_path / "uncached"
    uncached = launch(JOB, flags, "--save", folder, ranks=ranks, main=without_the_weight_cache)

    once_a_step = f"{2 * 4 * 3} weights quantised"  # layers on a rank, linears in each, steps
    assert once_a_step in seen(cached) - seen(uncached)
    assert all_losses(cached) == all_losses(uncached)
    tensors = [tensors_in(tmp_path / name / "iter_0000004") for name in ("cached", "uncached")]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.slow
def test_zero_3_keeps_no_fp8_copy_of_the_weights(tmp_path):
    flags = "--fp16 --loss-scale 64 --fp8-format hybrid --fp8-recipe tensorwise --train-iters 1"
    whole, sharded = (
        run(tmp_path / name, [TRANSFORMER_ENGINE], flags, more, ranks=2)
        for name, more in (("whole", ""), ("sharded", "--use-megatron-fsdp"))
    )
    assert "8 weights quantised" in seen(whole)
    assert "16 weights quantised" in seen(sharded)  # again for the second microbatch
    assert all_losses(sharded) == pytest.approx(all_losses(whole), rel=1e-4)


def test_where_it_cannot_run_the_command_says_so_once_and_refuses_fp8():
    flags = f"{TINY_JOB} --distributed-backend gloo --transformer-impl transformer_engine"
    job = launch(flags, "--train-iters 1", ranks=2)
    assert job.output.count("Transformer Engine is not used, because it needs a CUDA device") == 1

    job = launch(flags, FP8, ranks=2, check=False)
    assert job.exit_codes == [2, 2] and "Traceback" not in job.output
    assert job.output.count("error: --fp8-format hybrid needs Transformer Engine") == 1
