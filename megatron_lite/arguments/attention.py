"""The flags of attention's scores: sliding windows, sinks, the scale, the soft cap and the gate."""

from argparse import ArgumentTypeError
from dataclasses import dataclass
from typing import Any

from megatron_lite.arguments.flag import Flag, Flags
from megatron_lite.arguments.parser import shorten
from megatron_lite.arguments.values import (
    ABOVE_ZERO,
    SIZE,
    Choice,
    Integer,
    LayerPattern,
    check_pattern_length,
)

_WINDOW, _SKIP = "--window-size", "--window-attn-skip-freq"


@dataclass(frozen=True)
class WindowSize:
    """Megatron's `left,right`, in which -1 is no limit. The value is that text, tidied."""

    metavar: str = "LEFT,0"

    def __call__(self, word: str) -> str:
        try:
            sides = word.strip("\"' ()[]").split(",")
            left, right = map(Integer(-1, SIZE.maximum), sides)
        except (ValueError, ArgumentTypeError):
            raise ArgumentTypeError(
                f"expected the keys to the left and to the right of a query, not {shorten(word)!r}"
                "; a window of 128 tokens is 127,0"
            ) from None
        if right:
            raise ArgumentTypeError(
                f"attention is causal, so no key is to the right; give {left},0"
            )
        return f"{left},0"


# fmt: off
ATTENTION = (
    Flag(_WINDOW, WindowSize(), "sliding window: a query sees itself and LEFT earlier keys"),
    Flag(_SKIP, LayerPattern(), "every Nth layer, counted from 1, has full attention; or for each "
         "layer a 1 if it has the window, as in `([1]*5+[0])*4`", None),
    Flag("--softmax-type", Choice("vanilla", "off-by-one", "learnable"),
         "attention sinks: one more logit in each head's softmax, which is 0 or trained"),
    Flag("--softmax-scale", ABOVE_ZERO,
         "multiplies attention's scores (default 1 / sqrt(head size))", ours=True),
    Flag("--attn-logit-softcapping", ABOVE_ZERO, "a score s becomes X * tanh(s / X)"),
    Flag("--attention-output-gate", None, "multiply attention's output by a learned sigmoid gate"),
)
# fmt: on


def window_fields(flags: Flags, num_layers: int, window: int | None = None) -> dict[str, Any]:
    """The sliding window's `ModelConfig` fields. A field that has no effect keeps its default.

    `window` is that of a pretrained model, which stands in for the flag.
    """
    if flags.window_size:
        left = int(flags.window_size.partition(",")[0])
        window = None if left < 0 else left
    if window is None and _SKIP in flags.given:
        flags.notes.append(f"{_SKIP} has no effect without {_WINDOW}")
    pattern = () if window is None else _windowed_layers(flags, num_layers)
    if pattern and not any(pattern):
        flags.notes.append(f"{_WINDOW} has no effect, as {_SKIP} leaves no layer a window")
        window, pattern = None, ()
    return {"window_size": window, "window_attn_skip_freq": pattern}


def _windowed_layers(flags: Flags, num_layers: int) -> tuple[int, ...]:
    """--window-attn-skip-freq as a 0 or 1 for each layer. Empty if all layers have the window."""
    pattern: int | tuple[int, ...] | None = flags.window_attn_skip_freq
    if pattern is None:
        return ()
    if isinstance(pattern, int):
        pattern = tuple(int(layer % pattern != 0) for layer in range(1, num_layers + 1))
    check_pattern_length(_SKIP, pattern, num_layers)
    return () if all(pattern) else pattern
