"""Describe a model as text, and draw its features as a montage."""

import math

import numpy as np
lazy import cv2

from haarcli.model import FeatureMaps, Model, View

__all__ = ["describe_view", "draw_features"]

MONTAGE_WIDTH = 1320  # pixels; ten square tiles a row
TILE_HEIGHT = 120  # pixels, at maximum; a tile may be twice as wide
MIN_COLUMN_WIDTH = 70  # pixels; keeps the captions of narrow windows apart
GAP = 10  # pixels between tiles
TITLE_HEIGHT = 34  # pixels
TITLE_BASELINE = 22  # pixels from the top
TITLE_FONT_SCALE = 0.55  # the longest title fits MONTAGE_WIDTH
CAPTION_HEIGHT = 18  # pixels
CAPTION_BASELINE = 14  # pixels below the tile
CAPTION_FONT_SCALE = 0.42  # fits CAPTION_HEIGHT
CHARACTER_WIDTH = 7  # pixels at CAPTION_FONT_SCALE
BACKGROUND_COLOUR = (245, 245, 245)  # BGR; distinct from a feature's white
TEXT_COLOUR = (40, 40, 40)  # BGR; distinct from a feature's black
WINDOW_COLOUR = (190, 150, 110)  # BGR, of pixels that a feature does not read
OUTLINE_COLOUR = (0, 200, 255)  # BGR yellow


def describe_view(view: View) -> dict[str, str]:
    """Return the text that `haar info` prints, by heading."""
    return view.describe_properties()


def draw_features(model: Model, count: int = 80) -> np.ndarray:
    """Return a BGR montage of each view's first `count` features or ferns."""
    return np.vstack([_draw_montage(view.render_features(count)) for view in model.views])


def _draw_montage(maps: FeatureMaps) -> np.ndarray:
    tiles = [
        _draw_tile(intensities, maps.outline_size, maps.outline_angle) for intensities in maps.intensities
    ]
    height, width = tiles[0].shape[:2]
    stride_x = max(width, MIN_COLUMN_WIDTH, CHARACTER_WIDTH * max(map(len, maps.captions))) + GAP
    stride_y = height + CAPTION_HEIGHT + GAP
    column_count = (MONTAGE_WIDTH - GAP) // stride_x
    row_count = math.ceil(len(tiles) / column_count)
    montage = np.full((TITLE_HEIGHT + row_count * stride_y, MONTAGE_WIDTH, 3), BACKGROUND_COLOUR, np.uint8)
    _draw_text(montage, maps.title, GAP, TITLE_BASELINE, TITLE_FONT_SCALE)
    for index, (tile, caption) in enumerate(zip(tiles, maps.captions, strict=True)):
        row, column = divmod(index, column_count)
        x, y = GAP + column * stride_x, TITLE_HEIGHT + row * stride_y
        montage[y : y + height, x : x + width] = tile
        _draw_text(montage, caption, x, y + height + CAPTION_BASELINE, CAPTION_FONT_SCALE)
    return montage


def _draw_tile(intensities: np.ndarray, outline_size: tuple[float, float] | None, angle: float) -> np.ndarray:
    """Return an enlarged window, with a centred box of `outline_size` if that is given."""
    (height, width), opacity = intensities.shape, np.abs(intensities[..., None])
    pixels = (opacity * 255 * (intensities[..., None] > 0) + (1 - opacity) * WINDOW_COLOUR).astype(np.uint8)
    zoom = min(2 * TILE_HEIGHT / width, TILE_HEIGHT / height)
    zoom = int(zoom) if zoom >= 2 else zoom  # an integer zoom gives all pixels the same size
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    tile = cv2.resize(pixels, size, interpolation=cv2.INTER_NEAREST_EXACT if zoom >= 1 else cv2.INTER_AREA)
    if outline_size:
        centre = (size[0] - 1) / 2, (size[1] - 1) / 2
        corners = cv2.boxPoints((centre, (outline_size[0] * zoom, outline_size[1] * zoom), -angle))
        cv2.polylines(tile, [corners.round().astype(np.int32)], True, OUTLINE_COLOUR, 1, cv2.LINE_AA)
    return tile


def _draw_text(image: np.ndarray, text: str, x: int, y: int, font_scale: float) -> None:
    ascii_text = text.encode("ascii", "replace").decode()  # the font has no other characters
    cv2.putText(image, ascii_text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, font_scale, TEXT_COLOUR, 1, cv2.LINE_AA)
