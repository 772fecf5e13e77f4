"""The overwrite rule, for every command and function that writes a file."""

import gzip
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

import haarcli
from haarcli.cli.main import main
from haarcli.datasets import read_backgrounds, read_labels
from haarcli.filesystem import BLURRED, CROP, DRAWN, REPORT, SAMPLE
from haarcli.media import list_images, write_image


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, demo_image):
    monkeypatch.chdir(tmp_path)
    os.mkdir("set")
    cv2.imwrite("set/a.png", demo_image[:240, 100:340])
    image, box = {"id": 1, "file_name": "a.png"}, {"image_id": 1, "category_id": 1, "bbox": [77, 66, 95, 95]}
    labels = {"images": [image], "annotations": [box], "categories": [{"id": 1, "name": "face"}]}
    Path("set/faces.json").write_text(json.dumps(labels))


def run_command(arguments, exit_code=0):
    result = CliRunner().invoke(main, shlex.split(arguments), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def snapshot_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def create_file(name, content=b"user data"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        ("detect set --draw out.jpg", "out.jpg"),
        ("detect set --blur out/", "out/a.png"),
        ("detect set --crop out", "out/a_1.png"),
        ("convert haarcascade_eye -o out.xml", "out.xml"),
        ("convert haarcascade_eye --old-layout -o out.yml.gz", "out.yml.gz"),
        ("convert haarcascade_eye -o out.json", "out.json"),
        ("rotate haarcascade_eye --mirror -o out.yml", "out.yml"),
        ("info haarcascade_eye --count 2 --draw out.png", "out.png"),
        *((f"eval set --plot out.{suffix}", f"out.{suffix}") for suffix in ("png", "jpg", "svg", "pdf")),
        ("eval set --mistakes out", "out/face-false.png"),
        ("samples set -o out.vec", "out.vec"),
        ("samples set -o out.png", "out.png"),
        ("samples set -o out", "out/0001.png"),
        ("samples --cutout set/a.png --bg set/a.png --scenes --num 2 -o out", "out/truth.csv"),
    ],
)
def test_command_replaces_only_its_previous_output(arguments, output):
    create_file(output)
    before = snapshot_files()
    result = run_command(arguments, 1)
    assert f"{output}: exists" in result.stderr
    assert (result.stdout, snapshot_files()) == ("", before)
    run_command(f"{arguments} --overwrite")
    assert Path(output).read_bytes() != before[Path(output)]
    names = snapshot_files().keys()
    run_command(arguments)
    assert snapshot_files().keys() == names


def test_detect_checks_all_crop_names_before_detection():
    create_file("out/a_7.png")
    assert "out/a_7.png: exists" in run_command("detect set --crop out", 1).stderr


def test_command_does_not_replace_other_output_type():
    run_command("detect set --blur out.png")
    assert "is not a drawn picture" in run_command("detect set --draw out.png", 1).stderr


@pytest.mark.parametrize("command", ["train --stages 1", "postopt haarcascade_eye"])
@pytest.mark.parametrize(("flag", "cause"), [("", "exists"), ("--overwrite", "is also an input")])
def test_model_output_does_not_replace_labels(command, flag, cause):
    before = snapshot_files()
    assert (
        f"set/faces.json: {cause}" in run_command(f"{command} --pos set -o set/faces.json {flag}", 1).stderr
    )
    assert snapshot_files() == before


def test_overwrite_does_not_replace_input():
    run_command("detect set --blur b.png")
    run_command("convert haarcascade_eye -o eye.json")
    run_command("samples set -o crops")
    before = snapshot_files()
    for arguments in (
        "detect b.png --blur b.png",
        "convert eye.json -o eye.json",
        "rotate eye.json --mirror -o eye.json",
        "samples crops set -o crops",
        "eval set --plot set/a.png",
    ):
        assert "is also an input" in run_command(f"{arguments} --overwrite", 1).stderr
    assert snapshot_files() == before


def test_python_api_enforces_overwrite_rule(stock):
    model = haarcli.load_model(stock("eye"))
    create_file("foreign.xml", stock("eye").read_bytes())
    create_file("foreign.xml.gz", gzip.compress(stock("eye").read_bytes()))
    create_file("about.json", b'{"note": "a haar-cascade"}')
    for name in ("foreign.xml", "foreign.xml.gz", "about.json", "set/faces.json"):
        with pytest.raises(haarcli.HaarError, match="exists"):
            haarcli.save_model(model, name)
        with pytest.raises(haarcli.HaarError, match="exists"):
            haarcli.rotate(model, 90, output=name)
        with pytest.raises(haarcli.HaarError, match="exists"):
            haarcli.train("set", output=name)
    haarcli.save_model(model, "foreign.xml", overwrite=True)
    shutil.copy(Path(__file__).parent / "formats" / "version1" / "lbp.json", "released.json")
    Path("mktemp.json").touch()
    for name in ("foreign.xml", "released.json", "mktemp.json"):
        haarcli.save_model(model, name)
        assert haarcli.load_model(name).label == "eye"


def test_samples_command_removes_stale_samples():
    run_command("samples --cutout set/a.png --num 5 -o out")
    create_file("out/notes.txt")
    run_command("samples --cutout set/a.png --num 2 -o out --overwrite")
    assert sorted(os.listdir("out")) == ["0001.png", "0002.png", "notes.txt"]


@pytest.mark.parametrize(
    "arguments",
    [
        "detect . --blur out/ --draw drawn/ --crop crops/",
        "detect '**/*.png' --draw drawn.png",
        "samples --cutout set/a.png --bg . --num 3 -o out",
    ],
)
def test_rerun_skips_previous_outputs(arguments):
    os.remove("set/faces.json")
    first_stdout, first_files = run_command(arguments).stdout, snapshot_files()
    assert run_command(arguments).stdout == first_stdout
    assert snapshot_files() == first_files


def test_listing_excludes_annotated_images_unless_all_are_annotated():
    for output_type in (BLURRED, DRAWN, REPORT, CROP, SAMPLE):
        write_image(f"mixed/{output_type.name}.jpg", np.zeros((30, 30), np.uint8), output_type)
    usable = [Path("mixed/crop.jpg"), Path("mixed/sample.jpg")]
    assert read_backgrounds("mixed") == [image.path for image in read_labels("mixed")] == usable
    run_command("detect set --blur blurred/")
    assert list_images("blurred") == [Path("blurred/a.png")]
    assert "blurred/a.png" in run_command("detect blurred").stdout


def test_temporary_files_are_removed_only_after_their_process_dies():
    script = """
import sys
from haarcli.filesystem import replace_atomically
with replace_atomically(sys.argv[1]) as path:
    path.write_bytes(b"partial")
    print(flush=True)
    sys.stdin.read()
"""

    def start_writer(name):
        process = subprocess.Popen([sys.executable, "-c", script, name], stdin=PIPE, stdout=PIPE)
        process.stdout.readline()
        return process

    create_file("out/.haar-notes.txt")
    with start_writer("out/live.avi") as live_process, start_writer("out/killed.mp4") as killed_process:
        killed_process.kill()
        killed_process.wait()
        assert len(list(Path("out").glob(".haar-*.mp4"))) == 1
        run_command("detect set --blur out/")
        assert not list(Path("out").glob(".haar-*.mp4"))
    assert live_process.returncode == 0
    assert sorted(os.listdir("out")) == [".haar-notes.txt", "a.png", "live.avi"]
