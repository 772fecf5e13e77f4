"""Time and memory measurement of subprocesses, for the benchmarks."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HAAR = Path(sys.executable).with_name("haar")


class ProcessResult(NamedTuple):
    seconds: float  # wall time
    megabytes: float  # peak resident memory
    lines: list[str]  # of standard output
    cpu_seconds: float


def run_process(*command: object, repeat_count: int = 1, quiet: bool = False) -> ProcessResult:
    """Return the median wall time, with the other results of the last run. `quiet` discards stderr."""
    arguments, times = list(map(str, command)), []
    for _ in range(repeat_count):
        with tempfile.TemporaryFile("w+") as output:
            start = time.perf_counter()
            process = subprocess.Popen(arguments, stdout=output, stderr=subprocess.DEVNULL if quiet else None)
            _, status, usage = os.wait4(process.pid, 0)
            times.append(time.perf_counter() - start)
            if status:
                raise SystemExit(f"exit status {os.waitstatus_to_exitcode(status)}: {arguments}")
            output.seek(0)
            lines = output.readlines()
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return ProcessResult(statistics.median(times), usage.ru_maxrss / 1024, lines, cpu_seconds)
