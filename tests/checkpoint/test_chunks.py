"""Chunks cover a tensor exactly once, and fused tensors split into their parts."""

from itertools import pairwise

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.checkpoint.chunks import FusedTensor, StoredChunk, covers_once, read_rows
from megatron_lite.spec.tensors import ParamSpec
from tests.checkpoint.fuzzing import spans


@given(st.lists(st.tuples(spans(3), spans(2)), max_size=4))
def test_coverage_means_every_element_exactly_once(regions):
    counts = np.zeros((3, 2))
    for region in regions:
        counts[region] += 1
    boxes = [((r.start, c.start), (r.stop - r.start, c.stop - c.start)) for r, c in regions]
    assert covers_once((3, 2), boxes) == (counts == 1).all()


@given(st.integers(1, 3), st.lists(st.integers(1, 3), min_size=1, max_size=3), st.data())
def test_a_fused_tensor_splits_into_its_parts_wherever_its_chunks_are_cut(groups, heights, data):
    parts = [ParamSpec(str(j), (groups * h, 2), "matrix", True) for j, h in enumerate(heights)]
    values = [100 * j + torch.arange(groups * h * 2.0).view(-1, 2) for j, h in enumerate(heights)]
    whole = torch.cat([v.view(groups, -1, 2) for v in values], 1).flatten(0, 1)
    cuts = sorted({0, len(whole), *data.draw(st.lists(st.integers(0, len(whole)), max_size=3))})
    stored = [StoredChunk((a, 0), (b - a, 2), whole[a:b].__getitem__) for a, b in pairwise(cuts)]
    fused = FusedTensor(parts, groups)
    assert fused.shape == whole.shape
    for part, expected in zip(parts, values, strict=True):
        assert torch.equal(read_rows(fused.split(stored)[part.name], part.shape), expected)
