"""Megatron's --pipeline-model-parallel-layout: its grammar, and its fit to a model.

`E` is the embedding, `t` a layer, `m` an MTP layer and `L` the loss, and `|` ends a stage. The
config holds the layout written out, as in `Ett|ttt|tmL`.
"""

import re
from argparse import ArgumentTypeError
from dataclasses import dataclass

from megatron_lite.arguments.parser import shorten
from megatron_lite.config import ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.layout_checks import nearest_multiples

LAYOUT_FLAG = "--pipeline-model-parallel-layout"
MAX_LENGTH = 200_000  # characters as typed
MAX_SYMBOLS = 30_000  # written out: room for the most layers, each on a stage of its own
MAX_NESTING = 16

_EXAMPLE = "'Et*2|(tt|)*5t|tmL'"
_NAMES = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}


@dataclass(frozen=True)
class PipelineLayout:
    """The flag's value type. It reads Megatron's string, or its list of each stage's names."""

    metavar: str = "LAYOUT"

    def __call__(self, word: str) -> str:
        try:
            if len(word) > MAX_LENGTH:
                raise ValueError(f"has over {MAX_LENGTH:,} characters")
            text = re.sub(r"[\s\"']", "", word)
            return _expand(_from_list(text) if text.startswith("[") else text.replace(",", ""))
        except ValueError as error:
            raise ArgumentTypeError(
                f"{shorten(word)!r} {error}; write it as in {_EXAMPLE}, where E is the embedding, "
                "t a layer, m an MTP layer, L the loss and | the end of a stage"
            ) from None


def check_pipeline_layout(layout: str, model: ModelConfig, pp: int) -> None:
    stages, symbols = layout.split("|"), layout.replace("|", "")
    if not (re.fullmatch("Et*m*L", symbols) and layout[0] + layout[-1] == "EL"):
        fault = "must begin with E and end with L, have no other E or L, and have no t after an m"
    elif (count := symbols.count("t")) != model.num_layers:
        fault = f"has {count} layers (t), and --num-layers is {model.num_layers}; make them equal"
    elif (count := symbols.count("m")) != model.mtp_num_layers:
        fault = (
            f"has {count} MTP layers (m), and --mtp-num-layers is {model.mtp_num_layers}; make "
            "them equal"
        )
    elif sum("m" in stage for stage in stages) > 1:
        fault = "has MTP layers (m) on several stages; put them all on one"
    elif len(stages) % pp:
        fault = (
            f"has {len(stages)} stages, which is no multiple of --pipeline-model-parallel-size "
            f"{pp}; give it {nearest_multiples(len(stages), pp)} stages, of which any may be empty"
        )
    else:
        return
    raise ConfigError(f"{LAYOUT_FLAG} {shorten(layout)!r} {fault}.")


def _from_list(text: str) -> str:
    """`[[embedding,decoder],[],[loss]]` as `Et||L`."""
    if not re.fullmatch(r"\[(\[[\w,]*+\],?)*+\]", text):
        raise ValueError("is no list of lists of names")
    stages = [re.findall(r"\w+", stage) for stage in re.findall(r"\[([\w,]*)\]", text.lower())]
    for name in (name for stage in stages for name in stage if name not in _NAMES):
        raise ValueError(f"has {shorten(name)!r}, which is none of {', '.join(_NAMES)}")
    return "|".join("".join(_NAMES[name] for name in stage) for stage in stages)


def _expand(text: str) -> str:
    """Write out each `*N`, which repeats the symbol or the bracketed group before it."""
    symbols: list[str] = []
    open_groups: list[int] = []  # where each begins in `symbols`
    repeatable = None  # where the last symbol or group begins
    written = 0  # those that `*0` removed included, which bounds the time too
    for token in re.findall(r"\*[0-9]{1,9}|.", text):
        if token in ("E", "t", "m", "L", "|"):
            repeatable, written = len(symbols), written + 1
            symbols.append(token)
        elif token == "(":
            open_groups.append(len(symbols))
            repeatable = None
        elif token == ")" and open_groups:
            repeatable = open_groups.pop()
        elif token[1:] and repeatable is not None:
            times = int(token[1:])
            written += (len(symbols) - repeatable) * max(times - 1, 0)
            if written <= MAX_SYMBOLS:
                symbols[repeatable:] *= times
            repeatable = None
        else:
            raise ValueError(f"has an unexpected {token!r}")
        if len(open_groups) > MAX_NESTING:
            raise ValueError(f"has brackets nested over {MAX_NESTING} deep")
        if written > MAX_SYMBOLS:
            raise ValueError(f"stands for over {MAX_SYMBOLS:,} symbols")
    if open_groups:
        raise ValueError("has a ( that is not closed")
    if not symbols:
        raise ValueError("is empty")
    return "".join(symbols)
