"""The files that a rank will read, and the fingerprints by which ranks compare their copies."""

import glob
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

from megatron_lite.config import Blend, CheckpointConfig, Config, TokenizerConfig
from megatron_lite.data.sft.dataset import text_digest
from megatron_lite.data.shards import find_shards
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.errors import Error
from megatron_lite.formats.manifest import MANIFEST
from megatron_lite.formats.resume import choose_start
from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.supervision.facts import Fact, Facts, shared_settings

HASHED_BYTES = 2**30  # shared among one flag's files; a file that is above its share is sampled
_BLOCKS, _MIN_BLOCK_BYTES = 256, 2**12
_MAX_IDENTIFYING_FILES = 256  # of a folder, which may have a file for each of many ranks
_MODEL_FILES = ("config.json", "*.safetensors", "*.safetensors.index.json", "*.distcp", ".metadata")
_TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*/*.jinja")
_SOURCES = ("load", "save", "pretrained_checkpoint")  # the fields that a run may start from
_NOT_PLAIN_INPUTS = {*_SOURCES, "exit_status_file", *(f.name for f in fields(TokenizerConfig))}


@dataclass(frozen=True)
class InputFiles:
    """The files behind one flag."""

    paths: Sequence[Path]
    contents: Callable[[], Facts]  # reads them

    def identity(self) -> str:
        """Equal on two ranks if they have the very same files, and not copies. Reads none."""
        return hashlib.sha256(str([_inode(path) for path in self.paths]).encode()).hexdigest()


def choose_checkpoint(config: Config, barrier: StoreBarrier) -> tuple[str, Path] | None:
    """The flag and this rank's folder that the run starts from. All ranks call this.

    That is rank 0's choice, as a node may see a shared folder change late, unless this rank finds
    a newer checkpoint, which then is a difference.
    """
    flags, own = config.checkpoint, None
    with suppress(Error):  # loading will report it
        if start := choose_start(flags, config.training.skip_train):
            location, candidates = start.found.location, start.found.candidates
            field = next(name for name in _SOURCES if getattr(flags, name) == location)
            own = [os.path.relpath(candidates[0] if candidates else location, location), field]
    first = json.loads(barrier.from_rank_0(json.dumps(own)))
    if not (choices := [choice for choice in (first, own) if choice]):
        return None
    folder, field = max(choices, key=lambda choice: choice[0])
    return _folder_of(flags, field, folder)


def inputs_of(config: Config, checkpoint: tuple[str, Path] | None) -> dict[str, InputFiles]:
    """The tokenizer, the checkpoint, and whatever any other flag with a path names."""
    inputs = {"the tokenizer": _tokenizer(config)}
    if checkpoint:
        inputs["the checkpoint"] = _folder(*checkpoint)
    for name, flag, value, is_path in shared_settings(config):
        if isinstance(value, Blend):
            inputs[flag] = _data(flag, value)
        elif is_path and isinstance(value, str) and name not in _NOT_PLAIN_INPUTS:
            is_model = Path(value).is_dir() and value != config.evaluation.prompts
            inputs[flag] = _folder(flag, Path(value)) if is_model else _data(flag, Blend((value,)))
    return inputs


def sampled_digest(path: Path, limit: int) -> str:
    """A hash of a file's size and bytes, or of `limit` of them, from its start to its end."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        block = max(_MIN_BLOCK_BYTES, limit // _BLOCKS)
        count, last = max(2, limit // block), max(0, size - block)
        spread = (last * number // (count - 1) for number in range(count))
        for start in range(0, size, block) if size <= count * block else spread:
            digest.update(os.pread(file.fileno(), block, start))
    return digest.hexdigest()


def _folder_of(flags: CheckpointConfig, field: str, folder: str) -> tuple[str, Path] | None:
    location = getattr(flags, field)
    return (f"--{field.replace('_', '-')}", Path(location, folder)) if location else None


def _data(flag: str, blend: Blend) -> InputFiles:
    files: dict[str, Path] = {}
    texts: dict[str, str] = {}
    for number, name in enumerate(blend.paths):
        if blend.weights and not blend.weights[number]:
            continue
        label = f"path {number + 1} of {flag}" if len(blend.paths) > 1 else flag
        if any(os.path.exists(name + suffix) for suffix in (".bin", ".idx")):  # noqa: PTH110
            files |= {f"the {end} of {label}": Path(name + end) for end in (".bin", ".idx")}
        else:
            texts[f"the file of {label}"] = name

    def contents() -> Facts:
        return _contents(files) | {label: _text_fact(flag, name) for label, name in texts.items()}

    shards: list[Path] = []
    for name in texts.values():
        with suppress(Error):  # `contents` will say what is wrong
            shards += map(Path, find_shards(flag, name).files)
    return InputFiles([*files.values(), *shards], contents)


def _text_fact(flag: str, name: str) -> Fact:
    """Texts are hashed whole, as tokenizing them takes far longer, and without their encoding."""
    try:
        shards = find_shards(flag, name).files
        if not all(Path(shard).is_file() for shard in shards):
            return Fact("missing", f"no file {name}")
        digest, size = text_digest(*shards), sum(Path(shard).stat().st_size for shard in shards)
    except Exception as error:  # if all ranks fail alike, the file's reader will explain it
        if not (os.path.exists(name) or glob.has_magic(name)):  # noqa: PTH110
            return Fact("missing", f"no file {name}")
        return Fact("unreadable", f"{name}, which cannot be read ({error})")
    count = f"{len(shards):,} files, " if shards != [name] else ""
    return Fact(digest, f"{name} ({count}{size:,} bytes, hash {digest[:8]})")


def _folder(flag: str, folder: Path) -> InputFiles:
    # Our manifest covers the rest of its checkpoint with checksums, which loading verifies.
    paths = _matching(folder, [MANIFEST]) or _matching(folder, _MODEL_FILES)
    files = {f"{path.name} in {flag}": path for path in paths}

    def contents() -> Facts:
        shown = str(folder) if paths else f"no model in {folder}"
        return {f"the folder of {flag}": Fact(str(bool(paths)), shown)} | _contents(files)

    return InputFiles(paths[:_MAX_IDENTIFYING_FILES], contents)


def _tokenizer(config: Config) -> InputFiles:
    given = {
        flag: Path(value)
        for name, flag, value, is_path in shared_settings(config)
        if is_path and value and hasattr(config.tokenizer, name)
    }
    paths = [p for path in given.values() for p in _matching(path, _TOKENIZER_FILES) or [path]]
    sources = " ".join(f"{flag} {path}" for flag, path in given.items())

    def contents() -> Facts:
        tokenizer = load_tokenizer(config.tokenizer)
        values: dict[str, object] = {"the tokenizer": [tokenizer.fingerprint, tokenizer.pad]}
        if config.recipe.packs_samples:
            chat = tokenizer.huggingface()
            values["the chat template"] = chat.chat_template
            values["the special tokens"] = chat.special_tokens_map
        texts = {label: json.dumps(v, sort_keys=True, default=str) for label, v in values.items()}
        hashes = {label: hashlib.sha256(t.encode()).hexdigest() for label, t in texts.items()}
        return {label: Fact(h, f"{sources} (hash {h[:8]})") for label, h in hashes.items()}

    return InputFiles(paths, contents)


def _contents(files: dict[str, Path]) -> Facts:
    facts = {}
    for label, path in files.items():
        try:
            if not path.is_file():
                facts[label] = Fact("missing", f"no file {path}")
                continue
            digest = sampled_digest(path, HASHED_BYTES // len(files))
            facts[label] = Fact(
                digest, f"{path} ({path.stat().st_size:,} bytes, hash {digest[:8]})"
            )
        except Exception as error:  # if all ranks fail alike, the file's reader will explain it
            facts[label] = Fact("unreadable", f"{path}, which cannot be read ({error})")
    return facts


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    with suppress(OSError):
        return sorted(path for pattern in patterns for path in folder.glob(pattern))
    return []


def _inode(path: Path) -> tuple[int, ...] | None:
    """Identify a file without its device number, which differs between a file server's clients."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
