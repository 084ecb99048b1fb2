"""Which tokenizer a run uses, and whether a checkpoint was trained with the same one.

Release 0.1.0 let transformers rebuild a model's tokenizer, which can split text differently from
the model's own tokenizer.json. Its checkpoints have no `full_tokenizer_fingerprint`. A run that it
began keeps the tokenizer that it saved, so that the same text keeps the same ids.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from megatron_lite.config import Config, ModelSource, TokenizerConfig
from megatron_lite.data.tokenizers import HUGGING_FACE_TYPES, Tokenizer, load_tokenizer
from megatron_lite.data.tokenizers.hf_files import (
    GENERIC_CLASSES,
    SETTINGS,
    fetch_tokenizer,
    is_bare_file,
)
from megatron_lite.errors import ConfigError, Error
from megatron_lite.formats import hub
from megatron_lite.formats.checked_json import decode_json
from megatron_lite.formats.manifest import Manifest, read_manifest, stored_tokenizer
from megatron_lite.formats.resume import choose_start, load_newest_valid
from megatron_lite.parallel.barrier import StoreBarrier

_Say = Callable[[str], None]


@dataclass(frozen=True)
class _Sources:
    """What rank 0 decides for the job."""

    model: ModelSource | None = None
    tokenizer: ModelSource | None = None
    saved_tokenizer: TokenizerConfig | None = None


def settle_sources(config: Config, barrier: StoreBarrier, rank: int, say: _Say) -> Config:
    """Give all ranks the same Hub commits, and a resumed run the tokenizer that it must keep.

    It runs no collective, so it can come before the ranks compare their settings.
    """
    with barrier.sync_errors():
        chosen = _choose_sources(config, say) if rank == 0 else _Sources()
        if barrier.store and rank == 0:
            barrier.store.set("sources", json.dumps(asdict(chosen)))
    if barrier.store:
        chosen = decode_json(_Sources, barrier.store.get("sources"), Path("the job's store"))
    with barrier.sync_errors():
        tokenizer = chosen.saved_tokenizer or _fetched(config.tokenizer, chosen.tokenizer)
    # Another rank may have the same folder under another path.
    model = chosen.model if chosen.model and chosen.model.commit else config.pretrained_source
    return replace(config, tokenizer=tokenizer, pretrained_source=model)


def check_tokenizer(
    folder: Path, manifest: Manifest, config: Config, tokenizer: Tokenizer, resume: bool, say: _Say
) -> None:
    """Refuse a checkpoint that was trained with another tokenizer. A new run may add tokens."""
    saved = stored_tokenizer(folder, manifest)
    if manifest.full_tokenizer_fingerprint == tokenizer.fingerprint:
        return
    if not resume:
        added = saved.add_special_tokens + config.tokenizer.add_special_tokens
        saved = replace(saved, add_special_tokens=tuple(dict.fromkeys(added)))
    theirs = load_tokenizer(saved)
    if theirs.fingerprint == tokenizer.fingerprint:
        return
    if not (resume or manifest.full_tokenizer_fingerprint) and _same_ids(theirs, tokenizer):
        say(
            f"WARNING: {folder} was trained with the same vocabulary, but split text by other rules"
        )
        return
    raise ConfigError(
        f"{folder} was trained with another tokenizer (a {saved.tokenizer_type}), under "
        "which text has other ids. Give the same --tokenizer-type, files, --vocab-size and "
        "--add-special-tokens, or take the checkpoint's with --use-checkpoint-args."
    )


def count_known_tokens(
    config: Config, tokenizer: Tokenizer, source: TokenizerConfig | ModelSource | None
) -> int:
    """How many of a run's tokens its first weights were trained with. The rest are added.

    `source` is the tokenizer that was saved with those weights, or their Hugging Face model.
    """
    own = replace(config.tokenizer, add_special_tokens=())
    candidates = [source] if isinstance(source, TokenizerConfig) else []
    if isinstance(source, ModelSource) and own.tokenizer_type in HUGGING_FACE_TYPES:
        with suppress(Error):  # the flags may name a copy of its tokenizer that has more tokens
            candidates = [replace(own, tokenizer_model=str(fetch_tokenizer(source)))]
    for candidate in (*candidates, own):
        if candidate == config.tokenizer:
            break
        with suppress(Error):  # a model's folder need not have a tokenizer
            return load_tokenizer(candidate).vocab_size
    return tokenizer.vocab_size


def _choose_sources(config: Config, say: _Say) -> _Sources:
    model = config.pretrained_source and hub.with_listing(config.pretrained_source, say)
    name, tokenizer, saved = config.tokenizer.tokenizer_model, None, None
    if name and config.tokenizer.tokenizer_type in HUGGING_FACE_TYPES and not is_bare_file(name):
        same = model and model.location == name
        tokenizer = (
            model if same else hub.with_listing(hub.find_model("--tokenizer-model", name), say)
        )
    for source in dict.fromkeys(each for each in (model, tokenizer) if each and each.commit):
        say(f"{source.location} is read at commit {source.commit}")
    given = _fetched(config.tokenizer, tokenizer)
    with suppress(Error):  # which loading the checkpoint, or the tokenizer, will report
        saved = _tokenizer_to_keep(config, given, say)
    return _Sources(model, tokenizer, saved)


def _fetched(config: TokenizerConfig, source: ModelSource | None) -> TokenizerConfig:
    if source and source.commit:
        return replace(config, tokenizer_model=str(fetch_tokenizer(source)))
    return config


def _tokenizer_to_keep(config: Config, given: TokenizerConfig, say: _Say) -> TokenizerConfig | None:
    """The saved tokenizer of a run that release 0.1.0 began, if it must replace `given`."""

    def choose(folder: Path) -> TokenizerConfig | None:
        manifest = read_manifest(folder)
        if manifest.full_tokenizer_fingerprint:
            return None
        saved = stored_tokenizer(folder, manifest)
        if given.tokenizer_model and given.tokenizer_model == saved.tokenizer_model:
            if _was_rebuilt(Path(given.tokenizer_model)):
                say(_kept_notice(folder, "may split text differently from the model's own"))
            return None
        theirs, ours = load_tokenizer(saved), load_tokenizer(given)
        if theirs.fingerprint == ours.fingerprint or not _same_ids(theirs, ours):
            return None  # `check_tokenizer` refuses the latter
        say(_kept_notice(folder, "splits text differently from the one in the flags"))
        return replace(
            saved,
            make_vocab_size_divisible_by=given.make_vocab_size_divisible_by,
            padded_vocab_size=given.padded_vocab_size,
            chat_template=given.chat_template or saved.chat_template,
        )

    start = choose_start(config.checkpoint, config.training.skip_train)
    return load_newest_valid(start.found, choose) if start and start.resume else None


def _same_ids(first: Tokenizer, second: Tokenizer) -> bool:
    return first.eod == second.eod and first.vocabulary_digest() == second.vocabulary_digest()


def _was_rebuilt(folder: Path) -> bool:
    path = folder / SETTINGS
    return (
        path.is_file() and json.loads(path.read_bytes())["tokenizer_class"] not in GENERIC_CLASSES
    )


def _kept_notice(folder: Path, how: str) -> str:
    return (
        f"NOTICE: this run was begun by an earlier release, and goes on with the tokenizer saved "
        f"in {folder}, which {how}. A new run uses the model's tokenizer.json unchanged"
    )
