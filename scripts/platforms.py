"""Run a selection of the tests on ARM Linux, under qemu, and on Windows, under Wine.

    python scripts/platforms.py [arm] [windows] [-- PYTEST ARGUMENTS]

Requires x86-64 Linux, Debian's packages qemu-user-static, wine and wine64, and micromamba. Downloads and
compiled kernels stay in the user's cache directory, so a second run repeats neither. Arguments after `--`
go to pytest: `--stepwise` resumes from the last failure, and paths replace the selection.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path

import platformdirs

ROOT = Path(__file__).resolve().parents[1]
CACHE_DIRECTORY = platformdirs.user_cache_path("haar-platforms")
PYTHON_VERSION = (ROOT / ".python-version").read_text(encoding="utf-8").strip()
TESTS = ["tests/test_platform.py", "tests/detection/test_against_opencv.py"]
# pip evaluates environment markers for the host, so it would omit colorama, which Windows requires.
TEST_REQUIREMENTS = ["opencv-python-headless>=4.14,<5", "pytest", "colorama"]
ARM_TAGS = [
    "manylinux_2_28_aarch64",
    "manylinux_2_27_aarch64",
    "manylinux_2_26_aarch64",
    "manylinux2014_aarch64",
]

type Interpreter = tuple[list[str], dict[str, str]]  # the command that starts Python, and its environment


def run_command(*command: object, **variables: str) -> None:
    subprocess.run(list(map(str, command)), check=True, env=os.environ | variables)


def find_program(name: str) -> str:
    return shutil.which(name) or sys.exit(f"{name} was not found; see the top of {__file__}")


def populate_cache(name: str, populate: Callable[[Path], None]) -> Path:
    """Return a cache directory. Unless an earlier call completed, clear it and call `populate` on it."""
    directory = CACHE_DIRECTORY / name
    if not (directory / "finished").exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        populate(directory)
        (directory / "finished").touch()
    return directory


def install_packages(*tags: str) -> Path:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = [*project["dependencies"], *TEST_REQUIREMENTS, *(f"--platform={tag}" for tag in tags)]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    name = f"packages-{hashlib.sha256(repr([PYTHON_VERSION, *requirements]).encode()).hexdigest()[:12]}"
    return populate_cache(
        name,
        lambda directory: run_command(
            *pip, "--python-version", PYTHON_VERSION, "--target", directory, *requirements
        ),
    )


def install_python(platform: str, *extra_packages: str) -> Path:
    """Return the prefix of conda-forge's Python for `platform`."""
    create = [find_program("micromamba"), "create", "--quiet", "--yes", "--channel", "conda-forge"]
    arguments = ["--platform", platform, f"python={PYTHON_VERSION}", *extra_packages]
    directory = populate_cache(
        f"python-{PYTHON_VERSION}-{platform}",
        lambda path: run_command(*create, "-p", path / "env", *arguments),
    )
    return directory / "env"


def prepare_arm() -> Interpreter:
    qemu = find_program("qemu-aarch64-static")
    prefix = install_python("linux-aarch64", "sysroot_linux-aarch64>=2.28", "libstdcxx")
    # This wrapper becomes `sys.executable`, so that subprocesses of the tests also run under qemu.
    python, sysroot = prefix / "python", prefix / "aarch64-conda-linux-gnu/sysroot"
    executable = prefix / f"bin/python{PYTHON_VERSION}"
    command = [qemu, "-cpu", "cortex-a72", "-L", sysroot, "-0", python, executable]
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    python.chmod(0o755)
    variables = {"PYTHONHOME": str(prefix), "PYTHONPATH": f"{ROOT}:{install_packages(*ARM_TAGS)}"}
    return [str(python)], variables | {"NUMBA_CACHE_DIR": str(CACHE_DIRECTORY / "arm-code")}


def prepare_windows() -> Interpreter:
    def convert_to_wine_path(path: Path) -> str:
        return f"Z:{path}".replace("/", "\\")

    wine, prefix = find_program("wine"), install_python("win-64")
    variables = {"WINEPREFIX": str(CACHE_DIRECTORY / "wine"), "WINEDEBUG": "-all"}
    # Wine's C runtime lacks functions that NumPy requires, and its WMI crashes Python's `platform`.
    variables["WINEDLLOVERRIDES"] = "ucrtbase=n,b;mscoree,mshtml,wbemprox="
    populate_cache("wine", lambda _: run_command(wine, "winecfg", "-v", "win10", **variables))
    variables["PYTHONPATH"] = (
        f"{convert_to_wine_path(ROOT)};{convert_to_wine_path(install_packages('win_amd64'))}"
    )
    variables |= {
        "WINEPATH": convert_to_wine_path(prefix / "Library/bin"),
        "NUMBA_CACHE_DIR": convert_to_wine_path(CACHE_DIRECTORY / "windows-code"),
    }
    return [wine, str(prefix / "python.exe")], variables


def run_tests(name: str, interpreter: Interpreter, arguments: list[str]) -> bool:
    print(f"== {name}", flush=True)
    python, variables = interpreter
    tests = [] if any((ROOT / argument.split("::")[0]).exists() for argument in arguments) else TESTS
    command = [*python, "-m", "pytest", "-q", "-o", f"cache_dir=.pytest_cache/{name}", *tests, *arguments]
    environment = {key: value for key, value in os.environ.items() if key != "HAAR_DATA"} | variables
    # Under Wine, Python starts only if all three streams are pipes.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as pytest:
        while chunk := pytest.stdout.read1():
            os.write(sys.stdout.fileno(), chunk)
    return pytest.returncode == 0


def main() -> None:
    platforms, tokens = {"arm": prepare_arm, "windows": prepare_windows}, [*sys.argv[1:], "--"]
    names, arguments = tokens[: tokens.index("--")], tokens[tokens.index("--") + 1 : -1]
    if not set(names) <= set(platforms):
        sys.exit(__doc__)
    if failed := [name for name in names or platforms if not run_tests(name, platforms[name](), arguments)]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
