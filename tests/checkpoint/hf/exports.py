"""Checkpoints and tokenizers to export."""

from dataclasses import replace
from pydoc_data.topics import topics

import sentencepiece
import torch
from tokenizers import ByteLevelBPETokenizer

from megatron_lite.checkpoint.manager import Checkpoints
from megatron_lite.config import CheckpointConfig, TokenizerConfig
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.state import Progress
from tests.oracle import build
from tests.support import tiny_config

TEXTS = topics["assignment"].split("\n\n")


def save_random(model, folder, tokenizer=None):
    config = tiny_config(replace(model, max_position_embeddings=128), vocabulary=101)
    config, parallel = replace(config, checkpoint=CheckpointConfig(str(folder))), ParallelContext()
    if tokenizer:
        config = replace(config, tokenizer=tokenizer).with_vocabulary(400)
    store, generator = build(config, parallel)[1], torch.Generator().manual_seed(0)
    for shard in store.sharded_weights():
        shard.tensor.add_(0.2 * torch.randn(shard.tensor.shape, generator=generator))
    tokenizer = load_tokenizer(config.tokenizer)
    Checkpoints(config, parallel, tokenizer, store, None, print).save(Progress(1), None, None)
    return config.model


def megatron_tokenizers(folder):
    text = [*TEXTS, "It's 2048. " * 50]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text),
        model_prefix=folder / "pieces",
        model_type="bpe",
        vocab_size=400,
        minloglevel=2,
    )
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(text, 400, special_tokens=["<|endoftext|>"], show_progress=False)
    return [
        TokenizerConfig("GPT2BPETokenizer", *bpe.save_model(str(folder))),
        TokenizerConfig("GPTSentencePieceTokenizer", tokenizer_model=str(folder / "pieces.model")),
    ]
