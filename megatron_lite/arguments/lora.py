"""The flags of LoRA, and the adapters that they describe."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from megatron_lite.arguments.flag import Flag, Flags
from megatron_lite.arguments.inherited import InheritedSettings
from megatron_lite.arguments.parser import shorten
from megatron_lite.arguments.values import ABOVE_ZERO, DIR, FRACTION, Integer, Text
from megatron_lite.config import (
    MAX_LORA_RANK,
    CheckpointConfig,
    LoraConfig,
    LoraTarget,
    ModelConfig,
)
from megatron_lite.errors import ConfigError
from megatron_lite.formats import peft_names
from megatron_lite.formats.folders import PEFT_CONFIG, find_checkpoints
from megatron_lite.spec.lora import linear_modules

_RANK, _ALPHA, _TARGETS = "--lora-rank", "--lora-alpha", "--lora-target-modules"

# fmt: off
LORA = (
    Flag(_RANK, Integer(1, MAX_LORA_RANK), "freeze the pretrained model, and train LoRA adapters "
         "of this rank", ours=True),
    Flag(_ALPHA, ABOVE_ZERO, "an adapter's output is multiplied by this over the rank (default the "
         "rank)", ours=True),
    Flag("--lora-dropout", FRACTION, "dropout on each adapter's input (default 0)", ours=True),
    Flag(_TARGETS, Text("NAME"), "Hugging Face's names, such as q_proj (default every linear layer "
         "but the output, the router and routed experts)", nargs="+", ours=True),
    Flag("--lora-adapter", DIR, "go on training this adapter: PEFT's folder, or our checkpoint",
         ours=True),
    Flag("--lora-base", Text("SOURCE", is_path=True), "where the base of an adapter is, if it has "
         "moved", nargs="+", ours=True),
)
# fmt: on


def with_adapter_source(flags: Flags, checkpoint: CheckpointConfig) -> CheckpointConfig:
    """Make --lora-adapter the checkpoint to start from, and --pretrained-checkpoint its base."""
    if not (adapter := flags.lora_adapter):
        return checkpoint
    if checkpoint.finetune:
        raise ConfigError(
            "--lora-adapter cannot go with --finetune, since both give the first weights; name "
            "the adapter's base with --pretrained-checkpoint, or leave it to the adapter."
        )
    places = (adapter, flags.load, flags.save)  # a run that resumes no longer needs it
    if not any(find_checkpoints(place) for place in places if place):
        raise _no_adapter(adapter)
    # Where the base has moved, the command may still name its old place too.
    bases = checkpoint.lora_base or tuple(filter(None, [checkpoint.pretrained_checkpoint]))
    return replace(
        checkpoint, pretrained_checkpoint=adapter, continues_adapter=True, lora_base=bases
    )


def lora_from_flags(
    flags: Flags, model: ModelConfig, inherited: InheritedSettings | None, planning: bool
) -> LoraConfig | None:
    if inherited and (stored := _continued(flags, inherited)):
        _check_agrees(flags, model, stored, inherited.source)
        dropout = stored.dropout if flags.lora_dropout is None else flags.lora_dropout
        return replace(stored, dropout=dropout)
    if flags.lora_adapter:
        raise _no_adapter(inherited.source if inherited else flags.lora_adapter)
    if flags.lora_rank is None:
        if given := flags.present(_ALPHA, "--lora-dropout", _TARGETS):
            raise ConfigError(
                f"{given[0]} needs {_RANK}, which turns LoRA on; add it, as in {_RANK} 16."
            )
        return None
    if flags.moe_use_upcycling:
        raise ConfigError(
            f"{_RANK} cannot go with --moe-use-upcycling, whose new routers would stay frozen; "
            "upcycle first, and give that run's checkpoint to --pretrained-checkpoint."
        )
    if inherited and inherited.is_peft:
        raise ConfigError(
            f"{inherited.source} is a PEFT adapter, and {_RANK} would put a new one on top of it; "
            "to go on training that one, name it with --lora-adapter."
        )
    if not (flags.pretrained_checkpoint or flags.load or planning):
        raise ConfigError(
            f"{_RANK} freezes a trained model; name that with --pretrained-checkpoint."
        )
    rank, alpha = flags.lora_rank, float(flags.lora_alpha or flags.lora_rank)
    modules = _modules_of(flags.lora_target_modules, model)
    return LoraConfig(
        rank,
        alpha,
        tuple(LoraTarget(module, rank, alpha, layers) for module, layers in modules.items()),
        flags.lora_dropout or 0.0,
    )


def _continued(flags: Flags, inherited: InheritedSettings) -> LoraConfig | None:
    """The stored adapters, if the run continues them: by --lora-adapter, or on a resume.

    An automatic resume from --save counts only with --lora-rank or --skip-train.
    """
    is_asked = flags.lora_rank or flags.skip_train or not inherited.is_auto_resumed
    return inherited.lora if flags.lora_adapter or (inherited.is_resumed and is_asked) else None


def _no_adapter(location: str) -> ConfigError:
    return ConfigError(
        f"--lora-adapter: {location} holds no adapter; give a folder with {PEFT_CONFIG}, or the "
        f"--save folder of a run with {_RANK}."
    )


def _modules_of(names: Sequence[str], model: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The named modules in the model's order, each with its layers. `()` stands for all."""
    present = linear_modules(model)
    words = [word for name in names for word in name.replace(",", " ").split()]
    places = {
        place for word in words or [peft_names.ALL_LINEAR] for place in _places_named(word, present)
    }
    chosen = {m: tuple(n for n in layers if (n, m) in places) for m, layers in present.items()}
    return {m: () if layers == present[m] else layers for m, layers in chosen.items() if layers}


def _places_named(name: str, present: dict[str, tuple[int, ...]]) -> Iterator[tuple[int, str]]:
    shown = f"{_TARGETS} {shorten(name)}"
    if name.rpartition(".")[2] in (*peft_names.EMBEDDINGS, *peft_names.OUTPUTS):
        raise ConfigError(
            f"{shown}: the embeddings and the output layer take no adapter; leave it out. Tokens "
            "given to --add-special-tokens train their rows there."
        )
    layer, path = peft_names.split_layer(name)
    if name == peft_names.ALL_LINEAR:
        modules = peft_names.default_modules(present)
    else:
        modules = peft_names.modules_named(path, present)
    if not (places := [(n, m) for m in modules for n in present[m] if layer in (None, n)]):
        known = ", ".join(map(peft_names.usual_name, present))
        raise ConfigError(f"{shown} names no linear layer of this model; choose from {known}.")
    yield from places


def _check_agrees(flags: Flags, model: ModelConfig, stored: LoraConfig, source: str) -> None:
    modules = {target.module: target.layers for target in stored.targets}
    names = flags.lora_target_modules
    for flag, agrees, theirs in (
        (_RANK, flags.lora_rank == stored.rank, stored.rank),
        (_ALPHA, flags.lora_alpha == stored.alpha, f"{stored.alpha:g}"),
        (
            _TARGETS,
            names and _modules_of(names, model) == modules,
            " ".join(map(peft_names.usual_name, modules)),
        ),
    ):
        if flag in flags.given and not agrees:
            raise ConfigError(
                f"{shorten(flags.as_typed(flag))} does not fit the adapter in {source}, which has "
                f"{theirs}; leave the flag out. For a new adapter on top of that one, name it with "
                "--pretrained-checkpoint, and give --save a new folder."
            )
