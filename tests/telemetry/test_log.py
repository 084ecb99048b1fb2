"""TensorBoard, W&B, the metrics file across resumes, and memory lines, in whole jobs."""

import json
import re
import sys

import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator

from megatron_lite import cli
from megatron_lite.analysis.run_files import read_history
from tests.support import GOLDEN, TINY_JOB, golden, launch
from tests.telemetry.boards import curves

SCALARS = """
    --log-throughput --log-timers-to-tensorboard --log-validation-ppl-to-tensorboard
    --log-params-norm --log-num-zeros-in-grad --eval-iters 1 --eval-interval 2
"""


def steps(folder):
    return {tag: [step for step, _ in curve] for tag, curve in curves(folder).items()}


def test_tensorboard_has_megatrons_scalars_and_the_true_rates(tmp_path):
    flags = "--log-memory-to-tensorboard --log-world-size-to-tensorboard --timing-log-level 1"
    job = launch(TINY_JOB, SCALARS, flags, "--tensorboard-dir", tmp_path, ranks=2)
    found, records = curves(tmp_path), job.events("train")
    assert set(golden("logs")["tensorboard_tags"]) <= set(found)
    assert {"mem-max-allocated-bytes", "forward-backward-time", "lm loss test"} <= set(found)
    assert "mfu" not in found and found["world-size"][0] == (1, 2)
    keys = {"lm loss": "loss", "tokens-per-second": "tokens_per_s", "iteration-time": "seconds"}
    for tag, key in keys.items():
        assert found[tag] == [(r["iteration"], pytest.approx(r[key])) for r in records]
    assert [step for step, _ in found["lm loss vs samples"]] == [8, 16, 24, 32, 40, 48]
    assert job.output.count("| lm loss: ") == 6 and len(list(tmp_path.iterdir())) == 1
    assert job.output.count("\n    evaluate ....") == 4


def resumable(folder, *flags):
    files = ("--tensorboard-dir", folder / "board", "--metrics-file", folder / "metrics.jsonl")
    saves = ("--save-interval 2 --save", folder / "saves", "--load", folder / "saves")
    return launch(TINY_JOB, SCALARS, "--log-straggler", *files, *saves, *flags)


def entries(job):
    records = [record for record in job.records if "iteration" in record]
    return sorted((r["iteration"], r["event"], r.get("split")) for r in records)


def test_no_iteration_is_logged_twice_however_the_run_is_resumed(tmp_path):
    unbroken = resumable(tmp_path)
    expected = steps(tmp_path / "board")
    (events,) = (tmp_path / "board").iterdir()
    events.write_bytes(events.read_bytes()[:-5])  # as a kill would leave it
    # Back to an early checkpoint, then to a later one, then at the end with nothing left to do.
    for flags in ("--ckpt-step 2", "--ckpt-step 4", ""):
        job = resumable(tmp_path, flags)
        assert entries(job) == entries(unbroken) and job.losses == unbroken.losses
        assert steps(tmp_path / "board") == expected


def test_going_back_keeps_the_spike_that_it_leaves(tmp_path):
    board, first = tmp_path / "board", resumable(tmp_path)
    (events,) = board.iterdir()
    contents = events.read_bytes()
    job = resumable(tmp_path, "--ckpt-step 2 --exit-interval 3")
    aside = tmp_path / "metrics.jsonl.set-aside"
    assert f"the records after iteration 2 were moved to {aside}" in job.output
    records = [json.loads(line) for line in aside.read_text().splitlines()]
    assert [r["loss"] for r in records if r["event"] == "train"] == first.losses[2:]
    assert events.read_bytes() == contents

    # TensorBoard's server, its older reader and ours all show the run as it now stands.
    server = plugin_event_accumulator.EventAccumulator(str(board)).Reload()
    expected = {"lm loss": [1, 2, 3], "lm loss vs samples": [8, 16, 24], "lm loss validation": [2]}
    for tag, shown in expected.items():
        assert [event.step for event in server.Tensors(tag)] == steps(board)[tag] == shown
    history = read_history(board)
    assert history.loss.last_iteration == 3 and list(history.evaluations) == ["valid"]
    assert history.evaluations["valid"].last_iteration == 2


