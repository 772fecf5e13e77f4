"""Time `haar train` as a process: the reference job against `opencv_traincascade`, its scaling,
and the default `.xml` of each class in the small object sets.

Requires HAAR_DATA. The first run also executes OpenCV 3.4's trainer (see reference_job.py), which is slow.
"""

import argparse
import os
import tempfile
from pathlib import Path

from processes import HAAR, ProcessResult, run_process
from reference_job import CACHE_DIRECTORY, HAAR_FLAGS, create_reference_vec, measure_traincascade

import haarcli

DATA_DIRECTORY = Path(os.environ["HAAR_DATA"])
OBJECT_CLASSES = (  # dataset and label
    ("plates", ""),
    ("dlib-faces", ""),
    ("bccd", "wbc"),
    ("bccd", "platelets"),
    ("bccd", "rbc"),
    ("thermal-cars", ""),
    ("raccoons", ""),
)


def train_model(
    output: Path, pos: Path, neg: Path | None, flags: str = "", repeat_count: int = 1
) -> ProcessResult:
    arguments = ["--pos", pos, *(["--neg", neg] if neg else []), "-o", output, "--overwrite", *flags.split()]
    return run_process(HAAR, "train", *arguments, repeat_count=repeat_count, quiet=True)


def format_face_recall(model: Path) -> str:
    evaluation = haarcli.evaluate(DATA_DIRECTORY / "cmu-upright", model, min_neighbors=1)
    return f"{evaluation.curve.recall_at_false(100):.1%} of cmu-upright at 100 false"


def format_stump_count(model: Path) -> str:
    return f"{len(haarcli.load_model(model).view.cascade.trees):,} stumps"


def print_result(job: str, seconds: float, megabytes: float, result: str = "") -> None:
    print(f"| {job} | {seconds:.1f} | {megabytes:,.0f} | {result} |", flush=True)


def benchmark_reference_job(model: Path) -> None:
    """Compare single-threaded CPU time with `opencv_traincascade`, then measure wall time on all cores."""
    pos, neg = create_reference_vec(DATA_DIRECTORY), DATA_DIRECTORY / "backgrounds"
    for feature_type, flags in (("LBP", f"{HAAR_FLAGS} --features lbp"), ("HAAR", HAAR_FLAGS)):
        cost = measure_traincascade(DATA_DIRECTORY, feature_type)
        recall = format_face_recall(CACHE_DIRECTORY / feature_type / "cascade.xml")
        job = f"{feature_type}, `opencv_traincascade`, processor"
        print_result(job, cost["cpu_seconds"], cost["megabytes"], recall)
        train_model(model, pos, neg, flags)  # fills the kernel cache
        result = train_model(model, pos, neg, f"{flags} --threads 1")
        job = f"{feature_type}, `haar train`, processor"
        print_result(job, result.cpu_seconds, result.megabytes, format_face_recall(model))
    result = train_model(model, pos, neg, HAAR_FLAGS, repeat_count=3)
    print_result("HAAR, `haar train`, all cores", result.seconds, result.megabytes)
    arguments = "--pos", pos, "--neg", neg, "-o", model.with_name("tuned.xml")
    result = run_process(HAAR, "postopt", model, *arguments, quiet=True)
    print_result("`haar postopt` of that model", result.seconds, result.megabytes)


def benchmark_scaling(model: Path) -> None:
    for count in (2000, 6000, 20_000):  # mirrored, since the last count exceeds the number of faces
        flags = f"{HAAR_FLAGS} --mirror --num-pos {count} --num-neg {count}"
        result = train_model(model, DATA_DIRECTORY / "faces-train", DATA_DIRECTORY / "backgrounds", flags)
        job = f"That job on {count:,} + {count:,} samples of all faces"
        print_result(job, result.seconds, result.megabytes, format_stump_count(model))


def benchmark_cars(model: Path) -> None:
    pos, neg = DATA_DIRECTORY / "cars-train" / "pos", DATA_DIRECTORY / "cars-train" / "neg"
    for suffix, flags in ((".xml", ""), (".json", "--features extended"), (".xml", "--features lbp")):
        result = train_model(output := model.with_suffix(suffix), pos, neg, flags)
        curve = haarcli.evaluate(DATA_DIRECTORY / "cars-test", output, match="uiuc").curve
        recall = f"{curve.recall_at_equal_error():.1%} of cars-test at equal error"
        print_result(f"Cars, `{suffix}` {flags}", result.seconds, result.megabytes, recall)


def benchmark_objects(model: Path) -> None:
    for name, label in OBJECT_CLASSES:
        pos = DATA_DIRECTORY / "objects" / name / "train"
        result = train_model(model, pos, None, label and f"--label {label}")
        summary = f"{format_stump_count(model)}; {result.cpu_seconds:.0f} s of processor time"
        print_result(f"{name} {label}", result.seconds, result.megabytes, summary)


def main() -> None:
    parts = {
        "reference": benchmark_reference_job,
        "scaling": benchmark_scaling,
        "cars": benchmark_cars,
        "objects": benchmark_objects,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    print("| Job | Seconds | Peak MB | Result |\n|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as directory:
        for name in options.parts:
            parts[name](Path(directory, "model.xml"))


if __name__ == "__main__":
    main()
