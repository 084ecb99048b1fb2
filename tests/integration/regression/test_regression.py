"""Real launch scripts, held to golden values by the same command that users gate on."""

import statistics
import time
from dataclasses import dataclass

import pytest

import megatron_lite
from tests.integration.regression.record import CASES, compare_runs, golden_file, run_case
from tests.support import TINY_JOB, launch

# Processors round differently, and a log prints rates to three digits.
TOLERANCES = "--loss-rtol 1e-4 --throughput-rtol 0.01"


def results(table):
    return {row[0]: row[1] for row in map(str.split, table.splitlines()) if len(row) > 2}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case != "gpt")) for case in CASES]
)
def test_every_output_of_a_run_matches_its_golden_values(tmp_path, case):
    run_case(case, tmp_path)
    for output in ("metrics.jsonl", "stdout.log", "tensorboard"):
        code, table = compare_runs(golden_file(case), tmp_path / output, TOLERANCES)
        assert (code, set(results(table).values())) == (0, {"result", "pass"}), table
    # On this clock nothing gets faster, so a higher rate would be a fault in the accounting.
    code, table = compare_runs(tmp_path / "metrics.jsonl", golden_file(case), TOLERANCES)
    assert code == 0, table


@pytest.mark.slow
def test_a_run_that_is_stopped_inside_a_window_and_resumed_matches_too(tmp_path):
    resumable = ("--save-interval 100 --save", tmp_path / "ckpt", "--load", tmp_path / "ckpt")
    run_case("gpt", tmp_path, *resumable, "--exit-interval 22")
    code, table = compare_runs(golden_file("gpt"), tmp_path / "metrics.jsonl", TOLERANCES)
    assert (code, results(table)["length"]) == (1, "FAIL"), table

    run_case("gpt", tmp_path, *resumable)
    for output in ("metrics.jsonl", "stdout.log", "tensorboard"):
        code, table = compare_runs(golden_file("gpt"), tmp_path / output, TOLERANCES)
        assert code == 0, table


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "loss", "throughput"),
    [
        ("--lr 3.3e-3", "FAIL", "pass"),
        (
            "--recompute-granularity full --recompute-method block --recompute-num-layers 1",
            "pass",
            "FAIL",
        ),
    ],
    ids=["learning rate", "recomputation"],
)
def test_a_changed_run_fails_the_check_that_it_should(tmp_path, change, loss, throughput):
    run_case("gpt", tmp_path, change)
    code, table = compare_runs(golden_file("gpt"), tmp_path / "metrics.jsonl", TOLERANCES)
    assert (code, results(table)["loss"], results(table)["throughput"]) == (1, loss, throughput)


@dataclass(frozen=True)
class Slowed:
    """A `main` for `launch`, under which every forward pass of a layer also sleeps."""

    seconds: float

    def __call__(self, argv):
        from megatron_lite.model.transformer_layer import TransformerLayer

        forward = TransformerLayer.forward
        TransformerLayer.forward = lambda *inputs: time.sleep(self.seconds) or forward(*inputs)
        megatron_lite.pretrain(argv[1:])


@pytest.mark.slow
def test_on_the_real_clock_a_slowed_run_is_a_regression(tmp_path):
    baseline, slowed = tmp_path / "baseline.jsonl", tmp_path / "slowed.jsonl"
    job = launch(TINY_JOB, "--metrics-file", baseline)
    # A step has eight such passes, so it takes at least four times as long, on any machine.
    step = statistics.median(record["seconds"] for record in job.events("train")[1:])
    launch(TINY_JOB, "--metrics-file", slowed, main=Slowed(step / 2))

    code, table = compare_runs(baseline, slowed, "--throughput-rtol 0.5")
    assert (code, results(table)["loss"], results(table)["throughput"]) == (1, "pass", "FAIL"), (
        table
    )
