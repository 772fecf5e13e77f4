"""The constants of the channel backend's steps. Most fields copy those of the model with the same names."""

from typing import Any, NamedTuple

import numpy as np

from haarcli.geometry.nms import VOTING_RULES
from haarcli.jit import define_record
from haarcli.scan.channels.layout import (
    ChannelScratch,
    ChannelTiling,
    PatchPooling,
    PatchScratch,
    WindowBlocks,
)
from haarcli.scan.common.layout import SIZE_DEFAULTS

MAX_LOG_WEIGHT = 600  # keeps a weight above 0, and a sum of weights finite, in float64

# What the views of a scanner have in common.
FERN_SCANNER = define_record(
    view_count=int,
    image_types=int,
    scale_factor=float,
    max_scale_factor=float,
    min_first_scale=float,
    inset=float,  # cells between a level's border and its first window's centre
    level_step=int,
    sum_weight=float,
    max_box_delta=float,
    proposal_rules=VOTING_RULES,
    # The initial sums of a two-stage view's proposal scan; see `ScoringParams`
    bias_per_octave=float,
    bias_start_octave=float,
    bias_max_octaves=float,
    finest_scale=float,
    # Unless these are 0, it searches for objects in proportion to an image outside this range of sizes.
    min_image_size=float,
    max_image_size=float,
)

CALIBRATION = define_record(first=int, end=int)  # a range of (size, offset) rows

FERN_VIEW = define_record(
    source=int,
    box_width=float,
    box_height=float,
    angle=float,
    first_scale=float,
    range_start=float,  # `size_range`, as scales
    range_end=float,
    sizes=SIZE_DEFAULTS,
    calibration=CALIBRATION,
)

# The views of a two-stage scanner that are evaluated on the same patches.
PATCH_GROUP = define_record(
    first_view=int,
    end_view=int,
    object_size=float,
    angle=float,
    proposer_mask=int,  # the bits of the proposers whose proposals it may use
)

PATCH_TILING = define_record(**dict.fromkeys(ChannelTiling._fields, int))

REFINER = define_record(
    is_mirrored=int,  # in the first pass
    alternates_mirroring=int,
    box_side=float,  # pixels of a patch
    row_size=int,  # bytes of features
    aspect_feature=int,
    pass_count=int,
    update_weight=float,
    min_logit=float,
    logit_weight=float,
    competition_weight=float,
    proposal_weight=float,
    proposal_logit_weight=float,
)

REFINED_VIEW = define_record(
    source=int, class_index=int, angle_index=int, angle=float, calibration=CALIBRATION
)


class FernViews(NamedTuple):
    scanner: Any  # FERN_SCANNER
    views: Any  # FERN_VIEW
    intercepts: np.ndarray  # float64 (views, DELTA_COUNT), of box regression
    calibrations: np.ndarray  # float64 (rows, 2)


class CompiledEnsemble(NamedTuple):
    """A `FernEnsemble`. The first four fields are arguments of `sum_leaf_vectors`."""

    ferns: np.ndarray
    fern_count: int
    leaf_values: np.ndarray
    output_count: int
    unit: float
    intercepts: np.ndarray  # float32


class PatchConstants(NamedTuple):
    refiner: Any  # REFINER
    tiling: ChannelTiling
    pooling: PatchPooling


class RefinementScratch(NamedTuple):
    """One thread's memory for a block of 64 proposals."""

    channels: ChannelScratch
    patch: PatchScratch
    blocks: WindowBlocks  # its windows are the proposals' features
    rows: np.ndarray  # int64: their indices
    matrices: np.ndarray  # float64 (64, 2, 3), from patch pixels to image pixels
    sums: np.ndarray  # int32 (64, outputs), of an ensemble
    deltas: np.ndarray  # float64, of one proposal
    logits: np.ndarray
