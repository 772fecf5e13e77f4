import pytest
import toy_data


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The glyph data set, in a directory whose name is not ASCII."""
    return toy_data.write_glyph_dataset(tmp_path_factory.mktemp("Mačka ü"))


@pytest.fixture(scope="session")
def two_images(tmp_path_factory):
    """The smallest labelled set that can be cross-validated. Its classes are "flag" and "red"."""
    directory = tmp_path_factory.mktemp("shapes") / "images"
    return toy_data.write_shape_dataset(directory, 2, toy_data.make_square_sampler("red", "flag"))
