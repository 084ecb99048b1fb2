"""Every family, against transformers: the loss, one SGD update, and the export of the result."""

import json
import re
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F

from megatron_lite import cli
from megatron_lite.checkpoint.hf.export import export_huggingface
from megatron_lite.formats.hf_families import MODEL_FAMILIES
from megatron_lite.formats.huggingface import describe
from tests.checkpoint.hf.exports import one_document
from tests.checkpoint.models import FAMILIES, NULL, SPARSE_FAMILIES, TOKENS, their_model, tp_flags
from tests.checkpoint.support import hf_config_of, iteration
from tests.support import Job, launch, words

LENGTH, ROWS, LR = 16, 4, 0.5
DOCUMENT = TOKENS[0, : ROWS * LENGTH + 1]  # one batch, whatever the order of its samples
ONE_UPDATE = f"""
    {NULL} --seq-length {LENGTH} --micro-batch-size 1 --global-batch-size {ROWS} --train-iters 1
    --optimizer sgd --lr {LR} --lr-decay-style constant --weight-decay 0 --clip-grad 0
    --hidden-dropout 0 --attention-dropout 0 --split 1,0,0 --eval-iters 0 --save-interval 1
"""
QUICK = [("gemma3", "tp"), ("deepseek_v3", "tp"), ("gpt_oss", "ep")]
CASES = [
    (family, layout)
    for family in FAMILIES
    for layout in (["tp", "ep"] if family in SPARSE_FAMILIES else ["tp"])
]


def run_all(commands, argv):
    return max(cli.main([*argv[:1], *command]) for command in commands)


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    """Gives the folder of a case's run. The quick cases share one launch, and the slow another."""
    root = tmp_path_factory.mktemp("families")
    one_document(root / "document", DOCUMENT)

    def command(family, layout):
        run = root / f"{family}-{layout}"
        ranks = tp_flags(family) if layout == "tp" else "--expert-model-parallel-size 2"
        return words(
            *(ONE_UPDATE, ranks, "--pretrained-checkpoint", models / family),
            *("--data-path", root / "document", "--data-cache-path", root / "cache"),
            *("--save", run, "--metrics-file", run.with_suffix(".jsonl")),
        )

    @cache
    def train(is_quick):
        commands = [command(*case) for case in CASES if (case in QUICK) == is_quick]
        return launch(ranks=2, main=partial(run_all, commands), timeout=600, check=False)

    def run_of(family, layout):
        job, run = train((family, layout) in QUICK), root / f"{family}-{layout}"
        assert iteration(run, 1).exists(), re.findall(r".*(?:error|Error): .*", job.output)
        return run

    return run_of


def test_every_family_has_a_case():
    assert {model_type for model_type, _ in FAMILIES.values()} == MODEL_FAMILIES.keys()


@pytest.mark.parametrize(
    ("family", "layout"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES],
)
def test_the_loss_the_update_and_the_export(models, trained, tmp_path, family, layout):
    source, run, out = models / family, trained(family, layout), tmp_path / "out"
    export_huggingface(iteration(run, 1), out, print, file_bytes=20_000)
    assert len(list(out.glob("model-*.safetensors"))) > 1

    theirs, exported = their_model(source), their_model(out)
    inputs, labels = DOCUMENT[:-1].view(ROWS, LENGTH), DOCUMENT[1:]
    loss = F.cross_entropy(theirs(inputs).logits.flatten(0, 1), labels)
    loss.backward()
    records = map(json.loads, run.with_suffix(".jsonl").read_text().splitlines())
    assert Job([], "", list(records)).losses == [pytest.approx(loss.item(), rel=1e-6)]
    updated = dict(exported.named_parameters())
    with torch.no_grad():
        for name, weight in theirs.named_parameters():
            update, expected = weight - updated[name], LR * weight.grad
            rounding = torch.finfo(torch.float32).eps * weight.abs().max()
            assert (update - expected).abs().max() <= 1e-4 * expected.abs().max() + rounding, name
            weight.copy_(updated[name])
        assert torch.equal(exported(TOKENS).logits, theirs(TOKENS).logits)  # so the configs agree
    assert hf_config_of(out)["model_type"] == hf_config_of(source)["model_type"]
    before, after = (describe(hf_config_of(folder), "") for folder in (source, out))
    assert after.model == replace(before.model, hidden_dropout=0.0, attention_dropout=0.0)
    assert before.unknown_keys == after.unknown_keys == {}
