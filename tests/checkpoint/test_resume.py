"""A stopped run goes on as if it had not stopped, under any layout, or says why it cannot."""

import pytest
import torch

from tests.checkpoint.support import (
    DROPOUT,
    TRACKER,
    assert_identical,
    contents,
    iteration,
    refusal,
    saved,
    tensors_in,
    train,
)
from tests.support import GOLDEN, TINY_JOB, launch

LLAMA = """--swiglu --normalization RMSNorm --position-embedding-type rope --qk-layernorm
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"""
SPARSE = """--num-experts 4 --moe-ffn-hidden-size 24 --disable-bias-linear --moe-layer-freq [0,1]
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-input-jitter-eps 0.1
    --moe-router-bias-update-rate 0.01 --moe-shared-expert-intermediate-size 16
    --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.1"""
LATENT = """--multi-latent-attention --q-lora-rank 12 --qk-head-dim 8 --qk-pos-emb-head-dim 4
    --v-head-dim 6 --qk-layernorm --rotary-scaling-factor 4 --position-embedding-type rope"""
LONGER = "--train-iters 7 --override-opt-param-scheduler"
TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
EP, ETP = "--expert-model-parallel-size", "--expert-tensor-parallel-size"


def steps(*jobs):
    keys = ("iteration", "loss", "grad_norm", "lr", "consumed_samples")
    return [[record[key] for key in keys] for job in jobs for record in job.events("train")]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "--async-save"),
        (1, "--optimizer sgd --dataloader-type cyclic"),
        pytest.param(
            1,
            "--geglu tanh --norm-placement post --parallel-residual --final-logit-softcapping 2",
            marks=pytest.mark.slow,
        ),
        (2, f"{PP} 2 --fp16 --initial-loss-scale 4194304 --loss-scale-window 3"),
        pytest.param(
            4,
            f"{TP} 2 --sequence-parallel --seq-length 16 --bf16 {LLAMA} "
            "--use-distributed-optimizer --async-save",
            marks=pytest.mark.slow,
        ),
        pytest.param(2, f"{SPARSE} {EP} 2 --bf16 --async-save", marks=pytest.mark.slow),
    ],
)
def test_a_run_stopped_again_and_again_equals_the_unbroken_one(tmp_path, ranks, flags):
    # An epoch is 60 samples, or five steps: stop in warm-up, at its end, and in a later one.
    data = ("--data-path", GOLDEN / "data" / "b_u16", "--split 100,0,0 --seq-length 11")
    plan = "--global-batch-size 12 --train-iters 12 --lr-warmup-iters 3 --save-interval 100"
    common = (DROPOUT, *data, plan, flags)
    whole = train(tmp_path / "whole", *common, ranks=ranks)
    parts = [
        train(tmp_path / "parts", *common, f"--exit-interval {stop}", ranks=ranks)
        for stop in (2, 5, 8, 100)
    ]
    assert saved(tmp_path / "parts") == [2, 5, 8, 12]
    assert steps(*parts) == steps(whole)
    assert_identical(iteration(tmp_path / "parts", 12), iteration(tmp_path / "whole", 12))


@pytest.mark.parametrize(
    "model",
    ["", *(pytest.param(flags, marks=pytest.mark.slow) for flags in (LLAMA, SPARSE, LATENT))],
    ids=["gpt", "llama", "sparse", "latent"],
)
def test_resuming_under_other_layouts_keeps_weights_moments_and_samples(tmp_path, model):
    common = (model, "--global-batch-size 12 --save-interval 1")
    whole = train(tmp_path / "whole", *common)
    layouts = [
        (4, f"{TP} 2 {PP} 2" + f" --sequence-parallel {EP} 2 {ETP} 1" * (model == SPARSE)),
        (3, "--use-distributed-optimizer --micro-batch-size 1 --ddp-bucket-size 5000"),
        (2, "--context-parallel-size 2 --use-distributed-optimizer --micro-batch-size 3"),
        (4, f"{TP} 4 --sequence-parallel" + f" {EP} 2 {ETP} 2" * (model == SPARSE)),
        (1, "--micro-batch-size 12"),
    ]
    jobs = [
        train(tmp_path / "parts", *common, flags, "--exit-interval 1", ranks=ranks)
        for ranks, flags in layouts
    ]
    assert steps(*jobs) == [pytest.approx(step, rel=1e-4) for step in steps(whole)[:5]]
    ours, theirs = (tensors_in(iteration(tmp_path / run, 5)) for run in ("parts", "whole"))
    assert ours.keys() == theirs.keys()
    # A key bias changes no score, so its gradient is rounding noise, which Adam blows up.
    for name in (name for name in ours if not name.endswith("attention.k.bias")):
        assert (ours[name] - theirs[name]).norm() <= 1e-3 * theirs[name].norm(), name


