"""Rates through the real loop. Each device runs at one exact speed, which every rate must show."""

import os
import re
import socket
from functools import partial

import pytest

from megatron_lite import TrainingHooks, api, training
from megatron_lite.telemetry import log
from tests.data.sft.chats import build_model, conversations, write_rows
from tests.support import TINY_JOB, launch
from tests.telemetry.clocks import TFLOPS, on_exact_clock

JOB = f"{TINY_JOB} --train-iters 11 --log-straggler --log-throughput"
EVALUATED = "--eval-iters 2 --eval-interval 2"


def run(*flags, main=on_exact_clock, **options):
    return launch(JOB, *flags, main=main, **options)


def etpts(job):
    return [rank["etpt"] for report in job.events("straggler") for rank in report["ranks"]]


def assert_true_rates(job, reports):
    for kind in ("train", "straggler"):
        assert [record["iteration"] for record in job.events(kind)] == reports
    rates = etpts(job) + [record["tflops_per_gpu"] for record in job.events("train")]
    assert rates == pytest.approx([TFLOPS] * len(rates))


@pytest.mark.parametrize(
    ("interval", "reports"), [(1, list(range(1, 12))), (4, [4, 8, 11]), (100, [11])]
)
def test_rates_are_flat_at_any_log_interval_and_in_a_short_last_window(interval, reports):
    job = run(f"--log-interval {interval}")
    assert_true_rates(job, reports)
    records = job.events("train")
    assert sum(record["tokens"] for record in records) == 11 * 8 * 16
    step_seconds = records[0]["seconds"] / records[0]["steps"]
    for record in records:
        assert record["tokens_per_s"] == pytest.approx(8 * 16 / step_seconds)
        assert record["mfu"] is None
    assert re.findall(r"MnEtpt/Rnk: (\S+)TF/0", job.output) == ["0.00000100"] * len(reports)
    assert set(re.findall(r"MxRtt/Rnk: (\S+)ms", job.output)) == {f"{1000 * step_seconds:.2f}"}


def test_evaluations_and_saves_are_in_no_rate_and_the_summary_accounts_for_them(tmp_path):
    job = run("--log-interval 5 --save-interval 3 --save", tmp_path, EVALUATED, ranks=2)
    assert_true_rates(job, [5, 10, 11])
    summary = job.records[-1]
    assert (summary["event"], summary["status"]) == ("summary", "finished")
    microbatch_s = job.events("train")[-1]["seconds"] / 2  # a save first tries the weights on one
    assert summary["checkpoint_s"] == pytest.approx(4 * (1000 + microbatch_s))
    for part, event in (("train_s", "train"), ("eval_s", "eval")):
        assert summary[part] == pytest.approx(sum(r["seconds"] for r in job.events(event)))
    parts = [summary[f"{part}_s"] for part in ("startup", "train", "eval", "checkpoint")]
    assert sum(parts) == pytest.approx(summary["wall_s"])
    assert summary["goodput"] == pytest.approx(summary["train_s"] / summary["wall_s"])
    assert summary["peak_memory_bytes"] > 10**7


def test_a_resume_in_the_middle_of_an_interval_changes_no_rate_and_no_timer(tmp_path):
    flags = ["--log-interval 4 --timing-log-level 1 --save-interval 100 --save", tmp_path]
    flags += ["--load", tmp_path, "--metrics-file", tmp_path / "metrics.jsonl"]
    first, second = run(*flags, "--exit-interval 6"), run(*flags)
    assert_true_rates(second, [4, 6, 8, 11])
    assert [record["steps"] for record in second.events("train")] == [4, 2, 2, 3]
    for figure in (r"forward-backward \.+: (.*)", r"MxRtt/Rnk: (\S+)"):
        found = re.findall(figure, first.output + second.output)
        assert len(found) == 4 and len(set(found)) == 1


def test_rates_are_flat_while_the_batch_size_ramps_up():
    flags = JOB.replace("--train-iters 6", "").replace("--train-iters 11", "--train-samples 64")
    job = launch(flags, "--rampup-batch-size 2 2 18 --log-interval 4", main=on_exact_clock)
    assert len(set(re.findall(r"global batch size: +(\d+)", job.output))) > 1
    assert_true_rates(job, [4, 8, 11])


def test_rates_are_flat_where_the_documents_of_a_batch_make_its_flops_vary():
    job = run("--reset-attention-mask --eod-mask-loss --log-interval 3", EVALUATED)
    assert len({record["flops"] / record["steps"] for record in job.events("train")}) > 1
    assert_true_rates(job, [3, 6, 9, 11])


