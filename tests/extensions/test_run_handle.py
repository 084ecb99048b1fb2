"""What a hook can log, read and ask for, and what a run returns."""

import os

import pytest
import torch

from megatron_lite import Error, RunResult, TrainingHooks, cli
from tests.extensions.support import PP2, TP2, ZERO3
from tests.support import TINY_JOB, launch, words
from tests.telemetry.boards import curves


class Hook(TrainingHooks):
    """Calls `act(run, step)` after each step, and `scored(run, step)` after each evaluation."""

    def __init__(self, act=lambda run, step: None, scored=lambda run, step: None):
        self.act, self.scored = act, scored

    def on_attach(self, run):
        self.run = run

    def on_train_step_end(self, step, loss, step_time=0.0):
        self.act(self.run, step)

    def on_evaluation_end(self, step, results):
        self.scored(self.run, step)


@pytest.mark.slow
def test_a_metric_reaches_the_line_the_records_tensorboard_and_wandb(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flags = "--log-interval 3 --eval-interval 3 --eval-iters 1 --split 70,30 --tensorboard-dir"
    wandb = "--wandb-project tiny --wandb-exp-name first --wandb-save-dir"
    job = launch(TINY_JOB, flags, tmp_path / "board", wandb, tmp_path, f"--hooks {__name__}:Logs")
    assert [record["square"] for record in job.events("train")] == [(1 + 9) / 2, 25]
    assert "| square: 5.000000E+00 | loss scale" in job.output
    assert [(r["iteration"], r["probe/score"]) for r in job.events("metrics")] == [(3, -3), (6, -6)]
    assert " metrics | step 3 | probe/score: -3.000000E+00 |" in job.output
    board = curves(tmp_path / "board")
    assert board["square"] == [(1, 1), (3, 9), (5, 25)] and board["probe/score"] == [
        (3, -3),
        (6, -6),
    ]
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"square" in log.read_bytes() and b"probe/score" in log.read_bytes()


class Logs(Hook):
    def __init__(self):
        super().__init__(
            lambda run, step: step % 2 and run.log_metric("square", torch.tensor(step**2)),
            lambda run, step: run.log_metric("probe/score", -step),
        )


@pytest.mark.slow
def test_the_tools_read_a_run_with_metrics(run, tmp_path, capsys):
    run("--eval-interval 3 --eval-iters 1", hooks=[Logs()])
    capsys.readouterr()
    assert (
        cli.main(words("report", tmp_path / "metrics-0.jsonl", "--output", tmp_path / "r.html"))
        == 0
    )
    assert "is not known" not in capsys.readouterr().out + (tmp_path / "r.html").read_text()


class OnLastRank(Hook):
    def on_train_step_end(self, step, loss, step_time=0.0):
        self.run.log_metric("rank", self.run.rank)
        if self.run.rank == 1:
            self.run.log_metric("only", step)
            {2: self.run.request_save, 4: self.run.request_stop}.get(step, lambda: None)()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [PP2, ZERO3])
def test_one_rank_is_enough_to_log_save_and_stop(layout, tmp_path):
    flags = (layout, f"--log-interval 3 --hooks {__name__}:OnLastRank --save-interval 9 --save")
    job = launch(TINY_JOB, *flags, tmp_path, ranks=2)
    assert [(r["iteration"], r["rank"], r["only"]) for r in job.events("train")] == [
        (3, 0.5, 2),
        (4, 0.5, 4),
    ]
    assert sorted(path.name for path in tmp_path.glob("iter_*")) == ["iter_0000002", "iter_0000004"]
    assert job.events("summary")[0]["status"] == "stopped"


def test_a_stop_after_an_evaluation_saves_that_step_and_is_returned(run, tmp_path):
    hook = Hook(scored=lambda run, step: run.request_stop())
    job = run("--eval-interval 2 --eval-iters 1 --log-interval 5", *run.saves, hooks=[hook])
    (score,) = ({k: v for k, v in r.items() if k != "event"} for r in job.events("eval"))
    assert run.result == RunResult("stopped", 2, {"valid": score}, f"{tmp_path}/saves/iter_0000002")
    assert [record["iteration"] for record in job.events("train")] == [2]


def test_a_finished_run_returns_its_last_scores(run):
    job = run(
        "--train-iters 2 --eval-iters 1",
        hooks=[Hook(lambda run, step: step == 2 and run.request_stop())],
    )
    result = run.result
    assert (result.status, result.iteration, result.checkpoint) == ("finished", 2, None)
    assert {split: score["loss"] for split, score in result.scores.items()} == {
        record["split"]: record["loss"] for record in job.events("eval")
    }
    assert list(result.scores) == ["valid", "test"]


