"""Scores, gradients and the order of the data on real ranks, against transformers."""

import itertools
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.data.sft.chats import conversations, write_rows
from tests.recipes.sft_jobs import Jobs, exported, scores

ROWS = conversations(37)
SIZES = (1, 2, 3, 4, 37)  # with DP - 1 and DP + 1 for each DP here
UNEVEN = (ROWS[:1], ROWS[1:28], [], ROWS[28:])
SGD = "--optimizer sgd --sgd-momentum 0 --lr 1 --clip-grad 0 --weight-decay 0 --train-iters 1"
TP2, PP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"

LAYOUTS = [
    pytest.param((1, ""), id="dp1"),
    pytest.param((2, ""), id="dp2"),
    pytest.param((3, ""), id="dp3", marks=pytest.mark.slow),
    pytest.param((2, f"{TP2} --sequence-parallel"), id="tp2", marks=pytest.mark.slow),
    pytest.param((2, PP2), id="pp2", marks=pytest.mark.slow),
    pytest.param((4, PP2), id="dp2-pp2", marks=pytest.mark.slow),
    pytest.param((3, "--use-megatron-fsdp"), id="zero3", marks=pytest.mark.slow),
]


def endless(rows):
    for epoch in itertools.count():
        yield from ({"epoch": epoch, "rows": rows[i : i + 5]} for i in range(0, len(rows), 5))


def own_sets():
    return {
        "list": ROWS,
        "generator": (row for row in ROWS),
        "endless": endless(ROWS),
        "first rank only": lambda rank, size: endless(ROWS) if rank == 0 else [],
        "endless shares": lambda rank, size: endless(ROWS[rank::size]),
    }


def failing_sets(after):
    def share(rank, size):
        yield from ROWS[:after]
        if rank == size - 1:
            raise ConnectionError("the store went away")
        yield from ROWS

    return {"failing": share}


def plan(folder, layout):
    """Every job of one layout."""
    sets = [f"n{size}={write_rows(folder / f'{size}.jsonl', ROWS[:size])}" for size in SIZES]
    sets += [f"uneven={write_rows(folder / f'u{i}.jsonl', r)}" for i, r in enumerate(UNEVEN) if r]
    empty = f"uneven={write_rows(folder / 'empty.jsonl', [])}"
    bad = write_rows(folder / "bad.jsonl", [*ROWS[:9], {"messages": 5}, *ROWS])
    score = (layout, "--skip-train --valid-data-path")
    train = (layout, "--data-path", folder / "37.jsonl")

    def step(size):
        data = ("--data-path", folder / f"{size}.jsonl", f"--global-batch-size {size}")
        return (layout, SGD, *data, "--save", folder / f"step-{size}"), None

    run = (*train, "--global-batch-size 5 --train-iters 9 --lr-warmup-iters 2")
    return {
        "planned": ((*score, *sets), None),
        "streamed": ((*score, *sets, empty, "--valid-streaming"), None),
        "wide": ((*score, *sets, "--eval-global-batch-size 11 --eval-micro-batch-size 3"), None),
        "capped": ((*score, *sets, "--eval-steps 2 --eval-global-batch-size 3"), None),
        "own": ((*train, "--lr 0 --train-iters 2 --eval-interval 1"), own_sets),
        "fails at once": ((layout, "--skip-train"), partial(failing_sets, 0)),
        "fails later": ((layout, "--skip-train"), partial(failing_sets, 9)),
        "bad row": ((*score, bad, "--valid-streaming"), None),
        "step 37": step(37),
        "step 1": step(1),
        "stopped": ((*run, "--exit-interval 4 --save", folder / "stopped"), None),
    }, run


@pytest.fixture(scope="module", params=LAYOUTS)
def done(request, chat_model, tmp_path_factory):
    """What became of each job under one layout."""
    ranks, layout = request.param
    folder = tmp_path_factory.mktemp("layout")
    jobs, run = plan(folder, layout)
    outcomes = Jobs(chat_model, folder).on_ranks(ranks, jobs)
    return outcomes | {"ranks": ranks, "folder": folder, "run": run[1:]}


@pytest.fixture(scope="session")
def expected(oracle):
    sets = {f"n{size}": ROWS[:size] for size in SIZES} | {"uneven": ROWS}
    sets["all"] = [row for rows in sets.values() for row in rows]
    return {name: pytest.approx(oracle.score(rows), rel=1e-5) for name, rows in sets.items()}


def test_every_sample_is_scored_once_streamed_or_not(done, expected):
    for job in ("planned", "streamed", "wide"):
        assert scores(done[job]) == expected, job


def test_a_capped_set_is_the_same_rows(done, oracle, expected):
    found = scores(done["capped"])
    assert found["n4"] == expected["n4"]
    assert found["n37"] == pytest.approx(oracle.score(ROWS[:6]), rel=1e-5)
    assert found["uneven"] == pytest.approx(oracle.score(ROWS[1:5] + ROWS[28:30]), rel=1e-5)


def test_a_users_iterables_give_one_epoch_each_time(done, expected):
    job = done["own"]
    for name in own_sets():
        first, second = (record for record in job.events("eval") if record["dataset"] == name)
        assert first["loss"] == second["loss"]
        assert scores(job)[name] == expected["n37"], name


def test_a_loader_that_fails_fails_every_rank(done):
    ranks = done["ranks"]
    for job in ("fails at once", "fails later"):
        assert done[job][-1] == "ConnectionError: the store went away"
        assert sum("the store went away" in failure for failure in done[job]) == ranks
    assert done["bad row"] == [done["bad row"][0]] * ranks
    assert done["bad row"][0].startswith(f"DataError: {done['folder'] / 'bad.jsonl'}:10: ")


@pytest.mark.parametrize("size", [37, 1], ids=["packed", "idle ranks"])
def test_the_gradient_is_that_of_the_token_weighted_loss(done, oracle, size):
    loss, targets = oracle.loss(ROWS[:size])
    names, before = zip(*oracle.model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, before)

    (record,) = done[f"step {size}"].events("train")
    tokens = sum(len(oracle.labelled(row)[0]) for row in ROWS[:size])
    assert (record["tokens"], record["loss_tokens"]) == (tokens, targets)
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-5)
    after = load_file(exported(done["folder"] / f"step-{size}") / "model.safetensors")
    for name, weight, gradient in zip(names, before, gradients, strict=True):
        error = (weight - after[name] - gradient).norm() / gradient.norm()
        assert error < 1e-4, name


def test_a_run_resumes_in_one_process_with_the_same_batches(done, jobs):
    unbroken = jobs.run(*done["run"]).events("train")
    resumed = jobs.run(*done["run"], "--micro-batch-size 2 --load", done["folder"] / "stopped")
    records = done["stopped"].events("train") + resumed.events("train")
    for key in ("iteration", "tokens", "loss_tokens", "loss"):
        assert [r[key] for r in records] == pytest.approx([r[key] for r in unbroken], rel=1e-5)
