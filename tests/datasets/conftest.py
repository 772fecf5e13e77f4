import json

import cv2
import numpy as np
import pytest


@pytest.fixture
def write_file(tmp_path):
    """Write a file under tmp_path: text, bytes, or by default a 200x100 noise image."""

    def write_content(name, content=None, size=(200, 100)):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            pixels = np.random.default_rng(0).integers(0, 256, size[::-1], np.uint8)
            content = cv2.imencode(path.suffix.lower(), pixels)[1].tobytes()
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture
def write_dataset(write_file, tmp_path):
    """Write several files, and return their root directory. Lists and dicts are written as JSON."""

    def write_files(files):
        for name, content in files.items():
            write_file(
                f"top/set/{name}", json.dumps(content) if isinstance(content, list | dict) else content
            )
        return tmp_path / "top" / "set"

    return write_files