def test_resharding_itself_changes_no_bit(folder, tmp_path):
    """The batch is passed over, so what is saved at iteration 7 is what was loaded."""
    flags = (DROPOUT, LONGER, f"--iterations-to-skip 7 {TP} 2 --use-distributed-optimizer")
    train(folder, *flags, ranks=4)
    assert_identical(iteration(folder, 7), iteration(folder, 6))


def test_the_metrics_file_holds_no_iteration_twice(tmp_path):
    metrics = ("--metrics-file", tmp_path / "metrics.jsonl")
    train(tmp_path / "run", *metrics)
    (tmp_path / "run" / TRACKER).write_text("2\r\n")
    job = train(tmp_path / "run", *metrics)
    assert "names iter_0000002, so iter_0000006 is passed over" in job.output
    assert [record["iteration"] for record in job.events("train")] == [1, 2, 3, 4, 5, 6]


def test_megatrons_lines_and_names(unbroken):
    folder, job = unbroken
    assert f"\nsaving checkpoint at iteration       4 to {folder} in " in job.output
    done = f"\n  successfully saved checkpoint from iteration       4 to {folder} [ t 1/1, p 1/1 ]"
    assert done in job.output
    assert f"WARNING: --load {folder} holds no checkpoint; starting from random" in job.output
    names = ["iter_0000002", "iter_0000004", "iter_0000006", TRACKER]
    assert sorted(path.name for path in folder.iterdir()) == names
    assert (folder / TRACKER).read_text() == "6"


def test_a_finished_run_run_again_changes_nothing(folder):
    before = contents(folder)
    job = train(folder, DROPOUT)
    assert (
        f"successfully loaded checkpoint from {folder} [ t 1/1, p 1/1 ] at iteration 6"
        in job.output
    )
    assert not job.losses
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--num-layers 3", "--num-layers is 2 there and 3 here"),
        ("--num-attention-heads 2", "--num-attention-heads is 4 there and 2 here"),
        ("--squared-relu", "--squared-relu"),
        ("--norm-epsilon 1e-6 --finetune --save elsewhere", "--norm-epsilon"),
        ("--null-tokenizer-eod-id 5", "another tokenizer"),
        ("--vocab-size 1001", "another tokenizer"),
        ("--seq-length 8", "--seq-length"),
        ("--lr 2e-3", "--lr is 0.001 there and 0.002 here"),
        ("--train-iters 9", "--override-opt-param-scheduler"),
        ("--optimizer sgd", "--no-load-optim"),
        ("--ckpt-step 3", "has iterations [2, 4, 6]"),
    ],
)
def test_a_change_that_cannot_be_honoured_is_refused_by_name(folder, flags, named):
    before = contents(folder)
    assert named in refusal(train(folder, flags, check=False))
    assert contents(folder) == before


def test_the_schedule_comes_from_the_flags_or_the_checkpoint_as_asked(unbroken, tmp_path):
    folder, whole = unbroken
    longer = (TINY_JOB, "--load", folder, "--ckpt-step 2 --train-iters 8 --lr 4e-3")
    rates = [step[3] for step in steps(launch(*longer, "--use-checkpoint-opt-param-scheduler"))]
    assert rates == [step[3] for step in steps(whole)[2:]] + [0, 0]
    rates = [step[3] for step in steps(launch(*longer, "--override-opt-param-scheduler"))]
    assert rates == pytest.approx([4e-3 * (1 - done / 8) for done in range(3, 9)])


