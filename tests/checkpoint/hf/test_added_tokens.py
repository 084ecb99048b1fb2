"""Added tokens start at the mean embedding, also where the model has spare rows for them."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.checkpoint.support import edited, hf_config_of, iteration, tensors_in
from tests.data.sft.chats import CASES

ADDED = "--add-special-tokens <|hd|> <|fin|> <|im_end|>"  # the last is no new token
MATRICES = {"embedding.word.weight": "model.embed_tokens.weight", "output.weight": "lm_head.weight"}


def padded(model, parent, spare):
    """A copy of the model with rows of zeros past its tokenizer, and the weights it began with."""
    folder = edited(model, parent, vocab_size=hf_config_of(model)["vocab_size"] + spare)
    weights = load_file(model / "model.safetensors")
    wider = {
        key: torch.nn.functional.pad(weights[key], (0, 0, 0, spare)) for key in MATRICES.values()
    }
    save_file(weights | wider, folder / "model.safetensors")
    return folder, weights


def first_weights(jobs, name, *flags):
    data = ("--data-path", CASES / "plain.jsonl", "--chat-template", CASES / "12-new-tokens.jinja")
    jobs.run("--lr 0 --train-iters 1 --save-interval 1 --save", jobs.folder / name, *data, *flags)
    return tensors_in(iteration(jobs.folder / name, 1))


def check(found, weights, rows):
    for ours, theirs in MATRICES.items():
        old, mean = weights[theirs], weights[theirs].mean(0).expand(2, -1)
        expected = torch.cat([old, mean, torch.zeros(rows - 2, old.shape[1])])
        torch.testing.assert_close(found[ours], expected)


@pytest.mark.parametrize("spare", [1, 8])
def test_tokens_that_the_flag_adds(jobs, chat_model, tmp_path, spare, capsys):
    jobs.model, weights = padded(chat_model, tmp_path, spare)
    check(first_weights(jobs, "out", ADDED), weights, max(spare, 2))
    assert f"{min(spare, 2)} added tokens take spare embedding rows" in capsys.readouterr().out


def test_tokens_that_a_copy_of_the_tokenizer_adds(jobs, chat_model, tmp_path):
    jobs.model, weights = padded(chat_model, tmp_path, 8)
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    tokenizer.add_tokens(["<|hd|>", "<|fin|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "more")
    check(first_weights(jobs, "out", "--tokenizer-model", tmp_path / "more"), weights, 8)


def test_a_checkpoint_of_ours_gains_tokens_once(jobs, chat_model, tmp_path, capsys):
    jobs.model, weights = padded(chat_model, tmp_path, 8)
    first_weights(jobs, "plain")
    jobs.model = tmp_path / "plain"
    check(first_weights(jobs, "added", ADDED), weights, 8)
    capsys.readouterr()
    jobs.model = tmp_path / "added"
    first_weights(jobs, "again", ADDED)
    assert "spare" not in capsys.readouterr().out.replace(str(tmp_path), "")
