"""Reads a PEFT adapter's settings: adapter_config.json, and the names and shapes of its tensors.

The tensors say which matrices have adapters, and of what rank, so `target_modules` is not read.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from megatron_lite.config import (
    FP32_MAX,
    MAX_LORA_RANK,
    LoraConfig,
    LoraTarget,
    ModelConfig,
    ModelSource,
)
from megatron_lite.errors import CheckpointError, ConfigError, StorageError
from megatron_lite.formats import hub, huggingface
from megatron_lite.formats.checked_json import decode_json, decode_value, read_bytes
from megatron_lite.formats.folders import PEFT_CONFIG, find_checkpoints
from megatron_lite.formats.hf_families import LM_HEAD, ModelFamily
from megatron_lite.formats.storage import is_file, is_folder
from megatron_lite.spec.lora import linear_modules
from megatron_lite.spec.model import OUTPUT, WORD_EMBEDDING
from megatron_lite.spec.tensors import Shape

WEIGHTS = "adapter_model.safetensors"
PREFIX, FACTOR_A, FACTOR_B = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # the rows themselves, despite its name
MAX_PATTERNS = 2**12

# Keys that only chose the targets or the first values, or that act only with a refused one.
_HARMLESS = """
    auto_mapping peft_version inference_mode target_modules target_parameters exclude_modules
    layers_to_transform layers_pattern rank_pattern fan_in_fan_out megatron_core qalora_group_size
    eva_config runtime_config ensure_weight_tying
"""
# The other initialisations, such as PiSSA's, change the base when PEFT loads the adapter.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", None),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", None),
}
_MERGE = "merge the adapter in PEFT, and give that model to --pretrained-checkpoint"
# With no group or repetition in it, a pattern cannot take long to match.
_PLAIN_PATTERN = re.compile(r"(?:[\w.^$|]|\\[.d]|\[[0-9-]{1,20}\]){1,300}", re.ASCII)
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.(model\.(?!layers$))?")


@dataclass(frozen=True)
class _Settings:
    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class PeftAdapter:
    path: Path  # of its weights
    base: ModelSource
    described: huggingface.HfModel  # the base
    model: ModelConfig  # the base's, with any tokens that the adapter adds
    lora: LoraConfig
    # By the key of a weight in transformers, the key of its factors without their endings.
    factors: dict[str, str]
    # By the name of our embedding or output matrix: the key of its trained rows, with their ids,
    trained_rows: dict[str, tuple[str, tuple[int, ...]]]
    resized: dict[str, str]  # and the key of the whole matrix, which PEFT saves once it has grown


def read_adapter(folder: Path, base: ModelSource | str | None) -> PeftAdapter:
    """Read and check a PEFT folder. `base` overrides the model that its config names."""
    try:
        given = decode_json(
            dict[str, Any],
            read_bytes(folder / PEFT_CONFIG, huggingface.MAX_CONFIG_BYTES),
            folder / PEFT_CONFIG,
        )
        settings = _checked_settings(given, folder / PEFT_CONFIG)
        indices = given.get("trainable_token_indices") or {}
        indices = indices if isinstance(indices, dict) else {"": indices}
        token_ids = decode_value(dict[str, tuple[int, ...]], indices, folder / PEFT_CONFIG)
    except StorageError:
        raise
    except CheckpointError as error:
        raise ConfigError(f"{error}; give an adapter as PEFT saves it.") from error
    source = base if isinstance(base, ModelSource) else _find_base(folder, settings, base)
    described = huggingface.describe(huggingface.read_hf_config(source), source.location)
    reader = _TensorReader(folder / WEIGHTS, described, source.location)
    factors, targets = reader.take_factors(settings)
    trained_rows, resized, rows = reader.take_vocabularies(token_ids)
    reader.check_nothing_left()

    ids = {*range(described.model.vocab_size, rows)}
    ids.update(*(own for _, own in trained_rows.values()))
    if (
        max(ids, default=0) >= max(rows, described.model.vocab_size) + len(ids)
        or min(ids, default=0) < 0
    ):
        raise ConfigError(f"{folder / PEFT_CONFIG}: trainable_token_indices is out of range.")
    model = replace(
        described.model, vocab_size=max(described.model.vocab_size, max(ids, default=0) + 1)
    )
    alpha, dropout = float(settings.lora_alpha), float(settings.lora_dropout)
    lora = LoraConfig(settings.r, alpha, targets, dropout, tuple(sorted(ids)))
    return PeftAdapter(reader.path, source, described, model, lora, factors, trained_rows, resized)


def spellings(family: ModelFamily) -> tuple[ModelFamily, ModelFamily]:
    """A family's names in transformers 4, and in 5, which stacks the experts of a layer."""
    is_stacked = any(name.startswith("mlp.experts") for name in family.tensors)
    stacked = replace(family, tensors=family.tensors | family.other_spelling)
    return family, family if is_stacked else stacked


