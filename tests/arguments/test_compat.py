"""Megatron's flags that are not implemented are listed, or refused by name."""

from megatron_lite.arguments.compat import REFUSED
from tests.arguments.support import (
    PRETRAIN,
    parsed,
    refusal,
)


def test_hints_change_nothing_and_are_listed_once():
    hints = (
        "--use-flash-attn --DDP-impl local --cp-comm-type p2p a2a --no-load-rng --use-flash-attn"
    )
    invocation = parsed(PRETRAIN, hints)
    assert invocation.config == parsed(PRETRAIN).config
    (note,) = invocation.notes
    assert note.endswith(": --DDP-impl --cp-comm-type --no-load-rng --use-flash-attn")


def test_every_refused_flag_is_named_with_its_reason():
    for reason, patterns in REFUSED.items():
        names = [pattern.replace("*", "anything") for pattern in patterns.split()]
        lines = refusal(PRETRAIN, *(f"{name} 1" for name in names)).splitlines()
        for name, line in zip(names, lines, strict=True):
            assert line.startswith(f"{name} is not supported: {reason}.")
