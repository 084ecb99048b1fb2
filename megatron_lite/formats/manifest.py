"""The manifest, `checkpoint.json`: a checkpoint's settings and state, and its files' checksums."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from megatron_lite.config import (
    LoraConfig,
    ModelConfig,
    OptimizerName,
    RecipeName,
    ScheduleConfig,
    TokenizerConfig,
)
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.formats.checked_json import decode_json, decode_value, read_bytes
from megatron_lite.formats.hf_families import with_original_window
from megatron_lite.state import Progress

# Version 2 adds `Settings.frozen`, `Manifest.fp8_scales`, `ScheduleConfig.samples_per_iteration`,
# DPO, LoRA, Muon, TikTokenizer, extensions and more model settings. A checkpoint gets the oldest
# version that fits it, so that older releases read what they can, and refuse the rest. For that, a
# model setting that version 1 lacks is left out while it has its default.
FORMAT_VERSIONS = (1, 2)
_VERSION_1_ACTIVATIONS = ("gelu_tanh", "gelu", "swiglu", "squared_relu")
_VERSION_1_MODEL = """
    num_layers hidden_size num_attention_heads num_query_groups kv_channels ffn_hidden_size
    max_position_embeddings vocab_size padded_vocab_size position_embedding_type rotary_base
    rotary_percent rotary_interleaved rotary_seq_len_interpolation_factor rope_scaling normalization
    norm_epsilon apply_layernorm_1p qk_layernorm activation qkv_bias projection_bias mlp_bias
    tied_embeddings hidden_dropout attention_dropout init_method_std embedding_init_method_std
"""
MANIFEST = "checkpoint.json"
TOKENIZER_FOLDER = "tokenizer"
REFERENCE_SCORES = "reference_scores.safetensors"

WeightsKind = Literal["megatron_lite", "megatron", "huggingface"]


@dataclass(frozen=True)
class HuggingFaceOrigin:
    """The settings of the model that a run descends from, kept so that an export has them."""

    config: dict[str, Any]
    generation_config: dict[str, Any]


@dataclass(frozen=True)
class Base:
    """The frozen model under a checkpoint's LoRA adapters, which the checkpoint does not hold."""

    kind: WeightsKind
    location: str  # an absolute path, or a name on the Hub
    sha256: dict[str, str]  # its fingerprint, by file
    relative_path: str | None = None  # from the --save folder
    commit: str | None = None  # on the Hub


@dataclass(frozen=True)
class Origin:
    """The flags that said where to start, when the save folder was still empty."""

    load: str | None = None
    pretrained_checkpoint: str | None = None
    finetune: bool = False
    ckpt_step: int | None = None


@dataclass(frozen=True)
class MuonRules:
    """The flags that decide which moments each tensor has under --optimizer muon."""

    muon_scalar_optimizer: Literal["adam", "lion"]
    moe_router_skip_muon: bool


@dataclass(frozen=True)
class Settings:
    """What resuming, exporting and inheriting need of a run's flags. These names are the format."""

    recipe: RecipeName
    model: ModelConfig
    seq_length: int
    dtype: Literal["float32", "bfloat16", "float16", "float64"]
    optimizer: OptimizerName
    schedule: ScheduleConfig  # its lengths are in samples
    run_samples: int
    purpose: dict[str, str]  # only ever compared, to tell one command from another
    # Flags that act once, and so not on a checkpoint that was saved under them.
    ckpt_step: int | None = None
    load_optim: bool = True
    frozen: tuple[str, ...] = ()  # the tensors under --freeze, which have no optimizer state
    muon: MuonRules | None = None
    lora: LoraConfig | None = None
    # The name of each of the run's `Extensions`. It is compared and shown, and never imported.
    extensions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class DelayedScaling:
    """The FP8 flags under which a checkpoint's scales were found."""

    format: Literal["e4m3", "hybrid"]
    margin: int
    amax_history_len: int


@dataclass(frozen=True)
class ReferenceModel:
    """The starting weights that gave the checkpoint's reference scores."""

    weights: str | None  # where they were; None: they were random
    fingerprint: str
    scores_sha256: str
    commit: str | None = None  # if `weights` is a name on the Hub


