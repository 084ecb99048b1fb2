"""Whole DPO jobs: the reference scores through stops and resumes, and what is logged."""

import math
import os
import shlex
import shutil
import signal
import sys
from dataclasses import dataclass, replace

import pytest

from megatron_lite import api, cli
from megatron_lite.arguments.environment import read_launch
from megatron_lite.arguments.parse import parse
from megatron_lite.checkpoint.reference_scores import ScoreJournal
from megatron_lite.config import DpoConfig, Fp8Config
from megatron_lite.errors import ConfigError
from megatron_lite.formats.manifest import REFERENCE_SCORES
from megatron_lite.planner.memory import memory_per_stage
from tests.analysis.runs import compare
from tests.checkpoint.support import iteration
from tests.data.dpo.pairs import DpoOracle, pairs
from tests.data.sft.chats import Oracle, write_rows
from tests.formats.mock_hub import NAME, serve, use_hub
from tests.planner.peaks import report_peak
from tests.recipes.sft_jobs import Jobs, exported, job_of
from tests.support import launch, words
from tests.telemetry.clocks import TFLOPS, Sleepy, before_each_forward, on_exact_clock

ROWS, HELD_OUT, LATER = pairs(14), pairs(5, seed=1), pairs(3, seed=2)
PLAN = "--train-iters 6 --lr-decay-style constant --eval-interval 3"
INHERITED = ("--use-checkpoint-args",)
TP2 = "--tensor-model-parallel-size 2"
KEYS = ("iteration", "loss", "reward_margin", "reward_accuracy")


class DpoJobs(Jobs):
    def __init__(self, model, folder):
        super().__init__(shutil.copytree(model, folder / "base"), folder)
        for name, rows in (("train", ROWS), ("valid", HELD_OUT), ("later", LATER)):
            write_rows(folder / f"{name}.jsonl", rows)

    def flags(self, *flags):
        data = ("--data-path", self.folder / "train.jsonl")
        return super().flags(PLAN, *data, "--valid-data-path", self.folder / "valid.jsonl", *flags)

    def run(self, *flags, model=()):
        """One job, in this process. `model` are flags in place of --pretrained-checkpoint."""
        argv = self.flags(*flags)
        if model:
            at = argv.index("--pretrained-checkpoint")
            argv[at : at + 2] = words(*model)
        api.run_invocation(parse(argv, recipe=DpoConfig, world_size=1))
        return job_of(argv)

    def launch(self, *flags, **options):
        return launch(shlex.join(self.flags(*flags)), command="dpo", **options)


@pytest.fixture
def jobs(chat_model, tmp_path):
    return DpoJobs(chat_model, tmp_path)


@pytest.fixture(scope="module")
def unbroken(chat_model, tmp_path_factory):
    jobs = DpoJobs(chat_model, tmp_path_factory.mktemp("unbroken"))
    return jobs, jobs.run("--save", jobs.folder / "run", "--tensorboard-dir", jobs.folder / "tb")


def curve(*jobs):
    records = [r for job in jobs for r in job.records if r["event"] in ("train", "eval")]
    return [record[key] for record in records for key in KEYS]


def score_of(checkpoint, base, rows):
    """By transformers, against the model that the run started from."""
    oracle = DpoOracle(exported(checkpoint))
    oracle.reference = Oracle(base).model
    return pytest.approx(oracle.score(rows), rel=1e-4)


def reported(record):
    return {key: record[key] for key in KEYS[1:]}


def test_the_model_learns_the_preference_and_validation_scores_each_pair_once(unbroken):
    jobs, job = unbroken
    first, *_, last = job.events("train")
    assert reported(first) == {"loss": pytest.approx(math.log(2)), KEYS[2]: 0, KEYS[3]: 0}
    assert last["loss"] < 0.5 and last["reward_accuracy"] == 1
    assert (last["consumed_samples"], job.events("eval")[-1]["samples"]) == (24, len(HELD_OUT))
    assert reported(job.events("eval")[-1]) == score_of(jobs.folder / "run", jobs.model, HELD_OUT)


