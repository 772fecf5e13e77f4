import gzip
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

from haarcli import HaarError
from haarcli.model.io import check_model_path, load_model, save_model
from haarcli.model.io.files import MAX_BYTES
from haarcli.model.io.opencv_format import encode_new_layout


@pytest.fixture
def encoder(haar_cascade, tmp_path):
    def encode_cascade(suffix, **options):
        save_model(haar_cascade, tmp_path / f"model.{suffix}", **options)
        return (tmp_path / f"model.{suffix}").read_bytes()

    return encode_cascade


@pytest.mark.parametrize("suffix", ["xml", "yml", "json"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda content: b"\xef\xbb\xbf" + content,
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: b"\n\r\n" + content + b"\n\n",
        lambda content: gzip.compress(b"\xef\xbb\xbf" + content),
        bytes.rstrip,
        lambda content: content + b"\0",
    ],
)
def test_loader_accepts_bom_crlf_gzip_and_padding(
    suffix, transform, encoder, haar_cascade, snapshot, tmp_path
):
    path = tmp_path / "Mačka ü" / "my model?.TXT"
    path.parent.mkdir()
    path.write_bytes(transform(encoder(suffix)))
    for source in (path, str(path), path.read_bytes(), bytearray(path.read_bytes())):
        assert snapshot(load_model(source)) == snapshot(haar_cascade)


def test_loader_ignores_xml_comments(encoder, haar_cascade, snapshot):
    comment = b"<!------ caf\xe9 -- <html> <!DOCTYPE ------>"
    content = comment + b"\n" + encoder("xml").replace(b"<stages>", b"<stages>" + comment)
    assert snapshot(load_model(content.replace(b"0 0 8 6", b"0 0" + comment + b"8 6"))) == snapshot(
        haar_cascade
    )


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        (b"0 0 8 6", b"0 0 &#56; 6"),
        (b"0 0 8 6", b"0 0 <![CDATA[8]]> 6"),
        (b"0 0 8 6", b"+0 0. 0.8E+1 6.000000000000000000000000"),
        (b"<stages>", b"<stages note='a > b' ><?skip this?>"),
        (b"</stages>", b"</stages\n>"),
        (b"<stages>", b"<empty/><stages>"),
        (b"<stages>", b"<note>caf\xc3\xa9 &amp; 1 2</note><stages>"),
    ],
)
def test_loader_accepts_equivalent_xml_syntax(original, replacement, encoder, haar_cascade, snapshot):
    assert original in encoder("xml")
    assert snapshot(load_model(encoder("xml").replace(original, replacement))) == snapshot(haar_cascade)


def test_loader_rereads_modified_file_with_same_size_and_mtime(encoder, tmp_path):
    path, content = tmp_path / "m.xml", encoder("xml")
    for width in (8, 9, 8):
        path.write_bytes(content.replace(b"<width>8", b"<width>%d" % width))
        os.utime(path, (1, 1))
        assert load_model(path).view.cascade.width == width
    assert load_model(path).view is not load_model(path).view


def test_loader_wraps_cascade_and_cascade_pickles(haar_cascade, snapshot):
    model = load_model(haar_cascade)
    assert load_model(model) is model and model.view.cascade is haar_cascade
    assert snapshot(pickle.loads(pickle.dumps(haar_cascade))) == snapshot(haar_cascade)


def wrap_storage_xml(body):
    return b'<?xml version="1.0"?>\n<opencv_storage>' + body + b"</opencv_storage>"


