"""Whether a checkpoint fits a run. A refusal names what differs, and the flag that settles it."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.fp8_scales import fp8_shapes
from megatron_lite.config import (
    RECIPES,
    TRAINING_ONLY_FIELDS,
    Config,
    LoraConfig,
    ModelConfig,
    OptimizerConfig,
    ScheduleConfig,
)
from megatron_lite.errors import ConfigError
from megatron_lite.formats.manifest import MANIFEST, Manifest, MuonRules, Settings
from megatron_lite.formats.resume import same_folder, start_over_advice
from megatron_lite.schedules.batch_size import samples_after
from megatron_lite.schedules.learning_rate import schedule_lengths
from megatron_lite.spec.blocks import check_same_blocks
from megatron_lite.spec.model import model_spec, spec_of
from megatron_lite.spec.tensors import Shape
from megatron_lite.spec.update_rules import MOMENTS, update_rule
from megatron_lite.user_code import is_same_name

# A fine-tune may add tokens, and stretch the rotary positions to a longer context.
# It may also add or drop MTP layers.
_FREE_IN_A_FINETUNE = {
    "mtp_num_layers",
    "mtp_use_repeated_layer",
    "vocab_size",
    "rotary_base",
    "rope_scaling",
    "rotary_seq_len_interpolation_factor",
    "yarn",
    "window_rotary_base",
}
# A command stays the same under another precision, so a job that did not fit can be run again.
_PRECISION = {
    "main_grads_dtype", "exp_avg_dtype", "exp_avg_sq_dtype",
    "loss_scale", "initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis",
}  # fmt: skip
_FLAGS = {
    "activation": "the activation (--swiglu, --squared-relu, --no-bias-gelu-fusion or a GeGLU)",
    "qkv_bias": "the QKV bias (--disable-bias-linear, --add-qkv-bias)",
    "projection_bias": "the projection's bias (--disable-bias-linear)",
    "mlp_bias": "the MLP's bias (--disable-bias-linear)",
    "tied_embeddings": "tying (--untie-embeddings-and-output-weights)",
    "rope_scaling": "--use-rope-scaling",
    "yarn": "YaRN (--rotary-scaling-factor and its other flags)",
    "latent_norm_epsilon": "--attention-latent-norm-epsilon",
    "vocab_size": "the size of the vocabulary",
    "lr_decay_samples": "the decay's length in samples (--lr-decay-iters, else the run's length)",
    "lr_warmup_samples": "the warm-up's length in samples (--lr-warmup-iters or -fraction)",
    "lr_wsd_decay_samples": "the tail's length in samples (--lr-wsd-decay-iters)",
    "run": "the run's length in samples (which --weight-decay-incr-style follows)",
    "start_weight_decay": "--weight-decay or --start-weight-decay",
    "end_weight_decay": "--weight-decay or --end-weight-decay",
}


def settings_of(config: Config) -> Settings:
    return Settings(
        config.recipe.name,
        replace(config.model, padded_vocab_size=0),
        config.training.seq_length,
        config.kernels.dtype,
        config.optimizer.optimizer,
        _in_samples(config),
        schedule_lengths(config).run,
        _purpose(config),
        config.checkpoint.ckpt_step,
        config.checkpoint.load_optim,
        spec_of(config).frozen,
        muon=_muon_rules(config),
        lora=config.lora,
        extensions={kind: each.name for kind, each in config.extensions.given.items()},
    )


def stored_shapes(manifest: Manifest) -> dict[str, Shape]:
    model, frozen = manifest.settings.model, set(manifest.settings.frozen)
    weights = model_spec(model, (), manifest.settings.lora).saved
    shapes = {name: p.shape for name, p in weights.items()}
    trained = [p for p in weights.values() if p.trains and p.name not in frozen]
    if manifest.optimizer is not None:
        rules = manifest.settings.muon
        saved = OptimizerConfig(manifest.settings.optimizer, **(asdict(rules) if rules else {}))
        shapes |= {
            f"{m}.{p.name}": p.shape for p in trained for m in MOMENTS[update_rule(p, saved)]
        }
        shapes |= {name: tuple(s) for name, s in manifest.optimizer.get("shapes", {}).items()}
    if manifest.fp8_scales:
        shapes |= fp8_shapes(model, manifest.fp8_scales)
    return shapes


def saved_model(manifest: Manifest, config: Config) -> ModelConfig:
    """The checkpoint's model, less an imported sliding window that the run never reaches."""
    model = manifest.settings.model
    if manifest.huggingface and model.window_size is not None and config.model.window_size is None:
        is_idle = (
            config.training.seq_length <= model.window_size + 1 and not model.window_rotary_base
        )
        return replace(model, window_size=None, window_attn_skip_freq=()) if is_idle else model
    return model


