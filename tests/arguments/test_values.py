"""The types of the flags' values."""

import pytest

from megatron_lite.arguments.table import FLAGS
from megatron_lite.arguments.values import Float, Integer, SignedFloat
from tests.arguments.support import PRETRAIN, parsed, refusal


@pytest.mark.parametrize("word", ["nan", "inf", "-1", "1e999999999", "", "ten", "sNaN"])
def test_no_number_may_be_absurd(word):
    for flag in FLAGS:
        if isinstance(flag.value_type, Integer | Float):
            with pytest.raises(Exception, match="expected"):
                flag.read([word] * (3 if flag.nargs == 3 else 1))


def test_no_number_that_reaches_a_tensor_may_be_beyond_fp32():
    for flag in FLAGS:
        if isinstance(flag.value_type, Float | SignedFloat) and flag.name != "--clip-grad":
            assert refusal(PRETRAIN, flag.name, "3.5e38").startswith(f"{flag.name}: expected a ")
    assert parsed(PRETRAIN, "--clip-grad 1e300").config.optimizer.clip_grad == 1e300


@pytest.mark.parametrize(
    "flag", ["--loss-scale", "--initial-loss-scale", "--min-loss-scale", "--adam-eps"]
)
def test_the_refusal_gives_the_limit(flag):
    assert "fp32 can hold, at most 3.4e+38, not '1e300'" in refusal(PRETRAIN, flag, "1e300")
    assert "fp32 can hold, at least 1.2e-38, not '1e-300'" in refusal(PRETRAIN, flag, "1e-300")
