import itertools
import json
import math
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from megatron_lite import MetricLogger
from tests.analysis.runs import (
    LOGS,
    compare,
    log_text,
    loss_at,
    train_records,
    write_log,
    write_megatron_golden,
    write_metrics,
    write_tensorboard,
)
from tests.support import ROOT

WRITERS = (write_metrics, write_log, write_tensorboard, write_megatron_golden)


@pytest.fixture
def against(tmp_path):
    """The exit code for a candidate's records, against a healthy baseline or the one given."""

    def against(candidate, *flags, baseline=None):
        return compare(
            write_metrics(tmp_path / "baseline", baseline or train_records()),
            write_metrics(tmp_path / "candidate", candidate),
            *flags,
        )

    return against


@pytest.mark.parametrize(
    ("write_baseline", "write_candidate"), [*itertools.product(WRITERS, WRITERS)]
)
def test_any_kind_of_file_is_compared_with_any_other(tmp_path, write_baseline, write_candidate):
    baseline = write_baseline(tmp_path / "baseline", train_records())
    candidates = {
        "same": train_records(),
        "slower": train_records(tflops=lambda _: 90.0),
        "worse": train_records(loss=lambda i: loss_at(i) * (1.02 if i == 15 else 1)),
    }
    codes = [compare(baseline, write_candidate(tmp_path / k, v)) for k, v in candidates.items()]
    assert codes == [0, 1, 1]


def test_the_table_shows_the_worst_loss_and_the_medians(against, capsys):
    candidate = train_records(tflops=lambda _: 80.0, loss=lambda i: loss_at(i) + (i in (7, 12)))
    assert against(candidate) == 1
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert rows[1] == (
        "loss FAIL 4.409554 5.409554 +22.7% 1% "
        "2 of 20 differ, first at iteration 7; the worst is at iteration 12"
    )
    assert (
        rows[2] == "throughput FAIL 100 80 -20% 5% median TFLOP/s per GPU over iterations 3 to 20"
    )
    assert rows[-1] == "REGRESSION"


def test_tolerances_are_relative_to_the_baseline(against):
    slower = train_records(tflops=lambda _: 89.0)
    assert [against(slower, f"--throughput-rtol {r}") for r in (0.10, 0.12)] == [1, 0]
    lower = train_records(loss=lambda i: loss_at(i) * 0.999)
    assert [against(lower, f"--loss-rtol {r}") for r in (0.0009, 0.0011)] == [1, 0]


def test_a_faster_run_passes(against):
    assert against(train_records(tflops=lambda _: 300.0)) == 0


def test_warm_up_and_one_slow_window_do_not_count(against):
    assert against(train_records(tflops=lambda i: 5.0 if i in (1, 2, 9) else 100.0)) == 0
    long_warm_up = train_records(tflops=lambda i: 5.0 if i <= 12 else 100.0)
    assert [against(long_warm_up), against(long_warm_up, "--warmup-iters 12")] == [1, 0]


@pytest.mark.parametrize("intervals", [(1, 5), (4, 2), (2, 5)])
def test_losses_are_matched_across_log_intervals(against, intervals):
    baseline, same = (train_records(interval=interval) for interval in intervals)
    assert against(same, "--loss-rtol 1e-12", baseline=baseline) == 0
    spike = train_records(interval=intervals[1], loss=lambda i: loss_at(i) + (i == 13))
    assert against(spike, baseline=baseline) == 1


def test_a_windows_mean_is_never_held_against_one_steps_loss(tmp_path, capsys):
    every_fifth = write_megatron_golden(tmp_path / "golden", train_records())
    assert compare(every_fifth, write_metrics(tmp_path / "run", train_records(interval=5))) == 2
    assert "--log-interval 1" in capsys.readouterr().out


