"""A view that is one class of a `Refiner`."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from haarcli.model.fern_view import FernView, freeze_calibration
from haarcli.model.ferns import FernCascade
from haarcli.model.refiner import ANY_IMAGE_SIZE, Refiner
from haarcli.model.scan_params import FERN_SCAN_PARAMS, ScanParams
from haarcli.model.scoring import DEFAULT_SCORING, ScoringParams
from haarcli.model.validation import require_angle, require_condition
from haarcli.model.views import ANY_IMAGES, FeatureMaps, View
from haarcli.ranges import Range


@dataclass(frozen=True, eq=False)
class RefinedView(View):
    """Views with the same `refiner` share one scan. Its proposers define the sizes that are searched."""

    refiner: Refiner
    class_index: int  # among the classifier's outputs
    proposer_index: int = 0  # of the proposer that was trained on most objects of the class
    label: str = "object"
    scan_params: ScanParams = FERN_SCAN_PARAMS
    angle: float = 0.0  # degrees, counter-clockwise on screen
    is_mirrored: bool = False  # whether the object is flipped horizontally, before it is rotated
    calibration: np.ndarray = field(default_factory=lambda: np.array([[1.0, 0.0]]))  # as in `FernView`
    scoring: ScoringParams = DEFAULT_SCORING

    needs_colour = True
    image_type = ANY_IMAGES

    def __post_init__(self) -> None:
        super().__post_init__()
        require_condition(self.scan_params.grouping == "votes", 'a refined view needs the grouping "votes"')
        require_condition(isinstance(self.is_mirrored, bool), "mirrored must be true or false")
        require_angle(self.angle)
        last_index = self.refiner.classifier.output_count - 1
        Range(0, last_index, is_integer=True).check_value("class", self.class_index)
        Range(0, len(self.refiner.proposers) - 1, is_integer=True).check_value(
            "proposer", self.proposer_index
        )
        freeze_calibration(self)

    @property
    def proposer(self) -> FernView:
        return self.refiner.proposers[self.proposer_index]

    @property
    def cascade(self) -> FernCascade:
        return self.proposer.cascade

    @property
    def box_size(self) -> tuple[float, float]:
        return self.proposer.box_size

    def get_refiner(self) -> Refiner:
        return self.refiner

    def offset_scores(self, offset: float) -> Self:
        return replace(self, calibration=self.calibration + np.array([0, round(offset, 3)]))

    def _replace_orientation(self, angle: float, mirror: bool, pair: str) -> Self:
        return replace(self, angle=angle, is_mirrored=self.is_mirrored != mirror)

    def describe_properties(self) -> dict[str, str]:
        refiner, params = self.refiner, self.scan_params
        proposer = replace(self.proposer, label=self.label, angle=self.angle)
        proposer = proposer.replace_scan_params(angles=params.angles, min_score=params.min_score)
        properties, fern_counts = (
            proposer.describe_properties(),
            (len(refiner.classifier), len(refiner.regressor)),
        )
        # The size bands of a group of classes have the same label.
        bands = [
            view for view in refiner.proposers if view.label == self.proposer.label and any(view.size_range)
        ]
        bands.sort(key=lambda view: view.size_range)
        sizes = ", ".join(view.format_size_limits() for view in bands) or properties["sizes"]
        if refiner.image_size_range != ANY_IMAGE_SIZE:
            sizes += "\nalso in proportion to an image whose size is not {:.0f} to {:.0f}".format(
                *refiner.image_size_range
            )
        return {
            "label": properties["label"],
            "type": "ferns on channels: proposal cascades, then a refinement stage",
            "sizes": sizes,
            "angles": properties["angles"] + ", flipped horizontally" * self.is_mirrored,
            "threshold": properties["threshold"],
            "proposals": f"cascade {self.proposer_index + 1} of {len(refiner.proposers)}: "
            f"{len(proposer.cascade)} ferns on a {properties['window']} window",
            "refinement": "{:,} ferns for the class and score, {:,} for the box".format(*fern_counts),
        }

    def render_features(self, count: int) -> FeatureMaps:
        return self.proposer.render_features(count)
