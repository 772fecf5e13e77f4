import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from clips import compute_mean_error
from PIL import Image, ImageOps

from haarcli import CascadeClassifier, Detector, HaarError
from haarcli.filesystem import CROP, SAMPLE
from haarcli.media import list_images, read_image, read_image_size, write_image
from haarcli.media.formats import WRITABLE_IMAGE_FORMATS

SAVE_VARIANTS = [
    ("a.jpg", {}),
    ("progressive.jpg", {"progressive": True}),
    ("a.png", {}),
    ("lossy.webp", {}),
    ("lossless.webp", {"lossless": True}),
    ("extended.webp", {"exif": b"Exif\0\0II*\0\x08\0\0\0\0\0"}),
    ("a.tif", {}),
    ("lzw.tif", {"compression": "tiff_lzw"}),
    ("big.tif", {"big_tiff": True}),
    ("a.gif", {}),
    ("a.bmp", {}),
    ("a.ppm", {}),
    ("a.avif", {}),
    ("a.jp2", {}),
]


@pytest.fixture(scope="module")
def image(demo_path):
    return Image.open(demo_path).crop((160, 40, 290, 190))


def convert_to_bgr(image):
    return np.array(image.convert("RGB"))[..., ::-1]


@pytest.mark.parametrize(("name", "options"), SAVE_VARIANTS)
def test_read_image_matches_opencv(image, tmp_path, name, options):
    path = tmp_path / name
    image.save(path, **options)
    expected = cv2.imread(str(path))
    assert read_image_size(path) == (130, 150)
    assert compute_mean_error(read_image(path), convert_to_bgr(image)) < 5
    assert np.array_equal(read_image(path), expected)
    assert np.array_equal(read_image(path, gray=True), cv2.cvtColor(expected, cv2.COLOR_BGR2GRAY))


@pytest.mark.parametrize(("name", "options"), SAVE_VARIANTS)
def test_read_image_rejects_truncated_file_without_stderr_output(image, tmp_path, capfd, name, options):
    path = tmp_path / name
    image.save(path, **options)
    data = path.read_bytes()
    for length in (16, 30, len(data) // 2, len(data) - 40):
        path.write_bytes(data[:length])
        with pytest.raises(HaarError, match=f"{name}: is a truncated or damaged"):
            read_image(path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("byte_order", "<>")
def test_read_image_applies_exif_orientation(image, tmp_path, orientation, suffix, byte_order):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x10F], exif[0x112], exif.endian = "Maker", orientation, byte_order
    image.save(path, exif=exif, **({} if suffix == "tif" else {"quality": 95}))
    tagged = image.copy()
    tagged.getexif()[0x112] = orientation
    expected = ImageOps.exif_transpose(tagged)
    assert read_image_size(path) == expected.size
    assert compute_mean_error(read_image(path), convert_to_bgr(expected)) < 4
    assert compute_mean_error(read_image(path, gray=True), np.array(expected.convert("L"))) < 4


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [(mode, "png") for mode in ("1", "L", "LA", "P", "RGBA")]
    + [(mode, "tif") for mode in ("1", "L", "P", "RGBA", "CMYK")]
    + [("L", "jpg"), ("CMYK", "jpg"), ("RGBA", "webp"), ("P", "bmp"), ("L", "pgm")],
)
def test_read_image_converts_colour_modes(image, tmp_path, mode, suffix):
    path, converted = tmp_path / f"a.{suffix}", image.convert(mode)
    converted.save(path)
    assert compute_mean_error(read_image(path), convert_to_bgr(converted)) < 5
    assert np.array_equal(read_image(path, gray=True), cv2.cvtColor(read_image(path), cv2.COLOR_BGR2GRAY))


@pytest.mark.parametrize("suffix", ["png", "tif", "pnm"])
@pytest.mark.parametrize("channels", [0, slice(None)])
def test_read_image_converts_16_bit_to_8_bit(image, tmp_path, suffix, channels):
    path, pixels = tmp_path / f"a.{suffix}", convert_to_bgr(image)[..., channels]
    cv2.imwrite(str(path), pixels.astype(np.uint16) * 257)
    actual = read_image(path, gray=pixels.ndim == 2)
    assert actual.dtype == np.uint8
    assert np.array_equal(actual, pixels)