@pytest.mark.parametrize("interval", [5, 100])
def test_megatrons_extra_first_line_does_not_speak_for_the_run(tmp_path, capsys, interval):
    golden = write_megatron_golden(tmp_path / "golden", train_records(50))
    records = [*train_records(1), *train_records(100, interval, loss=lambda _: 99.0)]
    (tmp_path / "log").write_text(log_text(records, stamp="2026-01-02 03:04:05.000000"))
    assert compare(golden, tmp_path / "log") == 2
    assert "too few losses (1)" in capsys.readouterr().out


@pytest.mark.parametrize(("unmatched", "code"), [([20], 2), ([5, 10, 15], 2), ([5], 0)])
def test_the_losses_compared_must_reach_the_end_and_be_most(tmp_path, unmatched, code):
    golden = write_megatron_golden(tmp_path / "golden", train_records())
    records = train_records()
    for iteration in unmatched:
        records[iteration - 1]["steps"] = 2
    assert compare(golden, write_metrics(tmp_path / "run", records), "--throughput-rtol 1") == code


def test_a_mismatch_fails_however_few_losses_line_up(tmp_path):
    golden = write_megatron_golden(tmp_path / "golden", train_records())
    records = [*train_records(1, loss=lambda _: 99.0), *train_records(interval=5)]
    assert compare(golden, write_metrics(tmp_path / "run", records)) == 1


def test_a_longer_candidate_is_compared_as_far_as_the_baseline_goes(against):
    assert against(train_records(42, interval=3)) == 0


def test_a_candidate_without_a_loss_does_not_pass_on_its_rate(tmp_path):
    good, bad = (write_megatron_golden(tmp_path / name, train_records()) for name in "ab")
    scalars = json.loads(bad.read_text())
    scalars["lm loss"]["values"] = dict.fromkeys(scalars["lm loss"]["values"], "nan")
    bad.write_text(json.dumps(scalars))
    assert [compare(good, bad), compare(bad, good)] == [2, 1]


def test_an_outside_loop_that_counts_no_flops_is_compared_by_its_times(tmp_path):
    for name, seconds in (("fast", 0.1), ("slow", 0.3)):
        logger = MetricLogger(tmp_path / name, log_interval=2)
        logger.on_train_start()
        for step in range(1, 21):
            logger.on_train_step_end(step, loss_at(step), seconds)
    assert [compare(tmp_path / "fast", tmp_path / name) for name in ("fast", "slow")] == [0, 1]


def test_a_resumed_half_is_compared_with_the_whole(against):
    assert against(train_records(first=10), "--loss-rtol 0") == 0


def test_a_run_that_died_early_fails(against, capsys):
    assert against(train_records(12)) == 1
    assert "the candidate ends early" in capsys.readouterr().out


@pytest.mark.parametrize("loss", [math.nan, math.inf, None])
def test_a_loss_that_is_not_finite_fails_at_any_tolerance(against, loss):
    records = train_records()
    records[5]["loss"] = loss
    assert against(records, "--loss-rtol 1e9") == 1


def test_there_is_nothing_to_compare(against, tmp_path):
    assert against(train_records(), baseline=train_records(tflops=lambda _: 0.0)) == 2
    assert against(train_records(), baseline=train_records(loss=lambda _: 0.0)) == 2
    assert against(train_records(), baseline=train_records(tflops=lambda _: None)) == 2
    assert against(train_records(tflops=lambda _: None)) == 2
    assert against(train_records(40, first=20)) == 2
    assert against([]) == 2
    assert compare(tmp_path / "absent", tmp_path / "baseline") == 2


def test_a_rate_that_one_side_lacks_is_skipped_unless_it_is_asked_for(tmp_path):
    baseline = write_metrics(tmp_path / "baseline", train_records())
    losses = write_tensorboard(tmp_path / "losses", train_records(), rates=False)
    assert [compare(baseline, losses), compare(baseline, losses, "--throughput-rtol .1")] == [0, 2]


