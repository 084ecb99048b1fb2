"""A fine-tune may have more or fewer MTP layers than its checkpoint. New ones start at random."""

import re
from collections.abc import Callable

from megatron_lite.checkpoint.chunks import StoredChunks
from megatron_lite.checkpoint.initial_values import initial_chunks
from megatron_lite.config import ModelConfig
from megatron_lite.spec.model import model_spec


def with_mtp_layers(
    chunks: StoredChunks, model: ModelConfig, seed: int, say: Callable[[str], None]
) -> StoredChunks:
    """The stored tensors, and initial values for those of each MTP layer that is not among them."""
    spec = model_spec(model)
    stored = sorted({found[0] for name in chunks if (found := re.match(r"mtp\.\d+", name))})
    wanted = dict.fromkeys(depth.name for depth in spec.mtp)
    if dropped := [name for name in stored if name not in wanted]:
        say(
            f"the checkpoint's multi-token prediction layers {', '.join(dropped)} are left out; "
            f"--mtp-num-layers {len(stored)} keeps them"
        )
    if not (added := [name for name in wanted if name not in stored]):
        return chunks
    say(
        f"the checkpoint has no multi-token prediction layers {', '.join(added)}; they start from "
        "new weights"
    )
    prefixes = tuple(f"{name}." for name in added)
    new = (param for name, param in spec.parameters.items() if name.startswith(prefixes))
    return {**chunks, **{param.name: initial_chunks(param, spec, seed) for param in new}}
