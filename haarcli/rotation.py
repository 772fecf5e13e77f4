"""Convert a model to detect its object at another angle, or mirrored."""

from haarcli.errors import HaarError
from haarcli.filesystem import PathLike
from haarcli.model import Model, View
from haarcli.model.io import ModelSource, check_model_output, list_model_paths, load_model, save_model
lazy from haarcli.model import DIRECTIONS, check_rotation

__all__ = ["DIRECTIONS", "rotate", "rotate_view"]


def rotate(
    model: ModelSource,
    angle: float,
    *,
    mirror: bool = False,
    pair: str = "nearest",
    output: PathLike | None = None,
    overwrite: bool = False,
) -> Model:
    """Return a `Model` that detects the object of `model` at an angle, as `haar rotate` does.

    Args:
        model: Anything that `load_model` accepts.
        angle: Degrees counter-clockwise on screen.
        mirror: Whether to flip the object horizontally first.
        pair: For Haar features, "nearest" blends the two nearest of the 16 `DIRECTIONS`, and "0/45" uses
            only multiples of 45 degrees.
        output: Where to save the result too.
        overwrite: Whether to replace a file that haar did not write.

    Example:
        >>> haarcli.rotate("face-haar", 30, output="face30.json").view.angle
        30.0
    """
    check_rotation(angle, pair)
    input_paths = list_model_paths(model)
    if output is not None:
        check_model_output(output, input_paths, overwrite)
    original = load_model(model)
    try:
        views = tuple(view.apply_rotation(float(angle), mirror=mirror, pair=pair) for view in original.views)
        rotated = Model(views, original.training_record)
    except HaarError as error:
        raise HaarError(": ".join(map(str, [*input_paths, error]))) from error
    if output is not None:
        save_model(rotated, output, overwrite=overwrite)
    return rotated


rotate_view = View.apply_rotation