def test_dropout_is_off_and_said_to_be(jobs, capsys):
    job = jobs.run("--train-iters 1 --hidden-dropout 0.3 --attention-dropout 0.3")
    assert job.losses == [pytest.approx(math.log(2), rel=1e-7)]
    assert "dropout is off in DPO, so --hidden-dropout 0.3 and" in capsys.readouterr().out


def test_a_resume_is_exact_and_needs_no_starting_weights(jobs, unbroken, capsys):
    stopped = jobs.run("--exit-interval 2 --save", jobs.folder / "run")
    shutil.rmtree(jobs.model)
    resumed = jobs.run("--load", jobs.folder / "run", model=INHERITED)
    assert curve(stopped, resumed) == curve(unbroken[1])
    assert "the checkpoint has the reference scores, of 19 pairs" in capsys.readouterr().out


def test_pairs_and_sets_that_come_later_are_scored_by_the_starting_weights(jobs, unbroken, capsys):
    run = jobs.folder / "run"
    short = jobs.run("--train-iters 1 --eval-iters 0 --save", run)
    assert "scored 4 of 4 pairs" in capsys.readouterr().out
    longer = jobs.run("--load", run, "--save", run, model=INHERITED)
    assert "scored 15 of 15 pairs" in capsys.readouterr().out
    assert curve(short, longer) == curve(unbroken[1])

    later = ("--skip-train --load", run, "--valid-data-path", jobs.folder / "later.jsonl")
    expected = score_of(run, jobs.model, LATER)
    for flags in ("", "--valid-streaming"):
        (record,) = jobs.run(*later, flags, model=INHERITED).events("eval")
        assert reported(record) == expected


@pytest.mark.slow
def test_starting_weights_that_are_gone_or_changed_are_asked_for(jobs, unbroken):
    run, moved = jobs.folder / "run", jobs.folder / "moved"
    short = jobs.run("--train-iters 1 --save", run)
    jobs.model.rename(moved)
    with pytest.raises(ConfigError, match=r"10 pairs have no reference.*--pretrained-checkpoint"):
        jobs.run("--load", run, model=INHERITED)
    exported(run).rename(jobs.model)
    with pytest.raises(ConfigError, match="base now gives other weights"):
        jobs.run("--load", run, model=INHERITED)
    longer = jobs.run("--load", run, "--pretrained-checkpoint", moved)
    assert longer.losses == unbroken[1].losses[len(short.losses) :]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["a moved base", "an adapter", "a merged adapter"])
def test_lora_goes_back_to_its_starting_weights_too(jobs, start):
    first, run = jobs.folder / "first", jobs.folder / "run"
    flags, again = ("--lora-rank 2 --lora-dropout 0.5",), ()
    if start != "a moved base":
        jobs.run(*flags, "--train-iters 2 --lr 0.02 --save", first)
        flags += ("--lora-adapter" if start == "an adapter" else "--pretrained-checkpoint", first)
    whole = jobs.run(*flags, "--lr 0.03").losses
    assert whole[0] == pytest.approx(math.log(2)) and whole[-1] < 0.6
    short = jobs.run(*flags, "--lr 0.03 --train-iters 1 --save", run)
    if start == "a moved base":
        again = ("--lora-base", jobs.model.rename(jobs.folder / "moved"))
    longer = jobs.run("--lr 0.03 --load", run, *again, model=INHERITED)
    assert short.losses + longer.losses == whole


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["", "--lora-rank 2"], ids=["full", "LoRA"])
def test_starting_weights_from_the_hub_are_read_again_at_their_commit(jobs, monkeypatch, lora):
    run, flags = jobs.folder / "run", (lora, "--train-iters 3")
    whole, named = jobs.run(*flags).losses, ("--pretrained-checkpoint", NAME)
    with serve() as hub:
        use_hub(hub.url, jobs.folder / "hub-cache", monkeypatch.setattr)
        hub.commit(jobs.model)
        jobs.run(lora, "--train-iters 1 --save", run, model=named)
        hub.branch.clear()
        hub.commit(exported(run))
        for model in (INHERITED, named):
            assert jobs.run(*flags, "--load", run, model=model).losses == whole[1:]


