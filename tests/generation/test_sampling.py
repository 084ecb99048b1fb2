"""Sampling, against transformers' filters and against the softmax."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.config import GenerationConfig
from megatron_lite.generation.sampling import NO_TOKEN, choose_tokens, sampling_keys, truncate

LOGITS = torch.tensor([2.0, -1.0, 0.5, 1.5, 0.0, -3.0])
DRAWS = 20_000


@settings(max_examples=40)
@given(st.integers(0, 1000), st.integers(0, 40), st.floats(0.01, 1))
def test_top_k_and_top_p_keep_what_transformers_keeps(seed, top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    scores = 2 * torch.randn(3, 30, generator=torch.Generator().manual_seed(seed)).double()
    expected = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    assert torch.equal(truncate(scores, top_k, top_p), TopPLogitsWarper(top_p)(None, expected))


@pytest.mark.parametrize("varies", ["the prompt", "the position"])
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"temperature": 1.0}, [0, 1, 2, 3, 4, 5]),
        ({"temperature": 2.5, "top_k": 3}, [0, 2, 3]),
        ({"temperature": 0.5, "top_p": 0.8}, [0, 3]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(varies, options, kept):
    counters = torch.arange(DRAWS), torch.full((DRAWS,), 7)
    keys, positions = counters if varies == "the prompt" else counters[::-1]
    drawn = choose_tokens(LOGITS.expand(DRAWS, -1), GenerationConfig(**options), keys, positions)
    expected = torch.zeros(len(LOGITS))
    expected[kept] = (LOGITS[kept] / options["temperature"]).softmax(dim=0)
    deviations = (expected * (1 - expected) / DRAWS).sqrt()
    assert (
        (drawn.bincount(minlength=len(LOGITS)) / DRAWS - expected).abs() <= 4 * deviations
    ).all()


@pytest.mark.parametrize("temperature", [0.0, 1e-37, 1.0])
def test_only_a_row_that_is_not_finite_gets_no_token(temperature):
    logits = torch.tensor([[0, 900, 1], [0, torch.nan, 1], [0, torch.inf, 1]])
    config, counters = GenerationConfig(temperature=temperature), torch.arange(3)
    assert choose_tokens(logits, config, counters, counters).tolist() == [1, NO_TOKEN, NO_TOKEN]


def test_a_key_depends_on_earlier_copies_of_its_prompt_and_on_no_other():
    first, other, again = sampling_keys([[1, 2], [3], [1, 2]])
    assert len({first, other, again}) == 3
    assert sampling_keys([[3], [1, 2]]) == [other, first]
