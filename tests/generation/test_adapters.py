"""Greedy tokens from LoRA adapters, ours and PEFT's, against PEFT's own."""

import pytest

from megatron_lite.commands import convert
from tests.checkpoint.lora.adapters import peft_model, save_adapter
from tests.checkpoint.models import NULL, PLAN, save_random_model, their_model
from tests.generation.support import PROMPT_IDS, PROMPTS, generate_all, greedy, tokens_of
from tests.support import launch, words

pytestmark = pytest.mark.slow

LAYOUTS = ["--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"]


def assert_generates_as_peft(source, adapter, base):
    expected = greedy(peft_model(adapter).get_base_model(), PROMPT_IDS, 8)
    assert expected != greedy(their_model(base), PROMPT_IDS, 8)
    command = "--load", source, NULL, PROMPTS, "--max-new-tokens 8"
    found = generate_all([command]) + generate_all([(*command, layout) for layout in LAYOUTS], 2)
    assert list(map(tokens_of, found)) == [expected] * 3


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    save_random_model("qwen3", folder := tmp_path_factory.mktemp("base"))
    return folder


def test_pefts_adapter(base, tmp_path):
    adapter = save_adapter(base, tmp_path, target_modules=["q_proj", "v_proj", "up_proj"])
    assert_generates_as_peft(adapter, adapter, base)


def test_our_adapter_that_was_trained_under_tp(base, tmp_path):
    run, adapter = tmp_path / "run", tmp_path / "peft"
    launch(
        *(PLAN, NULL, "--seq-length 16 --train-iters 3 --lr 0.05 --lr-decay-style constant"),
        *("--lora-rank 4 --sequence-parallel", LAYOUTS[0], "--pretrained-checkpoint", base),
        *("--save-interval 3 --save", run),
        ranks=2,
    )
    assert convert.main(words("--load", run, "--save", adapter, "--to peft")) == 0
    assert_generates_as_peft(run, adapter, base)
