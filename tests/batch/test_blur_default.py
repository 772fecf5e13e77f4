import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from haarcli.cli.main import main


@pytest.mark.parametrize(
    ("angle", "flags", "is_masked"),
    [
        (20, [], True),
        (-20, [], True),
        (50, [], True),
        (180, [], True),
        (50, ["--angles", "-45:45"], True),
        (90, ["--angles", "0"], False),
        (50, ["-m", "face-haar"], True),
        (50, ["-m", "face-haar", "--angles", "0"], False),
    ],
)
def test_blur_masks_rotated_face_unless_angles_exclude_it(demo_image, tmp_path, angle, flags, is_masked):
    rotated = cv2.warpAffine(demo_image, cv2.getRotationMatrix2D((224, 116), angle, 1), (400, 260))
    source, blurred = str(tmp_path / "in.png"), str(tmp_path / "out.png")
    cv2.imwrite(source, rotated)
    assert CliRunner().invoke(main, ["detect", source, "--blur", blurred, *flags]).exit_code == 0
    face = np.s_[90:140, 200:250]
    assert (np.mean(cv2.imread(blurred, cv2.IMREAD_GRAYSCALE)[face] != rotated[face]) > 0.9) == is_masked
