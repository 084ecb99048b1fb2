"""Regressions that the loss and the median TFLOP/s alone do not show, in every kind of file."""

import itertools
import json
import math

import pytest

from megatron_lite import MetricLogger, cli
from megatron_lite.state import Progress
from megatron_lite.telemetry.tensorboard_writer import TensorBoardWriter
from tests.analysis.runs import (
    LOGS,
    compare,
    log_text,
    loss_at,
    write_megatron_golden,
    write_metrics,
)
from tests.support import words

FLOPS, ROW = 2.1234567e13, 1e9  # of a step, and of one row of the vocabulary in a step


def run(steps=20, interval=1, *, flops=1, slower=lambda i: 1, valid=1, ranks=2, **changes):
    """A healthy run's records, or with its FLOPs, times or validation losses multiplied."""
    work, loss = changes.pop("work", lambda i: 1), changes.pop("loss", loss_at)
    records = []
    for end in range(interval, steps + 1, interval):
        window = range(end - interval + 1, end + 1)
        load = sum(map(work, window))
        seconds = sum(0.2512345678 * work(i) * slower(i) for i in window)
        record = {
            "event": "train",
            "iteration": end,
            "loss": sum(map(loss, window)) / interval,
            "grad_norm": 1.5,
            "consumed_samples": 32 * end,
            "steps": interval,
            "tokens": 4096 * load,
            "loss_tokens": 4096 * load,
            "flops": flops * FLOPS * load,
            "seconds": seconds,
            "tflops_per_gpu": flops * FLOPS * load / seconds / ranks / 1e12,
            "skipped_steps": 0,
            "nan_steps": 0,
            "world_size": ranks,
            "vocab_row_flops": ROW * load,
        }
        records.append(record | changes)
        if end % 10 == 0:
            records.append(score(end, valid * loss_at(end)))
    return [*records, {"event": "summary", "status": "finished", "peak_memory_bytes": 2**30}]


def score(iteration, loss, dataset="valid", split="valid"):
    names = {"split": split, "dataset": dataset}
    return {"event": "eval", "iteration": iteration, "loss": loss, **names}


def of_kind(records, event):
    return [record for record in records if record["event"] == event]


def write_megatron_log(path, records, start=""):
    lines = [start, f"  world_size {'.' * 38} {records[0]['world_size']}\n"]
    for record in records:
        if record["event"] == "train":
            lines.append(
                log_text([record]).replace("scale: 1.0 |", "scale: 1.0 | grad norm: 1.5 |")
            )
        elif record["event"] == "eval":
            where = f"iteration {record['iteration']}"
            lines.append(f" validation loss at {where} | lm loss value: {record['loss']:.6E} | \n")
    path.write_text("".join(lines))
    return path


def write_our_log(path, records):
    return write_megatron_log(path, records, "running on CPU, 2 ranks; kernels: local\n")


def write_our_tensorboard(path, records):
    writer = TensorBoardWriter(path, Progress(), resumed=False)
    for record in records:
        if record["event"] == "train":
            scalars = {"lm loss": record["loss"], "grad-norm": record["grad_norm"]}
            scalars["iteration-time"] = record["seconds"] / record["steps"]
            scalars["throughput"] = record["tflops_per_gpu"]
            writer.write(scalars, record["iteration"], record["consumed_samples"])
        elif record["event"] == "eval":
            writer.write({"lm loss validation": record["loss"]}, record["iteration"], 1)
    writer.close()
    return path


def write_golden(path, records):
    assert compare(write_metrics(path.with_suffix(".run"), records), "--write-golden", path) == 0
    return path


def write_released_golden(path, records):
    """As version 0.1.0 recorded them: three scalars, and no word of where they came from."""
    scalars = json.loads(write_golden(path, records).read_text())
    kept = {tag: scalars[tag] for tag in ("lm loss", "throughput", "iteration-time")}
    for entry in kept.values():
        del entry["written_by"], entry["read_from"]
    path.write_text(json.dumps(kept))
    return path


