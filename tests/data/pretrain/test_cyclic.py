"""Each rank gets the samples that Megatron's samplers give it."""

from dataclasses import replace

import pytest

from megatron_lite.data.pretrain.cyclic import CyclicOrder, CyclicSampler
from megatron_lite.data.pretrain.samples import rows_for_rank
from tests.data.support import (
    A,
    B,
    data_config,
    train,
)
from tests.support import golden


@pytest.mark.parametrize("case", golden("samplers")["cases"])
def test_each_rank_gets_the_microbatches_of_megatrons_sampler(case):
    total, start = case["total_samples"], case["consumed_samples"]
    order = CyclicOrder(total, case["micro_batch_size"], case["dp"], case["data_sharding"])
    sample_at = CyclicSampler(order).sample_at if case["dataloader_type"] == "cyclic" else int
    rest_of_epoch = range(start, start - start % order.epoch_length + order.epoch_length)
    # Without sharding Megatron can give the first ranks a microbatch more than the others.
    common = min(map(len, case["microbatches_per_rank"]))
    for rank, expected in enumerate(case["microbatches_per_rank"]):
        mine = rows_for_rank(rest_of_epoch, case["micro_batch_size"], rank, case["dp"])
        assert [list(map(sample_at, rows)) for rows in mine] == expected[:common]


def test_the_cyclic_loader_permutes_the_blend(tmp_path):
    single = data_config(tmp_path, A, B, weights=(3, 1), dp=2)
    dataset = train(single, 6)[0]
    rows = train(replace(single, data=replace(single.data, dataloader_type="cyclic")), 12)[0]
    sampler = CyclicSampler(CyclicOrder(48, 2, 2, True))
    assert rows == [dataset[sampler.sample_at(position)] for position in range(96)]
