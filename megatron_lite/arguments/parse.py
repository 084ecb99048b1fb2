"""Parses a command line into a validated `Config`, before any process group exists."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

from megatron_lite.arguments import runtime
from megatron_lite.arguments.command_line import (
    changed_flags,
    given_hints,
    no_effect_notes,
    read_flags,
)
from megatron_lite.arguments.data import data_from_flags
from megatron_lite.arguments.dpo import settle_dpo
from megatron_lite.arguments.evaluation import evaluation_from_flags
from megatron_lite.arguments.extensions import extensions_from_flags
from megatron_lite.arguments.flag import Flags
from megatron_lite.arguments.inherited import (
    InheritedSettings,
    exported_vocab_size,
    inherited_settings,
)
from megatron_lite.arguments.layout import layout_from_flags
from megatron_lite.arguments.lora import lora_from_flags, with_adapter_source
from megatron_lite.arguments.model import REQUIRED_FLAGS, model_from_flags, model_from_pretrained
from megatron_lite.arguments.moe import router_from_flags
from megatron_lite.arguments.mtp import mtp_warnings
from megatron_lite.arguments.muon import check_muon
from megatron_lite.arguments.planning import check_needs_dry_run, gpu_from_flags
from megatron_lite.arguments.precision import check_storage_flags
from megatron_lite.arguments.rotary import rotary_values
from megatron_lite.arguments.schedules import schedule_from_flags, training_from_flags
from megatron_lite.arguments.sharding import fp8_param_gather_notes
from megatron_lite.arguments.tokenizer import (
    choose_tokenizer,
    explain_absent_tokenizer,
    missing_tokenizer_flags,
)
from megatron_lite.arguments.upcycling import upcycled_model
from megatron_lite.config import (
    Config,
    DataConfig,
    Extensions,
    ModelConfig,
    PretrainConfig,
    RecipeConfig,
)
from megatron_lite.errors import ConfigError
from megatron_lite.schedules.batch_size import all_batch_sizes
from megatron_lite.schedules.learning_rate import check_schedule
from megatron_lite.spec.blocks import check_same_blocks
from megatron_lite.spec.freeze import check_freeze
from megatron_lite.spec.gpus import Gpu
from megatron_lite.spec.layout_checks import check_layout
from megatron_lite.spec.wgrads import zero_bubble_notes


@dataclass(frozen=True)
class Invocation:
    config: Config
    notes: tuple[str, ...] = ()  # for start-up: ignored flags, flags with no effect, notices
    settings: Mapping[str, object] = field(default_factory=dict)  # every flag's final value
    changed: tuple[str, ...] = ()  # the flags that differ from their defaults, with their values
    dry_run: bool = False
    gpu: Gpu | None = None
    assumed_mfu: float | None = None
    gpu_memory_gb: float | None = None
    show_batch: int | None = None
    hints: tuple[str, ...] = ()  # the given flags that are ignored
    given: tuple[str, ...] = ()  # the names of the flags that the user wrote


def parse(
    argv: Sequence[str],
    *,
    recipe: type[RecipeConfig] | None = PretrainConfig,
    world_size: int | None,
    planning: bool = False,
    limit_time: Callable[[float], None] = lambda seconds: None,
    passed: Extensions | None = None,
) -> Invocation:
    """Read and check a run's flags.

    `planning` is for a command that does not start the run. Like --dry-run, it accepts
    --world-size, and needs no data, tokenizer, run length or learning rate.
    With `recipe` None, a flag that only one recipe takes selects it. A `world_size` of None means
    the fewest ranks that the layout can have. `limit_time` gets start-up's limit before any
    checkpoint is read. `passed` are the extensions that were given as Python objects.
    """
    flags = read_flags(argv, recipe)
    planning = planning or flags.dry_run
    if flags.world_size and not (planning or flags.show_batch):
        raise ConfigError(
            "--world-size goes only with --dry-run or --show-batch; a real run has as many ranks "
            "as torchrun or srun starts."
        )
    check_needs_dry_run(flags, planning)
    assume_size = world_size == 1 and (flags.dry_run or flags.show_batch) and not flags.world_size
    cluster = runtime.cluster_from_flags(flags)
    limit_time(cluster.startup_timeout_seconds)
    size = None if assume_size else flags.world_size or world_size
    config = _build_config(
        flags, extensions_from_flags(flags, passed or Extensions()), size, planning
    )
    config = settle_dpo(flags, replace(config, cluster=cluster))
    if assume_size and (ranks := config.layout.world_size) > 1:
        flags.notes.append(
            f"no --world-size was given; assuming {ranks}, the least for this layout"
        )
    if not config.extensions.spec:  # or it is checked once the blocks' tensors are known
        check_freeze(config)
    check_layout(config, all_batch_sizes(config.training))
    flags.notes += check_schedule(config)
    flags.notes += mtp_warnings(flags, config)
    flags.notes += zero_bubble_notes(config)
    flags.notes += fp8_param_gather_notes(config)
    resolved = _resolved_values(flags, config)
    return Invocation(
        replace(config, flag_values=tuple(resolved.items())),
        notes=(*no_effect_notes(flags, resolved), *flags.notes),
        settings=resolved,
        changed=changed_flags(flags),
        dry_run=flags.dry_run,
        gpu=gpu_from_flags(flags, config.kernels),
        assumed_mfu=flags.assumed_mfu,
        gpu_memory_gb=flags.gpu_memory_gb,
        show_batch=flags.show_batch,
        hints=given_hints(flags),
        given=flags.typed,
    )


def _build_config(
    flags: Flags, extensions: Extensions, world_size: int | None, planning: bool
) -> Config:
    checkpoint = with_adapter_source(flags, runtime.checkpoint_from_flags(flags))
    inherited = inherited_settings(checkpoint, flags.use_checkpoint_args, flags.skip_train)
    if inherited and not extensions.spec:
        check_same_blocks(inherited.model.blocks, (), inherited.source, inherited.spec)
    tokenizer = choose_tokenizer(flags, inherited.tokenizer if inherited else None)
    data = data_from_flags(flags)
    seq_length = flags.seq_length or (inherited and inherited.seq_length) or 0

    missing = [] if inherited else [name for name in REQUIRED_FLAGS if name not in flags.given]
    missing += [] if seq_length else ["--seq-length"]
    if not (flags.micro_batch_size or flags.recipe.packs_samples):
        missing.append("--micro-batch-size")
    for_a_run = _missing_for_a_run(flags, data, extensions.train_data is not None)
    if inputs := missing_tokenizer_flags(tokenizer):
        for_a_run.append(
            (inherited and explain_absent_tokenizer(flags, inherited.source)) or inputs
        )
    missing += [] if planning else for_a_run
    if missing:
        raise ConfigError(_explain_missing(flags, missing))
    if for_a_run:
        flags.notes.append(f"a real run also needs {', '.join(for_a_run)}")

    if flags.moe_use_upcycling:
        model = upcycled_model(flags, inherited)
    elif inherited:
        model = model_from_pretrained(flags, inherited.model, inherited.source)
    else:
        model = model_from_flags(flags)
    if not inherited:
        model = replace(model, vocab_size=exported_vocab_size(checkpoint, flags.skip_train))
    _check_length(seq_length, model, inherited)
    layout = layout_from_flags(flags, model, world_size)
    check_storage_flags(flags, layout)
    training = training_from_flags(flags, seq_length, layout.dp)
    if lora := lora_from_flags(flags, model, inherited, planning):
        training = replace(training, lora_tokens=flags.add_special_tokens)
    check_muon(flags, model, layout, lora)
    return Config(
        model=model,
        training=training,
        layout=layout,
        kernels=runtime.kernels_from_flags(flags),
        schedule=schedule_from_flags(flags, training),
        optimizer=runtime.optimizer_from_flags(flags),
        tokenizer=tokenizer,
        data=data,
        recipe=_recipe_from_flags(flags),
        evaluation=evaluation_from_flags(flags, training, data),
        router=router_from_flags(flags, model),
        lora=lora,
        checkpoint=checkpoint,
        logging=runtime.logging_from_flags(flags, layout.world_size),
        pretrained_source=inherited.huggingface if inherited else None,
        extensions=extensions,
    )


def _missing_for_a_run(flags: Flags, data: DataConfig, has_user_data: bool) -> list[str]:
    """The missing flags that a real run needs, and --dry-run does not."""
    missing = []
    eval_data = data.valid_data_path or data.test_data_path
    only_evaluates = flags.skip_train and (eval_data or flags.recipe.takes_user_sets)
    if not (
        data.mock_data or data.data_path or data.train_data_path or has_user_data or only_evaluates
    ):
        missing.append("--train-data-path" if eval_data else "--data-path")
    has_length = flags.present("--train-iters", "--train-samples") or flags.recipe.default_epochs
    if not (has_length or flags.skip_train):
        missing.append("--train-iters")
    if flags.lr is None and not (flags.skip_train or flags.show_batch):
        missing.append("--lr")
    return missing


def _explain_missing(flags: Flags, missing: Sequence[str]) -> str:
    message = f"these flags are required: {', '.join(missing)}."
    if set(missing).isdisjoint(REQUIRED_FLAGS):
        return message
    if flags.pretrained_checkpoint or flags.use_checkpoint_args:
        source = flags.pretrained_checkpoint or flags.load
        return f"{message} {source} does not supply an architecture."
    if flags.load:
        return f"{message} --use-checkpoint-args takes the architecture from --load."
    return f"{message} {flags.recipe.model_advice}".rstrip()


def _check_length(seq_length: int, model: ModelConfig, inherited: InheritedSettings | None) -> None:
    if seq_length > (positions := model.max_position_embeddings):
        fixed = inherited and model.position_embedding_type == "learned_absolute"
        fix = "" if fixed else f", or --max-position-embeddings {seq_length}"
        raise ConfigError(
            f"--seq-length {seq_length} is above the model's {positions} positions; give "
            f"{positions} or less{fix}."
        )


def _recipe_from_flags(flags: Flags) -> RecipeConfig:
    prompt_format = flags.sft_tokenizer_prompt_format
    if "{%" in (flags.chat_template or ""):
        raise ConfigError(
            "--chat-template takes a file here, where Megatron takes the template's text; save "
            "the text in a file, and give its path."
        )
    if prompt_format == "identity" and flags.chat_template:
        raise ConfigError(
            "--chat-template cannot go with --sft-tokenizer-prompt-format identity, which uses no "
            "template; keep one."
        )
    if prompt_format == "default" and flags.given.get("--train-on", "all") != "all":
        raise ConfigError(
            f"{flags.as_typed('--train-on')} cannot go with --sft-tokenizer-prompt-format default, "
            "which trains on every token; leave the format out."
        )
    return flags.to_config(flags.recipe)


def _resolved_values(flags: Flags, config: Config) -> dict[str, object]:
    """Each flag's final value, after defaults, derived values and a pretrained model's settings."""
    resolved = dict(flags.values)
    for section in (config.model, config.training, config.layout, config.tokenizer, config.cluster):
        final = {each.name: getattr(section, each.name) for each in fields(section)}
        resolved |= {name: value for name, value in final.items() if name in resolved}
    resolved |= rotary_values(config.model)
    return resolved | {
        "world_size": config.layout.world_size,
        "data_parallel_size": config.layout.dp,
        "swiglu": config.model.activation == "swiglu",
        "add_bias_linear": config.model.mlp_bias,
        "group_query_attention": config.model.num_query_groups < config.model.num_attention_heads,
        "untie_embeddings_and_output_weights": not config.model.tied_embeddings,
        "eval_steps": config.evaluation.steps,
    }