def write_released_metrics(path, records):
    new = ("skipped_steps", "nan_steps", "world_size", "vocab_row_flops")
    return write_metrics(path, [{k: v for k, v in r.items() if k not in new} for r in records])


OURS = (
    *(write_metrics, write_released_metrics, write_our_log, write_our_tensorboard),
    *(write_golden, write_released_golden),
)


@pytest.fixture
def gate(tmp_path, capsys):
    """The exit code and the names of the failed checks."""
    names = itertools.count()

    def gate(baseline, candidate, *flags, writers=(write_metrics, write_metrics)):
        sides = zip(writers, (baseline, candidate), strict=True)
        paths = [write(tmp_path / str(next(names)), records) for write, records in sides]
        capsys.readouterr()
        code = compare(*paths, *flags)
        rows = [line.split() for line in capsys.readouterr().out.splitlines()]
        return code, *(row[0] for row in rows if row[1:2] == ["FAIL"])

    return gate


@pytest.mark.parametrize("writers", [*itertools.product(OURS, OURS)])
def test_the_four_regressions_fail_between_any_two_of_our_files(gate, writers):
    def against(candidate, baseline=None):
        return gate(baseline or run(), candidate, writers=writers)

    assert against(run()) == against(run(slower=lambda _: 0.5)) == (0,)
    assert against(run(flops=2)) == (1, "flops")
    assert against(run(flops=2, slower=lambda _: 2)) == (1, "throughput", "flops")
    has_validation = write_released_golden not in writers
    assert against(run(valid=3)) == ((1, "validation") if has_validation else (0,))
    for first, bad in itertools.product((1, 12), (math.nan, math.inf)):
        broken = run(loss=lambda i: bad if i >= first else loss_at(i))  # noqa: B023
        assert against(run(), broken) == against(broken, broken) == (1, "loss")
        assert against(broken)[0] != 0


@pytest.mark.parametrize("write", OURS)
def test_one_nan_in_the_baseline_fails(gate, write):
    broken = run(loss=lambda i: math.nan if i == 7 else loss_at(i))
    assert gate(broken, run(), writers=(write, write_metrics)) == (1, "loss")


def with_skipped_steps(records, *iterations):
    for record in of_kind(records, "train"):
        if record["iteration"] in iterations:
            record.update(loss=None, grad_norm=None, skipped_steps=1)
    return records


@pytest.mark.parametrize("write", [write_metrics, write_golden])
def test_steps_that_fp16_skipped_are_no_nan(gate, write):
    skipping = with_skipped_steps(run(), 1, 2, 3, 9, 20)
    assert gate(skipping, skipping, "--grad-norm-rtol 0", writers=(write, write_metrics)) == (0,)
    assert gate(skipping, run(), writers=(write, write_our_tensorboard)) == (0,)


@pytest.mark.parametrize("write", [write_released_metrics, write_released_golden])
def test_an_older_file_may_lack_a_loss_that_comes_back(gate, write):
    skipping, writers = with_skipped_steps(run(), 1, 2, 3, 9), (write, write_metrics)
    assert gate(skipping, skipping, writers=writers) == (0,)
    diverged = with_skipped_steps(run(), 19, 20)
    assert gate(diverged, diverged, writers=writers) == (1, "loss")


def test_a_nan_fails_where_no_loss_of_the_baseline_meets_it(gate):
    assert gate(run(10), run(loss=lambda i: math.inf if i == 15 else loss_at(i))) == (1, "loss")
    assert gate(run(interval=5), run(interval=5, nan_steps=1, skipped_steps=1)) == (1, "loss")


def test_megatrons_golden_values_may_lack_a_step_but_not_the_rest_of_the_run(gate):
    def missing(*steps):
        def write(path, records):
            scalars = json.loads(write_megatron_golden(path, of_kind(records, "train")).read_text())
            scalars["lm loss"]["values"] |= dict.fromkeys(map(str, steps), "nan")
            scalars["iteration-time"]["values"]["1"] = "nan"
            path.write_text(json.dumps(scalars))
            return path

        return gate(run(), run(), writers=(write, write_metrics))[0]

    assert [missing(), missing(1, 5), missing(10)] == [0, 0, 0]
    assert [missing(15, 20), missing(5, 10, 15), missing(1, 5, 10, 15, 20)] == [1, 1, 1]