@dataclass(frozen=True)
class OwnCopy:
    """A `main` for `launch`, whose second rank has a folder under another path."""

    first: str
    second: str

    def __call__(self, argv):
        own = self.second if read_launch().rank else self.first
        return cli.main([own if word == self.first else word for word in argv])


@pytest.mark.slow
def test_each_rank_reads_its_own_copy_of_the_starting_weights(jobs):
    run, copy = jobs.folder / "run", shutil.copytree(jobs.model, jobs.folder / "copy")
    jobs.run("--train-iters 1 --save", run)
    shutil.copy(exported(run) / "model.safetensors", copy)
    main = OwnCopy(str(jobs.model), str(copy))
    job = jobs.launch("--load", run, TP2, ranks=2, main=main, check=False, timeout=90)
    assert job.exit_codes == [2, 2]
    assert job.output.count(f"{jobs.model} or {copy} now gives other weights") == 1


@pytest.mark.slow
def test_scoring_a_run_uses_its_seed_and_warns_of_another_loss(jobs, capsys):
    run = jobs.folder / "run"
    jobs.run("--lora-rank 2 --seed 7 --dpo-beta 0.5 --train-iters 2 --lr 0.02 --save", run)
    later = ("--skip-train --load", run, "--valid-data-path", jobs.folder / "later.jsonl")
    (record,) = jobs.run(*later, model=INHERITED).events("eval")
    assert "--dpo-beta is 0.5 there and 0.1 here" in capsys.readouterr().out
    assert reported(record) == score_of(run, jobs.model, LATER)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"), [("--fp16 --loss-scale 4096", "--bf16"), ("--bf16", "--fp16")]
)
def test_16_bits_have_the_gradient_of_fp32_and_may_be_changed(jobs, unbroken, first, second):
    (step,) = jobs.run(first, "--train-iters 1 --save", jobs.folder / "run").events("train")
    assert step["loss"] == pytest.approx(math.log(2))
    assert step["grad_norm"] == pytest.approx(unbroken[1].events("train")[0]["grad_norm"], rel=0.01)
    longer = jobs.run(second, "--train-iters 2 --load", jobs.folder / "run", model=INHERITED)
    assert [record["iteration"] for record in longer.events("train")] == [2]


def test_scores_in_fp8_do_not_serve_a_run_in_bf16(jobs):
    flags = jobs.flags("--bf16 --save", jobs.folder)
    config = parse(flags, recipe=DpoConfig, world_size=1).config
    in_fp8 = replace(config, kernels=replace(config.kernels, fp8=Fp8Config("hybrid")))
    ScoreJournal(in_fp8, "weights").write(b"scores")
    assert [ScoreJournal(each, "weights").read() for each in (in_fp8, config)] == [b"scores", None]


@pytest.mark.slow
def test_random_starting_weights_are_drawn_again(jobs):
    model = (
        "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --max-position-embeddings 128",
        *("--tokenizer-type HuggingFaceTokenizer --tokenizer-model", jobs.model),
    )
    jobs.run("--train-iters 1 --save", jobs.folder / "run", model=model)
    longer = jobs.run("--train-iters 3 --load", jobs.folder / "run", model=model)
    assert longer.losses == jobs.run("--train-iters 3", model=model).losses[1:]


@pytest.mark.slow
def test_damaged_scores_make_the_run_fall_back_to_an_older_checkpoint(jobs, unbroken, capsys):
    run = jobs.folder / "run"
    jobs.run("--exit-interval 2 --save-interval 1 --save", run)
    scores = iteration(run, 2) / REFERENCE_SCORES
    scores.write_bytes(scores.read_bytes()[:-1] + b"\x01")
    assert jobs.run("--load", run).losses == unbroken[1].losses[1:]
    assert f"{scores} is damaged" in capsys.readouterr().out


