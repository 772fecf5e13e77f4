"""Measure `haar label`: the effort and accuracy of a scripted user, and the page's latencies.

Requires HAAR_DATA. The user sees SET/train without its labels, and works only through the HTTP interface:

- A suggestion at the default threshold is accepted unchanged if its IoU with an unanswered true box is 0.5 or
  more, after a change of class if that is wrong. Any other is rejected.
- The remaining objects are drawn, until the draws reach a fifth of the set's boxes. An image in which every
  object has a box is marked complete.
- The script is faster than a person, so it waits for a draft after a new class, and when the boxes double.

The saved model is scored on SET/test. Run it on an idle machine: each table states the load at its start.
"""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tables import print_header, print_row

import haarcli
from haarcli.datasets import LabelledImage, read_labels
from haarcli.geometry import compute_ious

OBJECTS_DIRECTORY = Path(os.environ["HAAR_DATA"], "objects")
# The mAP of `haar train` on all labels, as `bench_objects.py` measures it.
FULL_DATA_MAPS = {"bccd": 90.1, "trap-insects": 89.4, "pcb-defects": 85.4, "road-signs": 93.0}
MAX_DRAWN_FRACTION = 0.2
MIN_ACCEPTED_IOU = 0.5
LARGE_IMAGE_COUNT = 10_000
POLL_INTERVAL = 0.05  # seconds
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Client:
    """Records the duration of each request that starts while a model trains."""

    def __init__(self, url: str) -> None:
        self.url, self.is_training = url, False
        self.durations: list[float] = []

    def request_bytes(self, path: str, body: object = None) -> bytes:
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, content, {"Content-Type": "application/json"})
        start_time = time.perf_counter()
        with OPENER.open(request) as response:
            reply = response.read()
        if self.is_training:
            self.durations.append(time.perf_counter() - start_time)
        return reply

    def request_json(self, path: str, body: object = None) -> Any:
        return json.loads(self.request_bytes(f"api/{path}", body))

    def get_status(self) -> dict[str, Any]:
        status = self.request_json("status")
        self.is_training = status["activity"] in ("drafting", "refining", "saving")
        if status["error"] or status["final"]["state"] == "failed":
            raise SystemExit(status["error"] or status["final"]["message"])
        return status

    def wait_for_status(self, condition: Callable[[dict[str, Any]], bool]) -> None:
        while not condition(self.get_status()):
            time.sleep(POLL_INTERVAL)

    def wait_for_image(self, index: int) -> dict[str, Any]:
        while (image := self.request_json(f"images/{index}"))["is_pending"]:
            time.sleep(POLL_INTERVAL)
        return image


