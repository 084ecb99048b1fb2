"""The flags that a run needs for its tokenizer."""

import json

import pytest

from tests.arguments.support import parsed, refusal

RUN = "--seq-length 8 --micro-batch-size 1 --lr 1 --train-iters 1 --mock-data"


@pytest.fixture
def model(tmp_path):
    """A model's folder with no tokenizer."""
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 8, "vocab_size": 9}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    return "--pretrained-checkpoint", tmp_path


def test_a_model_without_a_tokenizer_asks_for_one_and_takes_it(model):
    message = refusal(RUN, *model)
    assert f"required: --tokenizer-model ({model[1]} holds no tokenizer;" in message
    assert "--vocab-file" not in message
    assert parsed(RUN, *model, "--tokenizer-model a/b").config.tokenizer.tokenizer_model == "a/b"


def test_a_tokenizer_that_is_half_given_asks_for_the_rest(model):
    assert "required: --merge-file (for" in refusal(RUN, *model, "--vocab-file vocab.json")
