"""Hard-negative mining: scanning backgrounds for windows that a view still accepts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haarcli.geometry import estimate_overlaps
from haarcli.parallel import parallel_map
from haarcli.progress import ReportProgress
from haarcli.scan import SampledWindows, WindowSampler
from haarcli.training.config.base import ORIENTATION_COUNT, SamplingConfig, TrainingConfig
from haarcli.training.data.backgrounds import BackgroundSampler
from haarcli.training.data.dataset import BackgroundImage

BATCH_SIZE = 16  # images between checks for completion; fixed, so that the thread count changes no result
LARGE_BATCH_SIZE = 64  # once most images yield nothing, which balances the threads better
RARE_ACCEPTANCE_RATE = 1e-5  # below which the large batch is used
MAX_IGNORED_FRACTION = 0.5  # of a window's area inside an ignored region, as in evaluation
MAX_UNLABELLED_OBJECT_COUNT = 4  # in an image; more suggest a weak model, not missing labels

MIN_WINDOWS_PER_IMAGE = 4  # in uniform mining; fewer would not repay an image's overhead
MAX_SPREAD_VISIT_COUNT = 4  # visits to each image over which a request is spread
UNIFORM_CANDIDATES_PER_WINDOW = 4  # some lie on objects, and neighbours are redundant
MIN_UNIFORM_IMAGE_COUNT = 2000  # scanned before mining gives up, so that a small set is tried at many offsets
MAX_VISIT_COUNT = 200  # to each image; more find only duplicates


class MinedNegatives(NamedTuple):
    """Negative windows, and the state from which mining continues."""

    windows: np.ndarray
    next_image: int = 0  # position in the background sequence
    acceptance_rate: float = 1.0  # the fraction of background windows that the view accepts
    probes: np.ndarray | None = None  # further negatives, sampled uniformly
    positions_per_image: float = 0.0  # windows in a full scan


class MiningRequest(NamedTuple):
    window_count: int
    windows_per_image: int
    candidates_per_window: float  # accepted windows to find for each one that is selected
    max_image_count: int
    stage_index: int = 0  # seeds the random streams
    max_score: float = math.inf  # in a labelled image, a higher score marks an object that lacks its label


def plan_uniform_mining(
    window_count: int, min_image_count: int, background_count: int, stage_index: int
) -> MiningRequest:
    """Request windows from at least `min_image_count` images, trying each background in every orientation."""
    spread = min(min_image_count, MAX_SPREAD_VISIT_COUNT * background_count)
    windows_per_image = max(MIN_WINDOWS_PER_IMAGE, math.ceil(window_count / spread))
    max_image_count = min(
        max(ORIENTATION_COUNT * background_count, MIN_UNIFORM_IMAGE_COUNT), MAX_VISIT_COUNT * background_count
    )
    return MiningRequest(
        window_count, windows_per_image, UNIFORM_CANDIDATES_PER_WINDOW, max_image_count, stage_index
    )


def map_in_batches[Result](
    function: Callable[[int], Result | None], positions: range, threads: int, batch_size: int = BATCH_SIZE
) -> Iterator[tuple[int, list[Result]]]:
    """Yield the end of each batch of `positions`, and its results other than None."""
    for start in range(positions.start, positions.stop, batch_size):
        batch = range(start, min(start + batch_size, positions.stop))
        yield batch.stop, [result for result in parallel_map(function, batch, threads) if result is not None]


def mine_negatives(
    window_sampler: WindowSampler,
    backgrounds: BackgroundSampler,
    config: TrainingConfig,
    request: MiningRequest,
    known: MinedNegatives,
    threads: int,
    report_progress: ReportProgress,
) -> MinedNegatives:
    """Add distinct negatives to `known.windows`, until `request` is met or its images are exhausted."""
    next_image, acceptance_rate = known.next_image, known.acceptance_rate

    def mine_image(position: int) -> SampledWindows | None:
        rng = np.random.default_rng([config.seed, request.stage_index, position])
        if (image := backgrounds.sample_image(position, rng)) is None:
            return None
        max_score = request.max_score if backgrounds.is_labelled(position) else math.inf
        selector = NegativeSelector(config.sampling, image, request.windows_per_image, max_score, rng)
        budget = request.windows_per_image * request.candidates_per_window / acceptance_rate
        pixels = backgrounds.jitter_pixels(image.pixels, rng)
        sampled = window_sampler.sample_windows(pixels, image.downscale, budget, rng, selector.select_windows)
        return sampled._replace(accepted_count=sampled.accepted_count * selector.negative_fraction)

    distinct, probes = dict.fromkeys(window.tobytes() for window in known.windows), [known.windows[:0]]
    accepted_count = scanned_count = position_count = image_count = 0.0
    batch_size = LARGE_BATCH_SIZE if acceptance_rate < RARE_ACCEPTANCE_RATE else BATCH_SIZE
    image_limit = math.ceil(request.max_image_count / batch_size) * batch_size
    positions = range(next_image, next_image + image_limit * (len(distinct) < request.window_count))
    for next_image, results in map_in_batches(mine_image, positions, threads, batch_size):  # noqa: B007
        for sampled in results:
            probes.append(
                sampled.windows[: min(config.sampling.probe_count, len(sampled.windows) // 2)].copy()
            )
            distinct.update(dict.fromkeys(window.tobytes() for window in sampled.windows[len(probes[-1]) :]))
            accepted_count += sampled.accepted_count
            scanned_count += sampled.scanned_count
            position_count += sampled.position_count
        image_count += len(results)
        acceptance_rate = min((accepted_count + 1) / (scanned_count + 1), 1)
        report_progress(
            f"found {min(len(distinct), request.window_count):,} of {request.window_count:,} negatives"
        )
        if len(distinct) >= request.window_count:
            break
    windows = np.frombuffer(b"".join(distinct), np.uint8).reshape(-1, *window_sampler.window_shape)
    positions_per_image = (position_count + 1) / max(image_count, 1)
    return MinedNegatives(windows, next_image, acceptance_rate, np.concatenate(probes), positions_per_image)


@dataclass
class NegativeSelector:
    """Selects, among one image's accepted windows, those that are on no object."""

    config: SamplingConfig
    image: BackgroundImage
    window_count: int
    max_score: float
    rng: np.random.Generator
    negative_fraction: float = 1.0  # of the accepted windows; set by `select_windows`

    def select_windows(self, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the indices of the probes, then of the negatives, which favour high `scores`."""
        if not len(boxes):
            return np.empty(0, np.intp)
        objects, high_scoring = self.image.objects, np.flatnonzero(scores > self.max_score)
        for _ in range(MAX_UNLABELLED_OBJECT_COUNT):
            if not len(high_scoring := high_scoring[self._is_negative(boxes[high_scoring], objects)]):
                break
            objects = np.concatenate([objects, boxes[high_scoring[scores[high_scoring].argmax()], None]])
        probes = np.empty(0, np.intp)
        if self.config.probe_count:
            probes = self._select_top_negatives(
                self.rng.permutation(len(boxes)), self.config.probe_count, boxes, objects
            )
        probe_fraction = self.negative_fraction
        logits = self.config.inverse_temperature * self.rng.random() * scores
        ranking = np.argsort(-logits - self.rng.gumbel(size=len(boxes)))
        negatives = self._select_top_negatives(ranking, self.window_count, boxes, objects)
        if self.config.probe_count:  # only the uniform sample estimates it without bias
            self.negative_fraction = probe_fraction
        return np.append(probes, negatives)

    def _select_top_negatives(
        self, ranking: np.ndarray, count: int, boxes: np.ndarray, objects: np.ndarray
    ) -> np.ndarray:
        """Return the first `count` negatives in `ranking`, testing as few boxes as possible."""
        negatives, tested_count = ranking[:0], 0
        while len(negatives) < count and tested_count < len(ranking):
            batch = ranking[tested_count : 2 * (tested_count + self.window_count)]
            negatives = np.append(negatives, batch[self._is_negative(boxes[batch], objects)])
            tested_count += len(batch)
        self.negative_fraction = len(negatives) / max(tested_count, 1)
        return negatives[:count]

    def _is_negative(self, boxes: np.ndarray, objects: np.ndarray) -> np.ndarray:
        regions = np.concatenate([objects, self.image.ignored])
        if not len(regions) or not len(boxes):
            return np.ones(len(boxes), bool)
        ious, inside_fractions = estimate_overlaps(boxes, regions)
        is_ignored = (inside_fractions[:, len(objects) :] >= MAX_IGNORED_FRACTION).any(axis=1)
        return ~(ious >= self.config.max_overlap).any(axis=1) & ~is_ignored
