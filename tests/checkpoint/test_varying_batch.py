"""Resuming a run whose batch size varies, and whose schedule is given in iterations.

Release 0.1.0 made `version_1_rampup`, and the first version that counts updates made
`version_2_rampup`, both from `MODEL PLAN RAMP` after `write_inputs`. Never make them anew.
"""

import json
from pathlib import Path

import pytest

from tests.checkpoint.samples import MODEL, PLAN, write_inputs
from tests.checkpoint.support import copied, iteration, refusal, train, write_manifest
from tests.support import launch

RAMP = "--rampup-batch-size 1 1 12 --lr-decay-style WSD --lr-wsd-decay-iters 4"
RAMP += " --lr-wsd-decay-style linear"
RELEASED = Path(__file__).parent / "version_1_rampup"
CURRENT = Path(__file__).parent / "version_2_rampup"
# Of iterations 4 to 8 of the unbroken runs. The logged rate is the next iteration's.
RELEASED_LOSSES = [5.4078743, 5.4896191, 5.449739, 4.9565082, 5.0303317]
RELEASED_RATES = [0.025, 0.0375, 0.05, 0.05, 0.05]
LOSSES = [5.0739462, 5.3727345, 5.260367, 4.5171958, 5.0843337]
RATES = [0.05, 0.0375, 0.025, 0.0125, 0]


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()


def resume(*flags, **options):
    return launch(MODEL, PLAN, RAMP, *flags, **options)


def rates(job):
    return [record["lr"] for record in job.events("train")]


def manifest_of(folder):
    return json.loads((folder / "checkpoint.json").read_text())


def test_a_released_run_stays_on_its_curve_through_further_saves(tmp_path):
    folder = copied(RELEASED, tmp_path)
    first = resume("--save-interval 5 --exit-interval 5 --save", folder)
    assert "goes on along its saved learning-rate curve" in first.output
    assert manifest_of(iteration(folder, 5))["format_version"] == 1
    job = resume("--save-interval 5 --save", folder)
    assert rates(job) == pytest.approx(RELEASED_RATES)
    assert job.losses == pytest.approx(RELEASED_LOSSES, rel=1e-5)


def test_overriding_moves_a_released_run_to_the_curve_of_a_new_one():
    job = resume("--override-opt-param-scheduler --load", RELEASED)
    assert rates(job) == pytest.approx(RATES)
    assert "now counts iterations" in job.output


@pytest.mark.parametrize(
    ("folder", "expected"), [(RELEASED, RELEASED_RATES), (CURRENT, RATES)], ids=["1", "2"]
)
def test_the_saved_curve_can_be_followed_in_place_of_the_flags(folder, expected):
    other = ("--lr-warmup-iters 1 --load", folder)
    assert "another schedule" in refusal(resume(*other, check=False))
    assert rates(resume(*other, "--use-checkpoint-opt-param-scheduler")) == pytest.approx(expected)


def test_a_new_run_resumes_with_the_losses_of_the_run_that_saved_it():
    job = resume("--load", CURRENT)
    assert rates(job) == pytest.approx(RATES)
    assert job.losses == pytest.approx(LOSSES, rel=1e-5)
    assert "NOTICE" not in job.output


def test_a_released_run_in_epochs_with_a_warm_up_in_samples_keeps_its_longer_decay(tmp_path):
    flags = """--pretrained-checkpoint base --add-special-tokens <|end|> --chat-template chat.jinja
        --data-path sums.jsonl --seq-length 48 --max-position-embeddings 48 --train-epochs 4
        --rampup-batch-size 1 1 12 --global-batch-size 4 --lr 0.05 --lr-warmup-samples 2
        --log-interval 1 --save-interval 3 --save run"""
    Path("base").symlink_to(RELEASED)
    launch(flags, "--exit-interval 3", command="sft")
    folder = iteration(tmp_path / "run", 3)
    manifest = manifest_of(folder)
    settings = manifest["settings"]
    assert settings["run_samples"] == settings["schedule"]["lr_decay_samples"] == 22
    del manifest["sha256"], settings["schedule"]["samples_per_iteration"]
    settings["run_samples"] = settings["schedule"]["lr_decay_samples"] = 10 * 4  # the release's
    write_manifest(folder, manifest)
    assert rates(launch(flags, command="sft"))[-1] == pytest.approx(0.05 * (40 - 22) / (40 - 2))


@pytest.mark.parametrize(("length", "version"), [("--train-iters 1", 2), ("--train-samples 8", 1)])
def test_the_release_is_kept_from_a_clock_that_it_would_misread(tmp_path, length, version):
    job = f"{MODEL} {PLAN}".replace("--train-iters 8", length).replace("--lr-warmup-iters 2", "")
    launch(job, "--rampup-batch-size 1 1 12 --save-interval 1 --exit-interval 1 --save run")
    assert manifest_of(iteration(tmp_path / "run", 1))["format_version"] == version


def test_a_tail_longer_than_a_run_in_epochs_gets_a_warning():
    flags = """--add-special-tokens <|end|> --chat-template chat.jinja --data-path sums.jsonl
        --seq-length 48 --max-position-embeddings 48 --global-batch-size 4 --lr 0.05"""
    job = launch(
        flags, RAMP, "--lr-wsd-decay-iters 9 --pretrained-checkpoint", RELEASED, command="sft"
    )
    assert "--lr-wsd-decay-iters 9, is longer than the run of 5 iters" in job.output


def test_a_run_counts_its_warm_up_and_tail_in_updates(tmp_path):
    flags = "--lr-warmup-iters 2 --lr-decay-style WSD --lr-wsd-decay-iters 2"
    flags += " --lr-wsd-decay-style linear --rampup-batch-size 2 2 40 --iterations-to-skip 2"
    assert rates(train(tmp_path / "run", flags)) == pytest.approx([5e-4] * 2 + [1e-3] * 3 + [5e-4])