@pytest.mark.slow
def test_a_new_run_from_a_checkpoint_takes_it_as_the_reference(jobs, unbroken):
    job = jobs.run("--train-iters 1 --pretrained-checkpoint", unbroken[0].folder / "run")
    assert job.losses == [pytest.approx(math.log(2), rel=1e-7)]


def test_another_beta_does_not_go_on_in_the_same_folder(unbroken):
    jobs, _ = unbroken
    with pytest.raises(ConfigError, match=r"--dpo-beta is 0\.1 there and 0\.2 here"):
        jobs.run("--dpo-beta 0.2 --save", jobs.folder / "run")


@dataclass(frozen=True)
class StopAfter:
    """A `main` for `launch`, whose last rank gets SIGTERM in one of its first forward passes."""

    passes: int

    def __call__(self, argv):
        left, last = [self.passes], read_launch().world_size - 1

        def count(rank, flops):
            left[0] -= 1
            if rank == last and not left[0]:
                os.kill(os.getpid(), signal.SIGTERM)

        before_each_forward(count)
        return cli.main(argv)


@pytest.mark.slow
def test_a_stop_in_the_reference_pass_loses_nothing_and_other_layouts_go_on(jobs, unbroken):
    save = ("--exit-signal-handler --save", jobs.folder / "run")
    stopped = jobs.launch(*save, ranks=2, main=StopAfter(1))
    assert "scored 4 of 19 pairs" in stopped.output and "receiving SIGTERM" in stopped.output
    assert not stopped.losses and stopped.events("summary")[0]["status"] == "stopped"

    other = shutil.copytree(jobs.folder / "run", jobs.folder / "other")
    trained = unbroken[0].folder / "run"
    job = jobs.launch("--train-iters 1 --pretrained-checkpoint", trained, "--save", other)
    assert "an earlier start" not in job.output and job.losses == [pytest.approx(math.log(2))]

    second = jobs.launch(*save, "--pipeline-model-parallel-size 2 --exit-interval 2", ranks=2)
    assert "an earlier start has scored 4 pairs" in second.output
    assert "scored 15 of 15 pairs" in second.output
    third = jobs.launch(*save, TP2, ranks=2)
    assert "the checkpoint has the reference scores" in third.output
    assert curve(second, third) == pytest.approx(curve(unbroken[1]), rel=1e-3, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--use-megatron-fsdp", TP2])
def test_sharded_ranks_go_back_to_the_starting_weights_and_return(jobs, unbroken, layout):
    run = jobs.folder / "run"
    short = jobs.run("--train-iters 1 --save", run)
    longer = jobs.launch("--load", run, layout, ranks=2)
    assert short.losses + longer.losses == pytest.approx(unbroken[1].losses, rel=1e-3)


@pytest.mark.slow
def test_the_reference_pass_counts_in_no_rate(jobs):
    job = jobs.launch(main=on_exact_clock)
    assert [r["tflops_per_gpu"] for r in job.events("train")] == pytest.approx([TFLOPS] * 6)
    first_epoch = sum(record["seconds"] for record in job.events("train")[:4])
    assert job.events("summary")[0]["startup_s"] > first_epoch


@pytest.mark.slow
def test_a_long_reference_pass_is_no_hang(jobs):
    many = ("--data-path", write_rows(jobs.folder / "many.jsonl", pairs(40)), "--train-iters 10")
    limits = "--hang-timeout-seconds 6 --exit-interval 1"
    job = jobs.launch(*many, limits, ranks=2, main=Sleepy(seconds_per_flop=5e-8))
    assert float(job.output.split("under the reference model in ")[1].split()[0]) > 6


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(jobs, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    jobs.run("--train-iters 1")
    assert "reference scores:   0%|" in (bar := capsys.readouterr().err) and " 0/9 " in bar


def test_show_batch_shows_both_sides_and_what_was_dropped(jobs, capsys):
    rows = [ROWS[0], ROWS[1] | {"rejected": ROWS[1]["chosen"]}]
    data = ("--data-path", write_rows(jobs.folder / "two.jsonl", rows))
    assert cli.main(["dpo", *jobs.flags(*data, "--global-batch-size 1 --show-batch 1")]) == 0
    output = capsys.readouterr().out
    assert "1 pairs dropped as their sides are equal" in output
    chosen, rejected = output.split("--- pair 1, chosen: ")[1].split("--- pair 1, rejected: ")
    assert f"[[{ROWS[0]['chosen'][0]['content']}<|im_end|>]]" in chosen
    assert f"[[{ROWS[0]['rejected'][0]['content']}<|im_end|>]]" in rejected


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("sft", "--dpo-beta 0.2", "applies only to DPO; remove it, or use `megatron-lite dpo`."),
        ("sft", "", 'train.jsonl:1: "chosen" marks preference data, which `megatron-lite dpo`'),
        ("dpo", "--dpo-beta 0", "--dpo-beta: "),
        ("dpo", "--train-on all", "DPO compares only the replies"),
        ("dpo", "--sft --mtp-num-layers 1", "leave them out with --mtp-num-layers 0"),
        ("dpo", "--seq-length 8", "a row needs two replies that differ within --seq-length"),
    ],
)
def test_a_mistake_gets_one_message(jobs, capsys, command, flags, message):
    assert cli.main([command, *jobs.flags(flags, "--show-batch 1")]) == 2
    assert message in capsys.readouterr().err


