"""--eval-prompts in whole jobs: the text, where it goes, and that training does not notice it."""

import json
import signal
import time

import pytest
import torch.distributed as dist
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from megatron_lite import api, cli
from megatron_lite.generation import engine
from tests.checkpoint.support import DROPOUT, assert_identical, iteration, refusal, saved, train
from tests.collectives import find_deadlock, record_communication
from tests.data.sft.chats import assistant, conversations, user, write_rows
from tests.recipes.sft_jobs import BASE, answer, exported
from tests.support import TINY_JOB, launch, words
from tests.telemetry.clocks import ManualClock

PROMPTS = ["1 2 3 4 5", "7", "900 8 8", "3 1 4 1 5 9 2 6 5 3 5 8 9 7", "11 12"]
EVALUATES = "--eval-iters 1 --eval-interval 2"
# Large weights, so that the text depends on the prompt and no two logits nearly tie.
LIVELY = "--init-method-std 0.3 --untie-embeddings-and-output-weights --lr 1e-2"
SPARSE = """
    --num-experts 4 --moe-ffn-hidden-size 24 --disable-bias-linear --moe-input-jitter-eps 0.1
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --mtp-num-layers 1
    --moe-router-bias-update-rate 0.01 --moe-expert-capacity-factor 1 --moe-aux-loss-coeff 0.1
    --moe-router-load-balancing-type global_aux_loss --position-embedding-type rope
"""
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
ZERO1 = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
LORA = "--lora-rank 4 --lora-dropout 0.1"
slow = pytest.mark.slow


@pytest.fixture
def prompting(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    return "--eval-max-new-tokens 4 --eval-prompts", tmp_path / "prompts.txt"


def iterations(job):
    return [record["iteration"] for record in job.events("generation")[:: len(PROMPTS)]]


def measured(job):
    """The records of training and scoring, without their times."""
    timed = ("seconds", "tokens_per_s", "tflops_per_gpu", "mfu")
    records = (record for record in job.records if record["event"] in ("train", "eval", "routing"))
    return [{key: value for key, value in r.items() if key not in timed} for r in records]


def generated_alone(checkpoint, prompts, most, folder):
    """The records of the command `generate`, in one process."""
    metrics = folder / "alone.jsonl"
    flags = (f"--max-new-tokens {most} --prompts-file", prompts, "--metrics-file", metrics)
    assert cli.main(words("generate --load", checkpoint, *flags)) == 0
    return [json.loads(line) for line in metrics.read_text().splitlines()]


def checking_the_order_of_collectives(argv):
    log, gather = record_communication(), dist.all_gather_object
    api.pretrain(argv[1:])
    logs = [None] * dist.get_world_size()
    gather(logs, list(log))
    assert find_deadlock(logs) == {}


@pytest.mark.parametrize(
    ("ranks", "model", "layout"),
    [
        pytest.param(2, SPARSE, f"--expert-model-parallel-size 2 {ZERO1}", marks=slow),
        pytest.param(4, "", f"{TP} --sequence-parallel {PP}", marks=slow),
        pytest.param(4, SPARSE, "--use-megatron-fsdp --expert-model-parallel-size 2", marks=slow),
        pytest.param(
            4, "", f"{PP} --use-megatron-fsdp --pipeline-schedule zero-bubble", marks=slow
        ),
        pytest.param(4, "", f"{TP} --context-parallel-size 2", marks=slow),
        pytest.param(
            4,
            "--num-layers 4",
            f"{PP} --num-layers-per-virtual-pipeline-stage 1 --recompute-granularity full",
            marks=slow,
        ),
    ],
    ids=["EP", "TP-SP-PP", "ZeRO-3-EP", "ZeRO-3-zero-bubble", "TP-CP", "interleaved-DP"],
)
def test_training_is_untouched_and_the_text_is_that_of_the_checkpoint(
    tmp_path, prompting, ranks, model, layout
):
    flags = (DROPOUT, LIVELY, EVALUATES, "--train-iters 4 --eval-at-start", model, layout)
    plain = train(tmp_path / "plain", *flags, ranks=ranks)
    main = checking_the_order_of_collectives
    job = train(tmp_path / "run", *flags, *prompting, ranks=ranks, main=main)
    assert measured(job) == measured(plain)
    assert_identical(iteration(tmp_path / "run", 4), iteration(tmp_path / "plain", 4))

    assert iterations(job) == [0, 2, 4]
    texts = job.events("generation")
    assert texts[5:10] == generated_alone(iteration(tmp_path / "run", 2), prompting[1], 4, tmp_path)
    assert [text["tokens"] for text in texts[:5]] != [text["tokens"] for text in texts[5:10]]
    assert job.output.count(" generation ") == 15
    longest = max(texts, key=lambda text: len(text["text"].split()))["text"]
    assert f"   text: {longest!r} (cut off at --eval-max-new-tokens)\n" in job.output


def test_a_chat_is_answered_as_transformers_answers_from_the_export(jobs, tmp_path):
    rows, asked = conversations(8), [user("the cat ?")]
    chats = write_rows(tmp_path / "chats.jsonl", [*rows, {"messages": [*asked, assistant("no")]}])
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"instruction": "the cat ?"}, rows[0]])
    flags = ("--data-path", chats, "--train-iters 3")
    prompting = ("--eval-max-new-tokens 20 --eval-prompts", prompts, "--save", tmp_path / "run")
    plain, job = jobs.run(*flags), jobs.run(*flags, *prompting)
    assert measured(job) == measured(plain)  # so no row was held out for validation
    first, _ = job.events("generation")
    assert (first["iteration"], first["prompt"][-23:]) == (3, "\n<|im_start|>assistant\n")
    assert first["text"] == answer(exported(tmp_path / "run"), asked).removesuffix("<|im_end|>")


