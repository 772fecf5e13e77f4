"""Repeat the two error experiments of Barczak, Johnson and Messom (2006).

Eight features are evaluated at every position of an image and every scale from 20x20 up, in steps of 1.25.
Their rotated equivalents are evaluated at the nearest positions of the bilinearly rotated image. An error is
the difference, as a percentage of the feature's maximum value (the paper's equation 3.1).

With the paper's window, the scaled feature is rotated and the image keeps its size. With the enlarged window,
the 20x20 feature is rotated and the image is rescaled to match, as in the scan.
"""

from itertools import product
from pathlib import Path

import click
import cv2
import numpy as np
from tables import print_header, print_row
lazy from matplotlib.figure import Figure

from haarcli.media import read_image
from haarcli.model import HaarFeatures, RotatedFeatures, TreeCascade, Trees, lattices
from haarcli.model.equivalent_features import rotate_features

BASE_SIDE = 20  # pixels, as in the paper
SCALE_FACTOR = 1.25  # between window sizes
MAX_SIDE = 240  # pixels; bounds the cost of filtering
WINDOW_TITLES = {"paper": "The paper's", "enlarged": "Enlarged"}
# The (x, y, width, height) rectangles that each feature contrasts with the rest of the window.
FEATURES = {
    "edge 2x1": [(10, 0, 10, 20)],
    "edge 1x2": [(0, 10, 20, 10)],
    "line 3x1": [(7, 0, 6, 20)],
    "line 1x3": [(0, 7, 20, 6)],
    "line 4x1": [(5, 0, 10, 20)],
    "line 1x4": [(0, 5, 20, 10)],
    "centre-surround": [(7, 7, 6, 6)],
    "diagonal": [(0, 0, 10, 10), (10, 10, 10, 10)],
}
SHALLOW_ANGLE = float(np.degrees(np.arctan(0.5)))  # degrees; the lattice with slope 1/2
# Each experiment's `pair`, its last angle, and the paper's worst (mean, maximum) error on each image.
EXPERIMENTS = {
    "0/45": ("0/45", 45, {"Akiyo": (1.1, 17), "Chessboard": (6, 47)}),
    "0/26.5": ("nearest", SHALLOW_ANGLE, {"Akiyo": (1.4, 12), "Chessboard": (6, 34)}),
}


def build_feature_cascade(side: int) -> TreeCascade:
    """Return a cascade with a stump for each of `FEATURES`, scaled to a window of `side` pixels."""
    starts, rects, weights = [0], [], []
    for inner_rects in FEATURES.values():
        base_corners = np.array([(x, y, x + width, y + height) for x, y, width, height in inner_rects])
        corners = np.rint(base_corners * (side / BASE_SIDE)).astype(int)
        boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        rects += [(lattices.UPRIGHT, *box) for box in [(0, 0, side, side), *boxes]]
        weights += [-1] + [side**2 / boxes[:, 2:].prod(axis=1).sum()] * len(inner_rects)
        starts.append(len(rects))
    count = len(FEATURES)
    trees = Trees(np.arange(count + 1), np.arange(count), [(0, -1)] * count, [0] * count, [0, 0] * count)
    return TreeCascade(side, side, HaarFeatures(starts, rects, weights), trees, [0, count], [0])


def render_filters(window: TreeCascade | RotatedFeatures) -> np.ndarray:
    """Return each feature's weight at each pixel of `window`, divided by the normalisation area."""
    features = window.features
    filters = np.zeros((len(features), window.height, window.width))
    indices = np.repeat(np.arange(len(features)), np.diff(features.starts))
    for index, rect, weight in zip(indices, features.rects, features.weights, strict=True):
        lattice, x, y, width, height = rect
        (step_x, step_y), (i, j) = lattices.STEPS[lattice], np.mgrid[1 : width + 1, 1 : height + 1]
        for dx, dy in lattices.CELLS[lattice]:
            filters[index, y + i * step_y + j * step_x + dy, x + i * step_x - j * step_y + dx] += weight
    return filters / lattices.count_pixels(window.normalisation_rect)


