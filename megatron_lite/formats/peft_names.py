"""Hugging Face's names of linear layers, such as `q_proj`, read from the table of families."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from megatron_lite.formats.hf_families import MODEL_FAMILIES

ALL_LINEAR = "all-linear"
EMBEDDINGS = ("embed_tokens", "wte", "embed_in")
OUTPUTS = ("lm_head", "embed_out")
ROUTER, EXPERTS = "mlp.router", "mlp.experts"


@cache
def modules_by_path() -> dict[str, set[str]]:
    """For each path within a layer of any family, our modules. Experts' paths have no number."""
    found = defaultdict(set)
    for family in MODEL_FAMILIES.values():
        for ours, theirs in (family.modules | family.other_spelling | family.tensors).items():
            if not ours.endswith(".bias"):
                found[_bare(theirs)].add(_bare(ours).removeprefix("mtp."))
    return dict(found)


def split_layer(path: str) -> tuple[int | None, str]:
    """The layer number in a path such as `model.layers.3.mlp.up_proj`, and what follows it."""
    if match := re.fullmatch(r"(?:\w+\.){0,4}?(?:layers|h)\.([0-9]{1,9})\.(.+)", path):
        return int(match[1]), match[2]
    return None, path


def modules_named(name: str, present: Iterable[str]) -> list[str]:
    """Those of our modules whose path ends in `name` in some family, which is PEFT's rule."""
    ends = (ours for path, ours in modules_by_path().items() if _ends_in(path, _bare(name)))
    named = set().union(*ends)
    is_all_experts = _ends_in(EXPERTS, name)
    return [m for m in present if m in named or (is_all_experts and m.startswith(EXPERTS))]


def default_modules(present: Iterable[str]) -> list[str]:
    return [module for module in present if not module.startswith((ROUTER, EXPERTS))]


def usual_name(module: str) -> str:
    """For messages: the name that Llama and its kin give a module."""
    paths = [path for path, ours in modules_by_path().items() if ours == {module}]
    path = min(paths, key=lambda path: not path.endswith("_proj"), default=module)
    return path.removeprefix("self_attn.").removeprefix("mlp.")


def _bare(path: str) -> str:
    return path.replace(".{e}", "").removesuffix(".weight")


def _ends_in(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")