@pytest.mark.parametrize("suffix", sorted(WRITABLE_IMAGE_FORMATS.keys() - {".pbm"}))
def test_write_image_preserves_pixels_and_stores_tag(image, tmp_path, suffix):
    path, grey = tmp_path / "Mačka ü" / f"img (1){suffix.upper()}", np.array(image.convert("L"))
    for pixels in (grey, cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR)):
        write_image(path, pixels, SAMPLE)
        assert SAMPLE.matches_file(path) and not CROP.matches_file(path)
        assert compute_mean_error(read_image(path, gray=True), grey) < 12


def test_read_image_ignores_suffix_and_trailing_data(image, tmp_path):
    image.save(tmp_path / "a.jpg")
    (tmp_path / "motion.png").write_bytes((tmp_path / "a.jpg").read_bytes() + b"\0\0\0\x18ftypmp42" * 9)
    assert np.array_equal(read_image(tmp_path / "motion.png"), read_image(tmp_path / "a.jpg"))


@pytest.mark.parametrize(
    ("format", "size_format"),
    [("PNG", ">II"), ("JPEG", ">HH"), ("GIF", "<HH"), ("BMP", "<ii"), ("PPM", None), ("TIFF", None)],
)
def test_read_image_checks_pixel_limit_before_decoding(tmp_path, format, size_format):
    Image.new("L", (301, 203)).save(tmp_path / "huge", format)
    data = bytearray((tmp_path / "huge").read_bytes())
    if size_format:
        order = -1 if format == "JPEG" else 1
        small, large = (struct.pack(size_format, *size[::order]) for size in ((301, 203), (30000, 20000)))
        data = data.replace(small, large, 1)
    else:
        encode_side = (lambda side: b"%d" % side) if format == "PPM" else struct.Struct("<I").pack
        for small, large in ((301, 30000), (203, 20000)):
            data = data.replace(encode_side(small), encode_side(large), 1)
    if format == "PNG":
        data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    (tmp_path / "huge").write_bytes(data)
    with pytest.raises(HaarError, match=r"huge: (30000x20000 )?is above the limit of 250 megapixels"):
        read_image(tmp_path / "huge")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "is empty"), (b"<html>", "not an image")],
)
def test_read_image_error_names_file_and_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(HaarError, match=f"a.jpg: .*{cause}"):
        read_image(tmp_path / "a.jpg")


def test_corrupt_jpeg_does_not_affect_concurrent_reads(demo_path, tmp_path):
    corrupt_path = tmp_path / "corrupt.jpg"
    corrupt_path.write_bytes(demo_path.read_bytes()[:20000] + b"\xff\xd9")

    def is_readable(path):
        try:
            return read_image(path).shape == (512, 512, 3)
        except HaarError:
            return False

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(is_readable, [demo_path, corrupt_path] * 20)) == [True, False] * 20


def test_list_images_skips_hidden_files_and_symlink_cycles(tmp_path):
    for name in ("b.JPG", "a.png", "notes.txt", "._a.png", ".git/c.jpg", "sub/é.webp"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    os.symlink(tmp_path, tmp_path / "sub" / "loop")
    assert list_images(tmp_path) == [tmp_path / name for name in ("a.png", "b.JPG", "sub/é.webp")]


@pytest.mark.parametrize("buffer_type", [bytes, bytearray, memoryview])
def test_read_image_decodes_encoded_bytes(demo_path, buffer_type):
    content, detector = buffer_type(demo_path.read_bytes()), Detector()
    assert np.array_equal(read_image(content), read_image(demo_path))
    assert detector.detect(content).records() == detector.detect(demo_path).records() != []
    with pytest.raises(HaarError, match="the image data: is a truncated"):
        detector.detect(content[:5000])


def test_hot_pixel_does_not_change_classifier_boxes(demo_path):
    pixels, classifier = read_image(demo_path, gray=True).astype(np.uint16) * 16, CascadeClassifier("face")
    expected = classifier.detectMultiScale(pixels)
    pixels[-1, -1] = 65535
    assert len(expected) == 1
    assert np.array_equal(classifier.detectMultiScale(pixels), expected)
