import threading
from functools import partial
from itertools import count

import pytest

from haarcli.batch.scheduling import submit_in_order


def test_scheduler_runs_concurrently_and_preserves_order():
    barrier = threading.Barrier(3, timeout=30)

    def compute_square(number):
        barrier.wait()
        return number * number

    futures = submit_in_order(
        ((number, partial(compute_square, number)) for number in range(30)),
        thread_count=3,
        tasks_per_thread=2,
    )
    assert [(key, future.result()) for key, future in futures] == [(n, n * n) for n in range(30)]


def test_scheduler_bounds_prefetch_and_closes_infinite_source():
    generated, source_closed = [], threading.Event()

    def generate_tasks():
        try:
            for number in count():
                generated.append(number)
                yield number, int
        finally:
            source_closed.set()

    futures = submit_in_order(generate_tasks(), thread_count=2, tasks_per_thread=2)
    for number, future in futures:
        future.result()
        assert len(generated) <= number + 5
        if number == 200:
            futures.close()
    assert source_closed.wait(30)


def test_scheduler_propagates_source_error():
    with pytest.raises(ZeroDivisionError):
        list(submit_in_order(((1 / number, int) for number in (1, 0)), thread_count=2, tasks_per_thread=2))
