"""Haar feature values on patches, computed with the scan's arithmetic.

A batch is a tile that holds one patch per column, so that a corner of 16 patches is one vector.
"""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from haarcli.jit import BYTE_LANES, LANES, Kernel, allocate_aligned
from haarcli.model import HaarFeatures, Size, lattices
from haarcli.parallel import parallel_map, split_range
from haarcli.scan.integral.features import compile_lookups
from haarcli.scan.integral.layout import PatchBatchScratch
from haarcli.scan.integral.tiling import TileLayout

MAX_BATCH_BYTES = 1 << 28  # bounds the memory for large windows
_BYTES_PER_PIXEL = 12  # three int32 integral images
_integrate_patches = Kernel("scan.integral.kernels.patches.integrate_patches")
_compute_feature_values = Kernel("scan.integral.kernels.patches.compute_feature_values")
_write_feature_values = Kernel("scan.integral.kernels.patches.write_feature_values")


class Prototypes(Protocol):
    """Features that are rows of (prototype, x, y, cell width, cell height)."""

    size: Size
    lattices: np.ndarray  # of each prototype

    def build_features(self, features: np.ndarray) -> HaarFeatures: ...


class PatchBuffer:
    """Patches in one buffer, padded at the end for the kernels' vector loads."""

    def __init__(self, *parts: np.ndarray) -> None:
        self.count = sum(map(len, parts))
        self.pixels = np.concatenate([*(part.ravel() for part in parts), np.zeros(BYTE_LANES, np.uint8)])


class _BatchLayout(TileLayout):
    """The integral images of `count` patches. The contrast of `norm_rect` normalises values, unless None."""

    def __init__(
        self, size: Size, used_lattices: Iterable[int], count: int, norm_rect: np.ndarray | None
    ) -> None:
        keys = {(lattice, False) for lattice in used_lattices}
        if norm_rect is not None:
            keys |= {(int(norm_rect[0]), False), (int(norm_rect[0]), True)}
        # With more phases than a patch has columns, no patch overlaps the next one's lane.
        super().__init__(keys, size, (size[0] + 2, 1), (count, 1))
        self._norm, self._norm_area = np.zeros(8, np.int32), 0.0
        if norm_rect is not None:
            self._norm = self.compute_norm_offsets(norm_rect, norm_rect)
            self._norm_area = float(lattices.count_pixels(norm_rect))

    def allocate_batch(self) -> PatchBatchScratch:
        inverse_norm = allocate_aligned(self.tiling.columns, np.float32)
        words = allocate_aligned(LANES * LANES, np.int32)
        return PatchBatchScratch(
            self.allocate_scratch(),
            self._norm,
            self._norm_area,
            inverse_norm,
            np.zeros(LANES, np.int64),
            words,
        )


class IntegralImageBatch:
    """The integral images of `count` patches, for a kernel that calls `evaluate_feature_on_batch`."""

    def __init__(self, prototypes: Prototypes, count: int) -> None:
        self.count = count
        norm_rect = lattices.get_inner_rect(*prototypes.size)
        self._layout = _BatchLayout(prototypes.size, prototypes.lattices.tolist(), count, norm_rect)
        self.scratch = self._layout.allocate_batch()
        self._terms = _compute_linear_terms(prototypes, self._layout)

    def load_patches(self, patches: PatchBuffer, indices: np.ndarray) -> None:
        _integrate_patches(patches.pixels, indices, 0, len(indices), self._layout.tiling, self.scratch)

    def compile_features(self, features: np.ndarray) -> np.ndarray:
        """Return the records of `features` for `evaluate_feature_on_batch` on this batch."""
        return _create_records(features, self._terms)