def test_a_dry_run_counts_both_sides(jobs, capsys):
    def plan(command, *flags):
        argv = jobs.flags("--dry-run --gpu H100 --bf16", *flags)
        assert cli.main([command, *argv]) == 0
        return job_of(argv).records[0]

    doubled = plan("sft", "--global-batch-size 8 --micro-batch-size 2")
    assert plan("dpo")["step_seconds"] == doubled["step_seconds"]
    output = capsys.readouterr().out
    assert "4 pairs x at most 256 tokens" in output and "reference pass:" in output


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--padded-vocab-size 8192"], ids=["layers", "logits"])
def test_the_memory_estimate_is_within_15_percent(jobs, flags):
    rows = [
        {"prompt": "a", "chosen": f"{n} the cat" * 99, "rejected": "no dog" * 99} for n in range(4)
    ]
    data = ("--data-path", write_rows(jobs.folder / "long.jsonl", rows))
    flags = (*data, "--seq-length 256 --micro-batch-size 2 --train-iters 2", flags)
    flags += ("--distributed-backend gloo --eval-iters 0",)
    job = jobs.launch(*flags, main=report_peak)
    config = parse(jobs.flags(*flags), recipe=DpoConfig, world_size=1).config
    (estimate,) = memory_per_stage(config.with_vocabulary(config.model.vocab_size))
    measured = int(job.output.split("rank 0 peak ")[1].split()[0])
    assert estimate.total / measured == pytest.approx(1, abs=0.15)


@pytest.mark.slow
def test_the_report_and_the_comparison_read_margins_from_every_output(jobs, unbroken, capsys):
    folder, page = unbroken[0].folder, jobs.folder / "page.html"
    metrics, log = folder / "metrics-1.jsonl", jobs.folder / "log.txt"
    jobs.run()
    log.write_text(capsys.readouterr().out)
    assert " | reward_accuracy: " in log.read_text() and "PPL" not in log.read_text()
    for source in (metrics, log, folder / "tb"):
        assert cli.main(words("report", source, "--output", page)) == 0
        margins, accuracies = page.read_text().split("Reward margin", 1)[1].split("Reward acc", 1)
        assert ">valid<" in margins and ">train<" in margins and ">valid<" in accuracies
        compare(metrics, source)
        assert "\nmargin      pass" in capsys.readouterr().out

    jobs.run("--lr 3e-6")
    jobs.run("--lr 0")
    assert compare(jobs.folder / "metrics-2.jsonl", jobs.folder / "metrics-3.jsonl") == 1
    output = capsys.readouterr().out
    assert "\nloss        pass" in output and "\nmargin      FAIL" in output
