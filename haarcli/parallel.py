"""Worker threads and child processes. Kernels release the GIL, so threads run on all cores."""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any
lazy import pickle
lazy import subprocess
lazy import tempfile

from haarcli.errors import HaarError
from haarcli.ranges import Range

MAX_THREADS = 256  # each thread has scratch buffers, so a mistyped count could exhaust the memory
# A child reads the parent's module path first, since unpickling the call imports haarcli.
_CHILD_PROGRAM = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
function, arguments = pickle.load(sys.stdin.buffer)
function(*arguments)
"""


@cache
def read_cpu_quota(root: str = "/") -> int | None:
    """Return the lowest CPU quota of this process's cgroups and their ancestors, rounded up to whole cores.

    `root` is the directory that contains proc and sys. The result is None if there is no quota.
    """
    quotas = []
    with suppress(OSError, ValueError):
        for line in os.fsdecode(Path(root, "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, group_path = line.split(":", 2)
            if not controllers:  # cgroup v2
                mount, names = "sys/fs/cgroup", ["cpu.max"]
            elif "cpu" in controllers.split(","):
                mount, names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            # A container may have its cgroup mounted as the root, so deeper paths need not exist.
            group = Path(group_path.lstrip("/"))
            for ancestor in (group, *group.parents):
                with suppress(OSError, ValueError):  # v2 writes "max" for no quota, and v1 writes -1
                    fields = b" ".join(Path(root, mount, ancestor, name).read_bytes() for name in names)
                    quota, period = map(int, fields.split())
                    if quota > 0 and period > 0:
                        quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def resolve_thread_count(threads: int | None) -> int:
    """Validate and return `threads`. The default is the core count that affinity and CPU quota allow."""
    if threads is None:
        return min(os.process_cpu_count() or 1, read_cpu_quota() or MAX_THREADS, MAX_THREADS)
    Range(1, MAX_THREADS, is_integer=True).check_value("threads", threads)
    return threads


def split_range(count: int, parts: int, multiple: int) -> list[range]:
    """Split `range(count)` into at most `parts` similar chunks, each starting at a multiple of `multiple`."""
    chunk_size = max(1, -(-count // (parts * multiple))) * multiple
    return [range(start, min(start + chunk_size, count)) for start in range(0, count, chunk_size)]


class _Task:
    """A call for a worker thread.

    The worker holds `lock` during the call. The submitter acquires `lock` and never releases it, which waits
    for a running task and cancels a pending task.
    """

    __slots__ = ("error", "function", "lock")

    def __init__(self, function: Callable[[], object]) -> None:
        self.function: Callable[[], object] | None = function
        self.lock = threading.Lock()
        self.error: BaseException | None = None


_idle_queues: list[SimpleQueue[_Task]] = []  # the task queue of each idle worker

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_queues.clear)


def _run_worker(queue: SimpleQueue[_Task]) -> None:
    while True:
        task = queue.get()
        if task.lock.acquire(blocking=False):
            try:
                if task.function:
                    task.function()
            except BaseException as error:
                task.error = error
            task.lock.release()


def _acquire_worker() -> SimpleQueue[_Task]:
    """Return the queue of an idle worker, or of a new worker."""
    try:
        return _idle_queues.pop()
    except IndexError:
        queue: SimpleQueue[_Task] = SimpleQueue()
        threading.Thread(target=_run_worker, args=(queue,), name="haar", daemon=True).start()
        return queue


def _release_workers(assignments: list[tuple[SimpleQueue[_Task], _Task]]) -> None:
    for queue, task in assignments:
        task.lock.acquire()
        task.function = None  # or the idle worker would keep the function's closure alive
        _idle_queues.append(queue)


def run_concurrently(work: Callable[[], object], threads: int) -> None:
    """Call `work` in this thread, and in each of `threads - 1` workers that starts before that call returns.

    A round trip through `ThreadPoolExecutor` takes as long as a scan of 100,000 pixels.
    """
    assignments = [(_acquire_worker(), _Task(work)) for _ in range(threads - 1)]
    for queue, task in assignments:
        queue.put(task)
    try:
        work()
    except Exception:  # KeyboardInterrupt does not wait for the workers
        _release_workers(assignments)
        raise
    _release_workers(assignments)
    for _, task in assignments:
        if task.error:
            raise task.error


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """Return `function(item)` for each of `items`, in order. `threads` includes the calling thread."""
    if threads == 1 or len(items) <= 1:
        return [function(item) for item in items]
    results: dict[int, Result] = {}
    pending_indices = iter(range(len(items)))

    def process_items() -> None:
        try:
            for index in pending_indices:
                results[index] = function(items[index])
        finally:
            for _ in pending_indices:  # after an exception, this stops the other threads
                pass

    run_concurrently(process_items, min(threads, len(items)))
    return [results[index] for index in range(len(items))]


def get_child_command() -> list[str]:
    """Return the command line of an interpreter that runs the call on its standard input."""
    # In a frozen or embedded application, `sys.executable` would start that application again.
    if not Path(sys.executable or "").name.lower().startswith("python"):
        raise HaarError(f"cannot start Python: sys.executable is {sys.executable!r}")
    return [sys.executable, "-P", "-c", _CHILD_PROGRAM]


def write_child_call(file: IO[bytes], function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    """Write the standard input of `get_child_command`."""
    pickle.dump([*map(os.fspath, sys.path)], file)
    pickle.dump((function, arguments), file)


@contextmanager
def start_process(
    function: Callable[..., object],
    arguments: tuple[Any, ...],
    stderr: int,
    environment: dict[str, str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Call `function` in a new interpreter, which is killed when the block ends.

    Unlike `multiprocessing`, this does not import the user's main script again.
    """
    command = get_child_command()
    try:
        with tempfile.TemporaryFile() as file:
            write_child_call(file, function, arguments)
            file.seek(0)
            process = subprocess.Popen(
                command, stdin=file, stdout=subprocess.DEVNULL, stderr=stderr, env=environment
            )
    except OSError as error:
        raise HaarError(f"cannot start Python: {error}") from error
    with process:
        try:
            yield process
        finally:
            process.kill()
