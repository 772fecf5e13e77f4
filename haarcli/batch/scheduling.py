"""A parallel map over a possibly infinite task stream, with bounded prefetching and ordered results."""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue


def submit_in_order[Key, Result](
    tasks: Iterator[tuple[Key, Callable[[], Result]]], thread_count: int, tasks_per_thread: int
) -> Generator[tuple[Key, Future[Result]]]:
    """Run the tasks on `thread_count` workers, and yield each key and future in input order.

    At most `thread_count * tasks_per_thread` tasks are submitted and not yet consumed. A producer thread
    advances `tasks`, which may decode video, so that the caller's thread is free to write.
    Closing the generator does not wait for running tasks.
    """
    workers = ThreadPoolExecutor(thread_count, thread_name_prefix="haar-worker")
    submitted: SimpleQueue[tuple[Key, Future[Result]] | None] = SimpleQueue()
    free_slots = threading.Semaphore(thread_count * tasks_per_thread)
    closed = threading.Event()

    def submit_tasks() -> None:
        try:
            for key, task in tasks:
                free_slots.acquire()
                if closed.is_set():
                    return
                submitted.put((key, workers.submit(task)))
        finally:
            submitted.put(None)

    producer = ThreadPoolExecutor(1, thread_name_prefix="haar-reader")
    try:
        producer_future = producer.submit(submit_tasks)
        while item := submitted.get():
            yield item
            free_slots.release()
        producer_future.result()
    finally:
        closed.set()
        free_slots.release()
        for executor in (workers, producer):
            executor.shutdown(wait=False, cancel_futures=True)
