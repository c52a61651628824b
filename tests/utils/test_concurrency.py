import itertools
import threading

import pytest

from tiif_ray.utils.concurrency import map_in_threads


def test_calls_overlap_and_results_keep_their_order():
    barrier = threading.Barrier(4, timeout=30)

    def square_together(value):
        barrier.wait()
        return value**2

    assert list(map_in_threads(square_together, range(40), 4)) == [n**2 for n in range(40)]


def test_input_is_consumed_only_a_few_values_ahead():
    values = itertools.count()
    assert next(map_in_threads(str, values, 4)) == "0"
    assert next(values) < 12


def test_error_is_raised_after_the_results_that_precede_it():
    results = map_in_threads(lambda value: 6 // value, [1, 2, 0, 3], 4)
    assert [next(results), next(results)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
