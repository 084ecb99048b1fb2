"""Loads a run's extensions, and puts the user's loss in the place of the recipe's."""

from collections.abc import Callable
from dataclasses import replace

from megatron_lite.config import Config, Extensions
from megatron_lite.data.pretrain.user_samples import holds_text
from megatron_lite.data.user_dataset import UserDataset
from megatron_lite.data.user_objective import UserObjective
from megatron_lite.data.workload import Workload
from megatron_lite.model.blocks.describe import with_blocks
from megatron_lite.user_code import Extension


def load_extensions(config: Config, note: Callable[[str], None] = lambda _: None) -> Config:
    """Import what the flags name, describe the blocks, and fingerprint the data."""
    loaded = {kind: extension.loaded() for kind, extension in config.extensions.given.items()}
    if data := loaded.get("train_data"):
        loaded["train_data"] = _with_fingerprint(data, config, note)
    return with_blocks(replace(config, extensions=Extensions(**loaded)))


def with_user_loss(workload: Workload) -> Workload:
    loss = workload.config.extensions.loss
    return replace(workload, objective=UserObjective(loss)) if loss else workload


def describe_extensions(config: Config) -> list[str]:
    """For the start of the log."""
    places: dict[str, list[str]] = {}
    for block in config.model.blocks:
        places.setdefault(f"{block.name} as the {block.slot}", []).append(str(block.layer))
    parts = [f"{what} of layer{'s' * (len(at) > 1)} {', '.join(at)}" for what, at in places.items()]
    frozen = " (frozen: LoRA adapts only built-in layers)" * bool(config.lora)
    parts = [f"{part}{frozen}" for part in parts]
    named = {"loss": config.extensions.loss, "optimizer": config.extensions.optimizer}
    parts += [f"the {kind} {each.name}" for kind, each in named.items() if each]
    return [f"your code: {'; '.join(parts)}"] if parts else []


def _with_fingerprint(data: Extension, config: Config, note: Callable[[str], None]) -> Extension:
    """Its name then tells other data apart, between ranks and from a checkpoint's."""
    dataset: UserDataset = data.target
    if config.recipe.packs_samples or holds_text(dataset):  # which are read whole in any case
        digest: str | None = dataset.digest
    elif (digest := dataset.sampled_digest()) is None:
        note("WARNING: train_data gives other rows each time it is read, so no resume is exact")
    rows = f"{len(dataset):,} rows" + (f" with the hash {digest}" if digest else "")
    return replace(data, name=f"{type(dataset.rows).__name__}:{rows}")
