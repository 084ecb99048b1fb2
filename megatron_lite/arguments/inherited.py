"""The architecture and tokenizer that a run takes from its checkpoint, read without torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_lite.arguments.environment import read_launch
from megatron_lite.config import (
    CheckpointConfig,
    LoraConfig,
    ModelConfig,
    ModelSource,
    TokenizerConfig,
)
from megatron_lite.errors import ConfigError
from megatron_lite.formats import hub, huggingface, peft
from megatron_lite.formats.checked_json import decode_json, read_bytes
from megatron_lite.formats.folders import VOCABULARY
from megatron_lite.formats.manifest import read_manifest, stored_tokenizer
from megatron_lite.formats.resume import choose_start, load_newest_valid
from megatron_lite.formats.storage import is_file


@dataclass(frozen=True)
class InheritedSettings:
    model: ModelConfig
    tokenizer: TokenizerConfig | None
    seq_length: int | None
    source: str
    huggingface: ModelSource | None = None
    is_resumed: bool = False  # False if the run takes only the weights
    is_auto_resumed: bool = False  # from --save, which no flag asked to load
    lora: LoraConfig | None = None  # of the adapters that it holds
    is_peft: bool = False
    spec: str | None = None  # the name of what built its `model.blocks`


@dataclass(frozen=True)
class _Vocabulary:
    vocab_size: int


def inherited_settings(
    checkpoint: CheckpointConfig, use_checkpoint_args: bool, skip_train: bool = False
) -> InheritedSettings | None:
    """The settings of the checkpoint that the run will load, or None if the flags supply them."""
    if not (checkpoint.pretrained_checkpoint or use_checkpoint_args):
        return None
    if (start := choose_start(checkpoint, skip_train, read_launch().rank)) is None:
        return None
    found = start.found
    if found.kind == "megatron_lite":
        settings = load_newest_valid(found, _from_checkpoint)
        return replace(settings, is_resumed=start.resume, is_auto_resumed=start.auto_resume)
    if found.kind == "peft":
        return _from_peft(found.location, checkpoint.lora_base)
    if found.kind == "huggingface":
        return _from_huggingface(found.location)
    if use_checkpoint_args:
        raise ConfigError(
            f"--use-checkpoint-args cannot read the arguments in Megatron's {found.location}; "
            "leave it out and give the architecture as flags."
        )
    return None


def exported_vocab_size(checkpoint: CheckpointConfig, skip_train: bool) -> int:
    """The vocabulary size of a pretrained Megatron export, or 0. It may exceed the tokenizer's."""
    rank = read_launch().rank
    start = choose_start(checkpoint, skip_train, rank) if checkpoint.pretrained_checkpoint else None
    for folder in start.found.candidates[:1] if start else ():
        if is_file(path := folder / VOCABULARY):
            return decode_json(_Vocabulary, read_bytes(path), path).vocab_size
    return 0


def _from_checkpoint(folder: Path) -> InheritedSettings:
    manifest = read_manifest(folder)
    return InheritedSettings(
        replace(manifest.settings.model, padded_vocab_size=0),
        stored_tokenizer(folder, manifest),
        manifest.settings.seq_length,
        str(folder),
        lora=manifest.settings.lora,
        spec=manifest.settings.extensions.get("spec"),
    )


def _from_peft(location: str, bases: Sequence[str]) -> InheritedSettings:
    if bases[1:]:
        raise ConfigError(f"PEFT's adapter {location} has one base; name {' or '.join(bases)}.")
    adapter = peft.read_adapter(Path(location), next(iter(bases), None))
    with_one = filter(huggingface.has_tokenizer, (location, adapter.base.location))
    tokenizers = (TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=at) for at in with_one)
    tokenizer, lora = next(tokenizers, None), adapter.lora
    return InheritedSettings(
        adapter.model, tokenizer, None, location, adapter.base, lora=lora, is_peft=True
    )


def _from_huggingface(location: str) -> InheritedSettings:
    source = hub.find_model("--pretrained-checkpoint", location)
    settings = huggingface.read_hf_config(source)
    tokenizer = TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=location)
    return InheritedSettings(
        huggingface.model_config_from_hf(settings, location),
        tokenizer if huggingface.has_tokenizer(location) else None,
        None,
        location,
        source,
    )
