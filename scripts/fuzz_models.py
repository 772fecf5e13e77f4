"""Fuzz the model loader. A mutated file must load, or raise a single-line HaarError.

A model that loads is also described, drawn and saved again; with --detect it is run too (set
NUMBA_BOUNDSCHECK=1 to detect out-of-bounds reads). Requires POSIX, for the memory and time limits.
"""

import argparse
import json
import logging
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

import haarcli
from haarcli import HaarError, load_model, save_model
from haarcli.inspection import describe_view, draw_features
from haarcli.model import (
    BoxRegressor,
    FernCascade,
    FernEnsemble,
    FernView,
    Model,
    PatchLayout,
    RefinedView,
    Refiner,
    TrainingRecord,
)
from haarcli.model.io.opencv_format import encode_new_layout

FIXTURES = Path(__file__).parents[1] / "tests" / "formats" / "version1"
MEMORY_LIMIT = 4 * 2**30  # bytes; only an unbounded allocation exceeds it
TIMEOUT = 10  # CPU seconds per case; a valid case takes milliseconds
NUMBERS = b"0 1 -1 2 3 7 0.5 512 513 1024 65536 2147483647 -2147483648 4294967296 1e38 1e999 1e-46".split()
TOKENS = b'NaN Infinity .Inf null true "" "\\ud800" [] {} [[1]] <_/> <!-- &amp; *a \0 \xff'.split()


def build_fern_view() -> FernView:
    """Every window passes the cascade, so that box regression and NMS also run."""
    tests, leaf_values = (
        [[(0, -1, 64), (143, 1, 0)], [(60, 61, -3), (7, -1, 9)]],
        [(1, -2, 3, 4), (5, 6, -7, 8)],
    )
    cascade = FernCascade(8, 4, tests, leaf_values, [0, 1, 2], [-99, -99])
    regressor = BoxRegressor([3, 140], [(9, 0, -9, 0, 1), (0, 9, 0, -9, 1)], [0.1, 0, 0, -0.1, 0])
    return FernView(cascade, (6, 3), "a", regressor=regressor, calibration=[(4, 2.5), (40, 1)])


def build_fern_model() -> Model:
    view = build_fern_view()
    rotated = replace(view, angle=26.5, size_range=(9, 30))
    return Model(
        (
            view,
            rotated.replace_scan_params(angles=(0, 90), first_scale=0.7, min_size=(8, 4), max_size=(50, 25)),
        )
    )


def build_refined_model() -> Model:
    """Two classes that share a refiner. The second is rotated and mirrored."""
    rng, layout = np.random.default_rng(0), PatchLayout(4, 1.2, np.array([(0, 0, 4, 4), (1, 2, 2, 1)]))
    tests = np.array([[(0, -1, 64), (17, 1, 0), (32, -1, 70), (33, -1, 30), (8, 24, -2)]])
    classifier, regressor = (
        FernEnsemble(tests, rng.integers(-99, 99, (1, 32, count)), np.zeros(count), unit)
        for count, unit in ((2, 2**-5), (5, 2**-10))
    )
    proposers = tuple(build_fern_view().replace_scan_params(min_size=(side, 4)) for side in (12, 20))
    refiner = Refiner(
        proposers, layout, classifier, regressor, pass_count=2, exclusive_iou=0.5, image_size_range=(20, 30)
    )
    return Model(
        (RefinedView(refiner, 0, 0, "a"), RefinedView(refiner, 1, 1, "b", angle=45, is_mirrored=True))
    )


