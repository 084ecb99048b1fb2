"""Reading ahead keeps the order, stays bounded, and never hides a failure."""

import itertools
import threading

import pytest

from megatron_lite.data.prefetch import Prefetcher
from megatron_lite.errors import DataError


def test_items_come_in_order_and_then_end():
    items = Prefetcher(range(50))
    assert list(items) == list(range(50))
    assert list(items) == []


def test_a_failure_comes_after_the_items_before_it_and_is_not_the_end():
    def failing():
        yield 1
        raise DataError("bad row")

    items = Prefetcher(failing())
    assert next(items) == 1
    for _ in range(2):
        with pytest.raises(DataError, match="bad row"):
            next(items)


def test_it_reads_ahead_by_its_depth_and_stops_when_closed():
    made, is_ahead = [], threading.Event()

    def endless():
        for number in itertools.count():
            made.append(number)
            if number == 2:
                is_ahead.set()
            yield number

    items = Prefetcher(endless(), depth=2)
    assert next(items) == 0
    assert is_ahead.wait(60)
    items.close()
    assert made == [0, 1, 2]
    assert list(items) == []
