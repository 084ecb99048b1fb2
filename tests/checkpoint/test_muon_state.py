"""Muon's state in checkpoints, and changing the optimizer of a run."""

import pytest

from tests.checkpoint.support import (
    DROPOUT,
    assert_identical,
    contents,
    iteration,
    refusal,
    tensors_in,
    train,
)
from tests.support import TINY_JOB, launch

MUON = "--optimizer muon --muon-nesterov"
SPARSE = "--swiglu --disable-bias-linear --num-experts 4 --moe-layer-freq [0,1]"
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
EP, ZERO_1 = "--expert-model-parallel-size 2", "--use-distributed-optimizer"


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "--async-save"),
        pytest.param(4, f"{TP} {ZERO_1} --bf16 --grad-reduce-in-bf16", marks=pytest.mark.slow),
        pytest.param(
            2,
            f"{SPARSE} {EP} --fp16 --initial-loss-scale 4194304 --loss-scale-window 2 "
            "--muon-scalar-optimizer lion --moe-router-skip-muon --train-iters 10",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(tmp_path, ranks, flags):
    whole = train(tmp_path / "whole", MUON, DROPOUT, flags, ranks=ranks)
    first = train(tmp_path / "parts", MUON, DROPOUT, flags, "--exit-interval 5", ranks=ranks)
    second = train(tmp_path / "parts", MUON, DROPOUT, flags, ranks=ranks)
    assert first.losses + second.losses == whole.losses
    assert tensors_in(iteration(tmp_path / "parts", 5))["momentum.layers.0.mlp.up.weight"].any()
    assert_identical(*(iteration(tmp_path / run, len(whole.losses)) for run in ("parts", "whole")))


@pytest.mark.slow
def test_the_state_reshards(tmp_path):
    common = (MUON, SPARSE, "--moe-aux-loss-coeff 0 --global-batch-size 24 --save-interval 1")
    whole = train(tmp_path / "whole", *common)
    layouts = [(4, f"{TP} {PP} --sequence-parallel"), (3, ZERO_1), (4, f"{EP} {ZERO_1}"), (1, "")]
    jobs = [
        train(tmp_path / "parts", *common, flags, "--exit-interval 1", ranks=ranks)
        for ranks, flags in layouts
    ]
    assert [job.losses[0] for job in jobs] == pytest.approx(whole.losses[:4], rel=1e-5)
    ours, theirs = (tensors_in(iteration(tmp_path / run, 4)) for run in ("parts", "whole"))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert (ours[name] - theirs[name]).norm() <= 1e-3 * theirs[name].norm(), name


@pytest.mark.parametrize(
    ("before", "after", "moments"),
    [
        ("--optimizer adam", "--optimizer muon", ({"momentum"}, {"exp_avg", "exp_avg_sq"})),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("--optimizer muon", "--optimizer sgd", ({"momentum"}, {"momentum"})),
                (
                    "--optimizer muon",
                    "--optimizer muon --muon-scalar-optimizer lion",
                    ({"momentum"}, {"exp_avg"}),
                ),
            ]
        ),
    ],
)
def test_another_optimizer_is_refused_with_advice_that_works(tmp_path, before, after, moments):
    train(tmp_path, before, "--exit-interval 2")
    saved, changed = contents(tmp_path), f"{after} --lr 5e-3"
    message = refusal(train(tmp_path, changed, check=False))
    assert f"holds the state of {before}, not " in message and "add --no-load-optim" in message
    assert contents(tmp_path) == saved

    first = train(tmp_path, changed, "--no-load-optim --exit-interval 4")
    requeued = train(tmp_path, changed, "--no-load-optim")
    assert [r["iteration"] for r in first.events("train") + requeued.events("train")] == [
        3,
        4,
        5,
        6,
    ]
    assert "start anew" in first.output and "keeps its optimizer" in requeued.output
    names = tensors_in(iteration(tmp_path, 6))
    for tensor, expected in zip(
        (".layers.0.mlp.up.weight", ".final_norm.weight"), moments, strict=True
    ):
        assert {name.removesuffix(tensor) for name in names if name.endswith(tensor)} == expected


@pytest.mark.slow
def test_a_folder_that_is_only_saved_to_keeps_its_optimizer(tmp_path):
    saving = (TINY_JOB, "--save-interval 2 --save", tmp_path)
    launch(*saving, "--exit-interval 2")
    message = refusal(launch(*saving, "--optimizer muon --no-load-optim", check=False))
    assert "--optimizer is adam there and muon here" in message and "--load" in message
