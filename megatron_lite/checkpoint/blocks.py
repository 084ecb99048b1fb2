"""Users' blocks and other models' weights: a new run may add blocks, and no export has them."""

from collections.abc import Callable, Sequence
from pathlib import Path

from megatron_lite.checkpoint.chunks import StoredChunks, covers_once
from megatron_lite.config import Config
from megatron_lite.errors import ConfigError
from megatron_lite.formats.manifest import Manifest
from megatron_lite.model.init import initialize_model
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.spec.model import spec_of


def initialize_new_blocks(
    shards: Sequence[ShardedTensor],
    chunks: StoredChunks,
    config: Config,
    say: Callable[[str], None],
) -> list[ShardedTensor]:
    """Initialise the blocks' tensors that are not stored in that shape. Returns the rest."""
    spec = spec_of(config)
    own = {p.name: p for layer in spec.layers for block in layer.blocks for p in block.tensors}
    places = tuple(f"{block.place}." for block in config.model.blocks)
    boxes = {name: {(c.offset, c.size) for c in chunks.get(name, ())} for name in own}
    new = {name for name, tensor in own.items() if not covers_once(tensor.shape, boxes[name])}
    dropped = [n for n in chunks if n.startswith(places) and (n in new or n not in own)]
    if config.lora and (new or dropped):
        raise ConfigError(
            "--lora-rank freezes a trained model, and this one has no weights for the blocks of "
            f"{config.extensions.spec}; train them first, with --freeze for the rest of the model."
        )
    if new or dropped:
        say(
            f"{len(new)} tensors of your blocks start from new weights, and {len(own) - len(new)} "
            f"from the stored ones of the same name and shape; {len(dropped)} stored tensors of "
            "the blocks that they replace are left out"
        )
    initialize_model([s for s in shards if s.name in new], config, config.training.seed)
    return [shard for shard in shards if shard.name not in new]


def check_exportable(manifest: Manifest, folder: Path) -> None:
    if blocks := manifest.settings.model.blocks:
        raise ConfigError(
            f"{folder} holds {blocks[0]}, which no other format has. Run it with `megatron-lite "
            f"generate --spec {manifest.settings.extensions.get('spec')}`."
        )