@dataclass(frozen=True)
class Manifest:
    run_id: str  # drawn when a run starts, and kept when it resumes
    progress: Progress
    settings: Settings
    tokenizer: TokenizerConfig  # its paths are relative to the tokenizer folder
    tokenizer_fingerprint: str  # the short one, which only release 0.1.0 checks
    tokenizer_sha256: dict[str, str] = field(default_factory=dict)  # of each file in that folder
    index_sha256: str = ""
    optimizer: dict[str, Any] | None = None  # None: saved without the optimizer
    data_state: dict[str, Any] | None = None
    validation_loss: float | None = None
    sound: bool | None = None  # the weights gave an ordinary loss; False: a huge one; None: unknown
    huggingface: HuggingFaceOrigin | None = None
    origin: Origin = Origin()
    first_weights: str | None = None  # where the run took them from; None: they were random
    fp8_scales: DelayedScaling | None = None  # None: it holds none
    full_tokenizer_fingerprint: str | None = None  # None in a run that release 0.1.0 began
    reference: ReferenceModel | None = None  # None: its recipe has none
    base: Base | None = None  # only under LoRA

    @property
    def format_version(self) -> int:
        has_newer_model = _stored_model(self.settings.model).keys() > {*_VERSION_1_MODEL.split()}
        has_newer_model |= self.settings.model.activation not in _VERSION_1_ACTIVATIONS
        counts_updates = self.settings.schedule.samples_per_iteration
        has_tiktoken = self.tokenizer.tokenizer_type == "TikTokenizer"
        newer = self.settings.frozen, self.fp8_scales, has_newer_model, counts_updates, has_tiktoken
        methods = self.reference, self.settings.muon, self.settings.lora, self.settings.extensions
        return 2 if any(newer) or any(methods) else 1


def encode_manifest(manifest: Manifest) -> bytes:
    """JSON whose first line holds the checksum of all its other lines."""
    value = {"format_version": manifest.format_version, **asdict(manifest)}
    value["settings"]["model"] = _stored_model(manifest.settings.model)
    if manifest.tokenizer.tokenizer_type != "TikTokenizer":
        value["tokenizer"] = {k: v for k, v in value["tokenizer"].items() if "tiktoken" not in k}
    body = json.dumps(value, indent=1).removeprefix("{\n").encode() + b"\n"
    return _first_line(body) + body


def _stored_model(model: ModelConfig) -> dict[str, Any]:
    always = _VERSION_1_MODEL.split()
    values = asdict(model).items()
    return {k: value for k, value in values if k in always or value != getattr(ModelConfig, k)}


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    text = read_bytes(path)
    if not text.startswith(_first_line(text.partition(b"\n")[2])):
        raise CheckpointError(f"{path} is damaged: its checksum does not match")
    try:
        return _parse_manifest(text, path)
    except CheckpointError as error:  # it is as it was written, so no older one may stand in
        raise ConfigError(
            f"{error}. It was written by a newer version of megatron_lite; upgrade."
        ) from error


def _parse_manifest(text: bytes, path: Path) -> Manifest:
    value = decode_json(dict[str, Any], text, path)
    if (version := value.get("format_version")) not in FORMAT_VERSIONS:
        raise CheckpointError(
            f"{path} has format version {version}, and the newest known is {FORMAT_VERSIONS[-1]}"
        )
    manifest = decode_value(Manifest, value, path)
    # Elsewhere an unknown setting is harmless. Here it would mean computing another model.
    if unknown := value["settings"]["model"].keys() - {known.name for known in fields(ModelConfig)}:
        raise CheckpointError(f"{path}: the model has the unknown setting {min(unknown)}")
    if origin := manifest.huggingface:
        # Release 0.1.0 stored no window, and kept sequences within the imported model's.
        model = with_original_window(manifest.settings.model, origin.config)
        manifest = replace(manifest, settings=replace(manifest.settings, model=model))
    return manifest


def read_verified(folder: Path, name: str, sha256: str) -> bytes:
    content = read_bytes(inside(folder, name))
    if hashlib.sha256(content).hexdigest() != sha256:
        raise CheckpointError(f"{folder / name} is damaged: its checksum does not match")
    return content


def stored_tokenizer(folder: Path, manifest: Manifest) -> TokenizerConfig:
    """The settings that load a checkpoint's own tokenizer, whose files are verified."""
    folder = folder / TOKENIZER_FOLDER
    for name, sha256 in manifest.tokenizer_sha256.items():
        read_verified(folder, name, sha256)
    paths: dict[str, Any] = {
        key: str(inside(folder, name))
        for key in ("vocab_file", "merge_file", "tokenizer_model", "chat_template")
        if (name := getattr(manifest.tokenizer, key))
    }
    return replace(manifest.tokenizer, **paths)


def inside(folder: Path, name: str) -> Path:
    """The path of a file that an index names. No index can point outside its folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts or not name.isprintable():
        raise CheckpointError(f"{folder} names a file outside itself: {name!r}")
    return folder / name


def _first_line(body: bytes) -> bytes:
    return b'{"sha256": "%s",\n' % hashlib.sha256(body).hexdigest().encode()
