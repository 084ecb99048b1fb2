"""Whole jobs with multi-token prediction: their logs, checkpoints, kernels and memory."""

import re

import pytest
import torch

from tests.arguments.support import PRETRAIN, parsed, refusal
from tests.checkpoint.support import iteration, tensors_in
from tests.data.sft.chats import conversations, write_rows
from tests.kernels.doubles import TRANSFORMER_ENGINE, With
from tests.recipes.sft_jobs import Jobs
from tests.support import TINY_JOB, launch
from tests.telemetry.boards import curves

ROPE = "--position-embedding-type rope"
JOB = f"{TINY_JOB} {ROPE} --train-iters 4 --lr 1e-2 --adam-eps 1e-4 --distributed-backend gloo"
MTP2, UNTIED = "--mtp-num-layers 2", "--untie-embeddings-and-output-weights"
slow = pytest.mark.slow


def column(job, key):
    return [record[key] for record in job.events("train")]


def test_megatrons_keys_are_logged_and_lm_loss_is_the_next_tokens(tmp_path):
    scored = "--eval-iters 1 --eval-interval 2"
    plain = launch(JOB, scored)
    unweighted = launch(JOB, scored, MTP2, "--mtp-loss-scaling-factor 0")
    job = launch(JOB, MTP2, "--mtp-loss-scaling-factor 5 --tensorboard-dir", tmp_path)

    for kind in ("train", "eval"):
        ours, theirs = ([record["loss"] for record in j.events(kind)] for j in (unweighted, plain))
        assert ours == pytest.approx(theirs, rel=1e-6) and ours
    assert job.losses[0] == pytest.approx(plain.losses[0], rel=1e-6)
    assert job.losses[-1] != pytest.approx(plain.losses[-1], rel=1e-4)
    assert "mtp_1" not in plain.output + str(plain.events("train"))

    pattern = r"lm loss: \S+ \| mtp_1 loss: (\S+) \| mtp_2 loss: (\S+) \| loss scale"
    printed, board = zip(*re.findall(pattern, job.output), strict=True), curves(tmp_path)
    for depth, texts in enumerate(printed, start=1):
        losses, rate = column(job, f"mtp_{depth}_loss"), f"mtp_{depth}_acceptance_rate"
        assert list(texts) == [f"{loss:.6E}" for loss in losses] and len(texts) == 4
        assert [value for _, value in board[f"mtp_{depth} loss"]] == pytest.approx(losses)
        assert [value for _, value in board[rate]] == pytest.approx(column(job, rate))


@slow
def test_a_run_resumes_in_another_layout_and_logs_the_same(tmp_path):
    flags = (JOB, MTP2, UNTIED, "--swiglu --ffn-hidden-size 32 --train-iters 12 --hidden-dropout 0")
    saving = ("--save", tmp_path, "--load", tmp_path, "--save-interval 9")
    layout = """--tensor-model-parallel-size 2 --pipeline-model-parallel-size 3
        --pipeline-model-parallel-layout Ettmm||L --log-params-norm --log-num-zeros-in-grad
        --log-straggler --check-weight-hash-across-dp-replicas-interval 1 --eval-iters 1"""
    whole = launch(*flags)
    launch(*flags, *saving, "--exit-interval 9")
    resumed = launch(*flags, *saving, layout, ranks=6)
    for key in ("loss", "mtp_1_loss", "mtp_2_loss", "mtp_1_acceptance_rate"):
        assert column(resumed, key) == pytest.approx(column(whole, key)[9:], rel=1e-4)
    assert min(column(resumed, "mtp_1_acceptance_rate")) > 0

    refused = launch(*flags, *saving, "--mtp-num-layers 1", check=False)
    assert "--mtp-num-layers is 2 there and 1 here" in refused.output


@slow
def test_a_fine_tune_keeps_adds_or_drops_layers(tmp_path):
    def weights(name, *flags):
        job = launch(JOB, "--train-iters 1 --save-interval 1 --save", tmp_path / name, *flags)
        stored = tensors_in(iteration(tmp_path / name, 1))
        return {key: value for key, value in stored.items() if "exp_avg" not in key}, job.output

    base, _ = weights("base", "--mtp-num-layers 1")
    fresh, _ = weights("fresh", MTP2, "--lr 0")
    tuning = ("--lr 0 --pretrained-checkpoint", tmp_path / "base")
    kept, said = weights("kept", *tuning)
    torch.testing.assert_close(kept, base, rtol=0, atol=0)
    assert "multi-token" not in said

    more, said = weights("more", *tuning, MTP2)
    torch.testing.assert_close(more, fresh | base, rtol=0, atol=0)
    assert "no multi-token prediction layers mtp.1; they start from new weights" in said

    none, said = weights("none", *tuning, "--mtp-num-layers 0")
    torch.testing.assert_close(none, {k: v for k, v in base.items() if "mtp" not in k})
    assert "layers mtp.0 are left out; --mtp-num-layers 1 keeps them" in said

    sparse, _ = weights("sparse", *tuning, MTP2, "--moe-use-upcycling --num-experts 2")
    for layer in ("mtp.0.layer.mlp", "mtp.1.layer.mlp"):
        assert torch.equal(sparse[f"{layer}.experts.1.up.weight"], more[f"{layer}.up.weight"])

    scoring = (JOB, "--skip-train --eval-iters 1 --pretrained-checkpoint")
    with_mtp, without = (launch(*scoring, tmp_path / name) for name in ("base", "none"))
    assert with_mtp.events("eval")[0]["loss"] == without.events("eval")[0]["loss"]