def _checked_settings(given: dict[str, Any], path: Path) -> _Settings:
    def refuse(key: str, why: str) -> ConfigError:
        return ConfigError(f"{path}: {key!s:.60} = {given.get(key)!r:.80} {why}.")

    known = {*_HARMLESS.split(), *_ALLOWED, *vars(_Settings()), "trainable_token_indices"}
    refused = [key for key, values in _ALLOWED.items() if given.get(key) not in values]
    if refused := refused + [key for key, value in given.items() if value and key not in known]:
        raise refuse(refused[0], f"is not implemented here; {_MERGE}")
    settings = decode_value(_Settings, {k: v for k, v in given.items() if v is not None}, path)
    patterns = settings.alpha_pattern or {}
    if not 0 < settings.r <= MAX_LORA_RANK:
        raise refuse("r", f"must be from 1 to {MAX_LORA_RANK}")
    if not 0 <= settings.lora_dropout < 1:
        raise refuse("lora_dropout", "must be at least 0, and below 1")
    for key, values in (
        ("lora_alpha", [settings.lora_alpha]),
        ("alpha_pattern", patterns.values()),
    ):
        if not all(0 < alpha <= FP32_MAX for alpha in values):
            raise refuse(key, "must be above 0, and finite")
    if len(patterns) > MAX_PATTERNS or not all(map(_is_plain_pattern, patterns)):
        raise refuse("alpha_pattern", f"may have up to {MAX_PATTERNS} names, with no * + ? or (")
    return settings


def _is_plain_pattern(pattern: str) -> bool:
    try:
        return bool(_PLAIN_PATTERN.fullmatch(pattern) and re.compile(pattern))
    except re.error:
        return False


def _find_base(folder: Path, settings: _Settings, given: str | None) -> ModelSource:
    name = given or settings.base_model_name_or_path
    advice = "name it with --lora-base"
    if not name:
        raise ConfigError(f"{folder / PEFT_CONFIG} does not name its base model; {advice}.")
    if not (given or is_folder(Path(name))) and is_folder(inner := folder / Path(name).name):
        name = str(inner)  # an export that holds its base, and has moved
    if (found := find_checkpoints(name)) and found.kind != "huggingface":
        raise ConfigError(
            f"{name} is no Hugging Face model, as the base of PEFT's adapter {folder} must be; "
            f"export it with `convert --to hf`, and {advice}."
        )
    try:
        label = f"the base of {folder},"
        return hub.find_model(label, name, None if given else settings.revision)
    except ConfigError as error:
        raise ConfigError(f"{str(error).rstrip('.')}. If it has moved, {advice}.") from error


