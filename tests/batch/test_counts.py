"""`haar detect --format counts`."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from clips import make_clip

from haarcli import Detections, HaarError, write_frames
from haarcli.batch import FrameResult, SourceError
from haarcli.cli.reports import print_results
from haarcli.media import MediaType, Source


def count_rows(detect, *arguments, status=0):
    return detect(*arguments, format="counts", status=status).stdout.splitlines()


def test_images_count_objects_and_videos_count_tracks(detect, clip, frames):
    with write_frames("pages.tif") as write_frame:
        for frame in frames[:2]:
            write_frame(frame)
    assert count_rows(detect, clip, "photo.jpg", "blank.png", "pages.tif", clip, "absent.jpg", status=1) == [
        "source,frontalface_alt",
        "clip.mp4,1",
        "photo.jpg,2",
        "blank.png,0",
        "pages.tif,2",
        "clip.mp4,1",
    ]


@pytest.mark.parametrize(("frame_count", "expected"), [(2, 0), (3, 1)])
def test_only_confirmed_tracks_count(detect, frames, frame_count, expected):
    make_clip("brief.mp4", [np.zeros_like(frames[0])] * 3 + frames[:frame_count])
    assert count_rows(detect, "brief.mp4")[1] == f"brief.mp4,{expected}"


@pytest.fixture
def result():
    detections = Detections(
        np.ones((3, 4)), *np.ones((3, 3)), np.array(["=a", "b,c", "b,c"]), np.arange(1, 4)
    )
    return FrameResult(Source("v.mp4", MediaType.VIDEO, list), 0, 0.0, 0, (9, 9), detections)


def test_names_stay_text(detect, result, capsys):
    print_results([result], [result.source], "counts", ["=a", "b,c", "d"], 1)
    assert capsys.readouterr().out == 'source,\'=a,"b,c",d\nv.mp4,1,2,0\n'
    shutil.copy("photo.jpg", "=1.jpg")
    assert count_rows(detect, "=1.jpg")[1] == "./=1.jpg,2"


@pytest.mark.parametrize(("fallback_name", "expected"), [("", ""), ("camera0", "source,=a\nv.mp4,1\n")])
def test_only_live_stream_has_row_after_error_or_interrupt(result, capsys, fallback_name, expected):
    source = replace(result.source, fallback_name=fallback_name)
    result = result._replace(source=source)

    def generate_results():
        yield result
        raise KeyboardInterrupt

    assert print_results([result, SourceError(source, HaarError("cut"))], [source], "counts", ["=a"], 1) == 1
    with pytest.raises(KeyboardInterrupt):
        print_results(generate_results(), [source], "counts", ["=a"], 1)
    assert capsys.readouterr().out == 2 * expected.replace("=", "'=")
