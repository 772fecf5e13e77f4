"""Measure recall against angle: rotate labelled images, rotate the model equally, and detect.

Recall is measured at fixed false-positive counts, and compared with the upright recall at each.
Results are saved after every angle and the same command resumes from them, so delete
the output directory after changing the code.
"""

import hashlib
import json
import math
from pathlib import Path

import click
import cv2
import numpy as np
from tables import print_header, print_row
lazy from matplotlib.figure import Figure

from haarcli import Detections, Detector, HaarError, Model, load_model, rotate
from haarcli.datasets import LabelledImage, read_labels
from haarcli.evaluation import Curve, Matches, match
from haarcli.filesystem import write_atomically
from haarcli.model.io import resolve_model
from haarcli.parallel import parallel_map, resolve_thread_count

FALSE_POSITIVE_COUNTS = (10, 24, 50, 100)  # per dataset, at which recall is reported
TARGET_RELATIVE_RECALL = 0.95  # fraction of the upright recall that every angle should retain
MAX_OVERHANG = 0.1  # fraction of a box's width; allows for localisation error at the border


def rotate_labelled_image(
    image: np.ndarray, boxes: np.ndarray, angle: float, interpolation: int = cv2.INTER_CUBIC
) -> tuple[np.ndarray, np.ndarray]:
    """Return `image` and its (n, 5) `boxes`, rotated counter-clockwise on a canvas of its mean intensity."""
    size = np.array(image.shape[::-1])
    matrix = cv2.getRotationMatrix2D((0, 0), angle, 1)
    rotation = matrix[:, :2]
    canvas_size = np.ceil((np.abs(rotation) @ size).round(6)).astype(int)
    matrix[:, 2] = (canvas_size - 1) / 2 - rotation @ (size - 1) / 2
    rotated = cv2.warpAffine(
        image, matrix, canvas_size.tolist(), flags=interpolation, borderValue=image.mean()
    )
    centres = (boxes[:, :2] + boxes[:, 2:4] / 2 - size / 2) @ rotation.T + canvas_size / 2
    return rotated, np.column_stack([centres - boxes[:, 2:4] / 2, boxes[:, 2:4], boxes[:, 4] + angle])


def remove_overhanging_boxes(
    detections: Detections, upright: np.ndarray, rotated: np.ndarray, angle: float
) -> Detections:
    """Remove the boxes that extend into the padding of `rotated` by more than `MAX_OVERHANG`."""
    rotation = cv2.getRotationMatrix2D((0, 0), angle, 1)[:, :2]
    corners = (detections.corners() - np.array(rotated.shape[::-1]) / 2) @ rotation
    overhangs = (np.abs(corners) - np.array(upright.shape[::-1]) / 2).max((1, 2))
    return detections[overhangs <= MAX_OVERHANG * detections.boxes[:, 2]]


def measure_recalls(
    model: Model, images: list[LabelledImage], angle: float, inside: bool, threads: int
) -> list[float]:
    """Return the recall in percent at each of `FALSE_POSITIVE_COUNTS`."""
    detector = Detector(model, min_score=-math.inf, threads=1)

    def match_image(image: LabelledImage) -> Matches:
        upright = image.load()
        rotated, boxes = rotate_labelled_image(upright, image.boxes, angle)
        detections = detector.detect(rotated)
        if inside:
            detections = remove_overhanging_boxes(detections, upright, rotated, angle)
        return match(boxes, detections)

    curve = Curve.of(parallel_map(match_image, images, threads))
    return [100 * curve.recall_at_false(count) for count in FALSE_POSITIVE_COUNTS]


def plot_recalls(angles: list[float], relative_recalls: np.ndarray, title: str, path: Path) -> None:
    figure = Figure((9, 3.5), layout="constrained")
    axes = figure.subplots()
    labels = [f"at {count} false" for count in FALSE_POSITIVE_COUNTS]
    axes.plot(angles, 100 * relative_recalls, ".-", label=labels)
    axes.axhline(100 * TARGET_RELATIVE_RECALL, color="black", linestyle="--")
    axes.set(title=title, xlabel="degrees", ylabel="% of the upright recall")
    axes.legend()
    figure.savefig(path, dpi=80)


@click.command(help=__doc__)
@click.argument("truth", type=click.Path(exists=True))
@click.option("-m", "--model", "model_name", default="face-haar", show_default=True)
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True, help="The output directory.")
@click.option("--angles", "angle_list", help="Such as 5,13,40.  [default: every 5 degrees]")
@click.option("--images", "max_image_count", type=click.IntRange(1), help="Use this many, evenly spaced.")
@click.option("--pair", type=click.Choice(["nearest", "0/45"]), default="nearest", show_default=True)
@click.option("--inside", is_flag=True, help="Discard boxes that extend into the padding.")
@click.option("--threads", type=int)
def main(
    truth: str,
    model_name: str,
    output: Path,
    angle_list: str | None,
    max_image_count: int | None,
    pair: str,
    inside: bool,
    threads: int | None,
) -> None:
    model, images = load_model(model_name), read_labels(truth, crops=False)
    image_count = min(max_image_count or len(images), len(images))
    images = [images[index * len(images) // image_count] for index in range(image_count)]
    angles = sorted({0.0, *map(float, angle_list.split(",") if angle_list else range(0, 360, 5))})

    model_path, settings = resolve_model(model_name), (str(Path(truth).resolve()), image_count, pair, inside)
    digest = hashlib.sha256(model_path.read_bytes() + repr(settings).encode()).hexdigest()
    result_path = output / f"recall-{model_path.stem}-{digest[:8]}.json"
    recalls = json.loads(result_path.read_text()) if result_path.exists() else {}
    print("Recall in percent (and as a percentage of upright)")
    print_header(["Angle", *(f"At {count} false" for count in FALSE_POSITIVE_COUNTS)])
    relative_recalls = {}
    for angle in sorted(angles, key=bool):  # 0 first, since the others are relative to it
        if (key := str(angle)) not in recalls:
            rotated_model = rotate(model, angle, pair=pair)
            recalls[key] = measure_recalls(
                rotated_model, images, angle, inside, resolve_thread_count(threads)
            )
            write_atomically(result_path, json.dumps(recalls).encode())
        relative_recalls[angle] = np.divide(recalls[key], recalls["0.0"])
        cells = zip(recalls[key], relative_recalls[angle], strict=True)
        print_row(f"{angle:g}", *(f"{recall:.1f} ({100 * ratio:.1f})" for recall, ratio in cells))

    table = np.array([relative_recalls[angle] for angle in angles])
    print()
    for count, column in zip(FALSE_POSITIVE_COUNTS, table.T, strict=True):
        worst = f"{100 * column.min():.1f}% at {angles[column.argmin()]:g} degrees"
        below_count = (column < TARGET_RELATIVE_RECALL).sum()
        print(f"At {count} false: worst {worst}; {below_count} angles below {TARGET_RELATIVE_RECALL:.0%}")
    plot_recalls(angles, table, f"{model.label}, {image_count} images", result_path.with_suffix(".png"))


if __name__ == "__main__":
    try:
        main()
    except HaarError as error:
        raise SystemExit(error) from error