class HaarFeatureEvaluator:
    """Computes feature values while holding the integral images of only 16 patches per thread."""

    def __init__(self, prototypes: Prototypes, threads: int, *, normalise: bool = True) -> None:
        self._prototypes = prototypes
        norm_rect = lattices.get_inner_rect(*prototypes.size) if normalise else None
        self._layout = _BatchLayout(prototypes.size, prototypes.lattices.tolist(), LANES, norm_rect)
        self._batches = [self._layout.allocate_batch() for _ in range(threads)]
        self._terms = _compute_linear_terms(prototypes, self._layout)

    def compute_values(self, patches: PatchBuffer, indices: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return (features, indices) values. The last column repeats to fill a vector."""
        return _evaluate_records(
            self._layout, self._batches, patches, indices, _create_records(features, self._terms)
        )

    def write_values(self, patches: np.ndarray, features: np.ndarray, output: np.ndarray) -> None:
        """Write (patches, features) values on one thread; see `write_feature_values`."""
        records = _create_records(features, self._terms)
        _write_records(self._layout, self._batches[0], patches, records, 1.0, output)

    def create_batch(self, count: int) -> IntegralImageBatch:
        """Return a batch for `count` patches, a multiple of 16, or for fewer if memory limits it."""
        width, height = self._prototypes.size
        max_count = MAX_BATCH_BYTES // (_BYTES_PER_PIXEL * (width + 2) * (height + 2)) // LANES * LANES
        return IntegralImageBatch(self._prototypes, max(min(count, max_count), 4 * LANES))


def compute_feature_values(features: HaarFeatures, patches: np.ndarray, threads: int = 1) -> np.ndarray:
    """Return (features, patches) normalised values, equal to those that the scan compares with splits."""
    norm_rect = lattices.get_inner_rect(patches.shape[2], patches.shape[1])
    batch_layout, records = _compile_records(features, patches, norm_rect)
    batches = [batch_layout.allocate_batch() for _ in range(threads)]
    values = _evaluate_records(batch_layout, batches, PatchBuffer(patches), np.arange(len(patches)), records)
    return values[:, : len(patches)]


def write_feature_values(
    features: HaarFeatures,
    patches: np.ndarray,
    norm_rect: np.ndarray | None,
    scale: float,
    output: np.ndarray,
) -> None:
    """Write values times `scale` to the float32 (patches, features) `output`, whose rows are contiguous.

    The contrast of `norm_rect` normalises them, unless it is None. A patch without contrast gets zeros.
    """
    batch_layout, records = _compile_records(features, patches, norm_rect)
    _write_records(batch_layout, batch_layout.allocate_batch(), patches, records, scale, output)


def _compile_records(
    features: HaarFeatures, patches: np.ndarray, norm_rect: np.ndarray | None
) -> tuple[_BatchLayout, np.ndarray]:
    lookups, size = compile_lookups(features), (patches.shape[2], patches.shape[1])
    batch_layout = _BatchLayout(size, features.rects[:, 0].tolist(), LANES, norm_rect)
    operands = lookups.resolve_operands(
        batch_layout.compute_offsets(lookups.points[:, 0], lookups.points[:, 1:])
    )
    return batch_layout, np.column_stack([lookups.forms, operands]).astype(np.int32, order="C")


def _write_records(
    batch_layout: _BatchLayout,
    batch: PatchBatchScratch,
    patches: np.ndarray,
    records: np.ndarray,
    scale: float,
    output: np.ndarray,
) -> None:
    count, stride = len(patches), output.strides[0] // output.itemsize
    flat_output = np.lib.stride_tricks.as_strided(
        output, ((count - 1) * stride + len(records),), (output.itemsize,)
    )
    inputs = PatchBuffer(patches).pixels, np.arange(count), count, batch_layout.tiling, batch
    block = allocate_aligned(LANES * LANES, np.int32)
    _write_feature_values(*inputs, records, *records.shape, scale, block, flat_output.view(np.int32), stride)


def _evaluate_records(
    batch_layout: _BatchLayout,
    batches: list[PatchBatchScratch],
    patches: PatchBuffer,
    indices: np.ndarray,
    records: np.ndarray,
) -> np.ndarray:
    values = np.empty((len(records), -(-len(indices) // LANES) * LANES), np.float32)

    def evaluate_range(task: tuple[PatchBatchScratch, range]) -> None:
        batch, span = task
        arguments = batch, records, *records.shape, values, values.shape[1]
        _compute_feature_values(
            patches.pixels, indices, span.start, span.stop, batch_layout.tiling, *arguments
        )

    spans = split_range(len(indices), len(batches), 16 * LANES)
    parallel_map(evaluate_range, list(zip(batches, spans, strict=False)), len(spans))
    return values


def _compute_linear_terms(prototypes: Prototypes, batch_layout: _BatchLayout) -> np.ndarray:
    """Return each prototype's record as a linear function of (1, x, y, cell width, cell height)."""
    # With cells this elongated, the look-ups have the same order for every probe.
    probes = np.array([8, 0, 20, 1]) + np.eye(5, 4, -1, dtype=int)
    count = len(prototypes.lattices)
    features = np.array([(prototype, *probe) for prototype in range(count) for probe in probes])
    lookups = compile_lookups(prototypes.build_features(features))
    lattice, x, y = lookups.points.T
    offsets = (
        batch_layout.compute_offsets(lattice, np.zeros(2, int))
        + x * batch_layout.tiling.phase_size
        + y * batch_layout.tiling.pitch
    )
    records = np.column_stack([lookups.forms, lookups.resolve_operands(offsets)])
    records = records.reshape(count, len(probes), -1)
    slopes = records[:, 1:] - records[:, :1]
    constant = records[:, 0] - np.tensordot(probes[0], slopes, (0, 1))
    return np.concatenate([constant[:, None], slopes], axis=1).astype(np.int32)


def _create_records(features: np.ndarray, terms: np.ndarray) -> np.ndarray:
    prototype_indices = features[:, 0]
    records = terms[:, 0].take(prototype_indices, axis=0)
    for term in range(1, 5):
        records += terms[:, term].take(prototype_indices, axis=0) * features[:, term, None].astype(np.int32)
    return records