def test_megatron_may_count_flops_its_own_way_but_not_be_slower(gate):
    writers = (write_megatron_log, write_metrics)
    assert gate(run(flops=0.5), run(), writers=writers) == (0,)
    assert gate(run(flops=0.5), run(slower=lambda _: 2), writers=writers) == (1, "throughput")
    assert gate(run(), run(valid=3), writers=writers) == (1, "validation")
    assert gate(run(), run(), "--flops-rtol 0", writers=writers) == (2,)


def test_megatrons_own_log_passes_against_itself_and_its_golden_values(tmp_path):
    log, golden = tmp_path / "log", tmp_path / "golden.json"
    log.write_text("\n".join(LOGS["iteration"]["lines"] + LOGS["validation"]["lines"]))
    assert compare(log, log, "--write-golden", golden, "--grad-norm-rtol 0") == 0
    assert compare(golden, log) == compare(log, golden) == 0


def test_flops_must_be_equal_to_rounding_either_way(gate):
    assert gate(run(), run(flops=1.0001)) == (1, "flops")
    assert gate(run(), run(flops=0.5, slower=lambda _: 0.5)) == (1, "flops")
    assert gate(run(), run(flops=1.0001), "--flops-rtol 0.001") == (0,)
    assert gate(run(), run(flops=2, tokens=8192, loss_tokens=8192)) == (1, "flops")
    assert gate(run(), run(tflops_per_gpu=2 * run()[0]["tflops_per_gpu"])) == (1, "flops")


def test_other_tokens_may_take_other_flops(gate):
    assert gate(run(), run(flops=1.01, loss_tokens=4100)) == (0,)


@pytest.mark.parametrize("write", OURS)
def test_another_layout_passes(gate, write):
    """On more ranks, whose TP pads the vocabulary further."""
    wider = run(ranks=4, slower=lambda _: 0.5, flops=1 + 384 * ROW / FLOPS)
    assert gate(run(), wider, writers=(write, write_metrics)) == (0,)


def test_fewer_ranks_are_judged_by_their_rate_per_gpu(gate):
    assert gate(run(), run(ranks=1, slower=lambda _: 2)) == (0,)
    assert gate(run(), run(ranks=1, slower=lambda _: 3)) == (1, "throughput")


@pytest.mark.parametrize("intervals", [(1, 5), (5, 1), (2, 5)])
def test_steps_of_uneven_work_pass_at_any_log_interval(gate, intervals):
    baseline, candidate = (run(40, n, work=lambda i: 1 + 5 * (i % 5 == 0)) for n in intervals)
    assert gate(baseline, candidate) == (0,)


def test_a_users_count_is_held_only_against_a_users_count(tmp_path):
    for name, flops in (("once", 1e12), ("twice", 2e12)):
        logger = MetricLogger(tmp_path / name, tokens_per_step=4096, flops_per_step=flops)
        for step in range(1, 21):
            logger.on_train_step_end(step, loss_at(step), 0.5)
        logger.on_evaluation_end(20, [{"dataset": "quiz", "accuracy": 0.5}])
    ours = write_metrics(tmp_path / "ours", run())
    others = (tmp_path / "once", tmp_path / "twice", ours)
    assert [compare(tmp_path / "once", other) for other in others] == [0, 1, 0]


def test_each_set_is_compared_and_none_may_vanish(gate):
    def scored(**losses):
        sets = [score(20, loss, name) for name, loss in losses.items() if name != "test"]
        tests = [score(20, losses["test"], "test", "test")] if "test" in losses else []
        return [*of_kind(run(), "train"), *sets, *tests]

    whole = {"news": 2, "code": 4, "all": 3, "test": 5}
    for writers in ((write_metrics, write_metrics), (write_golden, write_metrics)):
        codes = [
            gate(scored(**whole), scored(**candidate), writers=writers)[0]
            for candidate in (
                *(whole, whole | {"news": 3, "code": 3}, whole | {"test": 15}),
                *(whole | {"code": None}, {"news": 2, "all": 3, "test": 5}, {}),
            )
        ]
        assert codes == [0, 1, 1, 1, 2, 2]
    assert gate(scored(**whole | {"news": None}), scored(**whole)) == (1, "validation")
    assert gate(scored(news=2), scored(valid=6)) == (1, "validation")


