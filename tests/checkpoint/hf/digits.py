"""A tiny model like SmolLM2: its tokenizer.json splits digits, and GPT2Tokenizer does not."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.data.sft.chats import CHATML, assistant, user, write_rows

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEXT = "in 1212  12<|im_end|>"
PLAN = """
    --data-path sums.jsonl --seq-length 64 --global-batch-size 2 --train-iters 8 --lr 0.05
    --log-interval 1 --metrics-file metrics.jsonl --data-cache-path cache
"""


def write_tokenizer(folder, digits=True):
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "12", "in"]
    backend = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, [("1", "2"), ("i", "n")]))
    splitters = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(splitters) if digits else splitters[1]
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    Path(folder).mkdir(exist_ok=True)
    backend.save(f"{folder}/tokenizer.json", pretty=False)
    settings = {
        "tokenizer_class": "GPT2Tokenizer",  # which supplies the BOS and the unknown token
        "eos_token": "<|im_end|>",
        "additional_special_tokens": SPECIAL[1:],
        "chat_template": CHATML,
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return backend


def write_model(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=write_tokenizer(folder).get_vocab_size(),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.3,
    )
    LlamaForCausalLM(config).save_pretrained(folder)


def write_chats():
    rows = [{"messages": [user(f"12+{n}"), assistant(f"{12 + n} in 12")]} for n in range(5)]
    write_rows(Path("sums.jsonl"), rows)
