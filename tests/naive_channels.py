"""Slow, literal reference implementations of channels and ferns. They use no code from the package."""

import math

import numpy as np

STEPS = [(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)]  # clockwise from the right
BORDER = 8  # cells that the wrap-around of `shift_values` may corrupt


def shift_values(values, dx, dy):
    """Return, at each position, the value at offset (dx, dy) from it."""
    return np.roll(values, (-dy, -dx), (0, 1))


def sum_cells(values):
    height, width = (side // 2 for side in values.shape)
    return values[: 2 * height, : 2 * width].reshape(height, 2, width, 2).sum(axis=(1, 3))


def downsample_image(values):
    return (sum_cells(values) + 2) // 4


def average_values(a, b):
    return (a + b + 1) // 2


def smooth_channel(values):
    for dx, dy in ((1, 0), (0, 1)):
        values = average_values(
            average_values(shift_values(values, -dx, -dy), shift_values(values, dx, dy)), values
        )
    return values


def sum_neighbourhood(values):
    return sum(shift_values(values, dx, dy) for dx in range(-3, 4) for dy in range(-3, 4))


def compute_octave(image, octave):
    """Return an octave's luma, and its red and blue chroma at half that size."""
    image = image.astype(np.int64)
    if image.ndim == 2:
        image = np.dstack([image] * 3)
    luma = (image @ (29, 150, 77) + 128) // 256
    images = [luma] + [
        (64 + ((sum_cells(image[..., channel]) - 4 * downsample_image(luma)) * gain + 64) // 128).clip(0, 127)
        for channel, gain in ((2, 23), (0, 18))
    ]
    for _ in range(octave):
        images = [downsample_image(component) for component in images]
    return images


def resample_image(values, ratio, columns, rows):
    """Interpolate bilinearly, with weights out of 256. `ratio` is in units of 2**-16. Borders replicate."""
    for axis, positions in enumerate((rows, columns)):
        last = values.shape[axis] - 1
        near, weight = np.divmod((((2 * positions + 1) * ratio - 65536) // 512).clip(0, 256 * last), 256)
        weight = np.expand_dims(weight, 1 - axis)
        values = (
            values.take(near, axis) * (256 - weight) + values.take((near + 1).clip(0, last), axis) * weight
        )
    return (values + 32768) // 65536


def compute_edges(neighbours, weights):
    """Return each cell's eight edges and two axis pairs' energy, from the eight neighbouring pixels."""
    gradients = [neighbours[k] - neighbours[(k + 4) % 8] for k in range(8)]
    sums = [
        sum_cells((gradients[k] - abs(gradients[(k + 2) % 8])).clip(0)) * weights[k % 2] for k in range(8)
    ]
    return sums, [
        sum_cells(np.maximum(abs(gradients[k]), abs(gradients[k + 2]))) * weights[k] for k in range(2)
    ]


def compute_channels(image, octave, ratio, left, top, width, height):
    """Return a level's (30, height, width) cells: the 18 channels, then the 12 interpolated ones."""
    ranges = [(left - BORDER, left + width + BORDER), (top - BORDER, top + height + BORDER)]
    source, *colours = compute_octave(image, octave)
    pixels = resample_image(source, ratio, *(np.arange(2 * start, 2 * end) for start, end in ranges))
    colours = [resample_image(colour, ratio, *(np.arange(*span) for span in ranges)) for colour in colours]
    return derive_channels(pixels, colours)


def derive_channels(pixels, colours):
    """Return the cells of luma `pixels` and of chroma at half that size, without the BORDER."""
    neighbours = [shift_values(pixels, *step) for step in STEPS]
    exact, energies = compute_edges(neighbours, (64, 45))
    interpolated, _ = compute_edges(
        [average_values(neighbours[k], neighbours[(k + 1) % 8]) for k in range(8)], (57, 57)
    )
    energy, luma = average_values(*energies) // 64, sum_cells(pixels)
    gain = (np.float32(5.2e6) / (sum_neighbourhood(energy) + 1000).astype(np.float32)).astype(np.int64)
    difference = 49 * luma - sum_neighbourhood(luma)
    contrast = (64 + np.sign(difference) * (abs(difference) * (5 * gain // 32) // 65536)).clip(0, 127)

    def normalise_channel(values):
        return smooth_channel((values * gain // 65536).clip(0, 127))

    result = [
        contrast,
        normalise_channel(26 * energy),
        smooth_channel(luma // 8),
        smooth_channel(contrast),
        *map(smooth_channel, colours),
    ]
    for edge_sums in (exact, interpolated):
        signed = [normalise_channel(values) for values in edge_sums]
        result += signed + [smooth_channel((signed[k] + signed[k + 4]).clip(0, 127)) for k in range(4)]
    return np.array(result)[:, BORDER:-BORDER, BORDER:-BORDER]


def rotate_channel(channel, angle):
    if channel < 6:
        return channel
    first, period = (6, 360) if channel < 14 else (14, 180)
    clockwise = (45 * (channel - first) - 22.5 * round(angle / 22.5)) % period
    return first + int(clockwise // 45) + (12 if clockwise % 45 else 0)


def extract_windows(image, octave, ratio, xs, ys, size, angle=0):
    """Return the (windows, cells) of a level, for windows centred on the cell corners `xs`, `ys`."""
    columns, rows = size[0] // 2, size[1] // 2
    radius = columns + rows
    left, top = xs.min() - radius, ys.min() - radius
    level = compute_channels(
        image, octave, ratio, left, top, xs.max() + radius - left, ys.max() + radius - top
    )
    cos = math.cos(math.radians(angle))
    sin = math.sin(math.radians(angle))
    coordinates = []
    for channel, row, column in np.ndindex(18, rows, columns):
        x, y = column + 0.5 - columns / 2, row + 0.5 - rows / 2
        dx = math.floor(x * cos + y * sin + 1e-6)
        dy = math.floor(y * cos - x * sin + 1e-6)
        coordinates.append((rotate_channel(channel, angle), dy - top, dx - left))
    channels, dy, dx = np.array(coordinates).T
    return level.astype(np.uint8)[channels, ys[:, None] + dy, xs[:, None] + dx]


def evaluate_tests(cells, tests):
    """Return the (windows, ...) results of (..., 3) `tests`."""
    first, second, threshold = np.moveaxis(tests, -1, 0)
    return cells[:, first].astype(int) - cells[:, second] * (second >= 0) < threshold


def compute_leaf_indices(cells, tests):
    """Return the (ferns, windows) leaf indices."""
    return (evaluate_tests(cells, tests) @ 2 ** np.arange(tests.shape[1])).T


def compute_cumulative_sums(cells, tests, leaf_values):
    """Return the (ferns, windows) cumulative sums, which saturate at 16 bits."""
    sums, total = [], 0
    for fern_values, leaf in zip(leaf_values.astype(int), compute_leaf_indices(cells, tests), strict=True):
        sums.append(total := np.clip(total + fern_values[leaf], -32768, 32767))
    return np.array(sums)


def evaluate_cascade(cells, cascade):
    """Return whether each window passes, and its sum."""
    sums = compute_cumulative_sums(cells, cascade.tests, cascade.leaf_values)
    return (sums[cascade.stage_starts[1:] - 1] >= cascade.stage_thresholds[:, None]).all(axis=0), sums[-1]