@slow
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", f"{LORA} --use-megatron-fsdp"),
        ("dpo", f"{LORA} {TP} --sequence-parallel"),
        ("dpo", PP),
    ],
)
def test_other_recipes_and_adapters(chat_model, tmp_path, command, flags):
    rows = [row["messages"] for row in conversations(8)]
    pairs = [{"chosen": chat, "rejected": [*chat[:-1], assistant("no no")]} for chat in rows]
    data = write_rows(tmp_path / "data.jsonl", pairs if command == "dpo" else conversations(8))
    prompts = write_rows(tmp_path / "prompts.jsonl", pairs[:3])
    common = (BASE, "--pretrained-checkpoint", chat_model, "--data-path", data, flags)
    common += ("--lr 0.02 --split 75,25 --train-iters 4 --eval-interval 2 --eval-at-start",)
    prompting = ("--eval-max-new-tokens 6 --eval-prompts", prompts, "--save", tmp_path / "run")
    plain, job = (launch(*common, *more, ranks=2, command=command) for more in ((), prompting))
    assert measured(job) == measured(plain)
    texts = job.events("generation")
    alone = generated_alone(tmp_path / "run", prompts, 6, tmp_path)
    assert len(texts) == 9 and texts[6:] == alone
    assert [text["tokens"] for text in texts[:3]] != [text["tokens"] for text in alone]


def before_each_token(action):
    next_tokens = engine._Batch.next_tokens
    engine._Batch.next_tokens = lambda *given: action() or next_tokens(*given)


def with_slow_tokens_on_a_clock(argv):
    clock = ManualClock()
    before_each_token(lambda: clock.advance(1))
    api.pretrain(argv[1:], clock=clock)


def test_its_time_is_in_no_rate_and_it_needs_no_validation_set(prompting):
    flags = "--eval-interval 2 --log-interval 3 --train-iters 5 --log-straggler"
    job = launch(TINY_JOB, flags, *prompting, ranks=2, main=with_slow_tokens_on_a_clock)
    assert iterations(job) == [2, 4, 5] and not job.events("eval")
    (summary,) = job.events("summary")
    assert summary["eval_s"] == summary["wall_s"] > 0
    assert [record["seconds"] for record in job.events("train")] == [0, 0]
    reports = job.events("straggler")
    assert {row[key] for r in reports for row in r["ranks"] for key in ("compute_s", "wait_s")} == {
        0
    }
    assert not any(report["findings"] for report in reports)


def with_slow_tokens(argv):
    before_each_token(lambda: time.sleep(0.5))
    return cli.main(argv)


@slow
def test_a_long_generation_is_no_hang(prompting):
    flags = f"{PP} --train-iters 1 --hang-timeout-seconds 6 --eval-max-new-tokens 10"
    started = time.monotonic()
    job = launch(TINY_JOB, LIVELY, *prompting, flags, ranks=2, main=with_slow_tokens)
    assert iterations(job) == [1] and time.monotonic() - started > 12


def with_a_signal_during_generation(argv):
    before_each_token(lambda: signal.raise_signal(signal.SIGTERM))
    return cli.main(argv)


@slow
def test_a_stop_signal_ends_it_and_the_run_saves(tmp_path, prompting):
    flags = (EVALUATES, "--exit-signal-handler", *prompting)
    job = train(tmp_path / "run", *flags, ranks=2, main=with_a_signal_during_generation)
    assert "a stop signal ended --eval-prompts at step 2" in job.output
    assert saved(tmp_path / "run") == [2, 3] and not job.events("generation")


@slow
def test_going_back_and_starting_again_leave_each_text_once(tmp_path, prompting):
    outputs = ("--metrics-file", tmp_path / "m.jsonl", "--tensorboard-dir", tmp_path / "board")
    flags = (LIVELY, EVALUATES, *prompting, *outputs)
    texts = train(tmp_path / "run", *flags).events("generation")
    for again in ("--ckpt-step 2 --exit-interval 5", "", ""):
        job = train(tmp_path / "run", *flags, again)
        assert job.events("generation") == texts[: 10 if again else 15]
        board = EventAccumulator(str(tmp_path / "board"))
        board.Reload()
        events = board.Tensors("generation/2")
        assert [event.step for event in events] == iterations(job)
        assert texts[6]["text"].encode() in events[1].tensor_proto.string_val[0]
        assert board.SummaryMetadata("generation/2").plugin_data.plugin_name == "text"


@slow
def test_wandb_gets_a_table(tmp_path, prompting, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    job = launch(TINY_JOB, *prompting, "--wandb-project tiny --wandb-save-dir", tmp_path)
    table = json.loads(next(tmp_path.rglob("generation_*.table.json")).read_text())
    rows = [[record[key] for key in table["columns"]] for record in job.events("generation")]
    assert table["data"] == rows and len(rows) == len(PROMPTS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 2\n" + "3 " * 16, "prompts.txt:2: the prompt has 16 tokens"),
        pytest.param("\n\n", "prompts.txt has no prompts", marks=slow),
        pytest.param(None, "prompts.txt", marks=slow),
    ],
)
def test_a_bad_file_is_refused_before_training(prompting, content, message):
    prompting[1].write_text(content) if content else prompting[1].unlink()
    job = launch(TINY_JOB, *prompting, ranks=2, check=False)
    assert message in refusal(job) and job.output.count("error: ") == 1 and not job.records