@pytest.mark.parametrize("with_iteration_lines", [False, True])
def test_megatrons_runaway_etpt_fails_and_its_mended_one_passes(
    tmp_path, capsys, with_iteration_lines
):
    for name in ("lines", "lines_old_runaway"):
        lines = list(LOGS["straggler"][name])
        for report, line in enumerate(LOGS["iteration"]["lines_old"] * with_iteration_lines):
            lines.insert(4 * report, line)
        (tmp_path / name).write_text("\n".join(lines))
    assert compare(tmp_path / "lines", tmp_path / "lines") == 0
    assert compare(tmp_path / "lines", tmp_path / "lines_old_runaway") == 1
    assert "Etpt runs away, from 88.63 to 265.9 in 3 reports" in capsys.readouterr().out
    assert compare(tmp_path / "lines_old_runaway", tmp_path / "lines_old_runaway") == 1


def test_a_runaway_is_found_between_restarts(against):
    def process(first):
        return train_records(first + 5, first=first, tflops=lambda i: 100.0 * (i - first))

    stopped = {"event": "summary", "status": "stopped"}
    assert against([r for first in (0, 5, 10, 15) for r in (*process(first), stopped)]) == 1


def test_a_rate_that_grows_with_the_batch_size_is_no_runaway(against):
    records = train_records(tflops=lambda i: 10.0 * i)
    for record in records:
        record["consumed_samples"] = sum(8 * (1 + i // 2) for i in range(record["iteration"]))
    assert against(records, baseline=records) == 0


def test_recorded_golden_values_match_their_run_exactly(tmp_path):
    run, golden = write_metrics(tmp_path / "run", train_records(interval=2)), tmp_path / "g.json"
    assert compare(run, "--write-golden", golden) == 0
    assert compare(golden, run, "--loss-rtol 0 --throughput-rtol 0") == 0
    slower = write_metrics(tmp_path / "slower", train_records(interval=2, tflops=lambda _: 50.0))
    assert compare(golden, slower, "--write-golden", golden) == 1
    assert compare(golden, slower) == 0


def test_a_loss_that_was_not_finite_still_fails_once_it_is_recorded(tmp_path):
    broken = train_records(loss=lambda i: math.nan if i == 9 else loss_at(i))
    compare(write_metrics(tmp_path / "broken", broken), "--write-golden", tmp_path / "g.json")
    assert compare(write_metrics(tmp_path / "run", train_records()), tmp_path / "g.json") == 1


def test_a_runaway_is_not_recorded(tmp_path):
    run = write_metrics(tmp_path / "run", train_records(tflops=float))
    assert compare(run, "--write-golden", tmp_path / "g.json") == 1
    assert not (tmp_path / "g.json").exists()


def test_junit_xml_has_a_case_for_each_check(against, tmp_path):
    xml = tmp_path / "out" / "junit.xml"
    against(train_records(tflops=lambda _: 50.0), "--junit-xml", xml)
    suite = ElementTree.parse(xml).getroot()[0]
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("4", "1", "0")
    assert "change -50%" in suite.find("testcase[@name='throughput']/failure").get("message")

    assert compare(tmp_path / "baseline", tmp_path / 'gone\x01<">', "--junit-xml", xml) == 2
    assert ElementTree.parse(xml).getroot()[0].get("errors") == "1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("run", "give two runs"),
        ("run run --loss-rtol -1", "--loss-rtol -1.0 must be 0 or more"),
        ("run run --throughput-rtol nan", "--throughput-rtol nan must be 0 or more"),
        ("run --write-golden run", "would overwrite"),
        ("run run --junit-xml run/below", "cannot write"),
    ],
)
def test_a_mistake_is_named_and_loses_nothing(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    before = write_metrics(tmp_path / "run", train_records()).read_text()
    assert compare(flags) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "run").read_text() == before


@pytest.mark.parametrize("command", ["compare_runs.py run tensorboard", "report.py run"])
def test_the_scripts_work_without_torch(tmp_path, command):
    write_metrics(tmp_path / "run", train_records())
    write_tensorboard(tmp_path / "tensorboard", train_records())
    script, *arguments = command.split()
    python = [sys.executable, "-X", "importtime", ROOT / "tools" / script, *arguments]
    done = subprocess.run(python, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert " torch\n" not in done.stderr and " megatron_lite.cli\n" in done.stderr
