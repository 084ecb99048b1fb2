"""The types of the flags' values."""

import pytest

from megatron_lite.arguments.table import FLAGS
from megatron_lite.arguments.values import Float, Integer


@pytest.mark.parametrize("word", ["nan", "inf", "-1", "1e999999999", "", "ten", "sNaN"])
def test_no_number_may_be_absurd(word):
    for flag in FLAGS:
        if isinstance(flag.value_type, Integer | Float):
            with pytest.raises(Exception, match="expected"):
                flag.read([word] * (3 if flag.nargs == 3 else 1))
