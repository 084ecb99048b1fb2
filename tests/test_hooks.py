"""Users' hooks, by `--hooks` and from Python."""

import json
import os
import sys
import textwrap
from functools import partial
from pathlib import Path

import pytest

from megatron_lite import MetricLogger, TrainingHooks
from megatron_lite.errors import ConfigError
from megatron_lite.hooks import HookSet, load_hook
from megatron_lite.parallel.context import ParallelContext
from tests.support import TINY_JOB, launch, tiny_config
from tests.telemetry.clocks import on_exact_clock


class Diary:
    """Has every method of a hook without being a subclass, and writes down each call."""

    def __getattr__(self, method):
        def note(*arguments):
            path = Path(os.environ["DIARY"]) / f"rank-{os.environ['RANK']}.jsonl"
            with path.open("a") as file:
                print(json.dumps([method, *arguments]), file=file)

        return note


def test_hooks_run_on_every_rank_in_the_order_of_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("DIARY", str(tmp_path))
    flags = f"--hooks {__name__}:Diary --train-iters 3 --eval-iters 1 --eval-interval 2"
    saves = ("--save-interval 2 --save", tmp_path / "saves")
    job = launch(TINY_JOB, flags, *saves, ranks=2, main=on_exact_clock)
    evaluation = ["evaluation_start", "evaluation_end"]
    for rank in range(2):
        lines = (tmp_path / f"rank-{rank}.jsonl").read_text().splitlines()
        calls = [json.loads(line) for line in lines]
        assert [call[0].removeprefix("on_") for call in calls] == [
            *("train_start", "train_step_end", "train_step_end", *evaluation, "checkpoint_saved"),
            *("train_step_end", "checkpoint_saved", *evaluation, *evaluation, "train_end"),
        ]
        steps = [call[1:] for call in calls if call[0] == "on_train_step_end"]
        seconds = job.events("train")[0]["seconds"]  # the same after an evaluation and a save
        assert steps == [[i + 1, loss, pytest.approx(seconds)] for i, loss in enumerate(job.losses)]
        assert calls[4][2][0]["loss"] == job.events("eval")[0]["loss"]
        assert Path(calls[5][2]).is_dir() and calls[-1] == ["on_train_end", 3, "finished"]


class FailsOnRankOne(TrainingHooks):
    def on_train_step_end(self, step, loss, step_time=0.0):
        if step == 2 and os.environ["RANK"] == "1":
            raise KeyError("no such chart")


def test_a_hook_that_raises_on_one_rank_ends_all_of_them_and_is_named():
    job = launch(TINY_JOB, f"--hooks {__name__}:FailsOnRankOne", ranks=2, check=False)
    assert job.exit_codes == [1, 1]
    assert f"{__name__}:FailsOnRankOne failed in on_train_step_end at iteration 2" in job.output
    assert f"KeyError: 'no such chart' ({__file__}:" in job.output


class ExitsAtTheEnd(TrainingHooks):
    def on_train_end(self, step, status):
        if os.environ["RANK"] == "0":
            sys.exit(0)


def test_a_hook_that_exits_is_a_failure_too_even_after_the_last_step():
    job = launch(TINY_JOB, f"--hooks {__name__}:ExitsAtTheEnd", ranks=2, check=False)
    assert job.exit_codes == [1, 1] and "ExitsAtTheEnd failed in on_train_end" in job.output


def with_metric_logger(argv, path):
    on_exact_clock(argv, hooks=[MetricLogger(path, tokens_per_step=8 * 16)])


def test_the_metric_logger_is_a_hook_that_agrees_with_the_trainer(tmp_path):
    path = tmp_path / "own.jsonl"
    job = launch(TINY_JOB, ranks=2, main=partial(with_metric_logger, path=path))
    own = [json.loads(line) for line in path.read_text().splitlines()]
    for key in ("iteration", "loss", "tokens_per_s"):
        assert [r[key] for r in own] == pytest.approx([r[key] for r in job.events("train")])
    assert own[0].keys() == job.events("train")[0].keys()


def test_a_hook_is_found_in_the_working_directory(tmp_path, monkeypatch):
    source = """
        class Mine:
            def on_train_end(self, step, status):
                return "mine"
    """
    (tmp_path / "hooks_of_mine.py").write_text(textwrap.dedent(source))
    monkeypatch.chdir(tmp_path)
    assert load_hook("hooks_of_mine:Mine").on_train_end(1, "finished") == "mine"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my_hooks.Notify", "not of the form module:Class"),
        ("hooks/mine:Notify", "not of the form module:Class"),
        ("hooks/mine.py:Notify", "could not be loaded: FileNotFoundError"),
        ("no_such_module:Notify", "No module named 'no_such_module'"),
        ("json:Notify", "has no attribute 'Notify'"),
        ("string:Template", "must take no arguments"),
        ("json:JSONDecoder", "has none of the methods on_train_start"),
    ],
)
def test_a_hook_that_cannot_be_loaded_is_refused_by_name(name, message):
    with pytest.raises(ConfigError, match=f"--hooks {name}.*{message}"):
        load_hook(name)


def warnings_for(**methods):
    said, hook = [], type("Hook", (TrainingHooks,), methods)()
    HookSet(tiny_config(), [hook], ParallelContext(), said.append)
    return said


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("on_train_stepend", "on_train_step_end"),
        ("on_step_end", "on_train_step_end"),
        ("on_eval_end", "on_evaluation_end"),
        ("onTrainStart", "on_train_start"),
        ("checkpoint_saved", "on_checkpoint_saved"),
        ("on_log", "the callbacks are on_train_start"),
    ],
)
def test_a_misspelt_method_is_named_with_the_right_spelling(name, meant):
    (warning,) = warnings_for(**{name: lambda self, *args: None})
    assert f"the method {name} of the hook" in warning and meant in warning


def test_an_async_method_is_named():
    async def on_train_end(self, step, status): ...

    assert "make it a plain method" in warnings_for(on_train_end=on_train_end)[0]


def test_helpers_and_attributes_draw_no_warning():
    helpers = ("upload", "train", "evaluate", "save_checkpoint", "_on_step", "online", "train_end")
    methods = dict.fromkeys([*helpers, "on_train_end"], lambda self, *args: None)
    assert warnings_for(**methods, on_gpu=True, on_disk=property(lambda self: 1 / 0)) == []
