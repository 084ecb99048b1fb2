"""The sample that a tokenizer is trained on: bounded, seeded and spread over the whole corpus."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data.text_sample import sample_text, split_passages


@given(st.text("ab \n"), st.integers(1, 9))
def test_passages_are_short_and_lose_nothing(text, limit):
    passages = list(split_passages(text, limit))
    assert "".join(passages) == text
    assert all(0 < len(passage) <= limit for passage in passages)


def test_words_are_not_cut():
    assert list(split_passages("one two three", 8)) == ["one two", " three"]


def numbered(count):
    return (f"{number:0100}" for number in range(count))


def test_a_small_corpus_is_kept_whole():
    sample = sample_text(numbered(10), 1000, 100, seed=0)
    assert (sorted(sample.passages), sample.corpus_characters) == (list(numbered(10)), 1000)


def test_a_large_one_is_sampled_evenly_by_its_seed_in_bounded_memory():
    tracemalloc.start()
    sample = sample_text(numbered(10_000), 40_000, 100, seed=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < sample.corpus_characters / 5
    assert len(sample.passages) == 400
    assert 170 < sum(int(passage) < 5000 for passage in sample.passages) < 230
    assert sample == sample_text(numbered(10_000), 40_000, 100, seed=0)
    assert sample != sample_text(numbered(10_000), 40_000, 100, seed=1)
