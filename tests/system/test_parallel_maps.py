"""A parallel map keeps its order, and takes only a few items ahead of its caller."""

import itertools
import threading
from types import SimpleNamespace

import pytest

from taskdata.system import parallel
from taskdata.system.parallel import pause, thread_map, thread_map_if_slow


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


def done_by_caller(monkeypatch, costs):
    """For each item, whether it stayed in this thread. It takes seconds of (CPU, waiting)."""
    clock = SimpleNamespace(used=0.0, now=0.0, monotonic=parallel.time.monotonic)
    clock.thread_time, clock.perf_counter = lambda: clock.used, lambda: clock.now
    monkeypatch.setattr(parallel, "time", clock)

    def work(number):
        if is_here := threading.current_thread() is threading.main_thread():
            clock.used, clock.now = clock.used + costs[number][0], clock.now + sum(costs[number])
        return number, is_here

    numbers, stayed = zip(*thread_map_if_slow(work, range(len(costs)), 4), strict=True)
    assert numbers == tuple(range(len(costs)))
    return stayed


QUICK, WAITING, HEAVY = (3e-5, 0), (3e-5, 1e-3), (4e-3, 0)


def test_quick_items_stay_in_the_callers_thread_despite_a_hitch(monkeypatch):
    assert all(done_by_caller(monkeypatch, [*[QUICK] * 1000, (0, 0.1), *[QUICK] * 1000]))


@pytest.mark.parametrize("slow", [WAITING, HEAVY])
def test_slow_items_go_to_threads_and_quick_ones_come_back(monkeypatch, slow):
    stayed = done_by_caller(monkeypatch, [*[QUICK] * 100, *[slow] * 600, *[QUICK] * 2000])
    assert all(stayed[:100])
    assert sum(stayed[100:700]) < 30
    assert all(stayed[-500:])
