"""The kernels that the steps of a pipeline are built from, against NumPy and OpenCV."""

import cv2
import numpy as np
import pytest

from haarcli import Detector
from haarcli.detection.exclusion import Exclusion, create_exclusion_step
from haarcli.geometry import compute_ious
from haarcli.jit import Kernel, create_records
from haarcli.pipeline import Pipeline, ScanLimits, create_placeholder_image, create_request
from haarcli.pipeline.layout import DETECTION
from haarcli.scan import list_scan_steps

sort_by_key = Kernel("jit.sorting.sort_by_key")


@pytest.mark.parametrize("count", [0, 1, 2, 3, 64, 65, 1001])
@pytest.mark.parametrize("max_key", [3, 2**62])
def test_sort_equals_stable_argsort(count, max_key):
    keys = np.random.default_rng(count).integers(-max_key, max_key, count)
    expected, sorted_keys, order = keys.argsort(kind="stable"), keys.copy(), np.arange(count)
    sort_by_key(sorted_keys, order, count, np.empty(2 * count, np.int64))
    assert (order.tolist(), sorted_keys.tolist()) == (expected.tolist(), keys[expected].tolist())


def test_grey_conversion_equals_cv2():
    image = np.random.default_rng(0).integers(256, size=(301, 203, 3), dtype=np.uint8)
    (grey,) = Pipeline(list_scan_steps(Detector("face-haar").views), grey=np.uint8).run_steps(image)
    np.testing.assert_array_equal(grey, cv2.cvtColor(image, cv2.COLOR_BGR2GRAY).ravel())


@pytest.mark.parametrize("angles", [(0,), (0, 90, 180), tuple(range(-179, 180, 7))], ids=len)
def test_duplicates_equal_reference(angles):
    rng, count, min_iou, threshold = np.random.default_rng(1), 150, 0.4137, 2.0
    rows = np.column_stack(
        [rng.integers((0, 0, 15, 15), (90, 90, 50, 50), (count, 4)), rng.choice(angles, count)]
    )
    scores, sources = np.sort(rng.uniform(-5, 9, count))[::-1], rng.integers(4, size=count)
    columns = dict(zip(("left", "top", "width", "height", "angle"), rows.T, strict=True))
    records = create_records(DETECTION, **columns, score=scores, source=sources, window_count=range(count))
    step = create_exclusion_step(Exclusion(b"", min_iou), {"a", "b", "c"}, "abcd", threshold)
    (actual,) = Pipeline([step], detections=DETECTION).run_steps(
        create_placeholder_image((0, 0)), create_request(ScanLimits(), [-1]), inputs={"detections": records}
    )
    expected = scores.copy()
    for index in np.flatnonzero(sources < 3):
        is_rival = (scores > scores[index]) & (sources != sources[index]) & (sources < 3)
        is_rival &= compute_ious(rows.astype(float), rows[index].astype(float)) > min_iou
        expected[index] = (threshold - 0.01 - scores[is_rival] + scores[index]).min(initial=scores[index])
    assert 10 < (expected < scores).sum() < count - 10
    np.testing.assert_array_equal(actual["window_count"], (-expected).argsort())
    np.testing.assert_allclose(actual["score"], np.sort(expected)[::-1])