@slow
@pytest.mark.parametrize("repeated", ["", "--mtp-use-repeated-layer"])
def test_fp8_keeps_every_gradient_and_saves_its_scales(repeated, tmp_path):
    flags = (JOB, MTP2, repeated, "--bf16 --global-batch-size 2 --mtp-loss-scaling-factor 20")
    fp8 = ("--fp8-format hybrid --save-interval 2 --save", tmp_path, "--load", tmp_path)
    local = launch(*flags, "--lr 0")
    jobs = [
        launch(*flags, "--lr 0", *fp8, "--exit-interval 2", main=With([TRANSFORMER_ENGINE]))
        for _ in range(2)
    ]
    norms = [norm for job in jobs for norm in column(job, "grad_norm")]
    assert norms[1:] == pytest.approx(column(local, "grad_norm")[1:], rel=0.03)
    assert "holds no FP8 scales" not in jobs[1].output
    stored = tensors_in(iteration(tmp_path, 4))
    assert "fp8_scale.mtp.0.eh_proj.weight" in stored


@slow
def test_sft_adds_mtp_to_a_hugging_face_model_and_packing_changes_nothing(chat_model, tmp_path):
    jobs, data = Jobs(chat_model, tmp_path), write_rows(tmp_path / "chats.jsonl", conversations(15))
    flags = ("--data-path", data, "--global-batch-size 5 --optimizer sgd --lr 0.3")
    plain, alone = jobs.run(*flags), jobs.run(*flags, MTP2)
    packed = jobs.on_ranks(2, {"dp": ((*flags, MTP2, "--micro-batch-size 4"), None)})["dp"]
    assert alone.losses[0] == pytest.approx(plain.losses[0], rel=1e-6)
    for key in ("loss", "grad_norm", "mtp_1_loss", "mtp_2_loss"):
        assert column(packed, key) == pytest.approx(column(alone, key), rel=1e-4)
    assert column(alone, "mtp_1_loss")[-1] < column(alone, "mtp_1_loss")[0]


def test_flags_that_cannot_work_are_refused_or_noted():
    assert "--position-embedding-type rope or none" in refusal(PRETRAIN, MTP2)
    uneven = "--hidden-size 50 --kv-channels 8 --tensor-model-parallel-size 4"
    assert "as --mtp-num-layers needs; choose 1 or 2" in refusal(
        PRETRAIN, ROPE, MTP2, uneven, ranks=4
    )
    unused = parsed(PRETRAIN, "--mtp-use-repeated-layer --mtp-loss-scaling-factor 1")
    assert unused.config.model == parsed(PRETRAIN).config.model
    assert sum("no effect without --mtp-num-layers" in note for note in unused.notes) == 2


def test_judging_by_a_validation_loss_that_cannot_move_draws_a_warning():
    def warnings(frozen):
        judges = "--early-stopping-patience 2 --keep-best-checkpoint --eval-interval 2"
        flags = (PRETRAIN, ROPE, MTP2, UNTIED, judges, "--save run --save-interval 2 --freeze")
        return [note.split()[1] for note in parsed(*flags, frozen).notes if "improve" in note]

    assert warnings("[elfo]*") == ["--early-stopping-patience", "--keep-best-checkpoint"]
    assert warnings("[elf]*") == warnings("[elo]*") == []


def test_ruined_mtp_weights_are_not_saved_although_evaluation_does_not_run_them(tmp_path):
    ruin = "--freeze [elf]* --lr 1e30 --weight-decay 1e30 --train-iters 1 --save-interval 1"
    job = launch(JOB, MTP2, ruin, "--save", tmp_path, check=False)
    assert re.search(r"so nothing is saved\. mtp\.\S+ holds values", job.output)
    assert not list(tmp_path.glob("iter_*"))
