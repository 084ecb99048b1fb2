"""Whole jobs through the command line."""

import math
import re
import time
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

from megatron_lite import api, cli
from megatron_lite.arguments.parse import parse
from megatron_lite.hooks import TrainingHooks
from tests.support import TINY_JOB, launch, words

TP2, PP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"


def field(name, job):
    return [float(value) for value in re.findall(rf"\| {name}: +(\S+) \|", job.output)]


@pytest.fixture(scope="module")
def shakespeare(reference_dir, tmp_path_factory):
    """The flags of a 20-step job on real text, and its records in one process."""
    import sentencepiece

    folder = tmp_path_factory.mktemp("shakespeare")
    text = reference_dir / "data" / "pretrain_shakespeare.jsonl"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.read_text().replace("\\n", "\n").splitlines()[:5000]),
        model_prefix=str(folder / "pieces"),
        vocab_size=515,
        model_type="bpe",
        minloglevel=2,
    )
    tokenizer = words(
        "--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model", folder / "pieces.model"
    )
    preprocess = words(
        "preprocess --append-eod --workers 1 --input", text, "--output-prefix", folder / "s"
    )
    assert cli.main([*preprocess, *tokenizer]) == 0
    flags = f"""
        --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64
        --max-position-embeddings 64 --hidden-dropout 0 --attention-dropout 0 --eod-mask-loss
        --micro-batch-size 2 --global-batch-size 8 --train-iters 20 --lr 3e-3 --lr-warmup-iters 2
        --lr-decay-style cosine --log-interval 1 --eval-interval 10 --eval-iters 2 --split 90,5,5
        --log-params-norm --data-path {folder / "s_text_document"} {" ".join(tokenizer)}
    """
    return flags, launch(flags)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "layout"), [(2, TP2), (2, PP2), (2, ""), (8, f"{TP2} {PP2}")])
def test_every_layout_gives_the_same_curve_on_real_text(shakespeare, ranks, layout):
    flags, alone = shakespeare
    job = launch(flags, layout, ranks=ranks)
    assert len(alone.losses) == 20 and alone.losses[-1] < alone.losses[0] - 0.4
    assert job.losses == pytest.approx(alone.losses, abs=1e-4)
    assert field("params norm", job) == pytest.approx(field("params norm", alone), abs=2e-3)
    assert [(e["split"], e["iteration"]) for e in job.events("eval")] == [
        ("valid", 10),
        ("valid", 20),
        ("test", 20),
    ]
    for ours, theirs in zip(job.records, alone.records, strict=True):
        for key in ("tokens", "loss_tokens", "samples", "consumed_samples", "lr"):
            assert ours.get(key) == theirs.get(key)
        assert ours.get("loss") == pytest.approx(theirs.get("loss"), abs=1e-4)
    assert f"{ranks} ranks" in job.output


@pytest.mark.parametrize("precision", ["", "--bf16", "--fp16 --loss-scale 128"])
def test_a_rank_that_holds_only_padding_rows_changes_nothing(precision):
    flags = (TINY_JOB, precision, "--train-iters 2 --eval-iters 1")
    alone, padded = launch(*flags), launch(*flags, TP2, "--padded-vocab-size 2048", ranks=2)
    tolerance = 1e-3 if precision else 1e-6
    losses = [[record["loss"] for record in job.records[:-1]] for job in (padded, alone)]
    assert len(losses[0]) == 4 and losses[0] == pytest.approx(losses[1], rel=tolerance)


class HostReads(TorchFunctionMode, TrainingHooks):
    """Prints how often each step turned a tensor into Python values."""

    READS = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__")
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in (*self.READS, "__index__", "__array__")
        return function(*args, **(kwargs or {}))

    def on_train_start(self, step):
        self.count = 0

    def on_train_step_end(self, step, loss, step_time=0.0):
        print(f"reads={self.count};", flush=True)
        self.count = 0


def counting_reads(argv):
    with HostReads() as reads:
        api.pretrain(argv[1:], hooks=[reads])


def test_each_rank_reads_from_the_device_once_a_step():
    features = (
        "--eod-mask-loss --reset-attention-mask --log-num-zeros-in-grad --exit-signal-handler"
    )
    job = launch(TINY_JOB, DROPOUT, TP2, PP2, features, ranks=4, main=counting_reads)
    assert re.findall(r"reads=(\d+);", job.output) == ["1"] * 4 * 6


def test_evaluating_at_every_step_changes_nothing_in_training():
    never = launch(TINY_JOB, DROPOUT, PP2, ranks=2)
    always = launch(
        TINY_JOB, DROPOUT, PP2, "--eval-iters 1 --eval-interval 1 --eval-at-start", ranks=2
    )
    assert [e["iteration"] for e in always.events("eval")] == [0, 1, 2, 3, 4, 5, 6, 6]
    for key in ("loss", "grad_norm", "tokens", "flops"):
        assert [r[key] for r in always.events("train")] == [r[key] for r in never.events("train")]


