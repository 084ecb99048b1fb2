"""Samples as text."""

import numpy as np

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.batch import NO_TARGET
from megatron_lite.data.batch_text import mark_targets
from megatron_lite.data.tokenizers import load_tokenizer


def test_only_targets_are_marked():
    tokenizer = load_tokenizer(TokenizerConfig("NullTokenizer", vocab_size=9))
    labels = np.array([NO_TARGET, 3, NO_TARGET, NO_TARGET])
    assert mark_targets(np.array([1, 2, 3, 4]), labels, tokenizer) == "1 2[[3]]4"