@contextmanager
def start_server(directory: Path) -> Iterator[Client]:
    command = [sys.executable, "-m", "haarcli", "label", "photos", "-m", "model.json", "--no-browser"]
    with subprocess.Popen(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            yield Client(process.stdout.readline().strip())
        finally:
            process.send_signal(signal.SIGTERM)


def copy_images(name: str, directory: Path) -> dict[str, LabelledImage]:
    """Copy a set's training images to `directory`/photos, and return their true labels by file name."""
    images = read_labels(OBJECTS_DIRECTORY / name / "train", several=True)
    (directory / "photos").mkdir(parents=True)
    for image in images:
        shutil.copy(image.path, directory / "photos")
    return {image.path.name: image for image in images}


def format_true_box(truth: LabelledImage, index: int) -> dict[str, Any]:
    return dict(zip((*"xywh", "angle"), truth.boxes[index].tolist(), strict=True), label=truth.labels[index])


def answer_image(
    image: dict[str, Any], truth: LabelledImage, counts: Counter[str], max_draw_count: int
) -> dict[str, Any]:
    """Return the user's edit of `image`, and add its actions to `counts`."""
    unanswered, added, rejected = list(range(len(truth.boxes))), [], []
    for box in (box for box in image["suggestions"] if box["margin"] >= 0):
        ious = compute_ious(
            np.array([box[key] for key in (*"xywh", "angle")], float), truth.boxes[unanswered]
        )
        if ious.max(initial=0) >= MIN_ACCEPTED_IOU:
            label = truth.labels[unanswered.pop(ious.argmax())]
            counts["accepts" if label == box["label"] else "class changes"] += 1
            added.append(box | {"label": label})
        else:
            rejected.append(box)
    drawn = unanswered[: max_draw_count - counts["draws"]]
    added += [format_true_box(truth, index) for index in drawn]
    counts.update(draws=len(drawn), rejects=len(rejected))
    return {"add": added, "reject": rejected, "is_complete": drawn == unanswered}


def has_current_draft(status: dict[str, Any]) -> bool:
    return status["trained_box_count"] == sum(item["box_count"] for item in status["classes"])


def measure_set(name: str, directory: Path, max_image_count: int) -> None:
    truths, counts, load = copy_images(name, directory), Counter[str](), os.getloadavg()[0]
    box_count, start_time = sum(len(image.boxes) for image in truths.values()), time.perf_counter()
    with start_server(directory) as client:
        names, image_count = client.request_json("project")["names"], min(max_image_count, len(truths))
        learnt_counts, label_counts = Counter[str](), Counter[str]()
        for _ in range(image_count):
            if (
                label_counts.keys() != learnt_counts.keys()
                or label_counts.total() >= 2 * learnt_counts.total()
            ):
                client.wait_for_status(has_current_draft)
                learnt_counts = label_counts.copy()
            index = client.request_json("next", {})["index"]
            image = client.wait_for_image(index)
            edit = answer_image(image, truths[names[index]], counts, int(MAX_DRAWN_FRACTION * box_count))
            client.request_json(f"images/{index}/edits", edit)
            label_counts.update(box["label"] for box in edit["add"])
        client.request_json("train", {})
        client.wait_for_status(lambda status: status["final"]["state"] == "saved")
    seconds = time.perf_counter() - start_time
    evaluation = haarcli.evaluate(OBJECTS_DIRECTORY / name / "test", directory / "model.json", match="iou")
    mean_ap, full_map = evaluation.summary()["ap_50"], FULL_DATA_MAPS[name]
    actions = [counts[key] for key in ("draws", "accepts", "class changes", "rejects")]
    percentages = 100 * counts["draws"] / box_count, mean_ap, full_map, 100 * mean_ap / full_map
    print_row(f"`{name}`", box_count, image_count, *actions, *percentages, round(seconds), load)


def measure_latencies(name: str, directory: Path) -> None:
    """After the warm-up, draw one box of a frequent class. Then edit images during the final training."""
    truths, load = copy_images(name, directory), os.getloadavg()[0]
    with start_server(directory) as client:
        names = client.request_json("project")["names"]
        truth = truths[names[0]]
        first_box = format_true_box(truth, truth.labels.index(statistics.mode(truth.labels)))
        client.wait_for_status(lambda status: status["activity"] == "idle")
        start_time = time.perf_counter()
        client.request_json("images/0/edits", {"add": [first_box]})
        client.wait_for_status(lambda status: status["has_model"])
        image = client.wait_for_image(0)
        first_seconds = time.perf_counter() - start_time
        suggestion_count = sum(box["margin"] >= 0 for box in image["suggestions"])
        client.request_json("train", {})
        for index in range(1, len(names)):
            if client.get_status()["final"]["state"] != "running":
                break
            client.request_json("next", {})
            client.request_json(f"images/{index}")
            client.request_bytes(f"api/images/{index}/pixels")
            reply = client.request_json(f"images/{index}/edits", {"is_complete": True})
            client.request_json(f"images/{index}/edits", reply["inverse"])
            time.sleep(POLL_INTERVAL)
    milliseconds = [1000 * duration for duration in client.durations]
    summary = statistics.median(milliseconds), float(np.percentile(milliseconds, 99)), max(milliseconds)
    print_row(f"`{name}`", first_seconds, suggestion_count, len(milliseconds), *summary, load)


def measure_opening(directory: Path) -> None:
    """Time the command from its start until the page has its first image. The files are in the page cache."""
    paths = sorted((OBJECTS_DIRECTORY / "trap-insects" / "train").glob("*.jpg"))
    (directory / "photos").mkdir(parents=True)
    for index in range(LARGE_IMAGE_COUNT):
        if index < len(paths):
            shutil.copy(paths[index], directory / "photos" / f"{index}.jpg")
        else:
            os.link(directory / "photos" / f"{index % len(paths)}.jpg", directory / "photos" / f"{index}.jpg")
    times, load = [], os.getloadavg()[0]
    for _ in range(3):
        start_time = time.perf_counter()
        with start_server(directory) as client:
            client.request_bytes("")
            image_count = len(client.request_json("project")["names"])
            client.get_status()
            index = client.request_json("next", {})["index"]
            client.request_json(f"images/{index}")
            client.request_bytes(f"api/images/{index}/pixels")
            times.append(time.perf_counter() - start_time)
    print_row(image_count, statistics.median(times), load)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sets", nargs="+", choices=FULL_DATA_MAPS, default=list(FULL_DATA_MAPS))
    parts = ["effort", "latency", "opening"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--images", type=int, default=100, help="the images that the user answers in a set")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if "opening" in arguments.parts:
            print_header([], ["Images", "Seconds to open", "Load"])
            measure_opening(Path(directory, "large"))
        if "latency" in arguments.parts:
            columns = ["Requests during training", "Median ms", "99th percentile", "Maximum", "Load"]
            print_header(["Set"], ["Seconds from the first box", "Suggestions in its image", *columns])
            for name in arguments.sets:
                measure_latencies(name, Path(directory, "latency", name))
        if "effort" in arguments.parts:
            actions = [
                "Boxes in the set",
                "Images",
                "Draws",
                "Accepts",
                "Class changes",
                "Rejects",
                "Drawn, %",
            ]
            print_header(["Set"], [*actions, "mAP", "Full-data mAP", "Of that, %", "Seconds", "Load"])
            for name in arguments.sets:
                measure_set(name, Path(directory, "effort", name), arguments.images)


if __name__ == "__main__":
    main()
