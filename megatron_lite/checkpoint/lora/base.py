"""Opens a checkpoint's whole model. Under LoRA that takes its base, which may be an adapter too."""

from collections.abc import Callable
from pathlib import Path

from megatron_lite.checkpoint.chunks import StoredChunks
from megatron_lite.checkpoint.hf.load import open_huggingface
from megatron_lite.checkpoint.hf.tensors import mtp_modules
from megatron_lite.checkpoint.lora.weights import Adapter, StoredModel
from megatron_lite.checkpoint.megatron.load import open_megatron
from megatron_lite.checkpoint.settings import stored_shapes
from megatron_lite.checkpoint.shard_files import open_chunks
from megatron_lite.config import ModelConfig, ModelSource
from megatron_lite.formats import huggingface
from megatron_lite.formats.lora_base import BaseSearch, WeightsLocation
from megatron_lite.formats.manifest import Manifest, read_manifest


def open_model(folder: Path, manifest: Manifest, search: BaseSearch | None = None) -> StoredModel:
    search = search or BaseSearch()
    stored = _open_checkpoint(folder, manifest, search)
    if stored.adapter:
        search.check_all_used(str(folder))
    return stored


def merged_for_export(
    folder: Path,
    manifest: Manifest,
    dtype: str | None,
    search: BaseSearch | None,
    say: Callable[[str], None],
) -> StoredChunks:
    stored, dtype = open_model(folder, manifest, search), dtype or manifest.settings.dtype
    if stored.adapter:
        say(stored.adapter.merge_notice)
        if dtype in ("bfloat16", "float16"):
            say(f"{dtype} rounds away the smallest of their changes, which --dtype float32 keeps")
    elif search and search.given:
        say(f"--lora-base has no effect: {folder} holds no adapter")
    return stored.chunks


def _open_checkpoint(folder: Path, manifest: Manifest, search: BaseSearch) -> StoredModel:
    place, settings = WeightsLocation("megatron_lite", ModelSource(str(folder))), manifest.settings
    chunks = open_chunks(folder, manifest, stored_shapes(manifest))
    if not (settings.lora and manifest.base):
        return StoredModel(place, chunks)
    base = _open_base(search.find(folder, manifest.base), settings.model, search)
    adapter = Adapter(settings.model, settings.lora, chunks, base)
    return StoredModel(place, adapter.merged(), adapter)


def _open_base(place: WeightsLocation, model: ModelConfig, search: BaseSearch) -> StoredModel:
    if place.kind == "megatron_lite":
        return _open_checkpoint(place.folder, read_manifest(place.folder), search)
    if place.kind == "megatron":
        return StoredModel(place, open_megatron(place.folder, model)[0])
    source = place.source
    described = huggingface.describe(huggingface.read_hf_config(source), source.location)
    # Its notices were printed when the run began.
    chunks = open_huggingface(source, described, mtp_modules(model), lambda note: None)
    return StoredModel(place, chunks)
