import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from haarcli import Detections, HaarError
from haarcli.evaluation import FALSE_POSITIVE, IGNORED, Curve, Rule, match

SQUARE = np.array([[100, 100, 100, 100, 0.0]])


def make_detections(*rows):
    """Rows of x, y, width, height, angle, score."""
    table = np.array(rows, float).reshape(-1, 6)
    count = len(table)
    return Detections(
        table[:, :4].astype(np.int32), table[:, 4], table[:, 5], np.ones(count), np.full(count, "x")
    )


@pytest.mark.parametrize(
    ("rule", "box", "hit"),
    [
        (Rule(), (130, 100, 100, 100, 0), True),
        (Rule(), (131, 100, 100, 100, 0), False),
        (Rule(), (122, 122, 100, 100, 0), False),
        (Rule(), (75, 75, 150, 150, 0), True),
        (Rule(), (74, 74, 152, 152, 0), False),
        (Rule("uiuc"), (125, 100, 100, 100, 0), True),
        (Rule("uiuc"), (110, 90, 120, 120, 0), False),
        (Rule("iou"), (100, 100, 50, 100, 0), True),
        (Rule("iou"), (100, 100, 49, 100, 0), False),
        (Rule("iou", 0.70), (100, 100, 100, 100, 45), True),  # the octagon gives 0.7071
        (Rule("iou", 0.71), (100, 100, 100, 100, 45), False),
    ],
)
def test_rule_thresholds_are_inclusive(rule, box, hit):
    assert match(SQUARE, make_detections((*box, 1)), rule).matched.tolist() == [0 if hit else FALSE_POSITIVE]


def test_box_angles_are_counter_clockwise():
    bar, rule = np.array([[0, 90, 200, 20, 45.0]]), Rule("iou", 0.05)
    upper_right, lower_right = (140, 40, 20, 20, 0, 1), (140, 140, 20, 20, 0, 2)
    assert match(bar, make_detections(lower_right, upper_right), rule).matched.tolist() == [FALSE_POSITIVE, 0]


def test_matching_is_greedy_by_score_and_one_to_one():
    objects = np.array([[100, 100, 100, 100, 170], [110, 100, 100, 100, 0], [400, 0, 50, 50, 0.0]])
    boxes = make_detections(
        (108, 100, 100, 100, 0, 1), (108, 100, 100, 100, 3, 3), (108, 100, 100, 100, -175, 2)
    )
    matches = match(objects, boxes)
    assert matches.matched.tolist() == [FALSE_POSITIVE, 1, 0]
    assert matches.compute_angle_errors().tolist() == [3, 15]
    assert matches.get_missed_boxes().tolist() == objects[2:].tolist()
    assert matches.filter_by_score(3).get_missed_boxes().tolist() == objects[[0, 2]].tolist()


def test_ignored_regions_suppress_false_positives():
    boxes = make_detections((110, 110, 20, 20, 0, 3), (76, 76, 148, 148, 0, 2), (195, 110, 20, 20, 0, 1))
    assert match(SQUARE[:0], boxes, ignored=SQUARE).matched.tolist() == [IGNORED, IGNORED, FALSE_POSITIVE]


def test_curve_equals_worked_example():
    hit, false_box = (100, 100, 100, 100, 0), (0, 0, 10, 10, 0)
    images = [
        make_detections((*hit, 9)),
        make_detections((*hit, 5), (*false_box, 5)),
        make_detections((*false_box, 3), (*hit, 2)),
        make_detections(),
    ]
    curve = Curve.of(match(SQUARE, detections) for detections in images)
    assert curve.thresholds.tolist() == [np.inf, 9, 5, 3, 2]
    assert [curve.recall_at_false(n) for n in range(4)] == [0.25, 0.5, 0.75, 0.75]  # the tie is not split
    assert curve.recall_at_equal_error() == 0.5
    assert curve.average_precision() == pytest.approx((1 + 2 / 3 + 3 / 5) / 4)


@pytest.mark.parametrize(
    "images",
    [[], [match(SQUARE, make_detections())], [match(SQUARE[:0], make_detections((0, 0, 9, 9, 0, 1)))]],
)
def test_curve_metrics_are_zero_without_hits(images):
    curve = Curve.of(images)
    assert (curve.recall_at_false(0), curve.recall_at_equal_error(), curve.average_precision()) == (0, 0, 0)


@pytest.mark.parametrize("options", [("nearest",), ("iou", 0), ("iou", 50), ("iou", np.nan)])
def test_rule_rejects_invalid_arguments(options):
    with pytest.raises(HaarError):
        Rule(*options)


def make_coco(annotations, image_count):
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(image_count)],
        "categories": [{"id": 1}],
        "annotations": [
            {"id": n, "category_id": 1, "area": 1, **annotation}
            for n, annotation in enumerate(annotations, 1)
        ],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(5))
def test_average_precision_equals_pycocotools(seed):
    rng = np.random.default_rng(seed)
    matches, truths, detections = [], [], []
    for image in range(40):
        objects, false_boxes, crowds = (
            np.column_stack([rng.uniform(0, 200, (n, 2)), rng.uniform(side, 2 * side, (n, 2)), np.zeros(n)])
            for n, side in ((rng.integers(6), 40), (3, 40), (rng.integers(2), 80))
        )
        near = np.repeat(objects, 2, axis=0) + rng.normal(0, 7, (2 * len(objects), 5)) * (1, 1, 1, 1, 0)
        boxes = make_detections(*((*box, rng.random()) for box in (*near, *false_boxes)))
        matches.append(match(objects, boxes, Rule("iou"), crowds))
        for crowd, group in enumerate((objects, crowds)):
            truths += [{"image_id": image, "bbox": box[:4].tolist(), "iscrowd": crowd} for box in group]
        pairs = zip(boxes.boxes.tolist(), boxes.scores, strict=True)
        detections += [{"image_id": image, "bbox": box, "score": score} for box, score in pairs]
    curve = Curve.of(matches)

    reference = COCOeval(make_coco(truths, 40), make_coco(detections, 40), "bbox")
    reference.params.iouThrs = np.array([0.5])
    reference.params.recThrs = np.arange(1, curve.objects + 1) / curve.objects  # every recall, not 101
    reference.evaluate()
    reference.accumulate()
    assert 0.2 < curve.average_precision() < 0.8
    assert curve.average_precision() == pytest.approx(
        reference.eval["precision"][0, :, 0, 0, -1].mean(), abs=1e-9
    )


@pytest.mark.parametrize("name", ["centre", "iou", "uiuc"])
def test_crowd_matching_computes_linear_distance_count(monkeypatch, name):
    rng, pair_counts, compute_distances = np.random.default_rng(0), [], Rule.compute_distances
    origins = 50 * np.column_stack(np.divmod(np.arange(600), 20))
    objects = np.hstack([origins, np.full((600, 2), 30), rng.choice([0.0, 20.0], (600, 1))])
    order = rng.permutation(600)
    boxes = (objects[order, :4] + (1, 1, 0, 0)).astype(np.int32)
    detections = Detections(boxes, objects[order, 4], rng.random(600), np.ones(600), np.full(600, "face"))

    def count_pairs(rule, box, others):
        pair_counts.append(len(others))
        return compute_distances(rule, box, others)

    monkeypatch.setattr(Rule, "compute_distances", count_pairs)
    matches = match(objects[:500], detections, Rule(name), objects[500:])
    assert matches.matched.tolist() == np.where(order < 500, order, IGNORED).tolist()
    assert sum(pair_counts) <= 600
