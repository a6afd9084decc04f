"""A parallel map keeps its order, and takes only a few items ahead of its caller."""

import itertools
import threading

import pytest

from taskdata.system.parallel import pause, thread_map


def test_an_endless_input_is_mapped_in_order_and_taken_only_as_needed():
    numbers = itertools.count()
    results = thread_map(str, numbers, 2)
    assert list(itertools.islice(results, 50)) == [str(number) for number in range(50)]
    results.close()
    assert 50 < next(numbers) < 70


def test_an_error_ends_the_jobs_before_it_that_still_wait():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        list(thread_map(lambda number: pause(30 / number), [1, 0], 2))
    assert set(threading.enumerate()) <= before
