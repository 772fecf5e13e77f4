"""Resolve model names to files, and install OpenCV's stock cascades from its wheel."""

import hashlib
import logging
import os
import re
import sys
import zlib
from importlib.util import find_spec
from pathlib import Path
lazy import subprocess
lazy import tempfile
lazy import zipfile
lazy from difflib import get_close_matches

import platformdirs

from haarcli.errors import HaarError
from haarcli.filesystem import OutputType, PathLike, check_output, translate_os_errors, write_atomically

BUNDLED_DIRECTORY = Path(__file__).parents[1] / "bundled"
SYSTEM_PREFIXES = ("/usr", "/usr/local", "/opt/homebrew", "/opt/local", "/home/linuxbrew/.linuxbrew")
OPENCV_PACKAGE_NAMES = ("opencv5", "opencv4", "opencv")  # directories in a prefix's share/, newest first
NAME_PREFIXES = ("haarcascade_", "lbpcascade_")
NAME_SUFFIXES = (".xml", ".json")
MIN_SUGGESTION_SIMILARITY = 0.85  # difflib ratio; accepts a typing error, but not another cascade's name
MAX_PIP_ERROR_LENGTH = 600  # characters from the end of pip's stderr, where it states the cause
INSTALL_HINT = "`haar models` lists the names, and `haar models install` gets OpenCV's Haar cascades"
LBP_INSTALL_HINT = "OpenCV's LBP cascades come with the system package opencv-data"

OPENCV_REQUIREMENT = "opencv-python-headless==4.14.0.94"  # OpenCV 5's main wheels contain no cascades
STOCK_SHA256 = {
    "eye": "71cc64fc305a355dc60067880f6fbbd43dd155bd63ee3844661a1bda34b2fd8c",
    "eye_tree_eyeglasses": "e32f9c67935c33e9d1331eb14fa58554ff17835c03742663bcb97a892e936a57",
    "frontalcatface": "ac2bac934ef24284ef8a2b2e9d8e57eef84ac1d6943b4d11e5c9e8584dc069c8",
    "frontalcatface_extended": "ffd0d1d28f07d0376c89db4c9845009c2855cc76c8cff763d5331dc9361da854",
    "frontalface_alt": "6281df13459cc218ff047d02b2ae3859b12ff14a93ffe8952f7b33fad7b9697b",
    "frontalface_alt2": "7b0c967d9abbdfbde025eb9c786947d151b6426040d07a8f9562ed8fd90724b4",
    "frontalface_alt_tree": "0e5ee47ecc13269d54dd7a55f8b53752167c52587720877732388fb078a0480a",
    "frontalface_default": "0f7d4527844eb514d4a4948e822da90fbb16a34a0bbbbc6adc6498747a5aafb0",
    "fullbody": "041745c71eef1b5c86aef224f17ce75b042d33314cc8f6757424f8bd8cd30aa1",
    "lefteye_2splits": "74c323c78c81475fc9158facbfb866bb0cca06be41f571df47d4ac8d01f9ce4c",
    "license_plate_rus_16stages": "4d1c44bf7a1bc4e204fa25b046ed0acffd7f713cc13fe2958b6977125c60ddea",
    "lowerbody": "1e696e1c7c66c439ae229cfff8871f42037c357e9e1e090a2b59ebc1f8ff5cbb",
    "profileface": "b39a4a3be45539db146a7fc1d3e761a292c196eb88421185e6a615b3055e612d",
    "righteye_2splits": "4cf0d72bea7307e9af7eb99d4acbe15d7101a67c22fcdcfbeefd692ad37cf776",
    "russian_plate_number": "814cb5954682af570e58361f9e5f8b5b513a4112776bb9ecacef9f0e4ca6c2d7",
    "smile": "4ca1f304eabd0b5ae30180c81acb53e166a5867e5be17b316bd3f32cfdf87d8a",
    "upperbody": "7328ab4fdb1592f53d98d7ea5b1b9d90e01af5d95f212af378c7eb579048bb5f",
}
STOCK_OUTPUT = OutputType("stock cascade", lambda path: _hash_file(path) in STOCK_SHA256.values())

log = logging.getLogger(__name__)


def resolve_model(name: PathLike) -> Path:
    """Return the file for `name`: a bundled model, else a path, else a model in a search directory."""
    text = os.fspath(name)
    if not text:
        raise HaarError("the model's name is empty")
    if text.lstrip().startswith(("<", "{", "%YAML")) and not os.path.exists(text):
        raise HaarError("a model's content must be given as bytes; a string is interpreted as a path")
    if text in _list_bundled_names():
        return BUNDLED_DIRECTORY / f"{text}.json"
    path = Path(os.path.expanduser(text))
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    absolute_path, directories = Path(os.path.abspath(path)), list_search_directories()
    # A path into a search directory counts as a name, since cv2.data is empty in OpenCV 5's main wheels.
    is_name = text == path.name or absolute_path.parent in directories
    if is_name and (match := _find_file(path.name, directories)):
        return match
    if os.path.isdir(path):
        raise HaarError(f"{absolute_path}: is a directory, not a model file")
    message = f"{absolute_path}: no such file"
    if is_name:
        raise HaarError(f"{message}, {_explain_unknown_name(path, directories)}")
    raise HaarError(f"{message}. {INSTALL_HINT}" if path.name.startswith("haarcascade_") else message)


def list_model_paths(*sources: object) -> list[Path]:
    """Return the files of the `sources` that are names or paths. No output may replace them."""
    return [resolve_model(source) for source in sources if isinstance(source, str | os.PathLike)]


