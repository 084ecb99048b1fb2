"""The SentencePiece models that `train-tokenizer` makes: training one, and its transformers form.

They are BPE with byte fallback, and change no text: no Unicode normalisation, no merging of spaces
and no space in front. So decoding gives back the text that was encoded.
"""

import io
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_lite.errors import ConfigError

NORMALIZER_NAME = "megatron_lite"  # stored in the model, which is recognised by it
CHAT_TOKENS = ("<|im_start|>", "<|im_end|>")
MAX_SENTENCE_CHARACTERS = 1000

# SentencePiece writes a space as U+2581, and would decode that character as a space too. The
# model's rules swap it for a noncharacter, which Unicode reserves for such internal use.
SPACE_MARK, STAND_IN = "\u2581", "\ufdd0"

CHATML_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '\\n' if message.content or not loop.first }}"
    "<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}"
    "<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def train_model(sentences: Iterable[str], vocab_size: int, with_chat_tokens: bool) -> bytes:
    """The contents of a .model file. The same sentences always give the same bytes."""
    from sentencepiece import SentencePieceTrainer
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    written = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        swap, swap_back = Path(folder, "swap.tsv"), Path(folder, "swap_back.tsv")
        swap.write_text(f"{ord(SPACE_MARK):X}\t{ord(STAND_IN):X}\n")
        swap_back.write_text(f"{ord(STAND_IN):X}\t{ord(SPACE_MARK):X}\n")
        try:
            SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=written,
                model_type="bpe",
                vocab_size=vocab_size,
                user_defined_symbols=list(CHAT_TOKENS if with_chat_tokens else ()),
                byte_fallback=True,
                split_digits=True,
                allow_whitespace_only_pieces=True,
                add_dummy_prefix=False,
                remove_extra_whitespaces=False,
                normalization_rule_tsv=str(swap),
                denormalization_rule_tsv=str(swap_back),
                max_sentence_length=4 * MAX_SENTENCE_CHARACTERS,  # in bytes
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            raise _explain(str(error), vocab_size) from None
    model = ModelProto.FromString(written.getvalue())
    model.normalizer_spec.name = NORMALIZER_NAME
    for spec in (model.normalizer_spec, model.denormalizer_spec):
        spec.ClearField("normalization_rule_tsv")  # a temporary path
    return bytes(model.SerializeToString())


def _explain(failure: str, vocab_size: int) -> ConfigError:
    if most := re.search(r"too high.*<= (\d+)", failure):
        return ConfigError(
            f"--vocab-size {vocab_size} is more than this text can fill; give at most {most[1]}, "
            "or more text."
        )
    if least := re.search(r"smaller than required_chars.* vs (\d+)", failure):
        return ConfigError(
            f"--vocab-size {vocab_size} has no room for the 256 bytes, the special tokens and the "
            f"text's common characters; give at least {least[1]}."
        )
    return ConfigError(f"SentencePiece cannot train on --input: {failure}")


def to_transformers(model: Any) -> Any:
    """A tokenizer with the same ids as a `ModelProto` of ours, and ChatML if it has the tokens.

    transformers' own conversion differs between its versions, and does not undo the swap.
    """
    from tokenizers import Tokenizer, decoders, models, normalizers
    from transformers import PreTrainedTokenizerFast

    ids = {piece.piece: number for number, piece in enumerate(model.pieces)}
    normal = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(normal, key=lambda piece: -normal[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in normal and piece[cut:] in normal
    ]
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Replace(SPACE_MARK, STAND_IN), normalizers.Replace(" ", SPACE_MARK)]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Replace(SPACE_MARK, " "),
            decoders.Replace(STAND_IN, SPACE_MARK),
        ]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )
    if ids.keys() >= set(CHAT_TOKENS):
        tokenizer.add_tokens(list(CHAT_TOKENS), special_tokens=True)
        tokenizer.chat_template = CHATML_TEMPLATE
    return tokenizer