@pytest.mark.slow
def test_packed_conversations_give_flat_rates_and_their_lengths_are_no_bad_device(tmp_path):
    build_model(tmp_path / "model")
    chats = write_rows(tmp_path / "chats.jsonl", conversations(60))
    flags = """
        --seq-length 256 --micro-batch-size 1 --global-batch-size 3 --lr 1e-3 --train-iters 14
        --log-interval 4 --log-straggler --eval-interval 3 --eval-steps 2
    """
    data = ["--train-data-path", chats, "--valid-data-path", chats]
    model = ["--pretrained-checkpoint", tmp_path / "model"]
    job = launch(flags, *data, *model, command="sft", ranks=2, main=on_exact_clock)
    assert len({record["tokens"] for record in job.events("train")}) == 4
    assert etpts(job) == pytest.approx([TFLOPS] * 8)
    causes = {f["cause"] for report in job.events("straggler") for f in report["findings"]}
    assert causes == {"length_imbalance"}


def test_a_skipped_iteration_is_still_reported_and_adds_no_work():
    job = run("--log-interval 2 --iterations-to-skip 4 11")
    assert [record["tokens"] for record in job.events("train")] == [256, 128, 256, 256, 256, 0]
    rates = [record["tflops_per_gpu"] for record in job.events("train")]
    assert rates == etpts(job) == [pytest.approx(TFLOPS)] * 5 + [None]


def test_each_stage_is_credited_with_its_own_flops():
    job = run("--pipeline-model-parallel-size 2 --log-interval 6", ranks=2)
    assert etpts(job) == pytest.approx([TFLOPS] * 4)
    first, last = job.events("straggler")[0]["ranks"]
    assert first["flops"] < last["flops"]
    assert first["flops"] + last["flops"] == job.events("train")[0]["flops"]


def test_the_window_is_reset_without_the_detector_too():
    job = launch(TINY_JOB, "--log-interval 2", main=on_exact_clock)
    assert [record["steps"] for record in job.events("train")] == [2, 2, 2]
    assert not job.events("straggler") and "Etpt" not in job.output


def dropping_the_callbacks_result(argv):
    callbacks = training.post_training_step_callbacks

    def dropped(run, step, window, *arguments):
        callbacks(run, step, window, *arguments)
        return window

    training.post_training_step_callbacks = dropped
    on_exact_clock(argv)


def test_etpt_runs_away_if_train_drops_what_the_callbacks_return():
    """The fault that `assert_true_rates` guards against, planted to show that it would be seen."""
    job = run("--train-iters 3", main=dropping_the_callbacks_result)
    assert etpts(job) == pytest.approx([TFLOPS, 2 * TFLOPS, 3 * TFLOPS])
    with pytest.raises(AssertionError):
        assert_true_rates(job, [1, 2, 3])


class Flipper(TrainingHooks):
    def __init__(self, port):
        self.port = port

    def on_train_step_end(self, step, loss, step_time=0.0):
        if step in (1, 5, 7) and os.environ["RANK"] == "0":
            with socket.create_connection(("127.0.0.1", self.port)) as connection:
                connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
                assert connection.makefile("rb").read().startswith(b"HTTP/1.0 200")


def test_rates_are_flat_after_the_detector_is_switched_on_and_off_and_on():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--log-interval 2 --disable-straggler-on-startup --straggler-ctrlr-port {port}"
    job = run(flags, ranks=2, main=partial(on_exact_clock, hooks=[Flipper(port)]))
    assert [report["iteration"] for report in job.events("straggler")] == [4, 6, 10, 11]
    assert etpts(job) == pytest.approx([TFLOPS] * 8)


def on_a_stopped_clock(argv):
    api.pretrain(argv[1:], clock=lambda: 5.0)


def test_no_time_at_all_gives_no_rates():
    job = run("--train-iters 2", main=on_a_stopped_clock)
    assert [(r["tokens_per_s"], r["tflops_per_gpu"]) for r in job.events("train")] == [
        (None,) * 2
    ] * 2
    assert etpts(job) == [None] * 2 and job.records[-1]["goodput"] is None
    assert "TFLOP/s/GPU" not in job.output and "Etpt" not in job.output


def on_a_device_with_peak(argv, peak):
    log.peak_tflops = lambda name, kernels: peak
    on_exact_clock(argv)


@pytest.mark.parametrize("mfu", [0.25, 2.0])
def test_mfu_is_against_the_peak_and_a_rate_above_it_is_an_accounting_fault(mfu):
    job = run("--train-iters 1", main=partial(on_a_device_with_peak, peak=TFLOPS / mfu))
    assert job.events("train")[0]["mfu"] == pytest.approx(mfu)
    faults = re.findall(r"accounting fault: an? (\w+)", job.output)
    assert faults == (["throughput", "Etpt"] if mfu > 1 else [])