def check_architecture(saved: ModelConfig, model: ModelConfig, source: str, resume: bool) -> None:
    free = {"padded_vocab_size", "blocks", *TRAINING_ONLY_FIELDS}
    free |= set() if resume else _FREE_IN_A_FINETUNE
    if model.position_embedding_type != "learned_absolute":
        free |= {"max_position_embeddings"}
    if model.num_experts and not model.moe_layer_freq:  # no layer has a dense MLP
        free |= {"ffn_hidden_size"}
    wanted = {name: value for name, value in asdict(model).items() if name not in free}
    if differences := "; ".join(_differences(asdict(saved), wanted)):
        raise ConfigError(
            f"{source} holds another architecture: {differences}. Give the same flags, or take "
            "them from the checkpoint with --use-checkpoint-args."
        )


def check_blocks_fit(saved: Settings, config: Config, folder: Path, resume: bool) -> None:
    """A new run may put blocks in the place of built-in ones. A resumed one has the same."""
    blocks = config.model.blocks
    check_same_blocks(saved.model.blocks, blocks, str(folder), saved.extensions.get("spec"))
    places = {block.place for block in saved.model.blocks}
    if resume and (new := next((block for block in blocks if block.place not in places), None)):
        raise ConfigError(
            f"{folder} was trained without {new}, and cannot be resumed with it; name it with "
            "--pretrained-checkpoint, and give --save a new folder."
        )


def check_same_extensions(saved: Settings, config: Config, folder: Path) -> None:
    """A run goes on with the loss and the data that it had. It may take up ones that it lacked."""
    for kind, argument in (("loss", "--loss or loss="), ("train_data", "train_data=")):
        theirs, ours = saved.extensions.get(kind), config.extensions.given.get(kind)
        if theirs and not (ours and is_same_name(theirs, ours.name)):
            raise ConfigError(
                f"{folder} was trained with the {kind} {theirs}, and this run has "
                f"{ours.name if ours else 'none'}. Give the same one with {argument}, or start a "
                "new run from these weights with --finetune."
            )


def check_same_adapters(saved: LoraConfig | None, config: Config, folder: Path) -> None:
    """A run resumes with the adapters that it has, or with none. Only their dropout may change."""
    lora = config.lora
    if lora and not saved:
        raise ConfigError(
            f"{folder} was trained without LoRA, so --lora-rank cannot resume it; name it with "
            "--pretrained-checkpoint, and give --save a new folder."
        )
    if saved and not (lora and replace(lora, dropout=saved.dropout) == saved):
        raise ConfigError(
            f"{folder} holds LoRA adapters of rank {saved.rank}. To resume it, give the same "
            "--lora-* flags and --add-special-tokens, or take its settings with --load and "
            "--use-checkpoint-args. To train the merged model, name it with "
            "--pretrained-checkpoint, and give --save a new folder."
        )


def check_upcycling(saved: ModelConfig, model: ModelConfig, source: str, resume: bool) -> None:
    """--moe-use-upcycling takes the weights of a dense model, or resumes a sparse one."""
    if resume and not saved.num_experts:
        raise ConfigError(
            f"--moe-use-upcycling would save beside the dense {source}; give --save a folder of "
            "its own. Nothing was changed."
        )
    if not resume and saved.num_experts:
        raise ConfigError(f"{source} has experts already; leave out --moe-use-upcycling.")
    if not resume and saved.ffn_hidden_size != model.ffn_hidden_size:
        raise ConfigError(
            f"{source} has MLPs of width {saved.ffn_hidden_size}, not {model.ffn_hidden_size}; "
            "give an expert's --ffn-hidden-size and a --moe-upcycling-granularity whose product "
            "is that, or take the width from the checkpoint with --use-checkpoint-args."
        )


