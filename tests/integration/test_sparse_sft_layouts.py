"""Fine-tuning a sparse model under expert parallelism, against transformers and one process.

Every rank must join each all-to-all, also one whose share of the chats is short or empty.
"""

import pytest
import torch
from safetensors.torch import load_file

from tests.data.sft.chats import TOPK, Oracle, conversations, write_rows
from tests.recipes.sft_jobs import Jobs, exported, scores

pytestmark = pytest.mark.slow

ROWS = conversations(11)
SIZES = {"idle ranks": 1, "packed": 11}
SGD = "--optimizer sgd --sgd-momentum 0 --lr 1 --clip-grad 0 --weight-decay 0 --train-iters 1"
# The losses that neither the layout nor packing may change.
BALANCED = "--moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 5"
BALANCED += " --moe-z-loss-coeff 1"
EP2, TP2 = "--expert-model-parallel-size 2", "--tensor-model-parallel-size 2 --sequence-parallel"
LAYOUTS = {
    "ep2": (2, EP2),
    "ep2-pp2": (4, f"{EP2} --pipeline-model-parallel-size 2 --moe-layer-recompute"),
    "ep2-tp2": (4, f"{EP2} {TP2} --use-distributed-optimizer --overlap-grad-reduce"),
}


@pytest.fixture(scope="module")
def sparse_oracle(sparse_chat_model):
    sparse = Oracle(sparse_chat_model)
    sparse.model.set_experts_implementation("eager")  # its grouped product takes no fp64
    return sparse


def step(folder, name, size, *flags):
    data = ("--data-path", write_rows(folder / f"{size}.jsonl", ROWS[:size]))
    return (SGD, *data, f"--global-batch-size {size}", *flags, "--save", folder / name)


def weights(checkpoint):
    return load_file(exported(checkpoint) / "model.safetensors")


@pytest.fixture(scope="module", params=LAYOUTS)
def done(request, sparse_chat_model, tmp_path_factory):
    """What became of each job under one layout, and the folder of their checkpoints."""
    ranks, layout = LAYOUTS[request.param]
    folder = tmp_path_factory.mktemp("layout")
    shares = {"one": [ROWS[:1]], "uneven": [ROWS[:1], [], ROWS[1:]]}
    sets = [
        f"{name}={write_rows(folder / f'{name}{index}.jsonl', rows)}"
        for name, files in shares.items()
        for index, rows in enumerate(files)
    ]
    plan = {"streamed": ("--skip-train --valid-streaming --valid-data-path", *sets)}
    for name, size in SIZES.items():
        plan[name] = step(folder, name, size)
        plan[f"balanced {name}"] = step(folder, f"balanced {name}", size, BALANCED)
    jobs = {name: ((layout, *flags), None) for name, flags in plan.items()}
    return Jobs(sparse_chat_model, folder).on_ranks(ranks, jobs) | {"folder": folder}


def test_uneven_streams_are_scored_once(done, sparse_oracle):
    found = scores(done["streamed"])
    assert found["one"] == pytest.approx(sparse_oracle.score(ROWS[:1]), rel=1e-5)
    assert found["uneven"] == pytest.approx(sparse_oracle.score(ROWS), rel=1e-5)


@pytest.mark.parametrize("name", SIZES)
def test_the_gradient_is_that_of_transformers(done, sparse_oracle, name):
    rows = ROWS[: SIZES[name]]
    names, before = zip(*sparse_oracle.model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(sparse_oracle.loss(rows)[0], before)
    after = dict(Oracle(exported(done["folder"] / name)).model.named_parameters())
    for key, weight, gradient in zip(names, before, gradients, strict=True):
        assert (weight - after[key] - gradient).norm() < 1e-4 * gradient.norm(), key

    tokens = sum(len(sparse_oracle.labelled(row)[0]) for row in rows)
    (routing,) = done[name].events("routing")
    assert [sum(layer) for layer in routing["expert_tokens"]] == [tokens * TOPK] * 2


@pytest.mark.parametrize("name", SIZES)
def test_balancing_is_that_of_one_process_with_other_packs(done, sparse_chat_model, name, tmp_path):
    flags = step(tmp_path, "alone", SIZES[name], BALANCED, "--micro-batch-size 3")
    alone, job = Jobs(sparse_chat_model, tmp_path).run(*flags), done[f"balanced {name}"]
    assert job.events("routing") == alone.events("routing")
    for key in ("loss", "seq_load_balancing_loss", "z_loss", "dropped_token_fraction"):
        assert job.events("train")[0][key] == pytest.approx(alone.events("train")[0][key], rel=1e-5)

    before, expected = (
        load_file(sparse_chat_model / "model.safetensors"),
        weights(tmp_path / "alone"),
    )
    for key, found in weights(done["folder"] / f"balanced {name}").items():
        assert (found - expected[key]).norm() <= 1e-4 * (before[key] - expected[key]).norm(), key
