import re
import shutil

import pytest

from haarcli import HaarError
from haarcli.datasets import read_backgrounds, read_labels


def test_backgrounds_accept_directory_or_single_image(write_file, tmp_path):
    images = [write_file("a.PNG"), write_file("deep/b.jpg")]
    write_file("Thumbs.db", "x")
    assert read_backgrounds(tmp_path) == images
    assert read_backgrounds(images[0]) == images[:1]


def test_list_skips_and_reports_invalid_lines(write_file, caplog):
    images = [write_file("neg/a.png"), write_file("neg/b c.png")]
    text = f'\ufeff# comment\r\nneg\\a.png\r\n\r\nneg/gone.png\r\n"{images[1]}" \r\nbg.txt\r\n./neg/a.png'
    assert read_backgrounds(write_file("bg.txt", text)) == images
    assert "bg.txt, line 4: cannot find 'neg/gone.png'" in caplog.messages[0]
    assert "bg.txt, line 6: 'bg.txt' is not the name of an image" in caplog.messages[1]


def test_list_limits_warning_count(write_file, caplog):
    write_file("0.png")
    assert len(read_backgrounds(write_file("bg.txt", "".join(f"{n}.png\n" for n in range(500))))) == 1
    assert len(caplog.messages) == 12
    assert caplog.messages[-1].endswith("skipped 499 of 500 lines")


@pytest.mark.parametrize(
    ("text", "message"), [("gone.png", "line 1: cannot find"), ("\n", "contains no images")]
)
def test_list_rejects_zero_images(text, message, write_file):
    with pytest.raises(HaarError, match=message):
        read_backgrounds(write_file("bg.txt", text))


@pytest.mark.parametrize("read", [read_backgrounds, read_labels])
def test_readers_report_missing_source(read, tmp_path):
    with pytest.raises(HaarError, match="gone: No such file"):
        read(tmp_path / "gone")


def test_list_directory_precedes_working_directory(write_file, tmp_path, monkeypatch):
    list_relative, _, cwd_relative = (
        write_file("far/away/neg/a.png"),
        write_file("here/neg/a.png"),
        write_file("here/more/b.png"),
    )
    monkeypatch.chdir(tmp_path / "here")
    paths = read_backgrounds(write_file("far/away/bg.txt", "neg/a.png\nmore/b.png"))
    assert [path.resolve() for path in paths] == [list_relative, cwd_relative]


def test_missing_file_does_not_resolve_to_same_name_elsewhere(write_file):
    existing, _ = write_file("Bad/0.png"), write_file("1.png")
    assert read_backgrounds(write_file("bg.txt", "C:\\me\\Bad\\0.png\nC:\\me\\Bad\\1.png")) == [existing]
    with pytest.raises(HaarError, match="line 2: cannot find"):
        read_labels(write_file("i.dat", "/gone/cats/1.png 0\n/gone/dogs/1.png 0"))


def test_backgrounds_warn_only_about_labelled_objects(write_file, tmp_path, caplog):
    image = write_file("a.png")
    write_file("truth.csv", "image,x,y,w,h\na.png,,,,")
    assert (read_backgrounds(tmp_path), caplog.messages) == ([image], [])
    write_file("truth.csv", "image,x,y,w,h\na.png,1,2,30,40")
    assert read_backgrounds(tmp_path) == [image]
    assert "labelled objects" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "0 0.5 0.5 0.2 0.2"), ("boxes.csv", "image,x,y,w,h\na.png,1,2,30,40")]
)
def test_backgrounds_detect_label_files_of_any_name(write_file, tmp_path, caplog, name, text):
    write_file("a.png")
    write_file(name, text)
    read_backgrounds(tmp_path, may_contain_objects=True)
    assert not caplog.messages
    read_backgrounds(tmp_path)
    assert "labelled objects" in caplog.text


def test_backgrounds_reject_label_file(write_file):
    write_file("a.png")
    with pytest.raises(HaarError, match="contains labels; backgrounds are a directory"):
        read_backgrounds(write_file("truth.csv", "image,x,y,w,h\na.png,1,2,30,40"))


@pytest.mark.parametrize("cwd", ["project", "elsewhere/deep"])
@pytest.mark.parametrize(
    ("name", "list_directory", "prefix", "count"),
    [
        ("info_crlf.txt", "", "", 102),
        ("info_gui.lst", "", "", 225),
        ("info_cwd_relative.dat", "cascade/", "", 172),
        ("info_windows_abs.dat", "", "C:/Users/user/project/", 5),
        ("info_cmu_multibox.dat", "data/CMU-MIT_Face_Test_Set/", "../../", 117),
        ("bg_crlf.txt", "", "", 66),
        ("bg_cwd_relative.txt", "cascade/", "", 27),
        ("bg_windows_abs.dat", "", "C:/Users/user/project/", 5),
    ],
)
def test_reader_parses_third_party_lists(
    name, list_directory, prefix, count, cwd, public_data, write_file, tmp_path, monkeypatch
):
    original = public_data / "third-party" / "lists" / name
    rows = [re.split(r"\s+", line.strip()) for line in original.read_text().splitlines()]
    images = [write_file("project/" + row[0].replace("\\", "/").removeprefix(prefix), "stub") for row in rows]
    source = shutil.copyfile(original, write_file(f"project/{list_directory}{name}", ""))
    monkeypatch.chdir(write_file(f"{cwd}/.keep", "").parent)
    if name.startswith("bg"):
        paths = read_backgrounds(source)
    else:
        labelled = read_labels(source)
        paths = [image.path for image in labelled]
        assert [i.boxes[:, :4].ravel().tolist() for i in labelled] == [
            list(map(int, row[2:])) for row in rows
        ]
    assert len(paths) == count
    assert [path.resolve() for path in paths] == images