NON_MODEL_FILES = [
    (b"", "is empty"),
    (b" \r\n", "is empty"),
    (b"\n\n<!DOCTYPE html>\n<html><br>", "saved web page"),
    (b"<!-- saved from url -->\n<HTML>", "saved web page"),
    (b'{"payload":{"blob":{}}}', "saved web page"),
    (b"404: Not Found", "web server"),
    (b"XML Parsing Error: not well-formed", "browser"),
    (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    (b"\xff\xd8\xff\xe0", "is an image"),
    (b"\x89PNG\r\n", "is an image"),
    (b"PK\x03\x04", "zip archive"),
    ("<?xml".encode("utf-16"), "UTF-16"),
    (b"img.jpg 1 0 0 5 5", "is not a model"),
    (b"<annotation/>", "its root is 'annotation'"),
    (b'{"images": []}', "no stages"),
    (wrap_storage_xml(b""), "no stages"),
    (wrap_storage_xml(b"<stage3><weakClassifiers/></stage3>"), "checkpoint.*cascade.xml"),
    (wrap_storage_xml(b"<params><stageParams/></params>"), "params.xml"),
    (wrap_storage_xml(b"<cascade><featureType>HOG</featureType><stages/></cascade>"), "HOG.*haar train"),
    (b"<!--\n\n-->\n<opencv_storage><cascade>", "incomplete XML.*line 4"),
    (gzip.compress(wrap_storage_xml(b""))[:-9], "truncated gzip"),
    (b"\x1f\x8bnonsense", "damaged gzip"),
    (b'<!DOCTYPE a [<!ENTITY b "c">]><opencv_storage>&b;</opencv_storage>', "DOCTYPE"),
    (b"%YAML:1.0\na: &a [1]\nb: *a", "not an OpenCV cascade"),
    (b"%YAML:1.0\na: " + b"[" * 100_000, "nest"),
    (b"%YAML:1.0\na: " + b"[" * 50 + b"]" * 50, "nested too deeply"),
    (b'{"a":' * 100_000, "damaged or incomplete JSON"),
    (b'{"a":' * 100 + b"1" + b"}" * 100, "no stages"),
    (wrap_storage_xml(b"<a>" * 100_000 + b"</a>" * 100_000), "nested too deeply"),
    (b'{"a":[' + b"[]," * 2_000_000, "too many elements"),
    (wrap_storage_xml(b"<a/>" * 2_000_000), "too many elements"),
    (b"<!--" * 100_000, "incomplete XML"),
]


@pytest.mark.parametrize(
    ("content", "message"), NON_MODEL_FILES, ids=[message for _, message in NON_MODEL_FILES]
)
def test_loader_identifies_non_model_file(content, message, tmp_path):
    (tmp_path / "m.xml").write_bytes(content)
    with pytest.raises(HaarError, match=rf"\A.*m\.xml: .*{message}.*\Z"):
        load_model(tmp_path / "m.xml")


@pytest.mark.parametrize(
    ("old_layout", "original", "replacement", "message"),
    [
        (False, rb"6(</height>\s*<width>)8", rb"8\g<1>6", "swapped.*width 8 and the height 6"),
        (True, rb"8 6</size>", b"6 8</size>", "swapped"),
        (False, rb"<width>8", b"<width>8.5", "side of 8.5"),
        (False, rb"<width>8", b"<width>nan", "side of nan"),
        (False, rb"<width>8</width>", b"", "<width> is missing"),
        (False, rb"4 0 4 6", b"5 0 4 6", "leaves the 8x6 window"),
        (False, rb"3 0 2 2", b"1 0 2 2", "leaves the 8x6 window"),
        (False, rb"4 0 4 6", b"4 0 4", "must contain 5 numbers"),
        (False, rb"4 0 4 6", b"4 0 4 six", "'six'"),
        (False, rb"<rects>", b"<rects><_>0 0 1 1 1</_><_>0 0 1 1 1</_>", "over 3 rectangles"),
        (False, rb"0 -1 0 ", b"0 -1 9 ", "does not exist"),
        (False, rb"-1 -2 0 ", b"1 -2 0 ", "two parents"),
        (False, rb"-1\. 1\.</leaf", b"-1.</leaf", "one more leaf"),
        (True, rb"<left_node>1", b"<left_node>0", "outside its tree"),
        (True, rb"<left_node>1</left_node>", b"", "lacks its left or right"),
    ],
)
def test_loader_reports_cause_of_damaged_xml(old_layout, original, replacement, message, encoder):
    content, change_count = re.subn(original, replacement, encoder("xml", old_layout=old_layout), count=1)
    assert change_count == 1
    with pytest.raises(HaarError, match=message):
        load_model(content)


@pytest.mark.parametrize("node", ["3", '"text"', "[1]", "null", "{}"])
@pytest.mark.parametrize("key", ["stages", "features", "weakClassifiers", "internalNodes", "rects", "width"])
def test_loader_rejects_wrong_node_type_in_opencv_json(key, node, haar_cascade):
    document = json.dumps({"cascade": encode_new_layout(haar_cascade)})
    assert load_model(document.encode()).view.cascade.size == haar_cascade.size
    value = json.loads(node)
    damaged = json.loads(
        document, object_hook=lambda mapping: mapping | {key: value} if key in mapping else mapping
    )
    with pytest.raises(HaarError):
        load_model(json.dumps(damaged).encode())


def test_loader_rejects_oversized_content():
    content = bytes(MAX_BYTES + 1)
    for source in (content, gzip.compress(content, 1)):
        with pytest.raises(HaarError, match="over the limit of 32 MiB"):
            load_model(source)


@pytest.mark.parametrize("name", ["model", "model.txt", "model.gz", "model.xml.bak", ""])
def test_check_model_path_rejects_unknown_suffix(name):
    with pytest.raises(HaarError, match=r"must end in \.xml"):
        check_model_path(name)


def test_check_model_path_rejects_upper_case_gz():
    with pytest.raises(HaarError, match="lower-case"):
        check_model_path("M.XML.GZ")


def test_fuzzed_files_raise_only_haar_error():
    script = Path(__file__).parents[2] / "scripts" / "fuzz_models.py"
    result = subprocess.run([sys.executable, script, "--count", "1500"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
