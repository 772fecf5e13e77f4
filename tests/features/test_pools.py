"""Feature pools: their counts beside Table 1 of Lienhart and Maydt, and their indexing."""

import pickle
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from haarcli import HaarError
from haarcli.features import HaarFeature, enumerate_haar_features

# For each row of Table 1: the first of our prototypes, its size in cells, the paper's count and ours.
TABLE_1 = {
    "1a, 1b": ("edge-x", (2, 1), 43_200, 43_200),
    "1c, 1d": ("tilted-edge-x", (2, 1), 8_464, 12_650),
    "2a, 2c": ("line-x", (3, 1), 27_600, 27_600),
    "2b, 2d": ("thick-line-x", (4, 1), 20_736, 19_800),
    "2e, 2g": ("tilted-line-x", (3, 1), 4_356, 7_700),
    "2f, 2h": ("tilted-thick-line-x", (4, 1), 3_600, 5_250),
    "3a": ("centre-surround", (3, 3), 8_464, 8_464),
    "3b": ("tilted-centre-surround", (3, 3), 1_521, 2_128),
}
POOL = enumerate_haar_features((7, 6))


def count_by_paper_formula(w, h, is_tilted, side=24):
    """Section 2.1 of the paper."""
    w, h = (w + h, w + h) if is_tilted else (w, h)
    x, y = side // w, side // h
    return round(x * y * (side + 1 - w * (x + 1) / 2) * (side + 1 - h * (y + 1) / 2))


def count_by_corners(w, h, is_tilted, side=24):
    """Count the outer rectangles whose four corners lie in the window."""
    count = 0
    x, y = np.indices((side + 1, side + 1))
    for m, n in product(range(w, side + 1, w), range(h, side + 1, h)):
        corners = [(m, m), (-n, n), (m - n, m + n)] if is_tilted else [(m, n)]
        count += np.all([(x + dx >= 0) & (x + dx <= side) & (y + dy <= side) for dx, dy in corners], 0).sum()
    return count


@pytest.mark.parametrize("row", TABLE_1)
def test_counts_equal_enumeration_and_documented_table(row):
    name, cells, paper_count, expected = TABLE_1[row]
    counts, is_tilted = enumerate_haar_features(24).count_prototypes(), name.startswith("tilted")
    assert counts[name] == counts[name.replace("-x", "-y")] == count_by_corners(*cells, is_tilted) == expected
    page = (Path(__file__).parents[2] / "docs" / "papers.md").read_text(encoding="utf-8")
    numbers = f"{paper_count:,} | {count_by_paper_formula(*cells, is_tilted):,} | {counts[name]:,} |"
    assert re.search(rf"^\| {row} \| `{name}`.* {re.escape(numbers)}", page, re.MULTILINE)


def test_pool_sizes():
    sizes = [len(enumerate_haar_features(24, name)) for name in ("basic", "upright", "extended")]
    assert sizes == [162_336, 210_400, 242_992]


def test_features_are_distinct_and_have_zero_mean():
    features = list(POOL)
    assert len(set(features)) == len(POOL) == sum(POOL.count_prototypes().values())
    for feature in features:
        assert np.prod(np.array(feature.rectangles)[:, 2:], axis=1) @ feature.weights == 0
        assert feature.angle == 45 * feature.prototype.startswith("tilted")


@pytest.mark.parametrize(
    "key",
    [slice(5, 300, 7), slice(None, None, -50), slice(0), [], [4, -1, 4], np.arange(len(POOL)) % 90 == 0],
    ids=["slice", "reversed", "empty-slice", "empty-list", "list", "mask"],
)
def test_indexing_follows_numpy(key):
    indices = np.arange(len(POOL))[key]
    assert list(POOL[key]) == [POOL[index] for index in indices]
    assert list(POOL[key][::-2]) == [POOL[index] for index in indices[::-2]]


@pytest.mark.parametrize("key", [len(POOL), -len(POOL) - 1, [0, len(POOL)], [True], 1.5, [[0]], "edge-x"])
def test_invalid_index_is_rejected(key):
    with pytest.raises(IndexError):
        POOL[key]


@pytest.mark.parametrize("pool", [POOL, POOL[::3]], ids=["full", "slice"])
def test_prototypes_are_selected_by_name(pool):
    names = "tilted-edge-y", "line-x"
    expected = [feature for name in names for feature in pool if feature.prototype == name]
    assert list(pool.select_prototypes(*names)) == expected
    with pytest.raises(HaarError, match="no prototype 'diagonal'"):
        pool.select_prototypes("diagonal")


def test_large_pool_is_lazy_and_picklable():
    pool = pickle.loads(pickle.dumps(enumerate_haar_features(300, "basic")))
    assert len(pool) == sum(pool.count_prototypes().values()) > 2**31
    assert pool[-1].rectangles == ((0, 0, 300, 300), (0, 0, 150, 150), (150, 150, 150, 150))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2,), "from 3 to 512"),
        (((24, 513),), "from 3 to 512"),
        ((24.0,), "window_size"),
        (((24, 24, 3),), "window_size"),
        ((24, "all"), "basic, upright, extended"),
    ],
)
def test_invalid_pool_arguments_are_rejected(arguments, message):
    with pytest.raises(HaarError, match=message):
        enumerate_haar_features(*arguments)


@pytest.mark.parametrize(
    ("rectangles", "weights", "message"),
    [
        ([(20, 0, 5, 1)], [1], "outside the 24x24 window"),
        ([], [], "at least one row"),
        ([(0, 0, 0, 1)], [1], "no side of 0"),
        ([(0, 0, 1, 1)], [1, 2], "one weight"),
        ([(0, 0, 1, 1)], [np.nan], "invalid number"),
        ([(0, 0, 1, 1)] * 17, [1] * 17, "too many rectangles"),
    ],
)
def test_invalid_feature_is_rejected(rectangles, weights, message):
    with pytest.raises(HaarError, match=message):
        HaarFeature(24, rectangles, weights)