def test_at_a_learning_rate_of_zero_every_evaluation_scores_the_same():
    flags = (TINY_JOB, DROPOUT, "--lr 0 --eval-iters 2 --eval-interval 2")
    scores = [e for e in launch(*flags).events("eval") if e["split"] == "valid"]
    assert len(scores) == 3 and len({(e["loss"], e["samples"]) for e in scores}) == 1

    other_batches = "--eval-micro-batch-size 3 --eval-global-batch-size 16 --eval-iters 1"
    deep = "--num-layers 4 --skip-train"
    alone = launch(*flags, deep).events("eval")[0]
    piped = launch(*flags, deep, other_batches, "--pipeline-model-parallel-size 4", ranks=4)
    assert piped.losses == [] and piped.events("eval")[0]["samples"] == alone["samples"] == 16
    assert piped.events("eval")[0]["loss"] == pytest.approx(alone["loss"], rel=1e-6)


def test_early_stopping_ends_the_run_and_reports_its_last_steps():
    flags = "--lr 0 --eval-iters 1 --eval-interval 1 --early-stopping-patience 2 --log-interval 5"
    job = launch(TINY_JOB, flags, ranks=2)
    assert [(r["iteration"], r["steps"]) for r in job.events("train")] == [(3, 3)]
    assert "stopping early" in job.output and job.records[-1]["status"] == "finished"


def test_the_last_iteration_can_be_the_best_checkpoint(tmp_path):
    flags = "--eval-iters 1 --eval-interval 4 --keep-best-checkpoint --save-interval 4 --save"
    job = launch(TINY_JOB, flags, tmp_path)
    scores = {e["iteration"]: e["loss"] for e in job.events("eval") if e["split"] == "valid"}
    assert list(scores) == [4, 6] and scores[6] < scores[4]
    assert "the best checkpoint is iteration 6" in job.output


def test_scoring_an_older_checkpoint_keeps_the_history_of_the_run(tmp_path):
    saves, boards = tmp_path / "saves", tmp_path / "boards"
    flags = (TINY_JOB, "--eval-iters 1 --save-interval 2 --save", saves, "--load", saves)
    flags += ("--metrics-file", tmp_path / "metrics.jsonl", "--tensorboard-dir", boards)
    trained = launch(*flags).records
    events = {path: path.read_bytes() for path in boards.iterdir()}
    scored = launch(*flags, "--skip-train --ckpt-step 2").records
    assert scored[: len(trained)] == trained and scored[len(trained)]["iteration"] == 2
    assert all(path.read_bytes() == content for path, content in events.items())


class SlowEnd(TrainingHooks):
    def on_evaluation_end(self, step, results):
        time.sleep(7 * (results[0]["split"] == "test" and torch.distributed.get_rank() == 1))

    def on_train_end(self, step, status):
        time.sleep(7 * (torch.distributed.get_rank() == 0))


@pytest.mark.slow
def test_a_slow_hook_is_neither_a_hang_nor_training_time():
    flags = f"--eval-iters 1 --hang-timeout-seconds 6 --hooks {__name__}:SlowEnd"
    summary = launch(TINY_JOB, flags, ranks=2).records[-1]
    assert summary["status"] == "finished"
    assert summary["eval_s"] > 6 and summary["checkpoint_s"] > 6 > summary["train_s"]


def test_a_ramp_changes_the_batch_and_the_work_with_it():
    job = launch(TINY_JOB, "--rampup-batch-size 4 4 8 --train-iters 4", ranks=2)
    assert [r["consumed_samples"] for r in job.events("train")] == [4, 8, 16, 24]
    assert [r["tokens"] for r in job.events("train")] == [64, 64, 128, 128]


def test_master_weights_keep_updates_that_bf16_cannot():
    """Norm gains start at 1, where bf16 has steps of 0.004."""
    flags = "--lr 1e-4 --lr-decay-style constant --train-iters 3 --log-params-norm"
    job = launch(TINY_JOB, flags, "--bf16", main=printing_a_gain)
    moved = float(re.search(r"gain moved by (\S+)", job.output)[1])
    assert 1e-4 < moved < 4e-4
    assert job.losses == pytest.approx(launch(TINY_JOB, flags).losses, rel=1e-3)


def with_store(change, argv):
    """Run the command, calling `change(store, count)` once each step's gradients are whole."""
    from megatron_lite.parallel.param_store import ParamStore

    finish, calls = ParamStore.finish_grad_sync, []

    def changed(store):
        finish(store)
        calls.append(None)
        change(store, len(calls))

    ParamStore.finish_grad_sync = changed
    return cli.main(argv)


def print_a_gain(store, step):
    if step == 3:
        (gain,) = (s.tensor for s in store.sharded_weights() if s.name == "final_norm.weight")
        print(f"gain moved by {(gain - 1).abs().max().item()}")


