"""`python -m benchmarks`, and the fairness of the fine-tuning peers."""

import importlib.util

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import finetuning
from benchmarks.contenders import TINY
from megatron_lite.data.batch import NO_TARGET


def test_every_part_is_a_module():
    for part in (*command.SPEED, *command.SCALE):
        assert importlib.util.find_spec(f"benchmarks.{part.split()[0]}"), part


@pytest.mark.slow
def test_a_part_that_fails_or_is_skipped_is_reported_and_the_rest_run(monkeypatch, capfd):
    parts = ("planning --repeats x", "sft CHATS", "zero_bubble --help")
    monkeypatch.setattr(command, "SPEED", parts)
    assert command.main([]) == 1
    output = capfd.readouterr().out
    assert "| planning --repeats x | failed: exit code 2 |" in output
    assert "| sft CHATS | skipped: give a file of conversations" in output
    assert "--only-simulate" in output and "| zero_bubble --help | done |" in output
    assert command.main(["zero_bubble"]) == 0


@pytest.mark.slow
def test_every_batching_of_the_peers_has_the_same_gradient(monkeypatch):
    chats = [list(range(start, start + length)) for start, length in ((1, 3), (20, 7), (40, 5))]
    step = [{"input_ids": ids, "labels": [NO_TARGET] * 2 + ids[2:]} for ids in chats]
    monkeypatch.setattr(finetuning, "SEQ_LENGTH", 10)
    gradients, works = [], []
    monkeypatch.setattr(
        torch.nn.utils,
        "clip_grad_norm_",
        lambda trained, _: gradients.append([parameter.grad.clone() for parameter in trained]),
    )
    for batching in (finetuning.one_at_a_time, finetuning.packed, finetuning.padded):
        torch.manual_seed(0)
        finetuning.train_plainly(TINY.transformers_model, [step], batching, works.append)
    assert works == [15] * 3
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)
