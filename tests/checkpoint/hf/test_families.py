"""Every family, against transformers: the loss, one SGD update, and the export of the result."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_lite.checkpoint.hf.export import export_huggingface
from megatron_lite.data.indexed import write_dataset
from megatron_lite.formats.hf_families import MODEL_FAMILIES
from tests.checkpoint.models import FAMILIES, NULL, SPARSE_FAMILIES, TOKENS, their_model
from tests.checkpoint.support import hf_config_of, iteration
from tests.support import launch

LENGTH, ROWS, LR = 16, 4, 0.5
DOCUMENT = TOKENS[0, : ROWS * LENGTH + 1]  # one batch, whatever the order of its samples
ONE_UPDATE = f"""
    {NULL} --seq-length {LENGTH} --micro-batch-size 1 --global-batch-size {ROWS} --train-iters 1
    --optimizer sgd --lr {LR} --lr-decay-style constant --weight-decay 0 --clip-grad 0
    --hidden-dropout 0 --attention-dropout 0 --split 1,0,0 --eval-iters 0 --save-interval 1
"""
LAYOUTS = {
    "alone": "",
    "tp": "--tensor-model-parallel-size 2 --sequence-parallel",
    "ep": "--expert-model-parallel-size 2",
}
QUICK = [("mistral", "tp"), ("qwen2_moe", "ep"), ("olmoe", "tp")]
CASES = [
    pytest.param(family, layout, marks=() if (family, layout) in QUICK else pytest.mark.slow)
    for family in FAMILIES
    for layout in (LAYOUTS if family in SPARSE_FAMILIES else ["tp"])
]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("data") / "document"
    with write_dataset(prefix, np.uint16) as builder:
        builder.add(DOCUMENT.numpy(), np.array([len(DOCUMENT)]), np.array([1]))
    return prefix


def test_every_family_that_can_be_imported_has_a_case():
    importable = {name for name, family in MODEL_FAMILIES.items() if family.defaults}
    assert {model_type for model_type, _ in FAMILIES.values()} == importable


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_the_loss_the_update_and_the_export(models, dataset, tmp_path, family, layout):
    source, run, out = models / family, tmp_path / "run", tmp_path / "out"
    job = launch(
        *(ONE_UPDATE, LAYOUTS[layout], "--pretrained-checkpoint", source),
        *("--data-path", dataset, "--save", run),
        ranks=1 if layout == "alone" else 2,
    )
    export_huggingface(iteration(run, 1), out, print, file_bytes=30_000)
    assert len(list(out.glob("model-*.safetensors"))) > 1

    theirs, exported = their_model(source), their_model(out)
    inputs, labels = DOCUMENT[:-1].view(ROWS, LENGTH), DOCUMENT[1:]
    loss = F.cross_entropy(theirs(inputs).logits.flatten(0, 1), labels)
    loss.backward()
    assert job.losses == [pytest.approx(loss.item(), rel=1e-6)]
    updated = dict(exported.named_parameters())
    with torch.no_grad():
        for name, weight in theirs.named_parameters():
            update, expected = weight - updated[name], LR * weight.grad
            rounding = torch.finfo(torch.float32).eps * weight.abs().max()
            assert (update - expected).abs().max() <= 1e-4 * expected.abs().max() + rounding, name
            weight.copy_(updated[name])
        assert torch.equal(exported(TOKENS).logits, theirs(TOKENS).logits)  # so the configs agree
    for key in ("model_type", "sliding_window", "vocab_size"):
        assert hf_config_of(out).get(key) == hf_config_of(source).get(key)
