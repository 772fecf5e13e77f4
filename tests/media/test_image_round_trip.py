"""The properties of an image file that survive reading, editing and writing."""

import io
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from clips import compute_mean_error, copy_frames
from PIL import Image, ImageCms, ImageSequence

from haarcli import HaarError, read_frames, read_image
from haarcli.filesystem import EDITED
from haarcli.media import read_image_size

EDITED_REGION = np.s_[10:40, 20:60]
UNEDITED_REGION = np.s_[64:]
ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture(scope="module")
def image(demo_path):
    return Image.open(demo_path).crop((160, 40, 288, 184))


def write_edited_copy(source, name):
    target = copy_frames(source, source.with_name(name), EDITED_REGION, 128)
    assert EDITED.matches_file(target)
    return target


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "webp"), ("RGBA", "tif"), ("RGBA", "avif")]
)
def test_copy_preserves_alpha_and_clears_transparent_pixels(image, tmp_path, mode, suffix):
    alpha, cutout = np.full((144, 128), 255, np.uint8), image.convert(mode)
    alpha[:, 64:], alpha[:, :8] = 0, 100
    cutout.putalpha(Image.fromarray(alpha))
    cutout.save(tmp_path / "a.png")
    result = Image.open(write_edited_copy(tmp_path / "a.png", f"b.{suffix}"))
    assert result.mode == mode
    assert compute_mean_error(result.getchannel("A"), alpha) < 0.5
    assert np.array(result)[:, 80:, :-1].max() <= 2
    assert compute_mean_error(np.array(result)[64:, :56], np.array(cutout)[64:, :56]) < 3
    assert read_image(write_edited_copy(tmp_path / "a.png", "b.jpg"))[:, 80:].min() > 250


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_copy_preserves_high_bit_depth(image, tmp_path, suffix, channels, bits):
    expected = np.array(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels]))
    values = expected.astype(np.uint16) << bits - 8 | np.random.default_rng(0).integers(
        4, size=expected.shape, dtype=np.uint16
    )
    cv2.imwrite(str(source := tmp_path / f"a.{suffix}"), values)
    assert (
        compute_mean_error(
            read_image(source, gray=channels == 1), expected[..., :3] if channels > 1 else expected
        )
        < 1
    )
    result = cv2.imread(str(write_edited_copy(source, f"b.{suffix}")), cv2.IMREAD_UNCHANGED)
    assert np.array_equal(result[UNEDITED_REGION], values[UNEDITED_REGION])
    assert np.unique(np.atleast_3d(result[EDITED_REGION])[..., :3]).tolist() == [
        round(128 / 255 * (2**bits - 1))
    ]


@pytest.mark.parametrize(("mode", "scale"), [("L", 1 / 255), ("L", 37.0), ("RGB", 1 / 255)])
def test_copy_preserves_floating_point_values(image, tmp_path, mode, scale):
    expected = np.array(image.convert(mode))
    expected[0, 0] = 255
    values = (expected * scale).astype(np.float32)
    values[1, 1] = np.nan
    tifffile.imwrite(source := tmp_path / "a.tif", values, photometric="rgb" if mode == "RGB" else None)
    assert read_image_size(source) == (128, 144)
    assert (
        compute_mean_error(
            read_image(source, gray=mode == "L"), expected if mode == "L" else expected[..., ::-1]
        )
        < 0.1
    )
    assert np.array_equal(
        tifffile.imread(write_edited_copy(source, "b.tif"))[UNEDITED_REGION], values[UNEDITED_REGION]
    )


def test_copy_preserves_pgm_white_level(image, tmp_path):
    values = (np.array(image.convert("L"), int) * 4).astype(">u2")
    (tmp_path / "a.pgm").write_bytes(b"P5 128 144 4095\n" + values.tobytes())
    assert compute_mean_error(read_image(tmp_path / "a.pgm", gray=True), values / 16) < 0.6
    result = write_edited_copy(tmp_path / "a.pgm", "b.pgm").read_bytes()
    assert b"\n4095\n" in result
    assert result.endswith(values[UNEDITED_REGION].tobytes())


@pytest.mark.parametrize(
    ("mode", "suffix"), [("1", "png"), ("1", "tif"), ("L", "jpg"), ("CMYK", "jpg"), ("CMYK", "tif")]
)
def test_copy_preserves_colour_mode(image, tmp_path, mode, suffix):
    image.convert(mode).save(source := tmp_path / f"a.{suffix}")
    target = write_edited_copy(source, f"b.{suffix}")
    assert Image.open(target).mode == mode
    assert compute_mean_error(read_image(target)[UNEDITED_REGION], read_image(source)[UNEDITED_REGION]) < 1
    assert read_image(target)[16:32, 24:56].std() < 1


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
def test_copy_keeps_icc_profile_and_drops_private_metadata(image, tmp_path, suffix):
    exif, large_profile = Image.Exif(), ICC_PROFILE + np.random.default_rng(0).bytes(200_000)
    exif[0x13B] = "A. Photographer"
    image.save(
        source := tmp_path / f"a.{suffix}", icc_profile=large_profile, exif=exif, comment="Photographer"
    )
    target = write_edited_copy(source, f"b.{suffix}")
    assert Image.open(target).info["icc_profile"] == large_profile
    assert [b"Photographer" in path.read_bytes() for path in (source, target)] == [True, False]


