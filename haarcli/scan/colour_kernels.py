"""Measure how much of a BGR image has colour."""

from haarcli.jit.arrays import Bytes
from haarcli.jit.compiler import jit
from haarcli.pipeline.layout import COLOUR_IMAGE, GREY_IMAGE, Context

SAMPLES_PER_SIDE = 32  # pixels; keeps the cost independent of the image's size
MAX_GREY_CHROMA = 8  # levels by which a codec's noise may separate the channels of a grey pixel
MAX_OVERLAY_FRACTION = 0.1  # of the image's area; enough for a logo and a caption
MAX_CHROMA_NOISE = 3  # levels; desaturated images exceed this, and colour views find more faces in them


@jit
def _exceeds_chroma(image: Bytes, width: int, height: int, max_chroma: int, max_fraction: float) -> bool:
    """Return whether, on a grid of pixels, green differs from another channel by more and more often."""
    coloured_count = sample_count = 0
    for y in range(0, height, max(1, height // SAMPLES_PER_SIDE)):
        for x in range(0, width, max(1, width // SAMPLES_PER_SIDE)):
            index = 3 * (y * width + x)
            blue, green, red = image[index] + 0, image[index + 1] + 0, image[index + 2] + 0
            coloured_count += max(abs(blue - green), abs(red - green)) > max_chroma
            sample_count += 1
    return coloured_count > max_fraction * sample_count


@jit
def has_colour(image: Bytes, width: int, height: int) -> int:
    return _exceeds_chroma(image, width, height, MAX_GREY_CHROMA, 0.0)


@jit
def classify_image(context: Context) -> int:
    """An image counts as grey in spite of an overlay, such as a coloured logo or caption."""
    is_colour = context.channel_count > 1 and _exceeds_chroma(
        context.image, context.width, context.height, MAX_CHROMA_NOISE, MAX_OVERLAY_FRACTION
    )
    context.state.image_type = COLOUR_IMAGE if is_colour else GREY_IMAGE
    return 0