def overflow_on_the_last_rank(store, step):
    if step in (2, 3, 4) and torch.distributed.get_rank() == 3:
        bucket = store.trained[-1]
        bucket.grads[next(bucket.slices(unique=True)).in_bucket] = math.inf


def flip_a_bit_on_rank_1(store, step):
    if step == 3 and torch.distributed.get_rank() == 1:
        (bias,) = (s.tensor for s in store.sharded_weights() if s.name == "layers.1.mlp.up.bias")
        bias.view(torch.int32)[0] ^= 64


printing_a_gain = partial(with_store, print_a_gain)
overflowing = partial(with_store, overflow_on_the_last_rank)


def test_an_overflow_on_one_rank_skips_the_step_and_the_schedule_everywhere():
    flags = """
        --fp16 --initial-loss-scale 1024 --loss-scale-window 2 --hysteresis 2 --train-iters 7
        --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
        --check-weight-hash-across-dp-replicas-interval 1
    """
    job = launch(TINY_JOB, PP2, flags, ranks=4, main=overflowing)
    assert field("loss scale", job) == [1024, 1024, 512, 256, 256, 512, 512]
    assert field("number of skipped iterations", job) == [0, 1, 1, 1, 0, 0, 0]
    rates = field("learning rate", job)
    assert rates[0] == rates[3] > rates[4]
    assert job.events("train")[-1]["consumed_samples"] == 7 * 8


def test_a_diverged_fp16_run_ends_instead_of_skipping_steps_for_ever():
    flags = "--fp16 --initial-loss-scale 2 --lr 1e4 --clip-grad 0 --train-iters 30"
    job = launch(TINY_JOB, flags, check=False)
    assert job.exit_codes == [1] and "10 overflows in a row at --min-loss-scale 1" in job.output
    assert len(field("lm loss", job)) == 1  # a window with no update has no loss, and not one of 0


def test_an_overflow_at_a_fixed_scale_names_the_scale():
    job = launch(TINY_JOB, "--fp16 --loss-scale 1e9", check=False)
    assert job.exit_codes == [1] and "--loss-scale 1e+09 may be too large" in job.output


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        (
            "--position-embedding-type rope --reset-position-ids",
            "--reset-position-ids has no effect",
        ),
        (f"{PP2} --account-for-loss-in-pipeline-split", "has no effect, since 3 layers and ends"),
        ("--step-batch-size-schedule 0:8 400:16", "give --global-batch-size"),
    ],
)
def test_a_flag_that_does_less_than_it_seems_to_gets_a_notice(flags, notice):
    job = TINY_JOB.replace("--global-batch-size 8", "")
    notes = parse(words(job, flags), world_size=2).notes
    assert any(notice in note for note in notes), notes


def test_without_dynamic_scaling_a_bad_gradient_ends_the_job_by_name():
    job = launch(TINY_JOB, PP2, ranks=4, main=overflowing, check=False)
    assert job.exit_codes == [1] * 4
    assert re.search(r"at iteration 2, the gradient of \S+ is not finite on rank 3", job.output)
    unchecked = launch(
        TINY_JOB, PP2, "--no-check-for-nan-in-loss-and-grad", ranks=4, main=overflowing
    )
    assert field("number of skipped iterations", unchecked) == [0, 1, 1, 1, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "--recompute-granularity selective"),
        (4, f"{TP2} --sequence-parallel --context-parallel-size 2 --recompute-granularity full"),
        (
            8,
            f"{TP2} {PP2} --num-virtual-stages-per-pipeline-rank 2 --group-query-attention "
            "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
        ),
        (2, f"{PP2} --balance-pipeline-stages"),
        (2, f"{PP2} --decoder-last-pipeline-num-layers 1"),
    ],
)
def test_fp16_follows_fp32_with_every_other_feature(ranks, layout):
    flags = (
        TINY_JOB,
        "--num-layers 4 --train-iters 3",
        *(["--group-query-attention"] * (ranks == 8)),
    )
    job = launch(*flags, layout, "--fp16 --initial-loss-scale 4096", ranks=ranks)
    exact = launch(*flags)
    assert job.losses == pytest.approx(exact.losses, rel=1e-4)
    norms = [[record["grad_norm"] for record in j.events("train")] for j in (job, exact)]
    assert norms[0] == pytest.approx(norms[1], rel=2e-3)


def test_the_hash_check_names_the_replica_and_the_tensor_that_drifted():
    flags = "--global-batch-size 6 --lr 0 --check-weight-hash-across-dp-replicas-interval 2"
    job = launch(
        TINY_JOB, flags, ranks=3, main=partial(with_store, flip_a_bit_on_rank_1), check=False
    )
    assert job.exit_codes == [1, 1, 1]
    assert "match across replicas after iteration 2" in job.output
    assert "after iteration 4, layers.1.mlp.up.bias on rank 1 differs" in job.output