class _TensorReader:
    """Matches an adapter's tensors to the base's modules. Any left over at the end is an error."""

    def __init__(self, path: Path, described: huggingface.HfModel, base: str) -> None:
        self.path, self._family, self._model = path, described.family, described.model
        self._base, self._shapes = base, _stored_shapes(path)
        prefix = described.family.prefix if described.is_multimodal else ""
        # PEFT's keys, by their paths in the language model.
        self._keys = {_LANGUAGE_MODEL.sub(prefix, k.removeprefix(PREFIX)): k for k in self._shapes}

    def take_factors(self, settings: _Settings) -> tuple[dict[str, str], tuple[LoraTarget, ...]]:
        factors: dict[str, str] = {}
        present, found = linear_modules(self._model), defaultdict(list)
        patterns = [
            (re.compile(rf"(.*\.)?({pattern})$"), alpha)
            for pattern, alpha in (settings.alpha_pattern or {}).items()
        ]
        for module, layer in ((module, n) for module, layers in present.items() for n in layers):
            kinds = []
            for weight, path, copies in self._adapted(layer, module):
                factors[weight] = stem = self._keys[path + FACTOR_A].removesuffix(FACTOR_A)
                rank = self._shapes[stem + FACTOR_A][0] // copies
                own = stem.removeprefix(PREFIX)
                names = (own, f"{own}.weight") if weight == f"{path}.weight" else (weight,)
                matching = (a for regex, a in patterns if any(map(regex.match, names)))
                alpha = next(matching, settings.lora_alpha)
                kinds += [
                    (rank, alpha * (math.sqrt(rank) if settings.use_rslora else 1.0))
                ] * copies
            count = self._model.num_experts if module.startswith("mlp.experts") else 1
            if kinds and (kinds != kinds[:1] * count or not 0 < kinds[0][0] <= MAX_LORA_RANK):
                raise ConfigError(
                    f"{self.path}: {module} of layer {layer} needs one rank, from 1 to "
                    f"{MAX_LORA_RANK}, and one alpha, in every expert if it has any; {_MERGE}."
                )
            if kinds:
                found[module, *kinds[0]].append(layer)
        for stem in set(factors.values()):
            if len(self._shapes.pop(stem + FACTOR_B, ())) != 2:
                raise ConfigError(f"{self.path} lacks the matrix {stem}{FACTOR_B}; save it again.")
            del self._shapes[stem + FACTOR_A]
        if not factors:
            self.check_nothing_left()
            raise ConfigError(f"{self.path} holds no LoRA matrices; save the adapter again.")
        return factors, tuple(
            LoraTarget(module, rank, alpha, () if tuple(layers) == present[module] else (*layers,))
            for (module, rank, alpha), layers in found.items()
        )

    def take_vocabularies(
        self, token_ids: dict[str, tuple[int, ...]]
    ) -> tuple[dict[str, tuple[str, tuple[int, ...]]], dict[str, str], int]:
        """The trained rows, the whole matrices, and the most rows that one of those has."""
        family, model = self._family, self._model
        embedding = family.prefix + family.modules["embedding.word"]
        heads = {head.removesuffix(".weight") for head in (family.lm_head, LM_HEAD)}
        output = WORD_EMBEDDING if model.tied_embeddings else OUTPUT
        trained, resized, rows = {}, {}, 0
        for path, name in (*((head, output) for head in heads), (embedding, WORD_EMBEDDING)):
            named = (ids for end, ids in token_ids.items() if end and path.endswith(end))
            ids = next(named, token_ids.get("", ()))
            key = self._keys.get(path + TOKEN_ROWS, "")
            if self._shapes.get(key) == (len(ids), model.hidden_size):
                trained[name] = (key, ids)
                del self._shapes[key]
            for ending in (".weight", ".token_adapter.base_layer.weight"):
                key = self._keys.get(path + ending, "")
                if self._shapes.get(key, ())[1:] == (model.hidden_size,):
                    resized[name], rows = key, max(rows, self._shapes.pop(key)[0])
        return trained, resized, rows

    def check_nothing_left(self) -> None:
        if self._shapes:
            raise ConfigError(
                f"{self.path} has {min(self._shapes)!s:.200}, which is no adapter of a matrix "
                f"in the layers of {self._base}; if that is its base, {_MERGE}."
            )

    def _adapted(self, layer: int, module: str) -> Iterator[tuple[str, str, int]]:
        """For each adapter of a module: its weight's key, its path, and its number of experts."""
        model, ours = self._model, module.replace("mlp.experts.", "mlp.experts.{e}.")
        prefix = f"{self._family.prefix}{self._family.layers}.{layer}."
        names = (
            family.tensors.get(f"{ours}.weight") or f"{family.modules[ours]}.weight"
            for family in spellings(self._family)
        )
        for name in dict.fromkeys(names):
            path = prefix + name.rpartition(".")[0]
            if name.endswith(".weight"):
                numbers = range(model.num_experts if "{e}" in name else 1)
                paths = (path.format(e=number) for number in numbers)
                yield from ((f"{p}.weight", p, 1) for p in paths if self._sides(p))
                continue
            # PEFT wraps the experts once for each of their stacks. Only shapes tell those apart.
            hidden, width = model.hidden_size, model.moe_ffn_hidden_size
            sides = (hidden, width) if module.endswith(".down") else (2 * width, hidden)
            paths = (each for each in (path, f"{path}.base_layer") if self._sides(each) == sides)
            yield from ((prefix + name, each, model.num_experts) for each in paths)

    def _sides(self, path: str) -> Shape:
        """The outputs and inputs of the adapter at a path, as far as it has factors."""
        a, b = (
            self._shapes.get(self._keys.get(path + end, ""), ()) for end in (FACTOR_A, FACTOR_B)
        )
        return (*b[:1], a[1]) if len(a) == 2 else ()


def _stored_shapes(path: Path) -> dict[str, Shape]:
    if not is_file(path):
        raise ConfigError(
            f"{path.parent} has no {WEIGHTS}. Pickled weights are not read: load the adapter in "
            "PEFT and call save_pretrained."
        )
    try:
        with safe_open(path, "numpy") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"{path} is unreadable, truncated or damaged: {error}.") from error