def build_seed_files(directory: Path) -> list[bytes]:
    """Return the contents of small models in every layout and syntax."""
    rotated, lbp = (load_model(FIXTURES / name) for name in ("soft_turned.json", "lbp.json"))
    haar = replace(rotated.view.cascade, cumulative=False)
    for suffix in ("xml", "yml"):
        save_model(haar, directory / f"new.{suffix}")
        save_model(haar, directory / f"old.{suffix}", old_layout=True)
        save_model(lbp, directory / f"lbp.{suffix}")
    save_model(haar, directory / "haar.json")
    save_model(
        replace(rotated, views=(rotated.view.replace_scan_params(angles=(0, 90)), lbp.view)),
        directory / "two_tree_views.json",
    )
    for name, views in (
        ("single_view", build_fern_model().views[:1]),
        ("two_fern_views", build_fern_model().views),
        ("refined_views", build_refined_model().views),
    ):
        record = TrainingRecord(np.arange(6).reshape(2, 3), np.arange(3)[None], True)
        save_model(Model(views, record), directory / f"{name}.json")
    files = [path.read_bytes() for path in sorted(directory.iterdir()) + sorted(FIXTURES.glob("*.json"))]
    return [*files, json.dumps({"cascade": encode_new_layout(haar)}, indent=1).encode()]


def mutate_bytes(content: bytes, rng: random.Random) -> bytes:
    """Replace a number, line, element, list or byte range. Numbers are favoured, as they still parse."""
    patterns = [rb"-?\d[\d.e+-]*"] * 6 + [rb".*\n", rb"(?s)<(\w+)>.*?</\1>", rb"\[[^][]*]", rb"(?s).{1,9}"]
    pattern = rng.choice(patterns)
    matches = [
        match
        for start in (rng.randrange(len(content) + 1), 0)
        if (match := re.compile(pattern).search(content, start))
    ]
    if not matches:
        return content
    match = matches[0]
    alternatives = [b"", match[0] * 2, rng.choice(TOKENS), rng.randbytes(len(match[0]))]
    replacement = rng.choice(NUMBERS if pattern == patterns[0] and rng.random() < 0.8 else alternatives)
    suffix = b"" if rng.random() < 0.02 else content[match.end() :]
    return content[: match.start()] + replacement + suffix


def run_case(content: bytes, directory: Path, image: np.ndarray | None) -> str:
    try:
        model = load_model(content)
    except HaarError as error:
        if not str(error).isprintable():
            raise
        return "rejected"
    "".join(value for view in model.views for value in describe_view(view).values()).encode()
    draw_features(model, 3)
    for name in ("saved.json", "saved.xml"):
        try:
            save_model(model, directory / name)
        except HaarError:
            continue
        load_model(directory / name)
    if image is not None:
        with suppress(HaarError):
            haarcli.Detector(model, threads=1).detect(image)
    return "loaded"


def raise_timeout(*_: object) -> None:
    raise RuntimeError(f"timed out after {TIMEOUT} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="additional seed files")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--detect", action="store_true", help="also run each model that loads")
    options = parser.parse_args()
    image = np.random.default_rng(0).integers(0, 256, (47, 61, 3), np.uint8) if options.detect else None
    if image is not None:  # compile before the timeout applies
        for model in (*FIXTURES.glob("*.json"), build_fern_model(), build_refined_model()):
            haarcli.Detector(model, threads=1).detect(image)
    logging.disable()
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    signal.signal(signal.SIGVTALRM, raise_timeout)
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        seeds = build_seed_files(Path(directory)) + [path.read_bytes() for path in options.models]
        for case in range(options.count):
            rng = random.Random(f"{options.seed} {case}")
            content = rng.choice(seeds)
            if rng.random() < 0.03:
                content = zlib.compress(content, wbits=31)
            for _ in range(rng.choice((1, 1, 2, 4))):
                content = mutate_bytes(content, rng)
            signal.setitimer(signal.ITIMER_VIRTUAL, TIMEOUT)
            try:
                outcomes[run_case(content, Path(directory), image)] += 1
            except Exception:
                outcomes["failed"] += 1
                print(f"case {case}: {content[:3000]!r}\n{traceback.format_exc()}")
    print(", ".join(f"{outcomes[outcome]} {outcome}" for outcome in ("loaded", "rejected", "failed")))
    return int(outcomes["failed"] > 0 or not outcomes["loaded"])


if __name__ == "__main__":
    sys.exit(main())