def test_a_second_run_and_its_resume_leave_the_first_runs_logs_whole(tmp_path):
    first = resumable(tmp_path)
    (events,) = (tmp_path / "board").iterdir()
    contents = events.read_bytes()
    (tmp_path / "saves").rename(tmp_path / "first")
    resumable(tmp_path, "--exit-interval 3")
    job = resumable(tmp_path, "--ckpt-step 2")
    assert job.records[: len(first.records)] == first.records and events.read_bytes() == contents
    assert job.losses == first.losses * 2


def test_named_sets_get_lines_and_scalars_that_megatrons_parsers_pass_over(tmp_path):
    a, b = (GOLDEN / "data" / name for name in ("a_u16", "b_u16"))
    flags = re.sub(r"--split \S+|--data-path \S+", "", TINY_JOB)
    data = ["--train-data-path", a, "--valid-data-path", f"news={a}", f"code={b}"]
    job = launch(flags, *data, "--eval-iters 1 --eval-interval 4 --tensorboard-dir", tmp_path)
    losses = {r["dataset"]: r["loss"] for r in job.events("eval") if r["iteration"] == 4}
    assert re.findall(r"validation loss at iteration 4 \| lm loss value: (\S+)", job.output) == [
        f"{losses['all']:.6E}"
    ]
    assert job.output.count("lm loss value") == 2
    found = curves(tmp_path)
    for name in ("news", "code"):
        assert f"validation set {name} | step 4 | loss {losses[name]:.6E} |" in job.output
        assert found[f"validation loss/{name}"][0] == (4, pytest.approx(losses[name]))
    assert found["lm loss validation"][0] == (4, pytest.approx(losses["all"]))


@pytest.mark.parametrize("flag", ["--metrics-file", "--tensorboard-dir"])
def test_a_log_that_cannot_be_written_stops_every_rank_with_one_message(tmp_path, flag):
    (tmp_path / "file").touch()
    job = launch(TINY_JOB, flag, tmp_path / "file" / "log", ranks=2, check=False)
    assert job.exit_codes == [2, 2] and "Traceback" not in job.output
    assert job.output.count(f"{flag} {tmp_path}/file/log cannot be written") == 1


def test_memory_is_logged_for_each_stage():
    job = launch(TINY_JOB, "--log-memory-interval 3 --pipeline-model-parallel-size 2", ranks=2)
    pattern = r"\[Rank (\d)\] \(after (\d) iterations\) memory \(MB\) \| allocated: [1-9]"
    assert re.findall(pattern, job.output) == [("0", "3"), ("1", "3"), ("0", "6"), ("1", "6")]


@pytest.mark.slow
def test_wandb_gets_the_scalars_in_its_offline_mode(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false"}
    settings |= {f"{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    pytest.importorskip("wandb")
    flags = "--wandb-project tiny --wandb-exp-name first --wandb-save-dir"
    job = launch(TINY_JOB, flags, tmp_path, ranks=2)
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    contents = log.read_bytes()
    assert b"tokens-per-second" in contents and b"num_attention_heads" in contents
    # The file is cut into blocks, and a block's header may fall inside one of the numbers.
    assert sum(repr(loss).encode() in contents for loss in job.losses) >= 5


def without_wandb(argv):
    sys.modules["wandb"] = None
    return cli.main(argv)


def test_wandb_flags_without_the_package_say_what_to_install():
    job = launch(
        TINY_JOB, "--wandb-project tiny --wandb-exp-name first", main=without_wandb, check=False
    )
    assert job.exit_codes == [2] and "pip install wandb" in job.output
