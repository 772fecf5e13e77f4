"""The features of boxes in an image, and the outputs of fern ensembles on those features."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from haarcli.jit import BYTE_LANES, LANES, Kernel, allocate_aligned, create_record
from haarcli.model import FernEnsemble, PatchLayout, channels, ferns
from haarcli.model.patches import PATCH_CHANNELS
from haarcli.pipeline import Pipeline, ScanLimits, Step, create_box_records, create_request
from haarcli.scan.channels import layout
from haarcli.scan.channels.compiler import (
    allocate_channel_scratch,
    compile_ferns,
    compile_leaf_tables,
    create_tiling,
)
from haarcli.scan.channels.layout import PatchPooling, PatchScratch
from haarcli.scan.channels.step_layout import REFINER, CompiledEnsemble, PatchConstants, RefinementScratch
from haarcli.scan.channels.windows import (
    allocate_window_blocks,
    compute_block_offsets,
    pad_indices,
    run_on_blocks,
)

_extract_proposal_features = Kernel("scan.channels.kernels.refinement.extract_proposal_features")
_sum_leaf_vectors = Kernel("scan.channels.kernels.windows.sum_leaf_vectors")


class PatchSource(NamedTuple):
    """An image that patches are warped from."""

    image: np.ndarray  # contiguous grey or BGR, of at least 2x2 pixels
    size_factor: float = 1.0  # from its pixels to those of the training images

    def run_pipeline(
        self, pipeline: Pipeline, boxes: np.ndarray, scores: np.ndarray | float = 0
    ) -> list[np.ndarray]:
        """Run `pipeline` with the (n, 5) `boxes` as its proposals."""
        proposals = create_box_records(boxes, np.exp(scores))
        request = create_request(ScanLimits(downscale=self.size_factor))
        return pipeline.run_steps(self.image, request, inputs={"proposals": proposals})


class PatchExtractor:
    """Computes the features that `patch_layout` defines. Any number of threads may use it concurrently."""

    def __init__(self, patch_layout: PatchLayout, *, is_mirrored: bool = False) -> None:
        self.layout, side, rectangles = patch_layout, patch_layout.side, patch_layout.rectangles
        self.row_size = patch_layout.feature_count + -patch_layout.feature_count % BYTE_LANES
        self.box_side = channels.CELL_SIDE * side / patch_layout.context  # pixels of a patch
        self._is_mirrored = is_mirrored
        self._tiling = create_tiling(channels.CHANNEL_COUNT, (side, side), (0, 0))
        indices = np.array(PATCH_CHANNELS, np.int32)
        # Edges are mostly near 0, so the square root of their mean uses the 7 bits better.
        is_sparse = (indices >= channels.FIRST_EDGE).astype(np.int32)
        mirrored = rectangles.copy()
        mirrored[:, 0] = side - rectangles[:, 0] - rectangles[:, 2]
        both_indices = np.array([indices, channels.compute_mirrored_channels(indices)], np.int32)
        self._pooling = PatchPooling(
            side, np.stack([rectangles, mirrored]), len(rectangles), both_indices, is_sparse
        )

    def create_constants(self, **fields: Any) -> PatchConstants:
        """`fields` are those of REFINER that do not depend on the layout."""
        record = create_record(
            REFINER,
            is_mirrored=self._is_mirrored,
            box_side=self.box_side,
            row_size=self.row_size,
            aspect_feature=self.layout.aspect_feature,
            **fields,
        )
        return PatchConstants(record, self._tiling, self._pooling)

    def allocate_scratch(self, output_count: int = 0) -> tuple[RefinementScratch]:
        """`output_count` is the largest of the ensembles that are evaluated."""
        side = self.layout.side
        pixel_side = channels.CELL_SIDE * (side + 2 * layout.MARGIN)
        area = pixel_side**2
        patch = PatchScratch(
            allocate_aligned(area + area // 2 + layout.PADDING, np.uint8),
            np.array([0, area, area + area // 4, pixel_side, pixel_side], np.int64),
            allocate_aligned(2 * LANES, np.int32),
            np.zeros(2 * LANES, np.int64),
            allocate_aligned((side + -side % LANES) * 2 * LANES, np.uint8),
            allocate_aligned((side + 1) ** 2 * LANES, np.int32),
        )
        features = allocate_aligned(BYTE_LANES * self.row_size, np.uint8).reshape(BYTE_LANES, -1)
        scratch = RefinementScratch(
            channels=allocate_channel_scratch(self._tiling),
            patch=patch,
            blocks=allocate_window_blocks(features, np.arange(BYTE_LANES)),
            rows=np.zeros(BYTE_LANES, np.int64),
            matrices=np.zeros((BYTE_LANES, 2, 3)),
            sums=allocate_aligned(BYTE_LANES * output_count, np.int32),
            deltas=np.zeros(ferns.DELTA_COUNT),
            logits=np.zeros(output_count),
        )
        return (scratch,)

    @cached_property
    def _pipeline(self) -> Pipeline:
        step = Step(_extract_proposal_features, (self.create_constants(),), self.allocate_scratch)
        return Pipeline([step], features=np.uint8)

    def extract_features(self, source: PatchSource, boxes: np.ndarray) -> np.ndarray:
        """Return the uint8 (n, row_size) features of (n, 5) `boxes`."""
        return source.run_pipeline(self._pipeline, boxes)[0].reshape(-1, self.row_size)


class EnsembleEvaluator:
    """A `FernEnsemble`, compiled for feature rows of `row_size` bytes."""

    def __init__(self, ensemble: FernEnsemble, row_size: int) -> None:
        records = compile_ferns(ensemble.tests, np.empty((len(ensemble), 0)), compute_block_offsets(row_size))
        self.compiled = CompiledEnsemble(
            records,
            len(ensemble),
            compile_leaf_tables(ensemble.leaf_values),
            ensemble.output_count,
            float(ensemble.unit),
            ensemble.intercepts,
        )

    def compute_outputs(self, features: np.ndarray, threads: int = 1) -> np.ndarray:
        """Return the (n, outputs) outputs for (n, row_size) `features`."""
        ensemble, count = self.compiled, len(features)
        sums = np.zeros((count, ensemble.output_count), np.int32)
        run_on_blocks(_sum_leaf_vectors, features, pad_indices(count), threads, *ensemble[:4], count, sums)
        return ensemble.intercepts + ensemble.unit * sums