def test_a_hook_reads_the_config_and_the_model_and_changes_no_loss(run):
    seen = []

    def read(run, step):
        with torch.no_grad():
            seen.append(run.model(torch.tensor([[1, 2, 3]])).shape)
        config = run.config
        seen.append((config.hidden_size, config.lr, config.tensor_model_parallel_size))
        assert config.vocab_size == seen[0][-1] and run.rank == 0
        with pytest.raises(AttributeError, match="read-only"):
            config.lr = 1

    assert run("--train-iters 2", hooks=[Hook(read)]).losses == run("--train-iters 2").losses
    assert seen[0][:2] == (1, 3) and seen[1] == (32, 1e-3, 1)


class SavesWeights(Hook):
    def on_train_end(self, step, status):
        weights = {name: self.run.get_weight(name) for name in self.run.weight_names}
        torch.save(weights, f"{os.environ['WEIGHTS']}-{self.run.rank}")


@pytest.mark.slow
@pytest.mark.parametrize("layout", [f"{TP2} {ZERO3}", f"{PP2} --use-distributed-optimizer"])
def test_every_rank_gets_whole_weights(layout, tmp_path, monkeypatch):
    flags = (TINY_JOB, f"--train-iters 2 --optimizer sgd --lr 0.1 --hooks {__name__}:SavesWeights")
    for name, more, ranks in (("alone", "", 1), ("split", layout, 4)):
        monkeypatch.setenv("WEIGHTS", str(tmp_path / name))
        launch(*flags, more, ranks=ranks)
    for rank in range(4):
        found, expected = (torch.load(tmp_path / name) for name in (f"split-{rank}", "alone-0"))
        torch.testing.assert_close(found, expected)


class ReadsAlone(Hook):
    """The ranks ask for other weights, and for other numbers of them."""

    def on_attach(self, run):
        self.run = run
        self.on_train_step_end(0, None)

    def on_train_step_end(self, step, loss, step_time=0.0):
        names = [["final_norm.weight"], ["layers.0.mlp.up.weight", "layers.1.mlp.down.weight"]]
        for rank, own in enumerate(names):
            for name in own if rank % int(os.environ["RANKS"]) == self.run.rank else ():
                self.run.log_metric(name, self.run.get_weight(name).norm())

    def on_train_end(self, step, status):
        self.on_train_step_end(step, None)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP2, ZERO3])
def test_one_rank_may_read_weights_alone(layout, monkeypatch):
    def norms(ranks, layout=""):
        monkeypatch.setenv("RANKS", str(ranks))
        job = launch(
            TINY_JOB, layout, f"--train-iters 2 --hooks {__name__}:ReadsAlone", ranks=ranks
        )
        records = (*job.events("metrics"), *job.events("train"))
        return [record[key] for record in records for key in sorted(record) if ".weight" in key]

    expected = norms(1)
    assert len(expected) == 12 and norms(2, layout) == pytest.approx(expected, rel=1e-5)


class FailsBetweenReads(Hook):
    def on_train_end(self, step, status):
        for name in self.run.weight_names:
            self.run.get_weight(name)
            assert self.run.rank, "the disk is full"


@pytest.mark.slow
def test_a_failure_reaches_the_ranks_that_wait_for_a_weight():
    flags = f"--train-iters 1 --hooks {__name__}:FailsBetweenReads"
    job = launch(TINY_JOB, flags, ranks=2, check=False)
    assert job.exit_codes == [1, 1] and "Traceback" not in job.output
    assert job.output.count("FailsBetweenReads failed") == job.output.count("the disk is full") == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [({"hooks": Hook()}, r"hooks=\[hook\]"), ({"valid_sets": [[1, 2]]}, "give each set a name")],
)
def test_one_thing_in_the_place_of_a_collection_is_explained(run, given, message):
    with pytest.raises(Error, match=message):
        run(**given)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda run, step: run.log_metric("loss", 1), "logs a 'loss' of its own"),
        (lambda run, step: run.log_metric("a | lm loss: 0", 1), "name a metric with"),
        (lambda run, step: run.log_metric("mine", "high"), "must be a number"),
        (lambda run, step: run.log_metric("mine", torch.ones(2)), "2 elements"),
        (lambda run, step: run.get_weight("lm_head"), "has no tensor 'lm_head'"),
    ],
)
def test_a_mistake_names_the_hook_and_its_line(run, act, message):
    with pytest.raises(
        Error, match=f"Hook failed in on_train_step_end .*{message}.*test_run_handle"
    ):
        run(hooks=[Hook(act)])


def test_a_save_without_a_folder_is_warned_of_once(run, capsys):
    run("--train-iters 2", hooks=[Hook(lambda run, step: run.request_save())])
    assert "".join(capsys.readouterr()).count("has no effect without --save") == 1


def test_a_hook_without_a_handle_still_runs_after_the_steps_record(run, tmp_path):
    class Reads(TrainingHooks):
        run = "its own"

        def on_train_step_end(self, step, loss, step_time=0.0):
            assert f'"iteration": {step},' in (tmp_path / "metrics-0.jsonl").read_text()
            self.steps = step

    run("--train-iters 2", hooks=[hook := Reads()])
    assert (hook.steps, hook.run) == (2, "its own")
