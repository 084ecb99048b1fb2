"""Properties of the plan: who orthogonalises each matrix, and where its pieces come from."""

import math
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.optim.muon_plan import Place, assign_rounds, pieces_of
from megatron_lite.spec.muon import Matrix
from megatron_lite.spec.tensors import ParamSpec

SIDES = st.sampled_from([1, 8, 24, 64, 200])


@given(st.lists(st.tuples(SIDES, SIDES), max_size=60), st.integers(1, 9), st.integers(1, 60_000))
def test_each_matrix_has_one_owner_and_the_ranks_keep_pace(shapes, ranks, budget):
    matrices = [Matrix((ParamSpec(str(n), s, "matrix", True),)) for n, s in enumerate(shapes)]
    rounds = assign_rounds(matrices, ranks, budget)
    assert Counter(matrix for each in rounds for _, matrix in each) == Counter(matrices)

    flops = [0] * ranks
    for each in rounds:
        elements = [0] * ranks
        for owner, matrix in each:
            short, long = sorted(matrix.shape)
            flops[owner] += 2 * short * short * long + short**3  # XX^T, then PX, and A^2
            elements[owner] += short * long
        assert max(elements) <= max(budget, *map(math.prod, shapes))
        assert max(flops) - min(flops) <= max(matrix.cost for matrix in matrices)


@given(st.data(), st.sampled_from([1, 2, 4]), st.integers(1, 5), st.booleans())
def test_the_pieces_cover_a_matrix_once_and_reach_every_copy(data, tp, replicas, blockwise):
    parts, places, end = [], [], data.draw(st.integers(0, 9))
    for number in range(data.draw(st.integers(1, 3))):
        shape = (4 * data.draw(st.integers(1, 3)), 3)
        heads = data.draw(st.sampled_from([None, 1, 2]))
        parts.append(ParamSpec(str(number), shape, "matrix", True, 0, heads))
        places.append(end)
        end += math.prod(parts[-1].local_shape(tp))
    length, holders = -(-end // replicas), data.draw(st.permutations(range(replicas)))
    blocks = min(part.tp_shards(tp) for part in parts) if blockwise else 1

    held = Counter()
    for matrix in (Matrix(tuple(parts), block, blocks) for block in range(blocks)):
        covered = []
        for piece in pieces_of(matrix, tp, [Place(start, length, holders) for start in places]):
            indices = range(end)[piece.in_bucket]
            assert {holders[index // length] for index in indices} == {piece.replica}
            held.update((piece.tp_rank, index) for index in indices)
            covered += [] if piece.is_copy else range(matrix.size)[piece.in_matrix]
        assert covered == list(range(matrix.size))
    assert held == Counter((rank, index) for rank in range(tp) for index in range(places[0], end))
