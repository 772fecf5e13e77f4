import os
from functools import cache
from pathlib import Path

import pytest
lazy import cv2
lazy from fern_jobs import train_ferns
lazy from toy_data import make_square_sampler, write_shape_dataset

lazy from haarcli import load_model

# As the command does, before NumPy is imported. Idle BLAS threads would slow the parallel workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

DEMO_IMAGE_PATH = Path(__file__).parents[1] / "data" / "astronaut.jpg"


@pytest.fixture(scope="session")
def demo_path():
    return DEMO_IMAGE_PATH


@pytest.fixture
def demo_image():
    """The demo image, grey, 512x512. The face is near (177, 66, 95, 95)."""
    return cv2.imread(str(DEMO_IMAGE_PATH), cv2.IMREAD_GRAYSCALE)


@pytest.fixture(scope="session")
def stock():
    """A function from the short name of an OpenCV 4 cascade to its path."""
    return lambda name: Path(cv2.data.haarcascades) / f"haarcascade_{name}.xml"


@pytest.fixture(scope="session")
def public_data():
    if "HAAR_DATA" not in os.environ:
        pytest.skip("set HAAR_DATA to the directory of public data sets")
    return Path(os.environ["HAAR_DATA"])


@pytest.fixture(scope="session")
def load_stock_view(stock):
    return cache(lambda name: load_model(stock(name)).view)


@pytest.fixture(scope="session")
def hard_view(load_stock_view):
    return load_stock_view("frontalface_alt")


@pytest.fixture
def portrait(demo_image):
    """A 201x200 image with the face at its centre."""
    return demo_image[14:214, 124:325].copy()


@pytest.fixture(scope="session")
def shape_data(tmp_path_factory):
    """`train/` and `test/`, whose images each have a "red" ring, a "blue" ring and a "flag"."""
    directory = tmp_path_factory.mktemp("Mačka")
    for seed, name in enumerate(("train", "test")):
        write_shape_dataset(directory / name, 18, make_square_sampler("red", "blue", "flag"), seed)
    return directory


@pytest.fixture(scope="session")
def multiclass_result(shape_data):
    """The result of the default trainer, which is also saved as `out/m.json`."""
    return train_ferns(shape_data / "train", shape_data / "out" / "m.json")
