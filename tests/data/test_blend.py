"""The vectorized blend gives Megatron's order, from any position."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data import blend


@given(
    st.lists(st.floats(1e-4, 1) | st.integers(1, 4), min_size=1, max_size=12),
    st.integers(0, 300),
    st.integers(0, 600),
)
def test_the_blend_equals_megatrons_sequential_loop(shares, start, length):
    weights, counts, expected_order = (
        blend.normalize_weights(shares),
        np.zeros(len(shares), np.int64),
        [],
    )
    for position in range(start + length):
        source = int(np.argmax(weights * max(position, 1) - counts))
        expected_order.append((source, counts[source]))
        counts[source] += 1
    sampler = blend.BlendSampler(weights)
    sampler.seek(start)
    assert list(zip(*sampler.take(length), strict=True)) == expected_order[start:]
    assert sampler.cursors.tolist() == counts.tolist()


def test_a_long_blend_gives_each_dataset_its_weight():
    sizes = np.array([300_000, 200_001, 7])
    assert (
        blend.samples_per_dataset(blend.normalize_weights(sizes), sizes.sum()).tolist()
        == sizes.tolist()
    )
