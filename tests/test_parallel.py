import threading
from functools import partial

import pytest

from haarcli import HaarError, parallel
from haarcli.parallel import parallel_map, run_concurrently


def test_run_concurrently_uses_all_threads():
    barrier, thread_ids = threading.Barrier(3, timeout=60), set()

    def record_thread():
        thread_ids.add(threading.get_ident())
        barrier.wait()

    for _ in range(3):
        thread_ids.clear()
        run_concurrently(record_thread, 3)
        assert len(thread_ids) == 3


def test_run_concurrently_reuses_workers():
    run_concurrently(lambda: None, 3)
    thread_count = threading.active_count()
    for _ in range(200):
        run_concurrently(lambda: None, 3)
    assert threading.active_count() <= thread_count


def test_run_concurrently_propagates_worker_exception():
    barrier, caller = threading.Barrier(2, timeout=60), threading.current_thread()

    def raise_in_worker():
        barrier.wait()
        if threading.current_thread() is not caller:
            raise KeyError("worker")

    with pytest.raises(KeyError, match="worker"):
        run_concurrently(raise_in_worker, 2)


def test_parallel_map_supports_nesting():
    sums = parallel_map(lambda n: sum(parallel_map(lambda m: n * m, range(5), 2)), range(20), 3)
    assert sums == [10 * n for n in range(20)]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        (
            "3:cpu,cpuacct:/docker/a\n0::/",
            {"cpu/cpu.cfs_quota_us": "500", "cpu/cpu.cfs_period_us": "1000"},
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        (None, {}, None),
    ],
)
def test_default_thread_count_honours_cpu_quota(tmp_path, monkeypatch, membership, files, expected):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(parallel, "read_cpu_quota", partial(parallel.read_cpu_quota, str(tmp_path)))
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    assert parallel.resolve_thread_count(None) == (expected or 64)
    assert parallel.resolve_thread_count(5) == 5


@pytest.mark.parametrize("threads", [0, 257, 1.5, "2"])
def test_thread_count_rejects_invalid_value(threads):
    with pytest.raises(HaarError, match=f"threads must be .* from 1 to 256, not {threads!r}"):
        parallel.resolve_thread_count(threads)
