"""Greedy tokens against transformers', for every family in each kind of layout."""

from functools import cache

import pytest
import torch

from tests.checkpoint.models import (
    FAMILIES,
    NULL,
    SPARSE_FAMILIES,
    save_random_model,
    their_model,
    tp_flags,
)
from tests.generation.support import PROMPT_IDS, PROMPTS, generate, generate_all, greedy, tokens_of

NEW_TOKENS = 12
LAYOUTS = {
    "alone": "",
    "tp": None,
    "pp": "--pipeline-model-parallel-size 2",
    "ep": "--expert-model-parallel-size 2",
}
CASES = [
    (family, layout)
    for family in FAMILIES
    for layout in LAYOUTS
    if layout != "ep" or family in SPARSE_FAMILIES
]
QUICK = [("gpt2", "pp"), ("gemma2", "alone"), ("deepseek_v3", "tp"), ("gpt_oss", "ep")]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def folder(family):
        save_random_model(family, path := tmp_path_factory.mktemp(family))
        return path

    return folder


@pytest.fixture(scope="module")
def theirs(model_of):
    return cache(lambda family: greedy(their_model(model_of(family)), PROMPT_IDS, NEW_TOKENS))


@pytest.fixture(scope="module")
def ours(model_of):
    """The quick cases on two ranks share one launch, and the slow ones another."""

    def command(family, layout):
        flags = tp_flags(family) if layout == "tp" else LAYOUTS[layout]
        return "--load", model_of(family), NULL, PROMPTS, f"--max-new-tokens {NEW_TOKENS}", flags

    @cache
    def on_two_ranks(is_quick):
        cases = [case for case in CASES if case[1] != "alone" and (case in QUICK) == is_quick]
        return dict(zip(cases, generate_all([command(*case) for case in cases], 2), strict=True))

    def records(*case):
        if case[1] == "alone":
            return generate(*command(*case))
        return on_two_ranks(case in QUICK)[case]

    return records


@pytest.mark.parametrize(
    ("family", "layout"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES],
)
def test_a_batch_of_unlike_lengths_gets_the_tokens_of_each_prompt_alone(
    ours, theirs, family, layout
):
    assert tokens_of(ours(family, layout)) == theirs(family)


@pytest.mark.parametrize(
    ("family", "precision"), [("qwen3", "--bf16"), ("gpt_oss", "--bf16"), ("moonlight", "--fp16")]
)
def test_in_16_bits_each_token_is_among_the_best_of_fp32(model_of, family, precision):
    records = generate("--load", model_of(family), NULL, PROMPTS, "--max-new-tokens 6", precision)
    model, shortfalls = their_model(model_of(family)), []
    for prompt, new in zip(PROMPT_IDS, tokens_of(records), strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
        shortfalls += ((logits.amax(dim=1) - logits[range(len(new)), new]) / logits.std()).tolist()
    assert sum(shortfalls) / len(shortfalls) < 0.05  # a token chosen blindly falls short by 2.5
