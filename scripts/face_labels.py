"""Write the labels that `train_face.sh` adds to WIDER FACE's. Requires HAAR_DATA and HAAR_WILD.

masked.csv: the masked set's two classes, with and without a mask, merged.
montages/coco.json: the faces of `faces-train`, padded, with boxes from forehead to chin.
"""

import csv
import json
import os
import sys
from pathlib import Path

import cv2
import numpy as np

from haarcli.datasets import read_labels

MARGIN = 8  # pixels of source image on each side of a 32-pixel box
PADDING = 12  # reflected pixels beyond the margin, so that a window excludes adjacent faces
CELL_SIDE = 32 + 2 * (MARGIN + PADDING)  # pixels
FACE_BOX = np.array([21.5, 17, 29, 38])  # within a cell; the median of `face`'s boxes on `faces-photos`
COLUMN_COUNT = 16  # cells per montage side; keeps a montage at an ordinary image size


def write_masked_labels(directory: Path, output: Path) -> None:
    with output.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "x", "y", "w", "h"])
        for image in read_labels(directory, several=True):
            writer.writerows([image.path.resolve(), *box[:4]] for box in image.boxes)


def write_montages(directory: Path, output: Path) -> None:
    """A crowd annotation covers each montage, which excludes it from negative mining."""
    if (output / "coco.json").exists():  # a training resumes only if its images keep their modification times
        return
    crops, crop_side, side = [], CELL_SIDE - 2 * PADDING, COLUMN_COUNT * CELL_SIDE
    for image in read_labels(directory):
        pixels = image.load()
        origins = image.boxes[:, :2].astype(int) - MARGIN
        crops += [
            np.pad(pixels[y : y + crop_side, x : x + crop_side], PADDING, "reflect") for x, y in origins
        ]
    output.mkdir(exist_ok=True)
    images, boxes = [], []
    for image_id, start in enumerate(range(0, len(crops), COLUMN_COUNT**2)):
        montage = np.zeros((side, side), np.uint8)
        boxes.append({"image_id": image_id, "bbox": [0, 0, side, side], "iscrowd": 1})
        for index, crop in enumerate(crops[start : start + COLUMN_COUNT**2]):
            x, y = index % COLUMN_COUNT * CELL_SIDE, index // COLUMN_COUNT * CELL_SIDE
            montage[y : y + CELL_SIDE, x : x + CELL_SIDE] = crop
            boxes.append({"image_id": image_id, "bbox": np.add(FACE_BOX, (x, y, 0, 0)).tolist()})
        cv2.imwrite(str(output / f"{image_id}.png"), montage)
        images.append({"id": image_id, "file_name": f"{image_id}.png"})
    annotations = [box | {"id": index, "category_id": 1} for index, box in enumerate(boxes)]
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "face"}]}
    (output / "coco.json").write_text(json.dumps(coco))


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    write_masked_labels(Path(os.environ["HAAR_WILD"], "masked"), output_directory / "masked.csv")
    write_montages(Path(os.environ["HAAR_DATA"], "faces-train"), output_directory / "montages")
