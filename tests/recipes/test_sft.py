"""Whole fine-tuning jobs in one process."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from megatron_lite import TrainingHooks, cli
from megatron_lite.errors import ConfigError, DataError
from tests.data.sft.chats import CASES, CHATML, Oracle, assistant, conversations, user, write_rows
from tests.recipes.sft_jobs import answer, exported, scores

ROWS = conversations(20)
DROPOUT = "--hidden-dropout 0.2 --attention-dropout 0.2"


@pytest.fixture
def chats(tmp_path):
    return write_rows(tmp_path / "chats.jsonl", ROWS)


def targets(job):
    return sum(record["loss_tokens"] for record in job.events("train"))


def test_without_evaluation_an_epoch_is_every_row(jobs, chats, oracle, capsys):
    job = jobs.run("--train-epochs 2 --data-path", chats)
    assert (len(job.losses), job.events("eval")) == (10, [])
    assert targets(job) == 2 * oracle.score(ROWS)["loss_tokens"]
    assert "--train-epochs 2 is 10 iterations" in capsys.readouterr().out


def test_epochs_are_rounded_up_to_whole_batches_and_bound_the_warm_up(jobs, chats):
    assert len(jobs.run("--train-epochs 0.55 --data-path", chats).losses) == 3
    with pytest.raises(ConfigError, match="--lr-warmup-iters"):
        jobs.run("--train-epochs 1 --lr-warmup-iters 50 --data-path", chats)


def test_the_last_tenth_of_each_file_is_held_out(jobs, chats, oracle, tmp_path):
    more = conversations(10, seed=1)
    files = (chats, write_rows(tmp_path / "more.jsonl", more))
    job = jobs.run("--lr 0 --global-batch-size 9 --eval-interval 2 --data-path", *files)
    assert [record["iteration"] for record in job.events("eval")] == [2, 3]
    assert scores(job) == {"valid": pytest.approx(oracle.score(ROWS[18:] + more[9:]), rel=1e-5)}
    assert targets(job) == oracle.score(ROWS[:18] + more[:9])["loss_tokens"]


def test_a_split_gives_validation_and_test_sets(jobs, chats, oracle):
    job = jobs.run("--skip-train --split 2,1,1 --data-path", chats)
    assert scores(job) == {"valid": pytest.approx(oracle.score(ROWS[10:15]), rel=1e-5)}
    assert scores(job, "test") == {"test": pytest.approx(oracle.score(ROWS[15:]), rel=1e-5)}


def test_files_are_weighted(jobs, oracle, tmp_path):
    files = [write_rows(tmp_path / f"{n}.jsonl", [ROWS[n]]) for n in (0, 1)]
    job = jobs.run("--train-iters 2 --data-path 3", files[0], "1", files[1], "0 absent.jsonl")
    assert targets(job) == oracle.score([ROWS[0]] * 6 + [ROWS[1]] * 2)["loss_tokens"]


def test_evaluation_leaves_training_with_dropout_untouched(jobs, chats):
    run = (DROPOUT, "--train-iters 5 --data-path", chats)
    scored = jobs.run(*run, "--eval-interval 1 --eval-at-start --valid-data-path", chats)
    assert len(scored.events("eval")) == 6
    assert scored.losses == jobs.run(*run).losses
    assert scored.losses != jobs.run(*run[1:]).losses


def test_a_run_resumes_exactly_within_an_epoch_and_on_its_edge(jobs, chats, tmp_path):
    run = (DROPOUT, "--train-epochs 2.4 --lr-warmup-iters 4 --data-path", chats)
    run += ("--eval-interval 1 --eval-steps 1 --valid-data-path", chats)
    saving = ("--save", tmp_path / "out", "--load", tmp_path / "out")
    parts = [jobs.run(*run, *saving, f"--exit-interval {stop}") for stop in (3, 5, 7, 99)]
    unbroken = jobs.run(*run)
    for kind in ("train", "eval"):
        resumed = [record["loss"] for part in parts for record in part.events(kind)]
        assert resumed == [record["loss"] for record in unbroken.events(kind)]

    write_rows(chats, ROWS[::-1])
    with pytest.raises(DataError, match=r"contents of .*chats.jsonl have changed"):
        jobs.run(*run, *saving)


def test_rows_that_are_cut_dropped_or_bad_are_reported_also_when_streamed(jobs, tmp_path, capsys):
    long = "cat" + " cat" * 200
    pairs = [("cat", "yes"), ("cat", long), (long, "yes"), ("cat", None)]
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
    job = jobs.run("--skip-bad-rows --data-path", path, "--valid-streaming --valid-data-path", path)
    report = (
        "4 rows, 140 tokens, 121 targets; 1 rows cut to 128 tokens, 1 dropped with no target; "
        f"1 bad rows skipped, the first being {path}:4"
    )
    output = capsys.readouterr().out
    assert f"{path}: {report}" in output
    assert f"set valid: {report}" in output
    assert scores(job)["valid"]["loss_tokens"] == 121


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--data-path EMPTY", "empty.jsonl is empty"),
        ("--data-path SILENT", "silent.jsonl has no targets"),
        ("--data-path CHATS --seq-length 4", "has no targets.*--seq-length"),
        ("--data-path CHATS --valid-data-path EMPTY", "empty.jsonl is empty"),
        ("--skip-train --valid-streaming --valid-data-path SILENT", "'valid' has no targets"),
        ("--data-path CHATS --valid-streaming --valid-data-path absent", "absent cannot be read"),
        ("--data-path CHATS --split 999,1", "'valid' would be empty"),
        ("--data-path CHATS --valid-streaming --eval-interval 1", "needs the files to stream"),
        ("--data-path CHATS --valid-streaming", "needs the files to stream"),
        ("--data-path CHATS --valid-data-path 1 CHATS 2 CHATS", "takes no weights"),
        ("--skip-train", "nothing to score"),
    ],
)
def test_data_that_gives_nothing_to_learn_or_score_is_refused(jobs, chats, flags, problem):
    files = {
        "CHATS": chats,
        "EMPTY": write_rows(chats.with_name("empty.jsonl"), []),
        "SILENT": write_rows(chats.with_name("silent.jsonl"), [{"messages": [user("?")]}]),
    }
    with pytest.raises((ConfigError, DataError), match=problem):
        jobs.run(*(files.get(word, word) for word in flags.split()))


@pytest.mark.parametrize(
    ("sets", "problem"),
    [
        ({"all": ROWS}, "cannot be named 'all'"),
        ({"a": "file.jsonl"}, "must be an iterable of rows"),
        ({"a": []}, "'a' is empty"),
        ({"a": [ROWS[0], [ROWS[1], 5]]}, "set 'a', row 3: a record must be a JSON object"),
        ({"a": [{"rows": 5}]}, "set 'a', row 1: expected the keys"),
    ],
)
def test_a_users_bad_set_is_named(jobs, sets, problem):
    with pytest.raises((ConfigError, DataError), match=problem):
        jobs.run("--skip-train", valid_sets=sets)


def test_a_capped_stream_says_what_it_depends_on(jobs, oracle, capsys):
    def without_end():
        while True:
            yield from ROWS

    job = jobs.run("--skip-train --eval-steps 2", valid_sets={"a": without_end()})
    assert scores(job) == {"a": pytest.approx(oracle.score(ROWS[:8]), rel=1e-5)}
    assert "only at the same data-parallel size" in capsys.readouterr().out


def test_a_data_loader_without_a_length_is_read_for_one_epoch(jobs, oracle):
    class Epochs(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"epoch": epoch, "rows": ROWS[:3]} for epoch in range(5))

    loader = torch.utils.data.DataLoader(Epochs(), batch_size=None)
    job = jobs.run("--skip-train", valid_sets={"a": loader})
    assert scores(job) == {"a": pytest.approx(oracle.score(ROWS[:3]), rel=1e-5)}


@pytest.mark.parametrize(
    "held", [CHATML, [{"name": "rag", "template": "?"}, {"name": "default", "template": CHATML}]]
)
def test_a_template_is_taken_out_of_a_json_file(jobs, chats, oracle, held):
    (path := chats.with_name("config.json")).write_text(json.dumps({"chat_template": held}))
    flags = ("--skip-train --chat-template", path, "--valid-data-path", chats)
    assert scores(jobs.run(*flags)) == {"valid": pytest.approx(oracle.score(ROWS), rel=1e-5)}
    path.write_text('{"eos_token": "</s>"}')
    with pytest.raises(ConfigError, match=r"config.json is JSON with no template"):
        jobs.run(*flags)


def test_a_terminator_that_is_no_token_is_warned_of(jobs, chats, capsys):
    (path := chats.with_name("own.jinja")).write_text(CHATML.replace("im_end", "eot_id"))
    flags = ("--skip-train --chat-template", path, "--valid-data-path", chats)
    jobs.run(*flags)
    assert "give --add-special-tokens '<|eot_id|>'" in capsys.readouterr().out
    jobs.run(*flags, "--add-special-tokens <|eot_id|>")
    assert "give --add-special-tokens" not in capsys.readouterr().out


def test_a_file_added_on_resume_gets_its_share_of_the_steps_left(jobs, oracle, tmp_path):
    old, new = (write_rows(tmp_path / f"{n}.jsonl", [ROWS[n]] * 16) for n in (0, 1))
    run = ("--train-epochs 1 --override-opt-param-scheduler --save", tmp_path / "out")
    run += ("--load", tmp_path / "out", "--data-path", old)
    jobs.run(*run)
    assert targets(jobs.run(*run, new)) == oracle.score(ROWS[:2] * 8)["loss_tokens"]


def test_packed_conversations_each_start_a_learned_position_table_anew(jobs, chat_model, chats):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 4, "n_positions": 128, "initializer_range": 0.3}
    config = transformers.GPT2Config(vocab_size=len(tokenizer), eos_token_id=1, **sizes)
    jobs.model = chats.with_name("gpt2")
    transformers.GPT2LMHeadModel(config).save_pretrained(jobs.model)
    tokenizer.save_pretrained(jobs.model)

    whole = "--micro-batch-size 20 --global-batch-size 20 --train-iters 1 --lr 0 --data-path"
    job = jobs.run(whole, chats, "--valid-data-path", chats)
    expected = Oracle(jobs.model).score(ROWS)
    assert scores(job)["valid"] == pytest.approx(expected, rel=1e-5)
    assert job.losses[0] != pytest.approx(expected["loss"], rel=1e-5), "GPT-2 trains with dropout"
    with pytest.raises(ConfigError, match="128 positions"):
        jobs.run("--seq-length 256 --data-path", chats)


def test_logged_flops_are_the_operators_count_on_a_masked_packed_batch(jobs, chats):
    def attention(query, *args, **kwargs):
        rows, heads, length, size = query
        return 2 * rows * heads * length * length * size  # two products, halved by the causal mask

    aten = torch.ops.aten
    unknown_to_torch = {
        aten._scaled_dot_product_flash_attention_for_cpu: attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *a, **k: (
            2 * attention(*a)
        ),
        aten.addmm_: lambda total, a, b, **kwargs: 2 * a[0] * a[1] * b[1],
    }
    counter = FlopCounterMode(display=False, custom_mapping=unknown_to_torch)

    class Counting(TrainingHooks):
        def on_train_start(self, step):
            counter.__enter__()

        def on_train_end(self, step, status):
            counter.__exit__(None, None, None)

    flags = "--train-iters 1 --global-batch-size 8 --make-vocab-size-divisible-by 1 --data-path"
    (record,) = jobs.run(flags, chats, hooks=[Counting()]).events("train")
    assert record["loss_tokens"] < record["tokens"] < 8 * 128 / 2
    assert record["flops"] == counter.get_total_flops()


@pytest.mark.parametrize(
    ("prompt_format", "text", "trained"),
    [
        ("identity", "cat?yes</s>", "yes</s>"),
        (
            "default",
            "<|im_start|>user\ncat?<|im_end|>\n<|im_start|>assistant\nyes</s><|im_end|>\n",
            None,
        ),
    ],
)
def test_megatrons_spelling_reaches_the_recipe(
    jobs, chat_model, oracle, tmp_path, prompt_format, text, trained
):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": [user("cat?"), assistant("yes</s>")]}])
    argv = jobs.flags(
        f"--sft --sft-tokenizer-prompt-format {prompt_format} --tokenizer-type SFTTokenizer",
        *("--tokenizer-model", chat_model, "--no-create-attention-mask-in-dataloader"),
        *("--global-batch-size 1 --train-iters 1 --show-batch 1 --data-path", path),
    )
    assert cli.main(["pretrain", *argv]) == 0
    sample = json.loads(Path(argv[-1]).read_text())
    assert oracle.tokenizer.decode(sample["tokens"]) == text
    labels = [label for label in sample["labels"] if label >= 0]
    assert oracle.tokenizer.decode(labels) == (trained or text.removeprefix("<|im_start|>"))


@pytest.mark.parametrize("own_template", [False, True], ids=["plain default", "added tokens"])
def test_an_overfitted_base_model_answers_and_stops(jobs, chat_model, tmp_path, own_template):
    jobs.model = shutil.copytree(chat_model, tmp_path / "base")
    (jobs.model / "chat_template.jinja").unlink()
    flags, terminator = [], "<|im_end|>"
    if own_template:
        (tmp_path / "own.jinja").write_text(CHATML.replace("im_", "turn_"))
        flags = ["--chat-template", tmp_path / "own.jinja", "--add-special-tokens"]
        flags += ["<|turn_start|>", terminator := "<|turn_end|>"]
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "cat?", "completion": "on the mat"}])
    schedule = "--global-batch-size 1 --train-iters 40 --lr 1e-2 --save"
    jobs.run(schedule, tmp_path / "out", "--data-path", path, *flags)

    assert answer(exported(tmp_path / "out"), [user("cat?")]) == f"on the mat{terminator}"


def test_start_up_and_show_batch_list_the_keys_that_were_not_read(jobs, tmp_path, capsys):
    rows = [{"id": n, "messages": [user("a", lang="en"), assistant("the")]} for n in range(4)]
    flags = ("--data-path", write_rows(tmp_path / "keys.jsonl", rows))
    jobs.run(*flags)
    assert cli.main(["sft", *jobs.flags(*flags, "--show-batch 1")]) == 0
    listed = 'keys that were not read: "lang" in 4 messages, "id" in 4 rows\n'
    assert capsys.readouterr().out.count(listed) == 2


def test_the_export_warns_of_a_stop_that_also_closes_reasoning(jobs, tmp_path, capsys):
    thinking = "(m.thinking ~ '<|over|>' if m.thinking else '') ~ m.content"
    text = (CASES / "09-last-turn-closer.jinja").read_text().replace("m.content", thinking)
    (template := tmp_path / "reasons.jinja").write_text(text)
    flags = ("--chat-template", template, "--add-special-tokens <|open|> <|final|> <|over|>")
    jobs.run("--data-path", CASES / "plain.jsonl", *flags, "--save", tmp_path / "out")
    exported(tmp_path / "out")
    assert "WARNING: <|over|> is a stop token, but it also closes" in capsys.readouterr().out


def test_the_export_stops_at_every_trained_terminator(jobs, tmp_path):
    stops = ["<|im_end|>", "<|final|>", "<|over|>"]
    flags = ("--chat-template", CASES / "09-last-turn-closer.jinja", "--save", tmp_path / "out")
    jobs.run("--data-path", CASES / "plain.jsonl", *flags, "--add-special-tokens <|open|>", *stops)
    folder = exported(tmp_path / "out")
    ids = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    assert transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(ids) == stops
