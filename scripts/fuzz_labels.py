"""Fuzz the label readers. A mutated file must parse or raise a single-line HaarError.

Each case has a memory limit and a timeout.

python scripts/fuzz_labels.py [--cases 10000] [--seed 0]
"""

import argparse
import json
import logging
import random
import re
import resource
import signal
import struct
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import cv2
import numpy as np

from haarcli import HaarError
from haarcli.datasets import read_backgrounds, read_labels
from haarcli.samples import crop_samples

TIMEOUT = 5  # seconds per case; a valid case takes milliseconds
MEMORY_LIMIT = 3 * 2**30  # bytes of address space; only an unbounded allocation exceeds it
MAX_MESSAGE_LENGTH = 2000  # characters; a longer message quotes its input without truncation

COCO = {
    "images": [{"id": 1, "file_name": "a.png", "width": 64, "height": 48}],
    "categories": [{"id": 1, "name": "cat"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [4, 5, 20, 30], "iscrowd": 0}],
}
VOC = b"""<?xml version="1.0" encoding="utf-8"?>
<annotation><filename>a.png</filename><size><width>64</width><height>48</height></size>
<object><name>cat</name><difficult>0</difficult>
<bndbox><xmin>5</xmin><ymin>6</ymin><xmax>24</xmax><ymax>35</ymax></bndbox></object></annotation>"""
YOLO = b"0 0.5 0.5 0.25 0.5\n0 0.1 0.1 0.4 0.1 0.4 0.6\n"
CVAT = b"""<annotations><image name="a.png" width="64" height="48" subset="train">
<box label="cat" xtl="4" ytl="5" xbr="24" ybr="35" rotation="20"/><polygon label="cat" points="1,1;9,2;5,9"/>
<ellipse label="cat" cx="30" cy="20" rx="9" ry="5"/></image></annotations>"""
IMGLAB = b"""<dataset><images><image file='a.png'>
<box top='5' left='4' width='20' height='30' angle='0.2'><label>cat</label></box>
</image></images></dataset>"""
ROLABELIMG = b"""<annotation><object><name>cat</name>
<robndbox><cx>30</cx><cy>20</cy><w>9</w><h>20</h><angle>2.5</angle></robndbox></object></annotation>"""
SHAPES = [
    {"label": "cat", "shape_type": shape_type, "points": [[9, 9], [20, 5], [24, 20], [12, 24]]}
    for shape_type in ("polygon", "circle", "rotation")
]
REGION = {"x": 10, "y": 10, "width": 30, "height": 40, "rotation": 10, "rectanglelabels": ["cat"]}
RESULT = {"id": "r", "original_width": 64, "original_height": 48, "value": REGION}
TASK = {"data": {"image": "/data/upload/1/0123abcd-a.png"}, "annotations": [{"result": [RESULT]}]}
# The first file of each sample is mutated.
SAMPLES = [
    {"info.dat": b"a.png 2 4 5 20 30 30 5 20 20\nC:\\me\\a.png 0\n"},
    {"truth.csv": b"image,x,y,w,h,angle\na.png,4,5,20,30,10\na.png,,,,,\n"},
    {"labels.csv": b'filename;class;xmin;ymin;xmax;ymax\n"a.png";cat;4,5;5;24;35\n'},
    {"coco.json": json.dumps(COCO).encode()},
    {"a.xml": VOC},
    {"a.txt": YOLO},
    {"data.yaml": b"nc: 2\nnames:\n  0: cat\n  1: dog\n", "a.txt": YOLO},
    {"a.vec": struct.pack("<iihh", 2, 64, 0, 0) + (b"\0" + struct.pack("<64h", *range(64))) * 2},
    {"bg.txt": b"# scenes\na.png\n./a.png\n"},
    {"cvat.xml": CVAT},
    {"imglab.xml": IMGLAB},
    {"a.xml": ROLABELIMG},
    {"a.json": json.dumps({"shapes": SHAPES, "imagePath": "a.png", "imageWidth": 64}).encode()},
    {"tasks.json": json.dumps([TASK]).encode()},
    {"a.txt": b"gsd:0.1\n9 9 20 5 24 20 12 24 cat 0\n"},
    {"a.txt": b"0 0.1 0.2 0.4 0.1 0.5 0.5 0.2 0.6\n"},
    {"a.txt": b"0 0.5 0.5 0.25 0.5 0.4 0.4 2 0.6 0.6 1\n"},
    {
        "data.yaml": b"path: .\ntrain: [a.png]\nval: .\nkpt_shape: [1, 2]\nnames: [cat]\n",
        "a.txt": b"0 0.5 0.5 0.25 0.5 0.4 0.4\n",
    },
    {"obj.data": b"train = data/all.txt\nnames = n.names\n", "all.txt": b"a.png", "a.txt": YOLO},
    {"ImageSets/Main/train.txt": b"a  1\n", "Annotations/a.xml": VOC},
]
TOKENS = [
    *rb"""-1 0 1e308 1e-99 nan inf 99999 null [] {} "" " , ; \ / .. ~x C: < &x; \ud800 \u0000""".split(),
    *(b"", b"\0", b"\n", b"\r", b"\xff", b"\x1b[2J", b"\xef\xbb\xbf", b"\xff\xff\xff\x7f"),
]


def mutate_bytes(content: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        end = start + rng.choice((0, 1, 1, 4, 20))
        words = list(re.finditer(rb"[\w.]+", content))
        if words and rng.random() < 0.5:
            start, end = rng.choice(words).span()
        token = rng.choice(TOKENS)
        replacement = rng.choice(
            (token, token, token, rng.randbytes(1), content[start:end][:20] * 2000, token * 20000)
        )
        content = content[:start] + replacement + (content[end:] if rng.random() < 0.9 else b"")
    return content


def run_case(source: Path) -> str:
    signal.alarm(TIMEOUT)
    try:
        if source.name == "bg.txt":
            read_backgrounds(source)
        else:
            crop_samples(read_labels(source), threads=1)
    except HaarError as error:
        if not str(error).isprintable() or len(str(error)) > MAX_MESSAGE_LENGTH:
            raise AssertionError(f"unprintable or overlong message: {str(error)[:300]!r}") from None
        return "rejected"
    finally:
        signal.alarm(0)
    return "read"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"timed out after {TIMEOUT} s"))
    image = cv2.imencode(".png", np.zeros((48, 64), np.uint8))[1].tobytes()
    outcomes: Counter[str] = Counter()
    for case in range(options.cases):
        rng = random.Random(f"{options.seed}/{case}")
        sample = SAMPLES[case % len(SAMPLES)]
        name = next(iter(sample))
        with tempfile.TemporaryDirectory() as temporary_directory:
            (directory := Path(temporary_directory, "set")).mkdir()
            for file, content in {"a.png": image, **sample, name: mutate_bytes(sample[name], rng)}.items():
                (directory / file).parent.mkdir(parents=True, exist_ok=True)
                (directory / file).write_bytes(content)
            try:
                outcomes[
                    run_case(directory if name == "a.txt" or rng.random() < 0.3 else directory / name)
                ] += 1
            except Exception, SystemExit:
                outcomes["failed"] += 1
                print(f"case {case}, {name}:\n{traceback.format_exc(-2)}", file=sys.stderr)
    print(f"{outcomes['read']} read, {outcomes['rejected']} rejected, {outcomes['failed']} failed")
    return bool(outcomes["failed"])


if __name__ == "__main__":
    sys.exit(main())
