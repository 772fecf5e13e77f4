"""Fuzz the media readers. A mutated file must decode, or raise a single-line HaarError with its path.

A truncated file must be rejected, or decode to the pixels of the original.
"""

import argparse
import faulthandler
import logging
import random
import resource
import sys
import tempfile
import traceback
import warnings
import zlib
from collections import Counter
from pathlib import Path

import cv2

from haarcli import Frame, HaarError, read_frames, read_image, write_frames
from haarcli.media import OUTPUT_SUFFIXES, MediaType

DEMO_IMAGE = Path(__file__).parents[1] / "data" / "astronaut.jpg"
MEMORY_LIMIT = 4 << 30  # bytes; far above a valid file's need, so only an unbounded allocation exceeds it
TIMEOUT = 30  # seconds per case; long enough for a loaded machine
BOUNDARY_VALUES = [
    b"\0",
    b"\xff",
    b"\0\0\0\0",
    b"\xff\xff\xff\xff",
    b"\x7f\xff\xff\xff",
    b"\xff\x7f",
    b"99999",
]


def write_seed_files(directory: Path) -> list[Path]:
    face = cv2.resize(read_image(DEMO_IMAGE)[40:200, 150:310], (64, 64))
    cv2.imwrite(str(directory / "progressive.jpg"), face, [cv2.IMWRITE_JPEG_PROGRESSIVE, 1])
    for media_type in (MediaType.IMAGE, MediaType.PAGES, MediaType.ANIMATION):
        for suffix in OUTPUT_SUFFIXES[media_type]:
            with write_frames(directory / f"{media_type.value}{suffix}") as write_frame:
                for shift in range(0, 4 if media_type is MediaType.IMAGE else 16, 4):
                    write_frame(Frame(face[:48, shift : shift + 48].copy(), shift / 100, 0.04))
    return sorted(directory.iterdir())


def compute_checksums(path: Path) -> list[int]:
    return [zlib.crc32(frame.pixels) for frame in read_frames(path)]


def mutate_bytes(content: bytes, rng: random.Random) -> bytes:
    mutated = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 8))):
        # Sizes and offsets are stored near the start or the end of a file.
        offset = rng.choice((1, 1, -1)) * rng.randrange(min(len(mutated), rng.choice((40, 400, 10**6))))
        patch = rng.choice([*BOUNDARY_VALUES, *(rng.randbytes(length) for length in (1, 1, 2, 30))])
        mutated[offset : offset + rng.choice((len(patch), len(patch), len(patch), 0, 100))] = patch
    return bytes(mutated)


def run_case(original: Path, path: Path, rng: random.Random) -> str:
    content, is_truncated = original.read_bytes(), rng.random() < 0.2
    path.write_bytes(content[: rng.randrange(len(content))] if is_truncated else mutate_bytes(content, rng))
    try:
        checksums = compute_checksums(path)
    except HaarError as error:
        assert str(error).startswith(str(path)) and str(error).isprintable(), error
        return "rejected"
    assert not is_truncated or checksums == compute_checksums(original), (
        "a truncated file decoded to different pixels"
    )
    return "read"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable()
    warnings.filterwarnings("ignore", module="PIL")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        faulthandler.enable(sys.stdout)
        seed_paths = write_seed_files(Path(directory))
        for case in range(options.count):
            # Unlike a signal handler, this also terminates a hang inside a decoder.
            faulthandler.dump_traceback_later(TIMEOUT, exit=True, file=sys.stdout)
            original, rng = seed_paths[case % len(seed_paths)], random.Random(f"{options.seed}:{case}")
            try:
                outcomes[run_case(original, Path(directory, "mutated"), rng)] += 1
            except Exception:
                outcomes["failed"] += 1
                print(f"case {case}, from {original.name}: {traceback.format_exc(-1)}")
    faulthandler.cancel_dump_traceback_later()
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    summary = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in ("read", "rejected", "failed"))
    print(f"{summary}; peak {peak_megabytes} MB")
    return int(outcomes["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
