"""Install this clone into the running Python, keeping the OpenCV that it has.

Every OpenCV wheel writes the same `cv2` directory, so `pip install .` would overwrite yours.
"""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HEADLESS_PREFIX = "opencv-python-headless>="


def parse_version(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


def install_packages(*arguments: str) -> None:
    if status := subprocess.call([sys.executable, "-m", "pip", "install", *sys.argv[1:], *arguments]):
        sys.exit(status)


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = project["dependencies"]
    (opencv,) = (requirement for requirement in requirements if requirement.startswith(HEADLESS_PREFIX))
    try:
        import cv2
    except ImportError as error:
        sys.exit(f"{sys.executable} has no OpenCV to keep ({error}); use `pip install .`")
    if parse_version(cv2.__version__) < parse_version(min_version := opencv.removeprefix(HEADLESS_PREFIX)):
        sys.exit(
            f"haarcli requires OpenCV {min_version} or later, and {sys.executable} has {cv2.__version__}"
        )
    requirements.remove(opencv)
    # Pinning the installed wheel makes pip select a compatible NumPy version.
    wheels = metadata.packages_distributions().get("cv2", [])
    pins = [f"{name}=={metadata.version(name)}" for name in wheels]
    install_packages(*requirements, *pins)
    install_packages("--no-deps", str(ROOT))


if __name__ == "__main__":
    main()
