"""Builds and runs the programs that use an export, for the tests and for `scripts/check_export.py`."""

import subprocess
from pathlib import Path

import cv2
import numpy as np

from haarcli.media import convert_to_colour

SCORE_TOLERANCE = 0.001
ANGLE_TOLERANCE = 0.051  # the example prints one decimal

# Prints what example.c does. Its arguments are the module, and raw RGBA files named NUMBER.WIDTH.HEIGHT.
NODE_PROGRAM = r"""
import { readFileSync } from "node:fs";
const [module, ...paths] = process.argv.slice(1);
const detector = await (await import(module)).loadDetector();
for (const path of paths) {
  const [width, height] = path.split(".").slice(-2).map(Number);
  for (const box of detector.detect({ data: readFileSync(path), width, height })) {
    console.log([path, ...Object.values(box)].join("\t"));
  }
}
"""


def run_program(*command, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, encoding="utf-8", **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def write_images(images, directory):
    """Return the paths of copies as PPM or PGM, and as raw RGBA."""
    directory.mkdir(parents=True, exist_ok=True)
    netpbm_paths, rgba_paths = [], []
    for index, image in enumerate(images):
        netpbm_paths.append(directory / f"{index}.{'ppm' if image.ndim == 3 else 'pgm'}")
        rgba_paths.append(directory / f"{index}.{image.shape[1]}.{len(image)}")
        cv2.imwrite(netpbm_paths[-1], image)
        cv2.cvtColor(convert_to_colour(image), cv2.COLOR_BGR2RGBA).tofile(rgba_paths[-1])
    return netpbm_paths, rgba_paths


def run_in_node(module, rgba_paths):
    return run_program("node", "--input-type=module", "-e", NODE_PROGRAM, Path(module).as_uri(), *rgba_paths)


def parse_output(output, paths):
    """Return each image's rows of x, y, width, height, angle, score and label."""
    rows_by_path = {str(path): [] for path in paths}
    for line in output.splitlines():
        path, *fields = line.split("\t")
        rows_by_path[path].append(fields)
    return list(rows_by_path.values())


def matches_detections(rows, expected):
    """Return whether `rows` have the boxes and labels of the `Detections`, in order, and close scores."""
    if [row[6] for row in rows] != expected.labels.tolist():
        return False
    values = np.array([row[:6] for row in rows], float).reshape(-1, 6)
    errors = np.abs(values - np.column_stack([expected.boxes, expected.angles, expected.scores]))
    return bool((errors <= (0, 0, 0, 0, ANGLE_TOLERANCE, SCORE_TOLERANCE)).all())