def test_a_longer_run_at_a_constant_rate_needs_no_flag(tmp_path):
    train(tmp_path, "--lr-decay-style constant --train-iters 2")
    assert len(train(tmp_path, "--lr-decay-style constant --train-iters 5").losses) == 3


def test_without_the_optimizer_the_iteration_is_kept_and_the_schedule_starts_anew(tmp_path):
    train(tmp_path, "--no-save-optim --exit-interval 4")
    assert not any("exp_avg" in name for name in tensors_in(iteration(tmp_path, 4)))
    assert "add --no-load-optim" in refusal(train(tmp_path, check=False))
    job = train(tmp_path, "--no-load-optim")
    assert "moments and the schedule start anew" in job.output
    first = job.events("train")[0]
    assert (first["iteration"], first["lr"]) == (5, pytest.approx(1e-3 * 5 / 6))


@pytest.mark.parametrize(
    "flags",
    [
        "--pretrained-checkpoint {model}",
        "--pretrained-checkpoint {model} --load {out}",
        "--finetune --load {model}",
    ],
)
def test_a_requeued_fine_tune_keeps_its_own_optimizer(unbroken, tmp_path, flags):
    def run(out, *more):
        start = flags.format(model=unbroken[0], out=tmp_path / out)
        return launch(
            TINY_JOB, start, "--no-load-optim --save-interval 6 --save", tmp_path / out, *more
        )

    parts = run("parts", "--exit-interval 3"), run("parts")
    assert steps(*parts) == steps(run("whole"))
    assert "WARNING" not in parts[1].output
    assert_identical(iteration(tmp_path / "parts", 6), iteration(tmp_path / "whole", 6))


def test_no_load_optim_drops_the_optimizer_once_and_says_so(folder):
    flags = "--no-load-optim --train-iters 8 --exit-interval 1"
    first, second = train(folder, flags), train(folder, flags)
    assert "start anew" in first.output and "start anew" not in second.output
    assert [step[3] for step in steps(first, second)] == pytest.approx([7e-3 / 8, 6e-3 / 8])


def test_a_fine_tunes_own_command_scores_any_of_its_checkpoints(unbroken, tmp_path):
    command = (TINY_JOB, "--pretrained-checkpoint", unbroken[0], "--save", tmp_path)
    command += ("--save-interval 2 --eval-interval 2 --eval-iters 1",)
    trained = launch(*command).events("eval")[0]
    scored = launch(*command, "--skip-train --ckpt-step 2").events("eval")[0]
    assert (scored["iteration"], scored["loss"]) == (2, trained["loss"])


def test_a_pretrained_checkpoint_that_a_resume_passes_over_is_named(unbroken, tmp_path):
    began, other = (iteration(unbroken[0], number) for number in (2, 4))
    train(tmp_path, "--exit-interval 2 --pretrained-checkpoint", began)
    for _ in range(2):  # also once the other has been given
        output = train(tmp_path, "--exit-interval 2 --pretrained-checkpoint", other).output
        assert f"WARNING: --pretrained-checkpoint {other} is not used" in output
        assert f"began from {began}," in output


def test_use_checkpoint_args_supplies_the_model_and_the_tokenizer(unbroken):
    data = ("--data-path", GOLDEN / "data" / "a_u16", "--split 70,25,5 --eval-iters 0")
    plan = "--micro-batch-size 2 --global-batch-size 8 --train-iters 6 --lr 1e-3 --log-interval 1"
    loading = (
        "--use-checkpoint-args --use-distributed-optimizer --ckpt-step 4 --load",
        unbroken[0],
    )
    assert launch(*data, plan, *loading, ranks=2).losses == unbroken[1].losses[4:]


