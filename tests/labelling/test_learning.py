"""When drafts are trained, which suggestions and images are offered, and how drafts are measured."""

import os
import time
from collections import Counter
from pathlib import Path

import pytest
from fake_training import train_fake_draft
from label_server import make_box, wait_until

from haarcli import HaarError
from haarcli.labelling import LabellingProject
from haarcli.labelling.jobs import Suggestion
from haarcli.labelling.label_file import LabelFile, LabelSet
from haarcli.labelling.labels import Box, Edit, ImageLabels
from haarcli.labelling.learner import FEW_BOXES, Draft, Learner, choose_effort
from haarcli.labelling.quality import Outcome, compare_suggestions, summarise_outcomes
from haarcli.labelling.selection import choose_image, filter_open_suggestions, spread_paths
from haarcli.labelling.store import LabelStore, Snapshot
from haarcli.labelling.worker import CallCancelledError, WorkerProcess


def make_snapshot(**box_counts):
    boxes = tuple(Box(x, 0, 9, 9, 0, label) for label, count in box_counts.items() for x in range(count))
    return Snapshot(LabelSet({"a.png": ImageLabels((99, 99), boxes)}), 0, Counter(box_counts))


def make_suggestion(x, margin=1.0, label="ring", side=30):
    return Suggestion(Box(x, 10, side, side, 0, label), margin)


@pytest.mark.parametrize(
    ("box_counts", "trained_counts", "trained_effort", "expected"),
    [
        ({}, None, None, None),
        ({"a": 1}, None, None, 0),
        ({"a": 1}, {"a": 1}, 0, 1),
        ({"a": 1}, {"a": 1}, 1, None),
        ({"a": 2}, {"a": 1}, 1, 0),
        ({"a": FEW_BOXES + 1}, {"a": FEW_BOXES}, 1, 1),
        ({"a": 2 * FEW_BOXES}, {"a": FEW_BOXES}, 1, 0),
        ({"a": FEW_BOXES, "b": 1}, {"a": FEW_BOXES}, 1, 0),
    ],
)
def test_effort_depends_on_change(box_counts, trained_counts, trained_effort, expected):
    draft = trained_counts and Draft(b"", make_snapshot(**trained_counts), trained_effort)
    assert choose_effort(make_snapshot(**box_counts), draft) == expected


@pytest.fixture
def add_box(true_labels):
    """A function that adds a box of a class, and returns a running learner that uses `train_fake_draft`."""
    store = LabelStore(LabelFile("labels.json"))
    learner = Learner(store, Path("model.json"), lambda draft: None, train_fake_draft)

    def add_box_of_class(label):
        is_first = not store.snapshot.box_counts
        store.edit_image(str(true_labels[0].path), Edit(add=(Box(10, 10, 30, 30, 0, label),)))
        if is_first:
            learner.start()
        return learner

    yield add_box_of_class
    learner.close()


def test_quick_draft_is_followed_by_thorough_one(add_box):
    learner = add_box("ring")
    wait_until(lambda: learner.is_up_to_date)
    assert learner.draft.pickled_model == b"ring 1"


def test_new_class_interrupts_thorough_draft(add_box):
    learner = add_box("slow")
    wait_until(lambda: learner.activity == "refining")
    assert learner.draft.pickled_model == b"slow 0"
    add_box("ring")
    wait_until(lambda: learner.is_up_to_date)
    assert (learner.draft.pickled_model, learner.error) == (b"slow ring 1", "")


def test_failed_draft_is_reported_until_next_succeeds(add_box):
    learner = add_box("invalid")
    wait_until(lambda: learner.is_up_to_date)
    assert (learner.draft, learner.error) == (None, "labels.json: is invalid")
    add_box("ring")
    wait_until(lambda: learner.is_up_to_date)
    assert (learner.draft.pickled_model, learner.error) == (b"invalid ring 1", "")


