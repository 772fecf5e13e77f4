"""dlib's HOG trainer, a baseline of bench_objects.py. It requires only dlib and NumPy.

    dlib_peer.py train BOXES.json MODEL     BOXES.json maps each image path to rows of x, y, width, height
    dlib_peer.py detect MODEL IMAGE...      prints a JSON line per image, with the CPU time

The settings follow dlib's example: C = 5, mirrored copies, and 2x upsampling for small objects. dlib rejects
boxes that its window cannot match, so each gets the median aspect ratio, and any still rejected is ignored.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import dlib
import numpy as np

MIN_WINDOW_SIDE = 40  # pixels; a smaller window has too few HOG cells
MAX_WINDOW_SIDE = 80  # pixels; dlib's default
SMALL_OBJECT_QUANTILE = 0.03  # of object sizes, which sets the window, so that outliers do not
MIN_OBJECT_FRACTION = 0.85  # of the window's side; a smaller object overlaps no window sufficiently
THRESHOLD_OFFSET = -1.0  # added to dlib's threshold of 0, to extend the precision-recall curve


def train_detector(labels: str, model: str) -> None:
    boxes_by_path = {
        path: np.reshape(rows, (-1, 4)) for path, rows in json.loads(Path(labels).read_text()).items()
    }
    widths, heights = np.concatenate(list(boxes_by_path.values()))[:, 2:].T
    aspect_factors = np.median(widths / heights) ** np.array([0.5, -0.5])
    min_object_side = np.quantile(np.sqrt(widths * heights), SMALL_OBJECT_QUANTILE)
    upsample_count = int(min_object_side < MIN_OBJECT_FRACTION * MAX_WINDOW_SIDE)
    window_side = np.clip(min_object_side * 2**upsample_count, MIN_WINDOW_SIDE, MAX_WINDOW_SIDE)

    root = ElementTree.Element("dataset")
    image_list = ElementTree.SubElement(root, "images")
    for path, boxes in boxes_by_path.items():
        image = ElementTree.SubElement(image_list, "image", file=path)
        for box in boxes:
            side = np.sqrt(box[2] * box[3])
            size = side * aspect_factors
            values = np.rint([*box[:2] + (box[2:] - size) / 2, *size]).astype(int)
            attributes = dict(zip(("left", "top", "width", "height"), map(str, values), strict=True))
            is_too_small = side * 2**upsample_count < MIN_OBJECT_FRACTION * window_side
            ElementTree.SubElement(image, "box", attributes | ({"ignore": "1"} if is_too_small else {}))

    options = dlib.simple_object_detector_training_options()
    options.C, options.add_left_right_image_flips, options.num_threads = 5, True, 1
    options.detection_window_size, options.upsample_limit = int(window_side**2), upsample_count
    with tempfile.TemporaryDirectory() as directory:
        while True:
            ElementTree.ElementTree(root).write(f"{directory}/boxes.xml")
            try:
                return dlib.train_simple_object_detector(f"{directory}/boxes.xml", model, options)
            except RuntimeError as error:
                # The message has the paths or indices of the images with an unmatched box.
                rejected_images = [image for image in image_list if image.get("file") in str(error)]
                indices = re.findall(r"image index +(\d+)", str(error))  # mirrored copies come last
                rejected_images += [image_list[int(index) % len(image_list)] for index in indices]
                rejected_boxes = [box for image in rejected_images for box in image if not box.get("ignore")]
                if not rejected_boxes:
                    raise
                for box in rejected_boxes:
                    box.set("ignore", "1")


def detect_objects(model: str, *paths: str) -> None:
    detector = dlib.simple_object_detector(model)
    for path in paths:
        image, start = dlib.load_rgb_image(path), time.process_time()
        boxes, scores, _ = dlib.simple_object_detector.run_multiple(
            [detector], image, detector.upsampling_amount, THRESHOLD_OFFSET
        )
        seconds = time.process_time() - start
        detections = [
            {"x": box.left(), "y": box.top(), "w": box.width(), "h": box.height(), "score": score}
            for box, score in zip(boxes, scores, strict=True)
        ]
        print(json.dumps({"source": path, "detections": detections, "seconds": seconds}))


if __name__ == "__main__":
    {"train": train_detector, "detect": detect_objects}[sys.argv[1]](*sys.argv[2:])
