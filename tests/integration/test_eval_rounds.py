"""In evaluation, every data-parallel rank runs the same number of forward passes."""

import json
from pathlib import Path

import pytest
from torch.nn.modules.module import register_module_forward_pre_hook

import megatron_lite
from megatron_lite.commands.local_ranks import run_on_ranks
from tests.data.sft.chats import conversations, write_rows
from tests.data.support import counting_dataset
from tests.support import words

ROWS = conversations(23)
LAYERS = 4
MODEL = f"""
    --num-layers {LAYERS} --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 128
    --skip-train --eval-steps 0 --eval-global-batch-size 12 --micro-batch-size 1
"""
PP2 = "--pipeline-model-parallel-size 2"
LAYOUTS = [
    pytest.param(2, "", id="dp2"),
    pytest.param(3, "", id="dp3", marks=pytest.mark.slow),
    pytest.param(4, PP2, id="dp2-pp2", marks=pytest.mark.slow),
    pytest.param(
        4, f"{PP2} --num-virtual-stages-per-pipeline-rank 2", id="vpp2", marks=pytest.mark.slow
    ),
]


def first_rank_only(rank, size):
    return ROWS if rank == 0 else []


def count_layer_calls(jobs):
    """For each job, this rank's forward passes through a transformer layer."""
    layers, counts = [], {}
    register_module_forward_pre_hook(lambda module, _: layers.append(type(module).__name__))
    for name, (argv, options) in jobs.items():
        layers.clear()
        (megatron_lite.finetune if options else megatron_lite.pretrain)(argv, **options)
        counts[name] = layers.count("TransformerLayer")
    return counts


def plan(folder, chat_model, layout):
    """One job for each kind of set, by its kind and its number of samples."""
    jobs = {}

    def add(kind, samples, *flags, **options):
        outputs = ("--data-cache-path", folder, "--metrics-file", folder / f"{kind}{samples}.out")
        jobs[kind, samples] = words(MODEL, layout, *flags, *outputs), options

    sft = ("--seq-length 128 --tokenizer-model", chat_model)
    for n in (1, len(ROWS)):
        text = counting_dataset(folder / f"text{n}", 0, documents=1, length=16 * n + 1)
        tokenizer = "--tokenizer-type NullTokenizer --vocab-size 1000"
        add("pretrain", n, "--seq-length 16", tokenizer, "--valid-data-path", Path(text))
        chats = ("--valid-data-path", write_rows(folder / f"{n}.jsonl", ROWS[:n]))
        add("known", n, *sft, *chats, valid_sets=None)
        add("streamed", n, *sft, *chats, "--valid-streaming", valid_sets=None)
    add("user", len(ROWS), *sft, valid_sets={"valid": first_rank_only})
    return jobs


def score(argv):
    records = map(json.loads, Path(argv[-1]).read_text().splitlines())
    (record,) = (record for record in records if record["event"] == "eval")
    return {key: record[key] for key in ("loss", "samples", "loss_tokens")}


@pytest.fixture(scope="module")
def in_one_process(chat_model, tmp_path_factory):
    jobs = plan(tmp_path_factory.mktemp("alone"), chat_model, "")
    for argv, options in jobs.values():
        (megatron_lite.finetune if options else megatron_lite.pretrain)(argv, **options)
    return {name: score(argv) for name, (argv, _) in jobs.items()}


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_filler_evens_out_the_passes_and_leaves_the_scores(
    ranks, layout, chat_model, in_one_process, tmp_path
):
    jobs = plan(tmp_path, chat_model, layout)
    counts = run_on_ranks(ranks, count_layer_calls, jobs)

    assert counts == [counts[0]] * ranks  # the stages hold equal numbers of layers
    for (kind, samples), (argv, _) in jobs.items():
        assert score(argv)["samples"] == samples
        assert score(argv) == pytest.approx(in_one_process[kind, samples], rel=1e-5)
        if samples == 1:
            assert counts[0][kind, samples] == (LAYERS // 2 if layout else LAYERS)
