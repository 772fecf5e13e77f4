"""Ctrl-C at any line of the writing thread leaves a live stream's outputs complete."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from clips import decode_video_frames, make_clip

import haarcli
from haarcli.cli import detect
from haarcli.signals import defer_signals

PACKAGE_DIRECTORY = str(Path(haarcli.__file__).parent)


@pytest.fixture(autouse=True)
def default_interrupt_handler():
    """A shell starts background jobs, such as pytest, with Ctrl-C ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def run_until_line(arguments, interrupted_line):
    """Run `haar detect`, and raise SIGINT at a line, counted from the first result. Return the line count."""
    line_count, has_result = 0, False

    def trace_line(frame, event, _):
        nonlocal line_count, has_result
        has_result |= frame.f_code.co_name == "format_result"
        if has_result and event == "line":
            line_count += 1
            if line_count == interrupted_line:
                signal.raise_signal(signal.SIGINT)
        return trace_line if frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY) else None

    previous_trace = sys.gettrace()
    sys.settrace(trace_line)
    try:
        result = CliRunner().invoke(detect.command, arguments, catch_exceptions=False)
    finally:
        sys.settrace(previous_trace)
    assert ("Aborted" in result.stderr) == (line_count >= interrupted_line > 0), result.stderr
    return line_count


def test_interrupt_at_any_line_commits_consistent_outputs(stock, frames):
    stream = Path(make_clip("a.ts", frames, times=range(0, 2400, 300))).read_bytes()

    def write_stream(pipe):
        with suppress(BrokenPipeError):
            pipe.write_bytes(stream)

    def run_in_directory(directory, interrupted_line):
        outputs = {"--blur": "blur.mp4", "--draw": "draw.mp4", "--labels": "labels.json"}
        arguments = [f"{option}={directory}/{name}" for option, name in outputs.items()]
        model_options = ["-m", str(stock("frontalface_alt")), "--angles", "0"]
        pipe = Path(directory, "pipe")
        pipe.parent.mkdir()
        os.mkfifo(pipe)
        threading.Thread(target=write_stream, args=[pipe], daemon=True).start()
        return run_until_line([str(pipe), *model_options, *arguments], interrupted_line)

    line_count = run_in_directory("complete", 0)
    frame_counts = set()
    for line in np.random.default_rng(0).choice(np.arange(1, line_count), 24, replace=False):
        directory = Path(str(line))
        run_in_directory(directory, line)
        frame_count = len(json.loads((directory / "labels.json").read_text())["images"])
        assert len(decode_video_frames(directory / "blur.mp4")) == frame_count, line
        assert len(decode_video_frames(directory / "draw.mp4")) == frame_count, line
        assert len(list(directory.glob("labels_frames/*/*"))) == frame_count, line
        frame_counts.add(frame_count)
    assert len(frame_counts) > len(frames) / 2


def test_deferred_signal_is_handled_once_after_the_block():
    events = []
    signal.signal(signal.SIGINT, lambda *_: events.append("handler"))
    with defer_signals():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        events.append("block")
    assert events == ["block", "handler"]
