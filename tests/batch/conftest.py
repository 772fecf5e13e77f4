import json
import shutil
import sys

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from clips import make_clip

from haarcli.cli.main import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, demo_path):
    """The working directory, with `photo.jpg` and `blank.png`."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(demo_path, "photo.jpg")
    cv2.imwrite("blank.png", np.zeros((40, 60), np.uint8))
    return tmp_path


@pytest.fixture
def frames(demo_path):
    """The face moves left by 10 pixels a frame."""
    image = cv2.imread(str(demo_path))
    return [image[:240, 10 * step : 320 + 10 * step].copy() for step in range(8)]


@pytest.fixture
def clip(frames):
    return make_clip("clip.mp4", frames, times=range(0, 800, 100))


@pytest.fixture
def detect(stock):
    """Run `haar detect` in this process. For JSON, the result's `rows` holds the parsed lines."""

    def run_detect(*arguments, status=0, format="json", **invoke_options):
        options = ["-m", str(stock("frontalface_alt")), "--format", format]
        command_line = ["detect", *options, *map(str, arguments)]
        result = CliRunner().invoke(main, command_line, catch_exceptions=False, **invoke_options)
        assert result.exit_code == status, result.output
        result.rows = [json.loads(row) for row in result.stdout.splitlines()] if format == "json" else None
        return result

    return run_detect


@pytest.fixture
def detect_command(stock):
    """The command line that runs `haar detect` in a subprocess, without its sources."""
    return [
        sys.executable,
        "-m",
        "haarcli",
        "detect",
        "-m",
        str(stock("frontalface_alt")),
        "--format",
        "json",
    ]