def compute_responses(image: np.ndarray, filters: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return (features, windows) values, for the windows whose top-left pixels are `origins`."""
    pixels, (x, y) = image.astype(np.float32), origins.T
    return np.array([cv2.filter2D(pixels, -1, kernel, anchor=(0, 0))[y, x] for kernel in filters])


def compute_max_responses(upright: TreeCascade) -> np.ndarray:
    return 255 * render_filters(upright).clip(0).sum((1, 2))[:, None]


class UprightResponses:
    """The upright features of a window size at every position of an image, as fractions of their maxima."""

    def __init__(self, image: np.ndarray, side: int) -> None:
        self._image, self._side = image, side
        height, width = image.shape
        margin = side // 5  # rotated features extend slightly beyond the upright window
        grid = np.mgrid[margin : width - side - margin + 1, margin : height - side - margin + 1]
        self._origins = grid.reshape(2, -1).T
        upright = build_feature_cascade(side)
        responses = compute_responses(image, render_filters(upright), self._origins)
        self._expected = responses / compute_max_responses(upright)

    def compute_errors(self, angle: float, pair: str, as_published: bool) -> np.ndarray:
        """Return the (features, windows) errors of the rotated features, in percent."""
        upright = build_feature_cascade(self._side if as_published else BASE_SIDE)
        rotated = rotate_features(
            upright.features, upright.normalisation_rect, angle, pair, as_published=as_published
        )
        size = np.array(self._image.shape[::-1])
        matrix = cv2.getRotationMatrix2D((0, 0), angle, rotated.scale * upright.width / self._side)
        canvas_size = (np.abs(matrix[:, :2]) @ size).astype(int) + 8
        matrix[:, 2] = canvas_size // 2 - matrix[:, :2] @ (size // 2)
        centres = (self._origins + (self._side - 1) / 2) @ matrix[:, :2].T + matrix[:, 2]
        origins = np.rint(centres - (np.array([rotated.width, rotated.height]) - 1) / 2).astype(int)
        rotated_image = cv2.warpAffine(self._image, matrix, canvas_size.tolist())
        responses = compute_responses(rotated_image, render_filters(rotated), origins)
        return 100 * np.abs(responses / compute_max_responses(upright) - self._expected)


def compute_upright_responses(image: np.ndarray) -> list[UprightResponses]:
    sides = (round(BASE_SIDE * SCALE_FACTOR**power) for power in range(20))
    return [UprightResponses(image, side) for side in sides if side <= min(min(image.shape) / 1.4, MAX_SIDE)]


def summarise_errors(
    scales: list[UprightResponses], angle: float, pair: str, as_published: bool
) -> np.ndarray:
    """Return each feature's mean and maximum error, over all positions and scales."""
    errors = np.hstack([scale.compute_errors(angle, pair, as_published) for scale in scales])
    return np.array([errors.mean(axis=1), errors.max(axis=1)])


def draw_chessboard(square_side: int) -> np.ndarray:
    return (255 * ((np.indices((8 * square_side,) * 2) // square_side).sum(0) % 2)).astype(np.uint8)


def plot_errors(results: dict[str, dict], path: Path) -> None:
    figure = Figure((11, 2.6 * len(results)), layout="constrained")
    rows = figure.subplots(len(results), 2, squeeze=False)
    for row, (title, result) in zip(rows, results.items(), strict=True):
        for axes, statistic, published in zip(row, ("mean", "maximum"), result["published"], strict=True):
            axes.plot(result["angles"], result[statistic], label=list(FEATURES))
            axes.axhline(published, color="black", linestyle="--", label="the paper's worst")
            axes.set(title=f"{title}: {statistic} error", xlabel="degrees", ylabel="% of the largest value")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=80)


@click.command(help=__doc__)
@click.option("--data", envvar="HAAR_DATA", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), default="build/rotation", show_default=True)
@click.option("--square", default=20, show_default=True, help="The side of a chessboard square, in pixels.")
@click.option("--step", default=3, show_default=True, help="Degrees between angles.")
def main(data: Path, output: Path, square: int, step: int) -> None:
    output.mkdir(parents=True, exist_ok=True)
    images = {"Akiyo": read_image(data / "akiyo_cif.png", gray=True), "Chessboard": draw_chessboard(square)}
    scales = {title: compute_upright_responses(image) for title, image in images.items()}
    print("Mean / maximum error in percent, for the worst feature")
    print_header(
        ["Pair", "Image", "Window", "At 1°", "At the last angle", "At the worst", "That angle", "The paper"]
    )
    for name, (pair, last_angle, published) in EXPERIMENTS.items():
        angles, results = [*np.arange(1, last_angle - 1, step).tolist(), last_angle], {}
        for title, window in product(images, WINDOW_TITLES):
            summaries = [summarise_errors(scales[title], angle, pair, window == "paper") for angle in angles]
            means, maxima = np.stack(summaries, axis=1)
            result = {"angles": angles, "mean": means, "maximum": maxima, "published": published[title]}
            results[f"{title}, {WINDOW_TITLES[window].lower()} window"] = result
            cells = [f"{means[rows].max():.2f} / {maxima[rows].max():.1f}" for rows in (0, -1, slice(None))]
            cells += [f"{angles[means.max(axis=1).argmax()]:.3g}°", "{} / {}".format(*published[title])]
            print_row(name, title, WINDOW_TITLES[window], *cells)
        plot_errors(results, output / f"error-{name.replace('/', '-')}.png")


if __name__ == "__main__":
    main()
