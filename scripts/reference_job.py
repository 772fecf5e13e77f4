"""The reference training job, and `opencv_traincascade`'s time for it on this machine.

The job: the first 2,800 boxes of `faces-train` as a 20x20 `.vec`, `backgrounds`, 2,000 positives
and 2,000 negatives per stage, 12 stages of Gentle AdaBoost stumps, all features, no augmentation.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

from processes import HAAR, run_process

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "haar-benchmarks"
TRAINCASCADE_FLAGS = (
    "-numPos 2000 -numNeg 2000 -numStages 12 -w 20 -h 20 -bt GAB -mode ALL -minHitRate 0.998 "
    "-maxFalseAlarmRate 0.5 -precalcValBufSize 2048 -precalcIdxBufSize 2048 -numThreads 1"
)
HAAR_FLAGS = "--num-pos 2000 --num-neg 2000 --stages 12 --size 20x20 --hit-rate 0.998 --no-augment"


def find_opencv3_program(name: str) -> str:
    """Return the path of an OpenCV 3.4 program, from `OPENCV3_BIN` or else `PATH`."""
    path = shutil.which(name, path=os.environ.get("OPENCV3_BIN"))
    if path is None:
        raise SystemExit(f"{name} not found: install conda-forge's libopencv=3.4.9 and set OPENCV3_BIN")
    return path


def create_reference_vec(data_directory: Path) -> Path:
    """Return the cached positives. `haar samples` writes the same bytes as `opencv_createsamples`."""
    path = CACHE_DIRECTORY / "faces-2800.vec"
    if not path.exists():
        flags = "--size", "20x20", "--num", 2800
        run_process(HAAR, "samples", data_directory / "faces-train", *flags, "-o", path)
    return path


def measure_traincascade(data_directory: Path, feature_type: str = "HAAR") -> dict[str, float]:
    """Return the cached CPU seconds and peak megabytes of a single-threaded run.

    The model remains in `CACHE_DIRECTORY / feature_type`.
    """
    result_path = CACHE_DIRECTORY / f"traincascade-{feature_type}.json"
    if not result_path.exists():
        vec_path, model_directory = create_reference_vec(data_directory), CACHE_DIRECTORY / feature_type
        shutil.rmtree(model_directory, ignore_errors=True)
        model_directory.mkdir()
        background_paths = sorted((data_directory / "backgrounds").glob("*.jpg"))
        background_list = CACHE_DIRECTORY / "backgrounds.txt"
        background_list.write_text("".join(f"{path.resolve()}\n" for path in background_paths))
        paths = ["-data", str(model_directory), "-vec", str(vec_path), "-bg", str(background_list)]
        flags = [*TRAINCASCADE_FLAGS.split(), "-featureType", feature_type]
        process = subprocess.Popen([find_opencv3_program("opencv_traincascade"), *paths, *flags])
        usage = os.wait4(process.pid, 0)[2]
        if not (model_directory / "cascade.xml").exists():
            raise SystemExit(f"opencv_traincascade wrote no cascade.xml in {model_directory}")
        cost = {"cpu_seconds": usage.ru_utime + usage.ru_stime, "megabytes": usage.ru_maxrss / 1024}
        result_path.write_text(json.dumps(cost))
    return json.loads(result_path.read_text())
