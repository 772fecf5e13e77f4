"""Measure the gain of `haar postopt`. Requires HAAR_DATA.

With --set, a model is trained on a quarter of the training images, post-optimised on all of them, and
evaluated on the test images, against a model that is trained on all of them from scratch.

With --model, a face model is post-optimised on `faces-train` and 20 backgrounds where it has false positives.
It is evaluated on augmented copies of them, on `faces-validation`, on other backgrounds and, with
HAAR_WILD, on that dataset.

Times are single-threaded CPU seconds. The models of --set are cached in the output directory, with
the report of post-optimisation, so an interrupted run resumes.
"""

import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import cv2
import numpy as np
from tables import print_header, print_row

import haarcli
from haarcli.datasets import class_names, read_backgrounds, read_labels

DATA_DIRECTORY = Path(os.environ.get("HAAR_DATA", ""))
BACKGROUND_COUNT = 20  # with false positives; about as many as a user would collect
AUGMENTED_COPY_COUNT = 10  # of each background; more would lower the variance, and take longer


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def write_quarter_labels(labels: Path, seed: int, output: Path) -> Path:
    """Write the rows of the CSV file `labels` for a random quarter of its images."""
    header, *rows = labels.read_text().splitlines()
    names = np.random.default_rng(seed).permutation(sorted({row.split(",")[0] for row in rows}))
    selected_names = set(names[::4])
    selected_rows = [
        f"{labels.parent.absolute()}/{row}" for row in rows if row.split(",")[0] in selected_names
    ]
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("\n".join([header, *selected_rows]))
    return output


def write_cached_model(model: Path, write_model: Callable[[], object]) -> float:
    """Return the CPU seconds of `write_model`, which is skipped if an earlier run finished it."""
    time_path = model.with_name(f"{model.name}.seconds")
    if not (time_path.exists() and model.exists()):
        time_path.write_text(json.dumps(measure_cpu_seconds(write_model)))
    return json.loads(time_path.read_text())


def measure_dataset(
    dataset: Path, seed: int, output: Path, suffix: str, anew: bool, plain: bool, refine: bool
) -> list[float]:
    """Return three mean APs, the seconds to train and to tune, and three times per image in milliseconds.

    The three models are the original, the tuned, and the one trained from scratch (NaN without `anew`).
    """
    labels, directory = (
        dataset / "train" / "truth.csv",
        output / f"{dataset.name}-{seed}{'-plain' * plain}{'-refined' * refine}",
    )
    original, tuned, retrained = (directory / f"{name}{suffix}" for name in ("quarter", "tuned", "full"))
    quarter_labels = write_quarter_labels(labels, seed, directory / "quarter.csv")
    train = partial(haarcli.train, seed=seed, threads=1, refine=refine)

    def tune_model() -> None:
        result = haarcli.postopt(original, labels, None, tuned, seed=seed, threads=1)
        (directory / "postopt.txt").write_text(result.summary())

    training_seconds = write_cached_model(
        original, lambda: train(quarter_labels, None, original, postopt=False if plain else None)
    )
    tuning_seconds, models = write_cached_model(tuned, tune_model), [original, tuned]
    if anew:
        write_cached_model(retrained, lambda: train(labels, None, retrained))
        models.append(retrained)
    results = [haarcli.evaluate(dataset / "test", model, match="iou", threads=1) for model in models]
    precisions_by_model = [
        {name: entry.curve.average_precision() for name, entry in result.classes.items()}
        for result in results
    ]
    # A quarter of the images may lack a class, whose AP is then 0.
    names = class_names(read_labels(dataset / "test", several=True))
    precisions = 100 * np.array(
        [[by_class.get(name, 0) for name in names] for by_class in precisions_by_model]
    )
    click.echo(f"{directory.name}: AP by class, {precisions.round(1).tolist()}", err=True)
    milliseconds = [1000 * result.seconds / len(result.images) for result in results]
    padding = [] if anew else [np.nan]
    return [*precisions.mean(axis=1), *padding, training_seconds, tuning_seconds, *milliseconds, *padding]


