"""Packed fine-tuning on generated conversations, with a generated tokenizer: no downloads."""

from __future__ import annotations

import json
import random
from pathlib import Path

import megatron_lite
from benchmarks.contenders import Shape
from benchmarks.harness import Turn

CHATS_PER_STEP = 64
STEPS = 16  # in an epoch: more than are measured, so that every step has new lengths
SPECIAL_TOKENS = ("<unk>", "<|end|>", "<|user|>", "<|assistant|>")
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def finetune(shape: Shape, flags: str, turn: Turn) -> None:
    """Write the data to the working directory and train. A step's work is its real tokens."""
    write_tokenizer(Path("tokenizer"), shape.vocabulary)
    write_chats(Path("chats.jsonl"), shape)
    metrics = Path("metrics.jsonl")

    class TakeTurns(megatron_lite.TrainingHooks):
        def on_train_step_end(self, step: int, loss: float | None, step_time: float = 0.0) -> None:
            records = map(json.loads, reversed(metrics.read_text().splitlines()))
            turn(next(record["tokens"] for record in records if record["event"] == "train"))

    job = f"""{shape.model_flags} {flags}
        --tokenizer-type HuggingFaceTokenizer --tokenizer-model tokenizer --data-path chats.jsonl
        --micro-batch-size {shape.batch} --global-batch-size {CHATS_PER_STEP} --train-iters {STEPS}
        --lr 1e-5 --split 1,0,0 --eval-iters 0 --log-interval 1 --metrics-file {metrics}
        --data-cache-path cache"""
    megatron_lite.finetune(job, hooks=[TakeTurns()])


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    """Each word, `w4` and up, is one token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = [*SPECIAL_TOKENS, *_words(vocabulary)]
    backend = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def write_chats(path: Path, shape: Shape) -> None:
    """Lengths are log-normal, as real chats' roughly are, around a tenth of the sequence length."""
    rng, words = random.Random(0), _words(shape.vocabulary)
    with path.open("w") as file:
        for _ in range(CHATS_PER_STEP * STEPS):
            length = round(shape.seq_length / 10 * rng.lognormvariate(0, 0.8))
            text = rng.choices(words, k=min(max(length, 3), shape.seq_length - 4))
            turns = {"user": text[: len(text) // 3], "assistant": text[len(text) // 3 :]}
            messages = [{"role": role, "content": " ".join(said)} for role, said in turns.items()]
            print(json.dumps({"messages": messages}), file=file)


def _words(vocabulary: int) -> list[str]:
    return [f"w{n}" for n in range(len(SPECIAL_TOKENS), vocabulary)]