def check_same_command(manifest: Manifest, config: Config) -> None:
    """A --save that no flag asks to load is resumed only by a command that trains the same."""
    flags = config.checkpoint
    folder = Path(flags.save or "")
    check_blocks_fit(manifest.settings, config, folder, resume=True)
    check_same_extensions(manifest.settings, config, folder)
    if manifest.settings.optimizer == "user" and flags.load_optim:
        _check_same_optimizer(manifest.settings, config, folder)
    saved = replace(manifest.settings, model=saved_model(manifest, config))
    theirs, ours = (asdict(each.model) | each.purpose for each in (saved, settings_of(config)))
    ours = {name: value for name, value in ours.items() if name not in {*_PRECISION, "blocks"}}
    found = [*_differences(ours | theirs, ours), *freeze_differences(saved, config)]
    if differences := "; ".join(found):
        raise ConfigError(
            f"--save {flags.save} holds the checkpoints of a run with other settings: "
            f"{differences}. Give {start_over_advice(flags)}, or go on with that run by --load "
            f"{flags.save} without --finetune or --ckpt-step. Nothing was changed."
        )


def check_resumable(manifest: Manifest, config: Config, folder: Path) -> None:
    saved = manifest.settings
    if saved.recipe != config.recipe.name:
        raise ConfigError(
            f"{folder} was saved by {RECIPES[saved.recipe].title}, "
            "which this command cannot resume; name it with --pretrained-checkpoint to take its "
            "weights."
        )
    check_same_extensions(saved, config, folder)
    if not config.checkpoint.load_optim:
        return
    if manifest.optimizer is None:
        raise ConfigError(
            f"{folder} was saved with --no-save-optim; add --no-load-optim to go on with a new "
            "optimizer, or --finetune to start at iteration 0."
        )
    _check_same_optimizer(saved, config, folder)
    if thawed := set(saved.frozen) - set(spec_of(config).frozen):
        raise ConfigError(
            f"{folder} was saved under --freeze, and has no optimizer state for {min(thawed)}; "
            f"give a --freeze that covers `settings.frozen` in its {MANIFEST}, or add "
            "--no-load-optim to go on with a new optimizer."
        )


def freeze_differences(saved: Settings, config: Config) -> Iterator[str]:
    there, here = set(saved.frozen), set(spec_of(config).frozen)
    for names, where in ((there - here, "there"), (here - there, "here")):
        if names:
            yield f"--freeze covers {min(names)}{' and others' * (len(names) > 1)} only {where}"


def loss_differences(saved: Settings, config: Config) -> Iterator[str]:
    ours = {name: _shown(value) for name, value in config.recipe.loss_settings().items()}
    return _differences(ours | saved.purpose, ours)


def takes_optimizer(saved: Settings, config: Config, auto_resume: bool) -> bool:
    """--no-load-optim acts once: a job that is requeued keeps the optimizer it has trained."""
    flags = config.checkpoint
    requeued = (
        same_folder(flags.load, flags.save)
        and flags.ckpt_step is None
        and not saved.load_optim
        and _has_same_optimizer(saved, config)
        and saved.frozen == spec_of(config).frozen
    )
    return flags.load_optim or auto_resume or requeued


def with_resumed_schedule(
    saved: Settings, config: Config, folder: Path, say: Callable[[str], None]
) -> Config:
    flags = config.checkpoint
    if flags.override_opt_param_scheduler:
        return config
    if flags.use_checkpoint_opt_param_scheduler:
        config = replace(config, schedule=saved.schedule)
    theirs, ours = _schedule_values(saved), _schedule_values(settings_of(config))
    if not saved.schedule.samples_per_iteration and (
        config.schedule.samples_per_iteration or theirs != ours
    ):
        released = _with_released_schedule(config)
        if _schedule_values(settings_of(released)) == theirs:
            say(
                f"NOTICE: {folder} goes on along its saved learning-rate curve, which takes an "
                f"iteration to be {config.training.global_batch_size} samples although the batch "
                "size varies. --override-opt-param-scheduler moves it to the curve of a new run"
            )
            return released
    if differences := "; ".join(_differences(theirs, ours)):
        advice = "Give --override-opt-param-scheduler to follow the flags"
        if not flags.use_checkpoint_opt_param_scheduler:
            advice += ", or --use-checkpoint-opt-param-scheduler to follow the checkpoint"
        raise ConfigError(f"{folder} has another schedule: {differences}. {advice}.")
    return config


def resumed_schedule_samples(
    manifest: Manifest, config: Config, updates: int, say: Callable[[str], None]
) -> int:
    """The schedule's clock, converted if --override-opt-param-scheduler changes how it counts."""
    theirs, ours = (s.schedule.samples_per_iteration for s in (manifest.settings, config))
    if theirs == ours or not config.checkpoint.override_opt_param_scheduler:
        return manifest.progress.schedule_samples
    if ours and not theirs:
        say(
            "NOTICE: the learning-rate schedule now counts iterations, where the checkpoint's "
            "counted samples; leave out --override-opt-param-scheduler to stay on the saved curve"
        )
    return updates * ours if ours else samples_after(config.training, updates)


