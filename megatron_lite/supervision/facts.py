"""The settings that the ranks of a job must share: every field of `Config` but those named here."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from megatron_lite.arguments.table import FLAGS
from megatron_lite.config import Blend, Config, ModelSource
from megatron_lite.user_code import Extension

# These may differ between ranks: they set one rank's own outputs and timeouts. The device and the
# pretrained model are compared by other means.
_PER_RANK_FIELDS = frozenset({
    "data_cache_path", "metrics_file", "tensorboard_dir", "wandb_project", "wandb_exp_name",
    "wandb_entity", "wandb_save_dir", "profile", "use_pytorch_profiler", "profile_step_start",
    "profile_step_end", "profile_ranks", "exit_duration_in_mins", "distributed_timeout_minutes",
    "hang_timeout_seconds", "startup_timeout_seconds", "save_timeout_seconds",
    "distributed_backend", "pretrained_source", "logging_level", "flag_values",
})  # fmt: skip
# For these, and for every path, ranks need only agree on whether it is given.
_PRESENCE_ONLY_FIELDS = frozenset({"hooks", "straggler_ctrlr_port"})

_FLAG_OF_DEST = {flag.dest: flag for flag in FLAGS}
# For messages only: the flags behind fields that have other names.
_LABELS = {
    "tp": "--tensor-model-parallel-size",
    "cp": "--context-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "dp": "the data-parallel size",
    "virtual_stages": "--num-virtual-stages-per-pipeline-rank",
    "microbatch_group_size": "--microbatch-group-size-per-virtual-pipeline-stage",
    "dtype": "the precision (--bf16, --fp16)",
    "activation": "the activation (--swiglu, --squared-relu, --no-bias-gelu-fusion or a GeGLU)",
    "qkv_bias": "the QKV bias (--add-qkv-bias, --disable-bias-linear)",
    "projection_bias": "the projection's bias (--disable-bias-linear)",
    "mlp_bias": "the MLP's bias (--disable-bias-linear)",
    "tied_embeddings": "tied embeddings (--untie-embeddings-and-output-weights)",
    "start_weight_decay": "--weight-decay or --start-weight-decay",
    "end_weight_decay": "--weight-decay or --end-weight-decay",
    "eval_enabled": "evaluation (--eval-iters)",
    "eval_steps": "--eval-iters or --eval-steps",
}
_PREFIXES = {"evaluation": "eval"}  # of a section's flags, where that is not its name


class Fact(NamedTuple):
    """One thing that all ranks must agree on, such as a flag's value or a file's hash."""

    value: str  # what the ranks compare
    shown: str  # what a message says of it

    @classmethod
    def of(cls, value: object) -> Self:
        return cls(str(value), "none" if value is None else str(value))


Facts = dict[str, Fact]
"""By the label that names each in a message, such as `--lr`."""


class Setting(NamedTuple):
    """A field of one of the sections of `Config`."""

    name: str
    label: str
    value: Any
    is_path: bool


def settings_of(config: Config) -> Facts:
    facts = {"the command": Fact.of(config.recipe.name)}
    for name, label, value, is_path in shared_settings(config):
        if isinstance(value, Blend):
            shape = (len(value.paths), value.weights, value.names)
            parts = zip(("", "the weights ", "the names "), (value.paths, *shape[1:]), strict=True)
            shown = " with ".join(what + _abridged(items) for what, items in parts if items)
            facts[label] = Fact(str(shape), shown)
        elif is_path or name in _PRESENCE_ONLY_FIELDS:
            facts[label] = Fact(str(bool(value)), Fact.of(value or None).shown)
        elif name == "blocks":
            facts["the blocks of --spec"] = Fact(repr(value), _abridged(value) or "none")
        elif isinstance(value, bool):
            is_on = value != label.startswith("--no-")
            facts[label] = Fact(str(value), "it on" if is_on else "it off")
        else:
            facts[label] = Fact.of(value)
    # A name that is no path is one on the Hub, where its content is.
    for flag, source in (
        ("--pretrained-checkpoint", config.checkpoint.pretrained_checkpoint),
        ("--tokenizer-model", config.tokenizer.tokenizer_model),
    ):
        if source and not Path(source).exists():
            facts[flag] = Fact(source, f"{source} (which is no path there)")
    if config.logging.log_params_norm:  # all ranks then compute it for the steps that these log
        logs = config.logging.tensorboard_dir or config.logging.wandb_project
        facts["--tensorboard-dir or --wandb-project"] = Fact(str(bool(logs)), Fact.of(logs).shown)
    return facts


def shared_settings(config: Config) -> Iterator[Setting]:
    labels = set()
    for section, name, value in _leaves(config):
        if name in _PER_RANK_FIELDS:
            continue
        names = (f"{_PREFIXES.get(section, section)}_{name}", name)
        flag = next((_FLAG_OF_DEST[n] for n in names if n in _FLAG_OF_DEST), None)
        label = next((_LABELS[n] for n in names if n in _LABELS), flag.name if flag else "")
        if not label or label in labels:
            label = f"the setting {section}.{name}" + f" ({label})" * bool(label)
        labels.add(label)
        yield Setting(name, label, value, getattr(flag and flag.value_type, "is_path", False))


def _leaves(section: Any, section_name: str = "") -> Iterator[tuple[str, str, Any]]:
    for field in fields(section):
        value = getattr(section, field.name)
        if is_dataclass(value) and not isinstance(value, Blend | ModelSource | Extension):
            yield from _leaves(value, field.name)
        else:
            yield section_name, field.name, value


def _abridged(items: tuple[object, ...]) -> str:
    return " ".join(map(str, items[:6])) + f" ... ({len(items)} in all)" * (len(items) > 6)
