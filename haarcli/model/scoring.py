"""The constants that convert a view's accepted windows to boxes and scores. A model file stores them."""

from dataclasses import dataclass

from haarcli.geometry import OverlapThresholds
from haarcli.ranges import Range

# The limits keep weights finite and boxes valid, whatever a model file contains.
_OVERLAP_RANGE = Range(0, 1)
_RANGES = {
    "unit_area": Range(0.01, 10**4),
    "unit_scale_factor": Range(1.01, 4),
    "max_scale_factor": Range(1.01, 4),
    "sum_weight": Range(0.01, 1),
    "max_box_delta": Range(0, 2),
    "rotated_power": Range(1, 8),
    "rotated_gain": Range(0.001, 1000),
    "bias_per_octave": Range(-10, 10),
    "bias_start_octave": Range(-20, 20),
    "bias_max_octaves": Range(0, 20),
    "min_rotated_proposal_score": Range(-1000, 1000),
    "cluster_min_cosine": Range(-1, 1),
}


@dataclass(frozen=True)
class ScoringParams:
    """The defaults are those of every view in a file that does not store them, except a two-stage one."""

    # Trees. With an even step, a window's weight is proportional to the part of scale space that it covers,
    # so that one threshold suits any step and scale factor.
    unit_area: float = 4.0  # square pixels between windows, at a weight of 1
    unit_scale_factor: float = 1.1  # between levels, at a weight of 1
    max_scale_factor: float = 1.5  # beyond this, a level finds no more objects

    # Ferns
    sum_weight: float = 0.5  # of a window's sum in its score; below 1, so that agreeing neighbours count too
    max_box_delta: float = 1.0  # bounds the box of a window unlike any that regression was fitted on

    # Box voting for ferns. Background gets a few windows at every angle and an object many at one, so with
    # several angles, weights are raised to a power.
    nms: OverlapThresholds = OverlapThresholds(0.45, 0.4, 0.85)
    rotated_nms: OverlapThresholds = OverlapThresholds(0.45, 0.4, 0.85)
    rotated_power: float = 3
    rotated_gain: float = 4.5  # on the merged weight, to offset the threshold that further angles raise

    # The proposal stage. A wrong proposal must not suppress a right one, so few are merged.
    proposal_nms: OverlapThresholds = OverlapThresholds(0.55, 0.55, 1.0)
    # Coarse levels have few windows, so a higher pass rate costs little. Their windows start with a sum of
    # bias_per_octave * clip(log2(scale / finest scale) - bias_start_octave, 0, bias_max_octaves).
    bias_per_octave: float = 0.75
    bias_start_octave: float = 0.4
    bias_max_octaves: float = 2.5
    min_rotated_proposal_score: float = 1.5  # above the upright 0, since there may be many angles

    # Box voting for trees, over clusters of similar windows. Only containment suppresses a cluster.
    cluster_nms: OverlapThresholds = OverlapThresholds(0.45, 1.0, 0.5)
    cluster_min_cosine: float = 0.6  # 53 degrees, so that the clusters of adjacent directions merge

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in _RANGES:
                _RANGES[name].check_value(name, value)
            else:
                for threshold in value:
                    _OVERLAP_RANGE.check_value(f"each threshold of {name}", threshold)


DEFAULT_SCORING: ScoringParams = ScoringParams()
