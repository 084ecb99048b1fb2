"""Finds a model's files, in a folder or at one commit on the Hugging Face Hub.

A file counts as absent only when the Hub says so. Any other failure is retried and then raised, so
a rate limit cannot turn into a model without its generation config or its chat template.
"""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

from megatron_lite.config import ModelSource
from megatron_lite.errors import ConfigError, Error
from megatron_lite.formats.manifest import inside
from megatron_lite.formats.storage import is_file, is_folder

LISTING_RETRY_SECONDS = (1, 2, 4)  # huggingface_hub retries downloads itself, but not listings

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FIRST_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


def find_model(flag: str, location: str, revision: str | None = None) -> ModelSource:
    """Resolve a folder, or a Hub name to a commit: `revision`, else the newest known."""
    if is_folder(Path(location)):
        return ModelSource(location)
    is_prefix = flag == "--tokenizer-model" and is_file(Path(f"{location}.model"))
    hint = f" Did you mean {location}.model?" if is_prefix else ""
    if not _REPOSITORY.fullmatch(location):
        raise ConfigError(f"{flag} {location} is not a folder or a Hub name; give a folder.{hint}")
    from huggingface_hub import hf_hub_download

    refusals = []
    for name in _FIRST_FILES:
        try:
            path = Path(hf_hub_download(location, name, revision=revision))
            return ModelSource(location, commit=path.parent.name)
        except Exception as error:  # Hub, HTTP and file system errors have no common base class
            if _status(error) not in (None, *_REFUSALS):
                raise _hub_failed(location, name, error) from error
            refusals.append(_describe(error))
            if _status(error) is None and not _is_offline():
                break
    raise ConfigError(
        f"{flag} {location}: there is no such folder, and the Hugging Face Hub did not supply "
        f"{_FIRST_FILES[0]}: {refusals[0]}{hint and '.'}{hint}"
    )


def with_listing(source: ModelSource, say: Callable[[str], None]) -> ModelSource:
    """Ask the Hub which files the commit has. Where it cannot be reached, the cache answers."""
    if source.commit is None:
        return source
    # A commit never changes. With its listing kept, a later job needs no Hub at all.
    kept = folder_of(source).parents[1] / ".megatron_lite" / f"{source.commit}.json"
    with suppress(OSError, ValueError):
        return replace(source, files=tuple(json.loads(kept.read_bytes())))
    from huggingface_hub import HfApi

    for pause in (*LISTING_RETRY_SECONDS, None):
        try:
            listing = HfApi().model_info(source.location, revision=source.commit).siblings
        except Exception as error:
            status, cause = _status(error), _describe(error)
            if pause is None or status in _REFUSALS or _is_offline():
                break
            time.sleep(pause)
        else:
            if not (files := tuple(file.rfilename for file in listing or ())):
                return source
            with suppress(OSError):  # the cache may be read-only
                kept.parent.mkdir(exist_ok=True)
                kept.write_text(json.dumps(files))
            return replace(source, files=files)
    if status is not None:
        say(f"WARNING: the Hub did not list {source.location} ({cause}); asking for files by name")
        return source
    cached = _files_under(folder_of(source))
    say(
        f"WARNING: the Hub cannot be reached, so {source.location} is taken to have only the files "
        f"in its cache: {', '.join(cached)}"
    )
    return replace(source, files=cached)


def fetch_file(source: ModelSource, name: str) -> Path | None:
    """The local path of one of a model's files, or None if the model has no such file."""
    path = inside(folder_of(source), name)
    if (found := is_file(path)) or source.commit is None:
        return path if found else None
    # The Hub's cache has a marker for each absent file, with which a later job need not ask.
    marker = folder_of(source).parents[1] / ".no_exist" / source.commit / name
    if marker.exists() or (source.files is not None and name not in source.files):
        return None
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source.location, name, revision=source.commit))
    except Exception as error:
        if _status(error) == HTTPStatus.NOT_FOUND and source.files is None:
            return None
        raise _hub_failed(source.location, name, error) from error


def folder_of(source: ModelSource) -> Path:
    """The folder that holds the model's files, or those of them that have been fetched."""
    if source.commit is None:
        return Path(source.location)
    from huggingface_hub import constants

    repository = "--".join(["models", *source.location.split("/")])
    return Path(constants.HF_HUB_CACHE, repository, "snapshots", source.commit)


def _files_under(folder: Path) -> tuple[str, ...]:
    return tuple(sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()))


def _is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, or None if no server answered."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return int(response.status_code)
        error = error.__cause__
    return None


def _describe(error: BaseException) -> str:
    if status := _status(error):
        with suppress(ValueError):
            return f"HTTP {status}, {HTTPStatus(status).phrase}"
    return " ".join(str(error.__cause__ or error).split())


def _hub_failed(location: str, name: str, error: Exception) -> Error:
    return Error(
        f"the Hugging Face Hub did not supply {name} of {location} ({_describe(error)}). Try again "
        f"later, or download the model once with `hf download {location} --local-dir DIR` and give "
        "that folder."
    )