def augment_background(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a shift, a gain, a bias and noise, independently of the augmentation in post-optimisation."""
    height, width = image.shape[:2]
    translation = np.column_stack([np.eye(2), rng.uniform(-12, 12, 2)])
    shifted = cv2.warpAffine(image, translation, (width, height), borderMode=cv2.BORDER_REPLICATE)
    jittered = shifted * rng.uniform(0.7, 1.25) + rng.uniform(-20, 20)
    noise = rng.uniform(2, 6) * rng.standard_normal(image.shape, np.float32)
    return (jittered + noise).clip(0, 255).astype(np.uint8)


def measure_wild_precision(model: str | Path) -> float:
    """Return the AP in percent on half of HAAR_WILD's validation images, or NaN without that dataset."""
    if "HAAR_WILD" not in os.environ:
        return np.nan
    images = read_labels(Path(os.environ["HAAR_WILD"], "validation", "truth.csv"))[::2]
    (faces,) = haarcli.evaluate(images, model, threads=1).classes.values()
    return 100 * faces.curve.average_precision()


def measure_face_model(name: str, seed: int, output: Path) -> list[list[float]]:
    """Return the table's rows before and after post-optimisation."""
    rng, detector = np.random.default_rng(seed), haarcli.Detector(name, threads=1)
    backgrounds: list[Path] = []
    for path in rng.permutation(read_backgrounds(DATA_DIRECTORY / "backgrounds")):
        if len(backgrounds) < BACKGROUND_COUNT and len(detector.detect(path)):
            backgrounds.append(path)
    suffix = ".xml" if detector.views[0].scan_params.grouping == "opencv" else ".json"
    tuned = output / f"{Path(name).stem}-{seed}{suffix}"
    start = time.process_time()
    result = haarcli.postopt(name, DATA_DIRECTORY / "faces-train", backgrounds, tuned, seed=seed, threads=1)
    seconds = time.process_time() - start
    click.echo(result.summary(), err=True)
    if suffix == ".xml" and cv2.CascadeClassifier(str(tuned)).empty():
        raise click.ClickException(f"{tuned}: OpenCV cannot load it")
    # Noise adds chroma to a grey image that is read in colour, and a model may have views for colour.
    image_sets = [
        [
            augment_background(cv2.imread(str(path), mode), rng)
            for path in backgrounds
            for _ in range(AUGMENTED_COPY_COUNT)
        ]
        for mode in (cv2.IMREAD_COLOR, cv2.IMREAD_GRAYSCALE)
    ]
    image_sets.append(
        [cv2.imread(str(path)) for path in read_backgrounds(DATA_DIRECTORY / "backgrounds-validation")]
    )
    rows = []
    for model in (name, tuned):
        detector = haarcli.Detector(model, threads=1)
        colour_count, grey_count, other_count = (
            sum(len(detector.detect(image)) for image in images) for images in image_sets
        )
        (faces,) = haarcli.evaluate(DATA_DIRECTORY / "faces-validation", model, threads=1).classes.values()
        recall = faces.curve.recall[faces.curve.thresholds >= detector.min_scores()[detector.labels[0]]][-1]
        rows.append(
            [colour_count, grey_count, 100 * recall, other_count, measure_wild_precision(model), seconds]
        )
    return rows


@click.command(help=__doc__)
@click.option(
    "--set", "datasets", multiple=True, type=Path, help="A directory with train/ and test/.  [default: all]"
)
@click.option("--model", "models", multiple=True, help="A face model.  [default: frontalface_default, face]")
@click.option("--suffix", default=".json", show_default=True, help="The model format for --set.")
@click.option("--anew/--no-anew", default=True, help="Also train on all images from scratch.")
@click.option("--plain", is_flag=True, help="Train on the quarter with --no-postopt.")
@click.option("--refine/--no-refine", default=True, help="Train with a refinement stage.")
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True)
@click.option("-o", "--output", type=Path, default="build/postopt", show_default=True)
def main(
    datasets: list[Path],
    models: list[str],
    suffix: str,
    anew: bool,
    plain: bool,
    refine: bool,
    seeds: int,
    output: Path,
) -> None:
    if not datasets and not models:
        datasets = sorted(path.parent for path in DATA_DIRECTORY.glob("objects/*/train"))
        models = ["frontalface_default", "face"]
    if datasets:
        precision_columns = "AP", "Tuned", "From scratch"
        reduction_columns = "% of error lost", "In the worst seed", "From scratch"
        cost_columns = "Seconds to train", "To tune", "ms an image", "Tuned", "From scratch"
        print_header(["Set"], precision_columns + reduction_columns + cost_columns)
    rows = []
    for dataset in datasets:
        runs = np.array(
            [measure_dataset(dataset, seed, output, suffix, anew, plain, refine) for seed in range(seeds)]
        )
        means = runs.mean(axis=0)
        tuned_reduction, retrained_reduction = 100 * (means[1:3] - means[0]) / max(100 - means[0], 1e-9)
        min_reduction = (100 * (runs[:, 1] - runs[:, 0]) / (100 - runs[:, 0]).clip(1e-9)).min()
        rows.append([*means[:3], tuned_reduction, min_reduction, retrained_reduction, *means[3:]])
        print_row(dataset.name, *rows[-1])
    if len(rows) > 1:
        print_row("Mean", *np.mean(rows, axis=0))
    if models:
        copy_columns = "False in colour copies", "In grey copies"
        print_header(
            ["Model"], [*copy_columns, "Recall", "False in other backgrounds", "AP in the wild", "Seconds"]
        )
    for name in models:
        before, after = np.mean([measure_face_model(name, seed, output) for seed in range(seeds)], axis=0)
        print_row(f"`{name}`", *before[:-1], "")
        print_row("Tuned", *after)


if __name__ == "__main__":
    main()
