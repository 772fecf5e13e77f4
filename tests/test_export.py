"""`haar export`: the native library and WebAssembly against `Detector`, bad arguments, and overwriting."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from exported_programs import matches_detections, parse_output, run_in_node, run_program, write_images
from random_cascades import generate_texture, generate_tree_cascade
from random_ferns import generate_refiner

import haarcli
from haarcli import Detector, HaarError
from haarcli.cli.main import main
from haarcli.exporting import api, layout, linker
from haarcli.model import Model, RefinedView, TreeView

pytestmark = pytest.mark.xdist_group("export")
needs_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++"), reason="needs cc and c++"
)

PHOTO = haarcli.read_image(Path(__file__).parents[1] / "data" / "astronaut.jpg")
IMAGES = [
    PHOTO[:250, 100:351].copy(),
    PHOTO[20:220, 130:330, 1].copy(),
    PHOTO[:1, :1].copy(),
    PHOTO[:3, :200].copy(),
]
MARKUP_LABEL = '*/ </script> "$name" haar_x %s \\ é'
OPTIONS = {"min_size": (40, 40), "scale_factor": 1.3}


@pytest.fixture(scope="module")
def backend_models():
    """One for each backend, with labels of their own."""
    rng = np.random.default_rng(0)
    refiner = generate_refiner(rng)
    return [
        "face",
        haarcli.load_model("face-haar").view.replace_label("trees"),
        Model(
            tuple(RefinedView(refiner, index, 0, label) for index, label in enumerate(["a", MARKUP_LABEL]))
        ),
    ]


@pytest.fixture(scope="module")
def expected_detections(backend_models):
    detections = [*map(Detector(backend_models, **OPTIONS).detect, IMAGES)]
    assert set(detections[0].labels) >= {"face", "trees", MARKUP_LABEL}
    return detections


@pytest.fixture(scope="module")
def native_directory(backend_models, tmp_path_factory):
    return haarcli.export(backend_models, tmp_path_factory.mktemp("native"), name="mine", **OPTIONS)[0].parent


@pytest.fixture(scope="module")
def python_loader(native_directory):
    return runpy.run_path(str(native_directory / "mine.py"))


@needs_compiler
@pytest.mark.parametrize("compiler", ["cc -std=c99", "c++ -x c++"])
def test_example_prints_detections_of_python(native_directory, expected_detections, compiler, tmp_path):
    flags = "-Wall", "-Wextra", "-Werror", "example.c", "-x", "none", "libmine.a", "-lm"
    run_program(*compiler.split(), *flags, "-o", tmp_path / "example", cwd=native_directory)
    paths, _ = write_images(IMAGES, tmp_path)
    assert all(
        map(
            matches_detections,
            parse_output(run_program(tmp_path / "example", *paths), paths),
            expected_detections,
            strict=True,
        )
    )


def test_python_loader_equals_detector(python_loader, expected_detections):
    images = [cv2.cvtColor(IMAGES[0], cv2.COLOR_BGR2BGRA), *IMAGES[1:]]
    for image, detections in zip(images, expected_detections, strict=True):
        assert matches_detections([[*row.values()] for row in python_loader["detect"](image)], detections)


def call_library(python_loader, image, **changes):
    """The workspace has the exact size, is unaligned and holds garbage. Guards follow it and the results."""
    library, (height, width, channels) = python_loader["_library"], np.atleast_3d(image).shape
    workspace = np.full(library.mine_get_workspace_size(width, height) + 65, 0xFF, np.uint8)
    rows = np.zeros(1000, layout.C_DETECTION)
    arguments = {"pixels": image.ctypes.data, "width": width, "height": height, "stride": image.strides[0]}
    arguments |= {
        "channels": channels,
        "workspace": workspace[1:].ctypes.data,
        "rows": rows.ctypes.data,
        "capacity": 999,
    }
    count = library.mine_detect(*(arguments | changes).values())
    assert workspace[0] == workspace[-64:].min() == 0xFF and not rows[max(count, 0) :]["w"].any()
    return count, [(*row[:6], python_loader["LABELS"][row[6]]) for row in rows[: max(count, 0)].tolist()]


def test_rows_may_be_padded(python_loader, expected_detections):
    for image, detections in zip(IMAGES[:2], expected_detections, strict=False):
        padded = np.concatenate([image, image], axis=1)[:, : image.shape[1]]
        assert matches_detections(call_library(python_loader, padded)[1], detections)


@pytest.mark.parametrize("capacity", [0, 2])
def test_full_array_has_best_detections(python_loader, expected_detections, capacity):
    count, rows = call_library(python_loader, IMAGES[0], capacity=capacity)
    assert count == capacity < len(expected_detections[0]) and matches_detections(
        rows, expected_detections[0][:capacity]
    )


@pytest.mark.parametrize(
    "changes",
    [
        *({name: None} for name in ("pixels", "workspace", "rows")),
        *({name: value} for name in ("width", "height", "stride", "channels") for value in (0, -1)),
        {"width": -5, "height": -5},
        {"width": 2**31 - 1, "height": 2**31 - 1},
        {"stride": 3 * IMAGES[0].shape[1] - 1},
        {"channels": 2},
        {"capacity": -1},
    ],
    ids=str,
)
def test_invalid_argument_gives_error_code(python_loader, changes):
    assert call_library(python_loader, IMAGES[0], **changes)[0] == layout.INVALID_ARGUMENT


def test_too_many_windows_give_error(tmp_path):
    rng = np.random.default_rng(6)
    image = generate_texture(rng, 400, 300)
    view = TreeView(generate_tree_cascade(rng, image, stages=(2,)))
    haarcli.export(view, tmp_path, scale_factor=1.02)
    detect = runpy.run_path(str(tmp_path / "haar.py"))["detect"]
    with pytest.raises(RuntimeError, match="more windows"):
        detect(image)
    assert detect(image[::6, ::6])


def test_unknown_label_and_size_give_null(python_loader):
    library = python_loader["_library"]
    assert python_loader["LABELS"] == ("face", "trees", "a", MARKUP_LABEL)
    assert [library.mine_get_label(index) for index in (-1, 4)] == [None, None]
    assert [library.mine_get_workspace_size(*size) for size in ((0, 5), (-5, -5), (20_000, 20_000))] == [
        0
    ] * 3


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_webassembly_equals_detector(backend_models, expected_detections, tmp_path):
    haarcli.export(backend_models, tmp_path, target="wasm32", **OPTIONS)
    _, paths = write_images(IMAGES, tmp_path)
    assert all(
        map(
            matches_detections,
            parse_output(run_in_node(tmp_path / "haar.mjs", paths), paths),
            expected_detections,
            strict=True,
        )
    )


@pytest.fixture
def export_stub(monkeypatch, tmp_path):
    """Return a function that runs the command without compiling or linking."""

    def write_libraries(_, build_directory):
        for file_name in ("libhaar.so", "libhaar.a"):
            (build_directory / file_name).write_bytes(np.random.bytes(8))

    monkeypatch.setattr(api, "_compile_in_process", lambda *_: None)
    monkeypatch.setattr(api, "run_linker", write_libraries)
    command = ["export", "face-haar", "--target", "aarch64-linux", "-o", str(tmp_path)]
    return lambda *flags: CliRunner().invoke(main, [*command, *flags])


def test_export_replaces_only_unedited_files(export_stub, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert export_stub().exit_code == export_stub().exit_code == 0
    (tmp_path / "example.c").write_text(edited := (tmp_path / "example.c").read_text() + "/* mine */")
    library = (tmp_path / "libhaar.a").read_bytes()
    assert "example.c: exists" in export_stub().stderr
    assert ((tmp_path / "example.c").read_text(), (tmp_path / "libhaar.a").read_bytes()) == (edited, library)
    assert export_stub("--overwrite").exit_code == 0
    assert "mine" not in (tmp_path / "example.c").read_text() and (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("file_name", ["README.md", ".haar-export.json"])
def test_export_keeps_file_of_user(export_stub, tmp_path, file_name):
    (tmp_path / file_name).write_text("mine")
    assert f"{file_name}: exists" in export_stub().stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": name}, "C identifier") for name in ("", "1a", "a-b", "../a", "a\n")),
        ({"target": "riscv"}, "no target 'riscv'"),
        ({"within": "face"}, "no option 'within'"),
        ({"scale_factor": 1}, "above 1"),
    ],
    ids=str,
)
def test_invalid_option_is_rejected(tmp_path, options, message):
    with pytest.raises(HaarError, match=message):
        haarcli.export("face-haar", tmp_path, **options)


def test_missing_linker_names_package(monkeypatch, tmp_path):
    monkeypatch.setattr(linker, "find_spec", lambda _: None)
    with pytest.raises(HaarError, match="pip install ziglang"):
        haarcli.export("face-haar", tmp_path)


def test_abort_of_compiler_is_error(monkeypatch, tmp_path):
    start_process = api.start_process
    monkeypatch.setattr(api, "start_process", lambda _, __, *rest: start_process(os.abort, (), *rest))
    with pytest.raises(HaarError, match=r"compiling for wasm32\S* failed"):
        haarcli.export("face-haar", tmp_path, target="wasm32")
    assert not list(tmp_path.iterdir())
