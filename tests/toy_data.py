"""Small synthetic training sets: a grey asymmetric glyph, and coloured shapes, on cluttered backgrounds."""

import shutil

import cv2
import numpy as np

from haarcli.model import OPENCV_SCAN_PARAMS
from haarcli.training.config.trees import create_tree_config

RING_COLOURS = {"red": (30, 30, 220), "blue": (230, 90, 20)}  # BGR, of about equal luma


def draw_clutter(rng, width=160, height=120):
    image = cv2.resize(
        rng.integers(40, 215, (12, 16), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC
    )
    for _ in range(40):
        start = rng.integers(0, (width, height))
        end = start + rng.integers(-25, 26, 2)
        cv2.line(image, start.tolist(), end.tolist(), int(rng.integers(256)), int(rng.integers(1, 6)))
    return image


def draw_glyph(rng, side=32):
    image = np.full((32, 32), rng.integers(140, 240), np.uint8)
    origin = (6 + int(rng.integers(-1, 2)), 26 + int(rng.integers(-1, 2)))
    cv2.putText(
        image, "F", origin, cv2.FONT_HERSHEY_SIMPLEX, 1, int(rng.integers(80)), int(rng.integers(2, 5))
    )
    return cv2.resize((image + rng.normal(0, 12, image.shape)).clip(0, 255).astype(np.uint8), (side, side))


def draw_glyph_image(rng):
    """Return an image with one glyph, and its box."""
    image, side = draw_clutter(rng), int(rng.integers(28, 48))
    x, y = rng.integers(8, (150 - side, 110 - side)).tolist()
    image[y : y + side, x : x + side] = draw_glyph(rng, side)
    return image, (x, y, side, side)


def write_glyph_dataset(directory):
    """Write 60 images each to `crops/`, `backgrounds/` and `photos/`, which has `truth.csv`."""
    rng, rows = np.random.default_rng(0), ["image,x,y,w,h,angle"]
    for name in ("crops", "backgrounds", "photos"):
        (directory / name).mkdir()
    for index in range(60):
        image, box = draw_glyph_image(rng)
        rows.append(f"{index}.png,{','.join(map(str, box))},0")
        images = {"photos": image, "crops": draw_glyph(rng), "backgrounds": draw_clutter(rng)}
        for name, pixels in images.items():
            cv2.imencode(".png", pixels)[1].tofile(directory / name / f"{index}.png")
    (directory / "photos" / "truth.csv").write_text("\n".join(rows))
    return directory


def make_tree_config(window_size=(14, 14), scan_params=OPENCV_SCAN_PARAMS, **changes):
    """Return the hyperparameters of a small hard cascade."""
    config = create_tree_config("glyph", window_size, scan_params, 0)
    return config.override_fields(
        positive_count=400, negative_count=400, orientation_count=1
    ).override_fields(**changes)


def draw_shape(name, width, height):
    """Return a BGR "flag", a "left" or "right" arrow, a "bar", or a black "ring", "red" or "blue" ring."""
    image = np.full((64, 64, 3), 225, np.uint8)
    if name == "flag":
        cv2.fillPoly(image, [np.array([(4, 4), (60, 4), (18, 34), (18, 60), (4, 60)])], (20, 20, 20))
    elif name in ("left", "right"):
        cv2.arrowedLine(
            image, *[(8, 32), (56, 32)][:: 1 if name == "right" else -1], (20, 20, 20), 9, tipLength=0.6
        )
    elif name == "bar":
        image[8:28, 3:-3] = image[36:56, 3:-3] = 20
    else:
        cv2.circle(image, (32, 32), 21, RING_COLOURS.get(name, (20, 20, 20)), 14)
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def draw_shapes(rng, *shapes):
    """Return a BGR image with a row of `shapes`, each (name, width, height, angle), and their boxes."""
    pitch = 16 + max([44, *(round(np.hypot(*shape[1:3])) for shape in shapes)])
    size = pitch * max(len(shapes), 2), pitch + 10
    image, boxes = np.dstack([draw_clutter(rng, *size)] * 3), []
    for slot, (name, width, height, angle) in zip(rng.permutation(size[0] // pitch), shapes, strict=False):
        corner = (slot * pitch, 5) + (pitch - np.array([width, height])) // 2 + rng.integers(-4, 5, 2)
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), angle, 1)
        matrix[:, 2] += corner
        cv2.warpAffine(
            draw_shape(name, width, height), matrix, size, image, borderMode=cv2.BORDER_TRANSPARENT
        )
        boxes.append((*corner.tolist(), width, height, angle))
    return (image + rng.normal(0, 4, image.shape)).clip(0, 255).astype(np.uint8), boxes


def write_shape_dataset(directory, image_count, sample_shapes, seed=0):
    """`sample_shapes(rng)` returns the shapes of one image. A name that ends in "?" gets no label."""
    rng, rows = np.random.default_rng(seed), ["image,x,y,w,h,angle,label"]
    directory.mkdir(parents=True)
    for index in range(image_count):
        shapes = sample_shapes(rng)
        image, boxes = draw_shapes(rng, *((name.rstrip("?"), *box_shape) for name, *box_shape in shapes))
        cv2.imencode(".png", image)[1].tofile(directory / f"{index}.png")
        labels = [(*box, name) for box, (name, *_) in zip(boxes, shapes, strict=True) if "?" not in name]
        rows += [",".join(map(str, (f"{index}.png", *row))) for row in labels or [()]]
    (directory / "truth.csv").write_text("\n".join(rows))
    return directory


def copy_as_grey(source, destination):
    for path in shutil.copytree(source, destination).glob("*.png"):
        cv2.imwrite(str(path), cv2.imread(str(path), cv2.IMREAD_GRAYSCALE))
    return destination


def make_square_sampler(*names, side_range=(30, 40)):
    """Return a `sample_shapes` function for upright squares of random sizes."""
    return lambda rng: [(name, *[int(rng.integers(*side_range))] * 2, 0) for name in names]