def test_worker_reports_failures_and_restarts():
    worker = WorkerProcess()
    first_id = worker.call_function(os.getpid)
    assert worker.call_function(os.write, 1, b"noise") == 5
    with pytest.raises(HaarError, match="TypeError"):
        worker.call_function(time.sleep, "a")
    with pytest.raises(HaarError, match="ended with status 3"):
        worker.call_function(os._exit, 3)
    assert worker.call_function(os.getpid) not in (first_id, os.getpid())
    worker.close()
    with pytest.raises(CallCancelledError):
        worker.call_function(os.getpid)


def test_initial_model_gives_first_suggestions(tmp_path, demo_path):
    with LabellingProject([demo_path], tmp_path / "labels.json", "face") as project:
        image = wait_until(lambda: not (image := project.describe_image(0))["is_pending"] and image)
    (face,) = (box for box in image["suggestions"] if box["margin"] >= 0)
    assert face["label"] == "face"
    assert (face["x"] + face["w"] / 2, face["y"] + face["h"] / 2) == pytest.approx((224, 114), abs=20)


def test_answered_suggestions_are_not_offered():
    boxes = (Box(10, 10, 30, 30, 0, "ring"), Box(200, 0, 90, 90, is_ignored=True))
    labels = ImageLabels((300, 99), boxes, rejected=(Box(60, 10, 30, 30),))
    answered = [
        make_suggestion(12, label="flag"),
        make_suggestion(15, side=9),
        *map(make_suggestion, (61, 220)),
    ]
    unanswered = [make_suggestion(15, label="flag", side=9), make_suggestion(80), make_suggestion(120)]
    assert filter_open_suggestions(answered + unanswered, labels) == unanswered
    assert filter_open_suggestions(unanswered, ImageLabels((300, 99), is_complete=True)) == []


def test_rejected_rotated_suggestion_is_not_offered():
    suggestion = Suggestion(Box(10, 40, 80, 10, 70, "ring"), 1)
    labels = ImageLabels((99, 99)).apply_edit(Edit(reject=(suggestion.box,)))
    assert filter_open_suggestions([suggestion], labels) == []


def test_uncertain_suggestions_and_rare_classes_make_image_useful():
    suggestions = {
        "empty": [],
        "certain": [make_suggestion(0, 8)],
        "uncertain": [make_suggestion(0, 0.2)],
        "rare": [make_suggestion(0, 0.2, "flag")],
    }
    for count in range(1, 5):
        candidates = list(suggestions)[:count]
        assert choose_image(candidates, suggestions, Counter(ring=50, flag=2)) == candidates[-1]


def test_spread_order_covers_list_early():
    order = spread_paths(range(1000))
    assert sorted(order) == list(range(1000))
    assert {index // 200 for index in order[:8]} == set(range(5))


def test_next_offers_untouched_images_first_and_never_complete_ones(client):
    client.edit_image(0, is_complete=True)
    client.edit_image(1, add=[make_box()])
    indices = [client.request_json("next", {})["index"] for _ in range(5)]
    assert (sorted(indices[:4]), indices[4]) == ([2, 3, 4, 5], 1)
    for index in range(2, 6):
        client.edit_image(index, is_complete=True)
    assert client.request_json("next", {"current_index": 1})["index"] is None


def test_quality_compares_shown_suggestions_with_labels():
    objects = tuple(Box(x, 10, 30, 30, 0, "ring") for x in (0, 50, 100))
    labels = ImageLabels((300, 99), (*objects, Box(200, 0, 90, 90, is_ignored=True)), is_complete=True)
    suggestions = (
        make_suggestion(2),
        make_suggestion(50, label="flag"),
        make_suggestion(100, -1),
        make_suggestion(220),
    )
    outcome = compare_suggestions(suggestions, labels)
    assert outcome == Outcome(object_count=3, hit_count=1, false_count=1)
    assert compare_suggestions((), labels) == Outcome(3, 0, 0)
    assert summarise_outcomes([outcome]) == {
        "image_count": 1,
        "recall": 1 / 3,
        "precision": 0.5,
        "history": [0.4],
    }
    assert summarise_outcomes([]) == {"image_count": 0, "recall": None, "precision": None, "history": []}
