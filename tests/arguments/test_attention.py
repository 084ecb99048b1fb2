"""The flags of sliding windows, sinks and the soft cap."""

from dataclasses import replace

import pytest

from megatron_lite.arguments.flag import Flags
from megatron_lite.arguments.model import model_from_pretrained
from megatron_lite.arguments.table import FLAGS
from megatron_lite.errors import ConfigError
from tests.arguments.support import PRETRAIN, parsed, refusal
from tests.support import LLAMA

WINDOW, SKIP = "--window-size", "--window-attn-skip-freq"


@pytest.mark.parametrize(
    ("flags", "window", "pattern", "note"),
    [
        (f"{WINDOW} 7,0", 7, (), None),
        (f"{WINDOW} '(0, 0)'", 0, (), None),
        (f"{WINDOW}=-1,0", None, (), None),
        (f"{WINDOW} -1,0", None, (), None),
        (f"{WINDOW} 7,0 {SKIP} 2", 7, (1, 0, 1, 0), None),
        (f"{WINDOW} 7,0 {SKIP} 5", 7, (), None),
        (f"{WINDOW} 7,0 {SKIP} [0]+[1]*3", 7, (0, 1, 1, 1), None),
        (f"{WINDOW} 7,0 {SKIP} 1", None, (), f"{WINDOW} has no effect, as {SKIP} leaves no layer"),
        (f"{SKIP} 2", None, (), f"{SKIP} has no effect without {WINDOW}"),
    ],
)
def test_windows_mean_what_they_do_in_megatron(flags, window, pattern, note):
    result = parsed(PRETRAIN, flags)
    model = result.config.model
    assert (model.window_size, model.window_attn_skip_freq) == (window, pattern)
    assert [line[: len(note)] for line in result.notes] == ([note] if note else [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{WINDOW} 128", "a window of 128 tokens is 127,0"),
        (f"{WINDOW} 1,0,0", "a window of 128 tokens is 127,0"),
        (f"{WINDOW} 1.5,0", "not '1.5,0'"),
        (f"{WINDOW} 64,64", "attention is causal, so no key is to the right; give 64,0"),
        (f"{WINDOW} 7,0 {SKIP} [1,0]", "lists 2 layers; give a 0 or 1 for each of the model's 4"),
        ("--softmax-type sinks", "choose from vanilla, off-by-one, learnable"),
        ("--attn-logit-softcapping 0", "expected a number above 0"),
    ],
)
def test_a_mistake_names_the_fix(flags, message):
    assert message in refusal(PRETRAIN, flags)


def test_a_pretrained_models_windows_may_be_repeated_but_not_changed():
    model = replace(LLAMA, num_layers=2, window_size=7, window_attn_skip_freq=(1, 0))

    def with_flags(given):
        return model_from_pretrained(Flags(FLAGS, given), model, "the source")

    assert with_flags({WINDOW: "7,0", SKIP: 2}) == with_flags({SKIP: (1, 0)}) == model
    for given, typed in (({WINDOW: "8,0"}, f"{WINDOW} 8,0"), ({SKIP: 3}, f"{SKIP} 3")):
        with pytest.raises(ConfigError, match=f"^{typed} conflicts with the source"):
            with_flags(given)