@pytest.mark.parametrize("flag", ["--finetune --load", "--pretrained-checkpoint"])
def test_a_fine_tune_takes_the_weights_alone_and_then_resumes_itself(unbroken, tmp_path, flag):
    command = (TINY_JOB, flag, unbroken[0], "--save", tmp_path, "--save-interval 1")
    launch(*command, "--lr-warmup-iters 1 --exit-interval 1")  # its first rate is 0
    ours, theirs = tensors_in(iteration(tmp_path, 1)), tensors_in(iteration(unbroken[0], 6))
    for name in ours:
        assert torch.equal(ours[name], theirs[name]) != name.startswith("exp_avg"), name
    again = launch(*command, "--lr-warmup-iters 1")
    assert [record["iteration"] for record in again.events("train")] == [2, 3, 4, 5, 6]


def test_save_alone_resumes_the_same_command_and_refuses_any_other(unbroken, tmp_path):
    command = (TINY_JOB, "--save-interval 2 --save", tmp_path)
    launch(*command, "--exit-interval 2")
    before = contents(tmp_path)
    for other, named in [
        (["--seed 7"], "--seed is 1234 there and 7 here"),
        (["--num-layers 1"], "Give --save a new folder"),
        (["--pretrained-checkpoint", unbroken[0]], "a run that started elsewhere"),
        (["--load", unbroken[0]], "a run that started elsewhere"),
        (["--finetune --load", tmp_path], "a run that started elsewhere"),
    ]:
        assert named in refusal(launch(*command, *other, check=False))
    assert contents(tmp_path) == before
    assert len(launch(*command).losses) == 4


@pytest.mark.parametrize("first_save", [3, 4, 5])
def test_going_back_sets_all_later_checkpoints_aside(folder, first_save):
    old = {number: contents(iteration(folder, number)) for number in (4, 6)}
    flags = f"--ckpt-step 2 --save-interval 9 --exit-interval {first_save}"
    job = train(folder, flags, "--keep-last-checkpoints 1")
    for number in old:
        assert f"kept as iter_000000{number}.replaced.1" in job.output
        assert contents(folder / f"iter_000000{number}.replaced.1") == old[number]
    assert saved(folder) == [first_save]
    assert (folder / TRACKER).read_text() == str(first_save)


def test_a_command_that_went_back_resumes_itself(folder):
    jobs = [train(folder, "--ckpt-step 2 --exit-interval 2") for _ in range(2)]
    assert [step[0] for step in steps(*jobs)] == [3, 4, 5, 6]
    assert len(list(folder.glob("*.replaced.*"))) == 2

    advice = f"--load {iteration(folder, 2)} to go back again"
    assert advice in jobs[1].output
    assert advice in refusal(train(folder, "--ckpt-step 2 --clip-grad 0.5", check=False))
    assert "] at iteration 2\n" in train(folder, "--ckpt-step 2 --skip-train --eval-iters 1").output
    again = train(folder, "--load", iteration(folder, 2))
    assert len(again.losses) == 4
    assert "WARNING: every start of this command goes back" in again.output


@pytest.mark.parametrize(
    "flags",
    [
        "--pretrained-checkpoint {}/typo",
        "--pretrained-checkpoint {}",
        "--load {}/typo --finetune",
        "--load {}/typo --exit-on-missing-checkpoint",
    ],
)
def test_a_wrong_path_never_starts_from_random_weights(tmp_path, flags):
    job = launch(TINY_JOB, flags.format(tmp_path), check=False)
    assert str(tmp_path) in refusal(job)
    assert not job.losses


def test_scoring_a_checkpoint_needs_neither_its_optimizer_nor_its_schedule(tmp_path):
    trained = train(tmp_path, "--no-save-optim --eval-iters 1")
    before = contents(tmp_path)
    scored = train(tmp_path, "--skip-train --eval-iters 1 --lr 5e-4")
    assert scored.events("eval")[0]["loss"] == trained.events("eval")[0]["loss"]
    assert contents(tmp_path) == before