def test_copy_keeps_icc_profile_of_16_bit_colour(image, tmp_path):
    values = np.array(image).astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", iccprofile=ICC_PROFILE)
    for name in ("b.tif", "b.png"):
        assert Image.open(write_edited_copy(tmp_path / "a.tif", name)).info["icc_profile"] == ICC_PROFILE
        assert np.array_equal(
            cv2.imread(str(tmp_path / name), cv2.IMREAD_UNCHANGED)[64:, :, ::-1], values[UNEDITED_REGION]
        )


@pytest.mark.parametrize("quality", [50, 97])
def test_copy_preserves_jpeg_quality(image, tmp_path, quality):
    image.save(source := tmp_path / "a.jpg", quality=quality)
    target = write_edited_copy(source, "b.jpg")
    assert 0.8 < target.stat().st_size / source.stat().st_size < 1.1
    assert compute_mean_error(read_image(target)[UNEDITED_REGION], read_image(source)[UNEDITED_REGION]) < 1


@pytest.mark.parametrize("suffix", ["tif", "webp", "avif", "png", "gif"])
def test_copy_preserves_all_frames_and_rejects_truncation(image, tmp_path, suffix):
    first, *other_pages = pages = [image.rotate(angle) for angle in (0, 20, 40)]
    source = tmp_path / f"a.{suffix}"
    first.save(source, save_all=True, append_images=other_pages, duration=[100, 500, 200])
    target = write_edited_copy(source, f"b.{suffix}")
    times = [None] * 3 if suffix == "tif" else [0, 0.1, 0.6]
    for path in (source, target):
        assert [(frame.index, frame.time) for frame in read_frames(path)] == list(enumerate(times))
    for page, original in zip(ImageSequence.Iterator(Image.open(target)), pages, strict=True):
        pixels = np.array(page.convert("RGB"))
        assert compute_mean_error(pixels[UNEDITED_REGION], np.array(original)[UNEDITED_REGION]) < 7
        assert compute_mean_error(pixels[EDITED_REGION], 128) < 7
    with pytest.raises(HaarError, match="stores a single image"):
        write_edited_copy(source, "b.jpg")
    data = source.read_bytes()
    for length in np.random.default_rng(0).integers(20, len(data) - 40, 12):
        source.write_bytes(data[:length])
        with pytest.raises(HaarError, match="truncated or damaged"):
            list(read_frames(source))


def test_reader_rejects_gif_truncated_between_frames(image, tmp_path):
    image.save(
        tmp_path / "a.gif", save_all=True, append_images=[image.rotate(9), image.rotate(30)], duration=90
    )
    data = (tmp_path / "a.gif").read_bytes()
    (tmp_path / "a.gif").write_bytes(data[: data.rindex(b"!\xf9\x04")])
    with pytest.raises(HaarError, match="truncated"):
        list(read_frames(tmp_path / "a.gif"))


@pytest.mark.parametrize("trailer", [b"", b"\0\0Image_UTC_Data1600000000000SEFT"])
def test_reader_accepts_jpeg_without_end_marker_unless_truncated(image, tmp_path, trailer):
    image.save(content := io.BytesIO(), "JPEG")
    (tmp_path / "a.jpg").write_bytes(content.getvalue()[:-2] + trailer)
    assert np.array_equal(read_image(tmp_path / "a.jpg")[..., ::-1], Image.open(content))
    (tmp_path / "a.jpg").write_bytes(content.getvalue()[:-200])
    with pytest.raises(HaarError, match="truncated"):
        read_image(tmp_path / "a.jpg")


def test_reader_applies_heic_rotation(tmp_path):
    """The file is stored as 64x32, red above blue, and declares a clockwise rotation."""
    (source := tmp_path / "a.heic").write_bytes((Path(__file__).parent / "rotated.heic").read_bytes())
    assert read_image_size(source) == (32, 64)
    for pixels in (read_image(source), read_image(write_edited_copy(source, "b.jpg"))):
        assert compute_mean_error(pixels[48:, :8], (255, 0, 0)) < 8
        assert compute_mean_error(pixels[48:, 24:], (0, 0, 255)) < 8


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reader_applies_orientation_of_float_colour_tiff(tmp_path, orientation):
    values = np.zeros((20, 40, 3), np.float32)
    tifffile.imwrite(
        path := tmp_path / "a.tif", values, photometric="rgb", extratags=[(274, "H", 1, orientation)]
    )
    assert (
        read_image_size(path) == read_image(path).shape[1::-1] == ((20, 40) if orientation >= 5 else (40, 20))
    )


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize("outlier", [None, 0, 65535])
def test_narrow_range_is_stretched_and_edits_are_mapped_back(tmp_path, dtype, outlier):
    expected = np.tile(np.arange(256).repeat(2), (96, 1))
    values = (51240 + expected * 4).astype(dtype)
    if outlier is not None:
        values[70, 200] = outlier
        expected[70, 200] = min(outlier, 255)
    tifffile.imwrite(source := tmp_path / "a.tif", values)
    assert np.array_equal(read_image(source, gray=True), expected)
    values[EDITED_REGION] = 51240 + 128 * 4
    assert np.array_equal(tifffile.imread(write_edited_copy(source, "b.tif")), values)


def test_range_stretching_preserves_small_bright_object(tmp_path):
    values = np.full((480, 640), 30000, np.uint16)
    values[100:104, 100:104], values[200:204, 200:204] = 30255, 30100
    tifffile.imwrite(tmp_path / "a.tif", values)
    assert np.array_equal(read_image(tmp_path / "a.tif", gray=True), values - 30000)