def _muon_rules(config: Config) -> MuonRules | None:
    settings = config.optimizer
    skips_routers = settings.moe_router_skip_muon and config.model.num_experts > 0
    rules = MuonRules(settings.muon_scalar_optimizer, skips_routers)
    return rules if settings.optimizer == "muon" else None


def _has_same_optimizer(saved: Settings, config: Config) -> bool:
    theirs, ours = _optimizer_flags(saved), _optimizer_flags(settings_of(config))
    return is_same_name(theirs, ours) if saved.optimizer == "user" else theirs == ours


def _check_same_optimizer(saved: Settings, config: Config, folder: Path) -> None:
    if not _has_same_optimizer(saved, config):
        raise ConfigError(
            f"{folder} holds the state of --optimizer {_optimizer_flags(saved)}, not "
            f"{_optimizer_flags(settings_of(config))}; add --no-load-optim to go on with a new "
            "optimizer."
        )


def _optimizer_flags(settings: Settings) -> str:
    """The value of --optimizer, with the other flags that decide which moments exist."""
    words = [settings.extensions.get("optimizer", settings.optimizer)]
    if settings.muon:
        words += ["--muon-scalar-optimizer lion"] * (settings.muon.muon_scalar_optimizer == "lion")
        words += ["--moe-router-skip-muon"] * settings.muon.moe_router_skip_muon
    return " ".join(words)


def _with_released_schedule(config: Config) -> Config:
    """Release 0.1.0 took an iteration to be --global-batch-size samples, but counted real ones."""
    training = config.training
    fixed = replace(
        config,
        training=replace(training, rampup_batch_size=None, step_batch_size_schedule=()),
        schedule=replace(config.schedule, samples_per_iteration=None),
    )
    training = replace(training, train_samples=schedule_lengths(fixed).run)
    return replace(config, training=training, schedule=_in_samples(fixed))


def _in_samples(config: Config) -> ScheduleConfig:
    """The same schedule, no longer tied to the batch size or to the length of the run."""
    lengths = schedule_lengths(config)
    warmup = round(lengths.warmup) if config.schedule.lr_warmup_fraction is None else 0
    return replace(
        config.schedule,
        lr_decay_iters=None,
        lr_decay_samples=lengths.decay,
        lr_warmup_iters=0,
        lr_warmup_samples=warmup,
        lr_wsd_decay_iters=None,
        lr_wsd_decay_samples=lengths.wsd_decay or None,
    )


def _schedule_values(settings: Settings) -> dict[str, Any]:
    """All that the rates depend on. A longer run at a constant rate changes none of it."""
    schedule = settings.schedule
    decay, fraction = schedule.lr_decay_samples or 0, schedule.lr_warmup_fraction
    return asdict(schedule) | {
        "lr_decay_samples": None if schedule.lr_decay_style == "constant" else decay,
        "lr_warmup_fraction": None,
        "samples_per_iteration": None,  # so that a ramp's flag can be dropped once it is over
        "lr_warmup_samples": schedule.lr_warmup_samples if fraction is None else fraction * decay,
        "run": None if schedule.weight_decay_incr_style == "constant" else settings.run_samples,
    }


def _purpose(config: Config) -> dict[str, str]:
    """On what and how a run trains its model. Its layout, length and logging are left out."""
    training, mtp_factor = config.training, config.training.mtp_loss_scaling_factor
    values = {
        **asdict(config.data),
        **asdict(config.optimizer),
        **config.recipe.loss_settings(),
        **(asdict(config.router) if config.model.num_experts else {}),
        **({"mtp_loss_scaling_factor": mtp_factor} if config.model.mtp_num_layers else {}),
        **({"lora_dropout": config.lora.dropout} if config.lora else {}),
        "seed": training.seed,
        "seq_length": training.seq_length,
        "global_batch_size": training.global_batch_size,
        "lr": config.schedule.lr,
    }
    return {name: _shown(value) for name, value in values.items() if name != "data_cache_path"}


def _differences(saved: dict[str, Any], wanted: dict[str, Any]) -> Iterator[str]:
    for name, value in wanted.items():
        if saved[name] != value:
            flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
            yield f"{flag} is {_shown(saved[name])} there and {_shown(value)} here"


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(_shown(each) for each in value.values() if each is not None)
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
