"""The refinement stage: boosted ferns that classify a proposed box and correct it.

The box and some context are warped to a square patch, whatever their shape and angle. A feature is the mean
of one channel over a rectangle of the patch's cells, so a test of two features is a Haar-like feature.
"""

from dataclasses import dataclass

import numpy as np

from haarcli.model import ferns
from haarcli.model.fern_view import FernView
from haarcli.model.patches import PatchLayout
from haarcli.model.validation import freeze_array, require_condition
from haarcli.ranges import Range

MAX_PROPOSERS = 64
ANY_IMAGE_SIZE = (1.0, 1e6)  # the `image_size_range` at which no image is searched by relative size
_UNIT_RANGE = Range(1e-6, 1)
_RANGES = {
    "pass_count": Range(1, 4, is_integer=True),
    "min_proposal_score": Range(-1000, 1000),
    "update_weight": Range(0, 1),
    "min_logit": Range(-1000, 1000),
    "logit_weight": Range(0.01, 4),
    "competition_weight": Range(0, 4),
    "proposal_weight": Range(0, 4),
    "exclusive_iou": Range(0, 1),
    "proposal_logit_weight": Range(0, 4),
    "angle_tolerance": Range(0, 45),
}


@dataclass(frozen=True, eq=False)
class FernEnsemble:
    """Ferns with a vector in each leaf. The outputs are `intercepts + unit * ` the sum of those vectors.

    `tests` are as in `FernCascade`, on a patch's features.
    """

    tests: np.ndarray  # int32 (ferns, MAX_FERN_DEPTH, 3)
    leaf_values: np.ndarray  # int8 (ferns, 2**MAX_FERN_DEPTH, outputs)
    intercepts: np.ndarray  # float32 (outputs,)
    unit: float

    def __post_init__(self) -> None:
        _UNIT_RANGE.check_value("unit", self.unit)
        output_count = len(freeze_array(self, "intercepts", np.float32))
        tests = freeze_array(self, "tests", np.int32, (ferns.MAX_FERN_DEPTH, 3))
        leaf_values = freeze_array(self, "leaf_values", np.int8, (2**ferns.MAX_FERN_DEPTH, output_count))
        require_condition(len(tests) <= ferns.MAX_FERNS, f"the model has more than {ferns.MAX_FERNS:,} ferns")
        require_condition(len(leaf_values) == len(tests), "a fern lacks its leaf values")

    def __len__(self) -> int:
        return len(self.tests)

    @property
    def output_count(self) -> int:
        return len(self.intercepts)


@dataclass(frozen=True, eq=False)
class Refiner:
    """The cascades that propose boxes, and the ferns that refine them. All classes of a model share it."""

    proposers: tuple[FernView, ...]
    layout: PatchLayout
    classifier: FernEnsemble  # a logit for each class, which also ranks the quality of the box
    regressor: FernEnsemble  # box deltas; without the angle, boxes keep the angle of their view
    pass_count: int = 1  # times that a box is classified and corrected, each on a new patch
    min_proposal_score: float = -1000.0
    update_weight: float = 1.0  # of a pass's logits, in their mean with those of the earlier passes
    min_logit: float = -1000.0  # of all classes together; a box below it gets no further pass
    logit_weight: float = 1.0  # in a box's score
    competition_weight: float = 0.0  # of the log of a class's softmax probability, in a box's score
    proposal_weight: float = 0.0  # of the proposal's score, in a box's score
    exclusive_iou: float = 1.0  # above which two boxes of different classes are one object
    image_size_range: tuple[float, float] = ANY_IMAGE_SIZE  # of typical training images: sqrt(area)
    proposal_logit_weight: float = 0.0  # of the proposal's score, in each logit
    alternates_mirroring: bool = False  # whether every second pass reads the horizontally flipped patch
    # Degrees within which a view uses the proposals of another angle, because the regressor rotates them.
    angle_tolerance: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "proposers", tuple(self.proposers))
        require_condition(
            1 <= len(self.proposers) <= MAX_PROPOSERS, f"a refiner needs 1 to {MAX_PROPOSERS} proposers"
        )
        require_condition(not any(view.proposer for view in self.proposers), "a proposer cannot have one")
        for name, allowed in _RANGES.items():
            allowed.check_value(name, getattr(self, name))
        require_condition(
            isinstance(self.alternates_mirroring, bool), "alternates_mirroring must be true or false"
        )
        sizes = freeze_array(self, "image_size_range", np.float64)
        require_condition(len(sizes) == 2 and 1 <= sizes[0] <= sizes[1], "image_size_range is out of range")
        object.__setattr__(self, "image_size_range", tuple(sizes.tolist()))
        require_condition(self.classifier.output_count >= 1, "the refiner has no class")
        require_condition(
            self.regressor.output_count in (ferns.DELTA_ANGLE, ferns.DELTA_COUNT),
            f"the regressor must have {ferns.DELTA_ANGLE} or {ferns.DELTA_COUNT} outputs",
        )
        for ensemble in (self.classifier, self.regressor):
            ferns.require_valid_tests(ensemble.tests, self.layout.feature_count)

    @property
    def regresses_angles(self) -> bool:
        return self.regressor.output_count > ferns.DELTA_ANGLE
