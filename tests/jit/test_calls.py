"""The object-code cache, error status and bounds checks, on a copy of the package with an added kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import haarcli
from haarcli.jit import PackedArguments, allocate_aligned

KERNEL_SOURCE = """
from numba import types
from haarcli.jit.compiler import jit
from haarcli.jit.simd import broadcast_scalar, load_vector, reduce_add, store_vector
from haarcli.probe.layout import ADDEND

@jit
def check_index(index):
    for _ in range(0, 1, index - 3):  # raises ValueError for a step of zero
        pass
    return index

@jit
def compute_sum(values, load_index, store_index):
    store_vector(values, check_index(store_index), broadcast_scalar(types.int32, 1))
    return reduce_add(load_vector(values, load_index)) + max(ADDEND, 0)
"""
SCRIPT_PREFIX = """
import logging, sys, numpy as np
from pathlib import Path
from haarcli.jit import Kernel
logging.basicConfig(level=logging.INFO)
kernel, values = Kernel("probe.kernels.compute_sum"), np.zeros(20, np.int32)

def print_result(function, *arguments):
    try:
        print(function(values, *arguments))
    except Exception as error:
        print(type(error).__name__)
"""
SCRIPT_SUFFIX = '\nprint("compiled" if "numba" in sys.modules else "cached")'
DEFAULT_CALL = "print_result(kernel, 0, 0)"


class Installation:
    def __init__(self, root):
        self.root = root
        self.probe_directory = root / "haarcli" / "probe"
        self.cache_home = root / "cache"

    def run_script(self, body=DEFAULT_CALL, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        environment |= {"XDG_CACHE_HOME": str(self.cache_home), "PYTHONDONTWRITEBYTECODE": "1"} | variables
        command = [sys.executable, "-c", SCRIPT_PREFIX + body + SCRIPT_SUFFIX]
        process = subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        self.stderr = process.stderr
        return process.stdout.split()

    def list_object_files(self):
        return sorted(self.root.rglob("*.o"))


@pytest.fixture(scope="module")
def warm_installation(tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("warm"))
    ignored = shutil.ignore_patterns("__pycache__", "bundled")
    shutil.copytree(Path(haarcli.__file__).parent, installation.root / "haarcli", ignore=ignored)
    installation.probe_directory.mkdir()
    (installation.probe_directory / "kernels.py").write_text(KERNEL_SOURCE)
    (installation.probe_directory / "layout.py").write_text("ADDEND = 1\n")
    assert installation.run_script() == ["17", "compiled"]
    assert "Compiling" in installation.stderr
    return installation


@pytest.fixture
def installation(warm_installation, tmp_path):
    return Installation(shutil.copytree(warm_installation.root, tmp_path / "copy"))


def test_warm_process_skips_numba_import_and_logging(installation):
    assert installation.run_script() == ["17", "cached"]
    assert installation.stderr == ""


def test_cache_uses_user_cache_directory(warm_installation):
    (path,) = warm_installation.list_object_files()
    assert path.parent == warm_installation.cache_home / "haarcli"


def test_cache_detects_edit_with_same_size_and_mtime(installation):
    source = installation.probe_directory / "layout.py"
    status = source.stat()
    source.write_text("ADDEND = 2\n")
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert installation.run_script() == ["18", "compiled"]


def test_cache_detects_moved_source(installation):
    """The move changes neither the sources' contents nor their sorted order."""
    directory = installation.probe_directory
    (directory / "new_layout.py").write_text("ADDEND = 2\n")
    assert installation.run_script() == ["17", "compiled"]
    (directory / "layout.py").rename(directory / "last_layout.py")
    (directory / "new_layout.py").rename(directory / "layout.py")
    assert installation.run_script() == ["18", "compiled"]


def test_cache_discards_code_compiled_after_concurrent_edit(installation):
    """The first call fixes the process's source hash. The second has new argument types, so it compiles."""
    edit = 'Path("haarcli/probe/layout.py").write_text("ADDEND = 2")'
    body = f"{DEFAULT_CALL}\n{edit}\nprint_result(kernel, 0.0, 0)"
    object_files = installation.list_object_files()
    assert installation.run_script(body) == ["17", "18", "compiled"]
    assert installation.list_object_files() == object_files


