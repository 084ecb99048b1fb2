"""A run trains with its model's own tokenizer.json, unless release 0.1.0 began it.

That release made `version_1_rebuilt_tokenizer`, with `digits.PLAN --pretrained-checkpoint base`.
Never make it anew.
"""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from megatron_lite import cli
from tests.checkpoint.hf import digits
from tests.checkpoint.support import copied, refusal
from tests.support import launch

RELEASED = Path(__file__).parent / "version_1_rebuilt_tokenizer"
RELEASED_LOSSES = [3.5538784, 3.1759118, 2.8189634, 2.774854, 2.6439104]


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits.write_chats()


def fine_tune(*flags, **options):
    return launch(digits.PLAN, *flags, command="sft", **options)


@pytest.mark.parametrize(
    "flags", ["", pytest.param("--tokenizer-model base", marks=pytest.mark.slow)]
)
def test_a_released_run_keeps_its_tokenizer_and_says_so(flags, tmp_path):
    digits.write_tokenizer("base")
    command = ("--pretrained-checkpoint base", flags, "--save", copied(RELEASED, tmp_path))
    first = fine_tune(*command, "--save-interval 5 --exit-interval 5")
    assert "goes on with the tokenizer saved in" in first.output
    assert fine_tune(*command).losses == pytest.approx(RELEASED_LOSSES, rel=1e-5)


@pytest.mark.slow
def test_a_new_run_from_released_weights_takes_the_tokenizer_that_it_is_given():
    own = digits.write_tokenizer("base")
    flags = "--tokenizer-model base --train-iters 1 --save-interval 1 --save run"
    assert "by other rules" in fine_tune("--pretrained-checkpoint", RELEASED, flags).output
    saved = Tokenizer.from_file("run/iter_0000001/tokenizer/tokenizer.json")
    assert saved.encode(digits.TEXT).ids == own.encode(digits.TEXT).ids


def test_a_released_checkpoint_is_exported_with_the_tokenizer_that_it_trained_with():
    assert cli.main(["convert", "--load", str(RELEASED), "--save", "out"]) == 0
    saved = RELEASED / "iter_0000003" / "tokenizer" / "tokenizer.json"
    assert Path("out/tokenizer.json").read_bytes() == saved.read_bytes()
    assert "extra_special_tokens" not in json.loads(Path("out/tokenizer_config.json").read_text())


@pytest.mark.slow
def test_a_new_run_refuses_a_tokenizer_that_differs_only_in_its_pre_tokenizer():
    digits.write_model("base")
    flags = "--pretrained-checkpoint base --tokenizer-model base --save-interval 1 --save run"
    assert "NOTICE" not in fine_tune(flags, "--exit-interval 1").output
    digits.write_tokenizer("base", digits=False)
    assert "another tokenizer" in refusal(fine_tune(flags, check=False))
