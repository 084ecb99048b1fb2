"""Host-device transfers: non-blocking copies, and the one read per step that does block."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_lite.parallel.group import Group


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # A copy from pageable memory would make the host wait for everything that is queued.
    pinned = tensor.pin_memory() if device.type == "cuda" else tensor
    return pinned.to(device, non_blocking=True)


def all_reduce_scalars(
    group: Group, on_device: Sequence[Tensor], *on_host: Sequence[float]
) -> list[list[float]]:
    """Sum lists of scalars over a group in fp64, with one all-reduce and one device read.

    A tensor with several elements stands for that many scalars.
    """
    scalars = torch.cat([tensor.double().flatten() for tensor in on_device])
    numbers = np.array([number for numbers in on_host for number in numbers], dtype=np.float64)
    totals = iter(
        group.all_reduce_(torch.cat([scalars, to_device(numbers, scalars.device)])).tolist()
    )
    return [list(islice(totals, len(values))) for values in (scalars, *on_host)]