@pytest.mark.parametrize("variables", [{"NUMBA_CPU_NAME": "generic"}, {"NUMBA_OPT": "0"}], ids=str)
def test_cache_key_includes_compiler_settings(installation, variables):
    assert installation.run_script(**variables) == ["17", "compiled"]
    assert len(installation.list_object_files()) == 2
    assert installation.run_script() == ["17", "cached"]


@pytest.mark.parametrize("size_fraction", [0, 0.9], ids=["empty", "truncated"])
def test_cache_replaces_corrupt_file(installation, size_fraction):
    (path,) = installation.list_object_files()
    os.truncate(path, int(path.stat().st_size * size_fraction))
    assert installation.run_script() == ["17", "compiled"]
    assert installation.run_script() == ["17", "cached"]


def test_compiler_ignores_numba_disable_jit(installation):
    shutil.rmtree(installation.cache_home)
    assert installation.run_script(NUMBA_DISABLE_JIT="1") == ["17", "compiled"]


def test_kernel_runs_with_unwritable_cache(installation):
    shutil.rmtree(installation.cache_home)
    installation.cache_home.touch()  # unlike permissions, a regular file also blocks root
    assert installation.run_script() == ["17", "compiled"]


def test_kernel_reports_exception_from_callee(installation):
    body = "for store_index in (3, 0): print_result(kernel, 0, store_index)"
    assert installation.run_script(body) == ["RuntimeError", "17", "cached"]


def test_bounds_checks_detect_off_by_one_vector_access(installation):
    body = "for indices in (4, 4), (5, 0), (-1, 0), (0, 5), (0, -1), (0, 3): print_result(kernel, *indices)"
    expected = ["17", *["IndexError"] * 4, "ValueError", "compiled"]
    assert installation.run_script(body, NUMBA_BOUNDSCHECK="1") == expected


@pytest.mark.parametrize(("bounds_check", "error_name"), [("0", "TypeError"), ("1", "ValueError")])
def test_kernel_rejects_strided_array(installation, bounds_check, error_name):
    body = f"values = np.zeros((5, 8), np.int32)[:, :4]\n{DEFAULT_CALL}"
    assert installation.run_script(body, NUMBA_BOUNDSCHECK=bounds_check)[0] == error_name


def test_packed_arguments_flatten_tuples_to_words():
    array = np.zeros(2, np.float32)
    packed = PackedArguments(-1, (array, np.int32(7)), 0.5)
    assert packed.type_codes == "#f#."
    assert np.frombuffer(packed.words, np.int64)[:3].tolist() == [-1, array.ctypes.data, 7]
    assert np.frombuffer(packed.words, np.float64)[3] == 0.5


@pytest.mark.parametrize("count", [1, 15, 1000])
def test_allocate_aligned_returns_zeros_on_cache_line(count):
    array = allocate_aligned(count, np.uint16)
    assert (array.ctypes.data % 64, array.tolist()) == (0, [0] * count)


BACKGROUND_SCRIPT = """
import time
from haarcli.jit import PackedArguments, calls, load_addresses
from haarcli.jit.code_cache import get_object_path
calls.resolve_thread_count = lambda _: 2
first, second = PackedArguments(values, 0.0, 0), PackedArguments(values.view(np.uint32), 0, 0)
compile_kernel, second_path = calls._compile_kernel, get_object_path(kernel.name, second.type_codes)

def compile_after_child(name, arguments):
    deadline = time.monotonic() + TIMEOUT
    while not second_path.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    print("parent")
    return compile_kernel(name, arguments)

calls._compile_kernel = compile_after_child
load_addresses([(kernel, first), (kernel, second)])
print(kernel(second))
"""


def test_second_process_compiles_last_kernel(installation):
    assert installation.run_script(f"TIMEOUT = 200{BACKGROUND_SCRIPT}") == ["parent", "17", "compiled"]


@pytest.mark.parametrize("executable", ["/missing/python3", ""])
def test_kernels_compile_without_second_process(installation, executable):
    body = f"TIMEOUT, sys.executable = 0, {executable!r}{BACKGROUND_SCRIPT}"
    assert installation.run_script(body) == ["parent", "parent", "17", "compiled"]