def test_validation_has_the_tolerance_of_the_loss_or_its_own(gate):
    worse = run(valid=1.02)
    flags = ("", "--loss-rtol 0.03", "--validation-rtol 0.03")
    assert [gate(run(), worse, flag)[0] for flag in flags] == [1, 0, 0]


def test_a_run_that_died_in_its_last_evaluation_does_not_pass(gate):
    assert gate(run(), run()[:-2]) == (2,)
    assert gate(run(), run(30)) == (0,)


@pytest.mark.parametrize("write", [write_metrics, write_golden])
def test_the_optional_checks(gate, write):
    def stalling(i):
        return 10 if i in (5, 6, 11, 12, 17, 18) else 1  # three of the ten windows

    larger = run(interval=2)
    larger[-1]["peak_memory_bytes"] *= 1.5
    for check, flag, candidate in (
        ("grad-norm", "--grad-norm-rtol 0.1", run(interval=2, grad_norm=15.0)),
        ("grad-norm", "--grad-norm-rtol 0.1", run(interval=2, grad_norm=math.nan)),
        ("memory", "--memory-rtol 0.1", larger),
        ("stalls", "--stall-rtol 0.1", run(interval=2, slower=stalling)),
    ):
        baseline, writers = run(interval=2), (write, write_metrics)
        assert gate(baseline, candidate, writers=writers) == (0,)
        assert gate(baseline, baseline, flag, writers=writers) == (0,)
        assert gate(baseline, candidate, flag, writers=writers) == (1, check)


@pytest.mark.parametrize("flag", ["--grad-norm-rtol 1", "--memory-rtol 1", "--validation-rtol 1"])
def test_a_check_that_is_asked_for_and_cannot_be_made_does_not_pass(gate, flag):
    assert gate(run(), run(), flag, writers=(write_released_golden, write_metrics)) == (2,)


def test_golden_values_that_name_no_writer_say_that_flops_are_not_checked(tmp_path, capsys):
    ours = write_golden(tmp_path / "ours.json", run())
    scalars = json.loads(ours.read_text())
    for entry in scalars.values():
        del entry["written_by"]
    ours.write_text(json.dumps(scalars))
    theirs = write_megatron_golden(tmp_path / "theirs.json", of_kind(run(), "train"))
    candidate = write_metrics(tmp_path / "run.jsonl", run(flops=2))
    for baseline in (ours, theirs):
        capsys.readouterr()
        assert compare(baseline, candidate) == 0
        rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
        assert any(row.startswith(f'flops skipped {baseline} has no "written_by"') for row in rows)
        assert compare(baseline, candidate, "--flops-rtol 0") == 2


@pytest.mark.parametrize(
    "event", ["Train", None, ["train"], "x" * 10_000], ids=lambda e: f"{e}"[:9]
)
def test_records_of_unknown_events_are_named_once(event, tmp_path, capsys):
    known = [{"event": "plan"}, {"event": "sample"}, {"event": "start"}, *run()]
    clean = write_metrics(tmp_path / "clean.jsonl", known)
    odd = write_metrics(tmp_path / "odd.jsonl", [known[0], *[{"event": event}] * 3, *known[1:]])
    for command in (["compare"], ["report", "--output", tmp_path / "run.html"]):
        assert cli.main(words(*command, clean, odd)) == 0
        (warning,) = (line for line in capsys.readouterr().out.splitlines() if "warning" in line)
        assert warning.startswith(f"warning: {odd}:2: the event {json.dumps(event)[:40]} is not ")
        assert "2 more" in warning