def list_named_models() -> dict[str, Path]:
    """Return every model that has a name, keyed by the shortest name that resolves to it."""
    models = {name: BUNDLED_DIRECTORY / f"{name}.json" for name in _list_bundled_names()}
    directories = list_search_directories()
    for path in (
        path for directory in directories for suffix in NAME_SUFFIXES for path in directory.glob(f"*{suffix}")
    ):
        for name in (derive_label(path), path.stem, path.name):
            if name not in models and _find_file(name, directories) == path:
                models[name] = path
                break
    return dict(sorted(models.items()))


def list_search_directories() -> list[Path]:
    """Return the existing directories in which names are looked up, in order."""
    paths = [os.path.expanduser(path) for path in os.environ.get("HAAR_MODELS", "").split(os.pathsep) if path]
    if (cv2_spec := find_spec("cv2")) and cv2_spec.origin:
        paths.append(os.path.join(os.path.dirname(cv2_spec.origin), "data"))
    paths.append(str(get_opencv_cascade_directory()))
    roots = [
        f"{prefix}/share/{name}" for prefix in (sys.prefix, *SYSTEM_PREFIXES) for name in OPENCV_PACKAGE_NAMES
    ]
    roots.append(f"{sys.prefix}/Library/etc")  # conda on Windows
    paths += [f"{root}/{name}" for root in roots for name in ("haarcascades", "lbpcascades")]
    return list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths if os.path.isdir(path)))


def get_opencv_cascade_directory() -> Path:
    """Return the destination of `haar models install`. It ends in cv2/data, like the directory in a wheel."""
    return platformdirs.user_data_path("haarcli", appauthor=False) / "cv2" / "data"


def derive_label(path: Path) -> str:
    """Return the label of a file that stores none: "eye" for haarcascade_eye.xml.gz."""
    name = os.fsencode(path.name).decode(errors="replace")
    return re.sub(r"(?i)^(haar|lbp)cascade_|(\.(xml|ya?ml|json))?(\.gz)?$", "", name) or "object"


def _list_bundled_names() -> list[str]:
    return sorted(
        name.removesuffix(".json") for name in os.listdir(BUNDLED_DIRECTORY) if name.endswith(".json")
    )


def _find_file(name: str, directories: list[Path]) -> Path | None:
    file_names = [
        f"{prefix}{name}{suffix}" for prefix in ("", *NAME_PREFIXES) for suffix in ("", *NAME_SUFFIXES)
    ]
    candidates = (directory / file_name for directory in directories for file_name in file_names)
    return next(filter(os.path.isfile, candidates), None)


def _explain_unknown_name(path: Path, directories: list[Path]) -> str:
    installed = [file for directory in directories for file in directory.glob("*.xml")]
    if path.name.startswith(NAME_PREFIXES):
        known_names = [file.stem for file in installed]
    else:
        known_names = _list_bundled_names() + [derive_label(file) for file in installed]
    hint = LBP_INSTALL_HINT if path.name.startswith("lbpcascade_") else INSTALL_HINT
    if suggestions := get_close_matches(
        path.stem.lower(), set(known_names), n=1, cutoff=MIN_SUGGESTION_SIMILARITY
    ):
        hint = f"Did you mean {suggestions[0]}? {hint}"
    return f"and no model of that name in {', '.join(map(str, [BUNDLED_DIRECTORY, *directories]))}. {hint}"


def install_opencv_cascades(overwrite: bool = False) -> list[Path]:
    """Install the missing cascades and return their paths. Nothing is written unless all hashes match."""
    directory = get_opencv_cascade_directory()
    expected_hashes = {directory / f"haarcascade_{name}.xml": digest for name, digest in STOCK_SHA256.items()}
    missing_paths = [path for path, digest in expected_hashes.items() if _hash_file(path) != digest]
    if not missing_paths:
        return []
    for path in missing_paths:
        check_output(path, STOCK_OUTPUT, overwrite=overwrite)
    with tempfile.TemporaryDirectory() as download_directory:
        wheel = _download_wheel(download_directory)
        try:
            with zipfile.ZipFile(wheel) as archive:
                contents = {path: archive.read(f"cv2/data/{path.name}") for path in missing_paths}
        except (KeyError, zipfile.BadZipFile, zlib.error) as error:
            raise HaarError(f"{wheel.name}: is damaged, or not OpenCV's wheel: {error}") from error
    for path, content in contents.items():
        if hashlib.sha256(content).hexdigest() != expected_hashes[path]:
            raise HaarError(f"{wheel.name}: {path.name} has the wrong hash, so nothing was installed")
    for path, content in contents.items():
        write_atomically(path, content)
    return missing_paths


def _download_wheel(directory: str) -> Path:
    """Run pip, so that the user's index, proxy and certificates apply. No code in the wheel is executed."""
    log.info("Downloading %s, for its cascade files.", OPENCV_REQUIREMENT)
    options = ["--no-deps", "--only-binary=:all:", "--no-input", "--dest", directory]
    # With -P, a pip.py in the working directory does not shadow pip.
    command = [sys.executable, "-P", "-m", "pip", "download", *options, OPENCV_REQUIREMENT]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    wheel = next(Path(directory).glob("*.whl"), None)
    if process.returncode or wheel is None:
        cause = " ".join(process.stderr.split())[-MAX_PIP_ERROR_LENGTH:]
        raise HaarError(f"pip could not download {OPENCV_REQUIREMENT}: {cause}")
    return wheel


def _hash_file(path: Path) -> str | None:
    """Return the file's SHA-256, or None if `path` is not a file."""
    with translate_os_errors(path):
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
