"""Draw the figures of docs/features.md: the four lattices, and pairs of equivalent features.

Usage: python scripts/draw_feature_figures.py [-o DIRECTORY]
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from haarcli import read_image
from haarcli.features import HaarFeature, compute_integral_image, draw_haar_feature
from haarcli.features.drawing import LATTICE_COLOURS
from haarcli.model import lattices

ROOT = Path(__file__).parents[1]
SIDE = 13  # pixels of the image in each panel
LATTICE_PANELS = (  # title, angle, lattice and the rectangle's x, y, w, h
    ("0° (SAT)", 0, lattices.UPRIGHT, (4, 4, 6, 4)),
    ("26.565°", 26.5, lattices.SHALLOW, (4, 3, 3, 2)),
    ("45° (RSAT)", 45, lattices.TILTED, (6, 3, 4, 3)),
    ("63.435°", 63.5, lattices.STEEP, (6, 2, 3, 2)),
)
PAIR_PANELS = (  # title, angle and pair
    ("Upright", 0, "nearest"),
    ("15°: a pair, at 0° and 26.565°", 15, "nearest"),
    ("26.565°: one feature", 26.565, "nearest"),
    ('15°, pair="0/45"', 15, "0/45"),
)


def find_summed_pixels(angle: float, rectangles: np.ndarray) -> np.ndarray:
    """Return the (rectangles, SIDE, SIDE) masks of the pixels that the library sums."""
    impulses = np.eye(SIDE * SIDE, dtype=np.uint8).reshape(-1, SIDE, SIDE)
    sums = [compute_integral_image(image, angle).sum_rectangles(rectangles) for image in impulses]
    return np.transpose(sums).reshape(-1, SIDE, SIDE) > 0


def draw_lattice(axes: Axes, title: str, angle: float, lattice: int, rectangle: tuple[int, ...]) -> None:
    x, y, w, h = rectangle
    a = lattices.STEPS[lattice]
    b = a[::-1] * (-1, 1)
    cell_indices = list(np.ndindex(w, h))
    cells = np.array([(*((x, y) + i * a + j * b), 1, 1) for i, j in cell_indices])
    colour, pixels = np.array(LATTICE_COLOURS[lattice][::-1]) / 255, np.ones((SIDE, SIDE, 3))
    for (i, j), mask in zip(cell_indices, masks := find_summed_pixels(angle, cells), strict=True):
        pixels[mask] = 1 - (1 - colour) * (0.3 if (i + j) % 2 else 0.65)
    axes.imshow(pixels, extent=(0, SIDE, SIDE, 0))
    for position in range(SIDE + 1):
        axes.axhline(position, color="0.8", linewidth=0.5)
        axes.axvline(position, color="0.8", linewidth=0.5)
    corners = lattices.compute_corners(np.array([lattice, *rectangle]))
    axes.plot(*corners[[0, 2, 1, 3, 0]].T, color="0.2", linewidth=1, marker="o", markersize=5)
    for corner, sign in zip(corners, lattices.CORNER_SIGNS, strict=True):
        direction = corner - corners.mean(axis=0)
        position = corner + 0.9 * direction / np.hypot(*direction)
        axes.text(*position, "+" if sign > 0 else "\N{MINUS SIGN}", ha="center", va="center", size=15)
    axes.set(xticks=range(0, SIDE, 2), yticks=range(0, SIDE, 2))
    axes.set_title(f"{title}\nsteps a = {tuple(a.tolist())}, b = {tuple(b.tolist())}")
    axes.set_xlabel(f"x, y, w, h = {x}, {y}, {w}, {h}: {masks.sum()} pixels")


def draw_pair(axes: Axes, title: str, angle: float, pair: str) -> None:
    face = cv2.resize(
        read_image(ROOT / "data" / "astronaut.jpg")[34:194, 144:304], (40, 40), interpolation=cv2.INTER_AREA
    )
    matrix = cv2.getRotationMatrix2D((19.5, 19.5), angle, 1)
    rotated = cv2.warpAffine(face, matrix, (40, 40), flags=cv2.INTER_CUBIC)[6:-6, 6:-6]
    eyes = HaarFeature(24, [(5, 7, 14, 8), (5, 11, 14, 4)], [-1, 2])
    axes.imshow(draw_haar_feature(rotated, eyes, angle=angle, pair=pair, zoom=10)[..., ::-1])
    axes.set(title=title, xticks=[], yticks=[])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output-directory", type=Path, default=ROOT / "docs" / "images")
    output_directory = parser.parse_args().output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, height, draw_panel, panels in (
        ("lattices.png", 3.8, draw_lattice, LATTICE_PANELS),
        ("equivalent-features.png", 3.4, draw_pair, PAIR_PANELS),
    ):
        figure = Figure(figsize=(12, height), layout="constrained")
        figure.get_layout_engine().set(h_pad=0.1)
        for axes, panel in zip(figure.subplots(1, len(panels)), panels, strict=True):
            draw_panel(axes, *panel)
        figure.savefig(output_directory / name, dpi=100)


if __name__ == "__main__":
    main()
