"""Opens the weights of a Megatron checkpoint as chunks of our logical tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from pathlib import Path

from torch import Tensor

from megatron_lite.arguments.moe import MAX_EXPERTS_IN_ALL_LAYERS
from megatron_lite.checkpoint.chunks import Slices, StoredChunk, StoredChunks, shape_difference
from megatron_lite.checkpoint.megatron.tensors import STACKED_AXIS, WORD_EMBEDDING, megatron_tensors
from megatron_lite.checkpoint.megatron.torch_dist import INDEX, SavedChunk, load_chunk, read_index
from megatron_lite.config import ModelConfig
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.formats.hf_keys import MAX_LAYERS
from megatron_lite.spec.tensors import Shape

_MTP_DEPTH = re.compile(r"mtp\.layers\.([0-9]{1,9})\.")


def open_megatron(
    folder: Path, model: ModelConfig, say: Callable[[str], None] = lambda _: None
) -> tuple[StoredChunks, int]:
    """Return the logical tensors' chunks, and the number of rows in the stored embeddings."""
    shapes, stored = _unstacked(folder)
    depths = {key: int(match[1]) + 1 for key in shapes if (match := _MTP_DEPTH.match(key))}
    saved_depths, wanted = max(depths.values(), default=0), model.mtp_num_layers
    if saved_depths > wanted:
        say(
            f"multi-token prediction is left out from depth {wanted + 1}; --mtp-num-layers "
            f"{saved_depths} loads all of {folder}'s"
        )
        shapes = {key: shape for key, shape in shapes.items() if depths.get(key, 0) <= wanted}
    model = replace(model, mtp_num_layers=min(saved_depths, wanted))  # the others start anew
    rows = shapes.get(WORD_EMBEDDING, (model.vocab_size,))[0]
    fused = {}
    for tensor in megatron_tensors(replace(model, vocab_size=rows)):
        key, *copies = [key for key in tensor.keys if key in shapes] or tensor.keys[:1]
        fused[key] = tensor.fused
        for copy in copies:
            del shapes[copy]
    if difference := shape_difference(shapes, {key: each.shape for key, each in fused.items()}):
        raise ConfigError(
            f"{folder} is not the model that the flags describe: {difference}. Give the "
            "architecture flags that it was trained with."
        )
    by_tensor = (tensor.split(stored[key]) for key, tensor in fused.items())
    return {name: chunks for parts in by_tensor for name, chunks in parts.items()}, rows


def _unstacked(folder: Path) -> tuple[dict[str, Shape], StoredChunks]:
    """Split tensors that Megatron stacks over layers or experts into one key for each."""
    load = lru_cache(maxsize=1)(load_chunk)

    def read(chunk: SavedChunk, index: Shape, slices: Slices) -> Tensor:
        return load(chunk)[index][slices]

    shapes, by_key = {}, defaultdict(list)
    for key, (shape, chunks) in read_index(folder).items():
        *stems, rest = STACKED_AXIS.split(key)
        axes, limit = len(stems), MAX_EXPERTS_IN_ALL_LAYERS if ".experts." in key else MAX_LAYERS
        if not 0 < math.prod(shape[:axes]) <= limit:
            raise CheckpointError(
                f"{folder / INDEX}: {key} must stack from 1 to {limit} layers or experts"
            )
        for chunk in chunks:
            for index in product(*map(range, chunk.size[:axes])):
                numbered = zip(stems, chunk.offset, index, strict=False)
                name = "".join(f"{stem}{first + n}." for stem, first, n in numbered) + rest
                reader = partial(read, chunk, index)
                shapes[name] = shape[axes:]
                by_key[name].append(StoredChunk(chunk.offset[axes:], chunk.size[axes:], reader))
    return shapes, by_key
