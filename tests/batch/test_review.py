import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from clips import make_clip
from PIL import Image

from haarcli import Detections, Frame
from haarcli.batch.review import ReviewList
from haarcli.detection import FrameMasks


def read_records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_review_list_includes_every_unmasked_output(detect, caplog):
    names = [shutil.copy("blank.png", f"{index}.png") for index in range(25)]
    detect(*names, "photo.jpg", "--blur", "out", "--review", "review.jsonl")
    assert read_records("review.jsonl") == [
        {"source": name, "output": f"out/{name}", "seconds": [], "pages": []} for name in names
    ]
    assert caplog.messages[-26:-1] == [f"  out/{name}" for name in names]
    detect("photo.jpg", "--blur", "out", "--review", "review.jsonl")
    assert Path("review.jsonl").read_bytes() == b""


def test_review_list_has_time_spans_and_page_ranges(detect):
    make_clip("blank.mp4", [np.zeros((48, 64, 3), np.uint8)] * 5, times=range(0, 500, 100))
    page = Image.new("L", (60, 40))
    page.save("pages.tif", save_all=True, append_images=[page, page])
    detect("blank.mp4", "pages.tif", "--blur", "out", "--review", "review.jsonl")
    video, document = read_records("review.jsonl")
    assert video["seconds"] == [[0, pytest.approx(0.5, abs=0.1)]]
    assert (video["pages"], document["seconds"], document["pages"]) == ([], [], [[1, 3]])


@pytest.mark.parametrize(
    ("unmasked", "lost_times", "expected"),
    [
        ((), [], []),
        (range(10, 15), [], []),
        ([*range(10, 16), *range(17, 23)], [], []),
        (range(10, 30), [], [(1, 3)]),
        ((), [9.9, 5, 0.1], [(0, 0.35), (4.75, 5.25), (9.65, 10)]),
        (range(10, 30), [3.5, 2], [(1, 3.75)]),
    ],
)
def test_spans_include_long_unmasked_intervals_and_lost_tracks(unmasked, lost_times, expected):
    review_list, box = ReviewList(), Detections(np.ones((1, 4)), *np.ones((4, 1)))
    for index in range(100):
        frame = Frame(np.zeros((1, 1), np.uint8), index / 10, 0.1)
        masks = FrameMasks(frame, box[: index not in unmasked], lost_times if index == 99 else [])
        review_list.add_frame("in.mp4", "out.mp4", masks)
    spans = review_list.compute_spans().get("out.mp4", [])
    assert np.ravel(spans) == pytest.approx(np.ravel(expected))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--review new.jsonl", 2, "only with --blur"),
        ("--blur out --review notes.jsonl", 1, "is not a review list"),
        ("--blur out --review photo.jpg --overwrite", 1, "is also an input"),
        ("--blur out --review out/photo.jpg", 2, "is also another output"),
        ("--blur out --labels a.json --review a.json", 2, "is also another output"),
    ],
)
def test_review_list_replaces_no_other_file(detect, arguments, status, message):
    Path("notes.jsonl").write_text('{"source": "a.jpg"}\n')
    assert message in detect("photo.jpg", *arguments.split(), status=status).stderr
