import numpy as np
import pytest

from haarcli import load_model
from haarcli.model import HaarFeatures, TreeCascade, Trees, lattices


def create_stump_cascade(width, height, features, splits=None):
    count = len(features)
    splits = np.zeros(count) if splits is None else splits
    trees = Trees(np.arange(count + 1), np.arange(count), [(0, -1)] * count, splits, [-1, 1] * count)
    return TreeCascade(width, height, features, trees, [0, count], [0])


@pytest.fixture(scope="session")
def stump_cascade_factory():
    """Creates a one-stage cascade of create_stump_cascade on the given features."""
    return create_stump_cascade


@pytest.fixture(scope="session")
def random_cascade_factory():
    """Creates features of one to three rectangles anywhere in the window, with integer weights."""

    def create_random_cascade(width, height, lattice_choices=range(5), count=60):
        rng = np.random.default_rng(width * height)
        side = max(width, height) + 2
        rects = np.column_stack([rng.integers(0, side, (20_000, 2)), rng.integers(1, side // 2, (20_000, 2))])
        rects = np.insert(rects, 0, rng.choice(lattice_choices, len(rects)), axis=1)
        starts = np.append(0, rng.integers(1, 4, count).cumsum())
        rects = rects[lattices.fits_window(rects, width, height)][: starts[-1]]
        return create_stump_cascade(
            width, height, HaarFeatures(starts, rects, rng.choice([-3, -1, 1, 2], len(rects)))
        )

    return create_random_cascade


@pytest.fixture(scope="session")
def mask_renderer():
    """Gives each feature's weight on each pixel, divided by the area of the normalisation rectangle."""

    def render_masks(cascade):
        window = load_model(cascade).view.window
        features = window.features
        weight_masks = np.zeros((len(features), window.height, window.width))
        for index, mask in enumerate(weight_masks):
            rows = slice(*features.starts[index : index + 2])
            for (lattice, x, y, m, n), weight in zip(
                features.rects[rows], features.weights[rows], strict=True
            ):
                (ax, ay), (i, j) = lattices.STEPS[lattice], np.mgrid[1 : m + 1, 1 : n + 1]
                for dx, dy in lattices.CELLS[lattice]:
                    xs, ys = x + i * ax - j * ay + dx, y + i * ay + j * ax + dy
                    assert (xs >= 0).all() and (ys >= 0).all()
                    mask[ys, xs] += weight
        return weight_masks / lattices.count_pixels(window.normalisation_rect)

    return render_masks
