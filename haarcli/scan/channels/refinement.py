"""The `Scanner` for refined views: proposals, then box regression and classification of each."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched
from typing import Any

import numpy as np

from haarcli.geometry import wrap_angle
from haarcli.jit import Kernel, create_records
from haarcli.model import FernView, RefinedView, Refiner, Size, mirror_view
from haarcli.pipeline import Pipeline, ScanLimits, Step, convert_to_rows, create_request
from haarcli.pipeline.layout import BOX
from haarcli.scan.channels.patches import EnsembleEvaluator, PatchExtractor, PatchSource
from haarcli.scan.channels.scanner import FernScanner, concatenate_calibrations
from haarcli.scan.channels.step_layout import REFINED_VIEW
from haarcli.scan.channels.two_stage import select_proposer_angles
from haarcli.scan.common.layout import MAX_CASCADES
from haarcli.scan.common.scanner import Scanner

NO_ANGLE = -1  # the `angle_index` of a view that reports no proposal

_start_refinement = Kernel("scan.channels.kernels.refinement.start_refinement")
_refine_proposals = Kernel("scan.channels.kernels.refinement.refine_proposals")
_collect_windows = Kernel("scan.channels.kernels.refinement.collect_windows")
_COMPARE_SEARCHES = Step(Kernel("scan.channels.kernels.refinement.compare_searches"))


class BoxProposer:
    """The `proposers`, each at all `angles`. Unless `regresses_angles`, boxes have those angles exactly."""

    def __init__(
        self, proposers: Sequence[FernView], angles: Sequence[float], regresses_angles: bool
    ) -> None:
        views = [replace(view, angle=angle) for view in proposers for angle in angles]
        self.scanners = [FernScanner(batch) for batch in batched(views, MAX_CASCADES, strict=False)]
        self._angles, self._regresses_angles = angles, regresses_angles

    def list_steps(self, min_scores: Sequence[float], **fields: Any) -> list[Step]:
        """`min_scores` has a value for each angle, and a proposal's `source` indexes the angles too.

        `fields` are those of `FernScanner.create_plan_step`.
        """
        steps = []
        for scanner in self.scanners:
            sources = [self._angles.index(view.angle) for view in scanner.views]
            steps.append(scanner.create_plan_step(**fields))
            steps += scanner.list_proposal_steps(
                sources, [min_scores[source] for source in sources], regresses_angles=self._regresses_angles
            )
        return steps

    @cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline(self.list_steps([-np.inf] * len(self._angles)), proposals=BOX)

    def propose_boxes(self, image: np.ndarray, downscale: float = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return (n, 5) boxes and their scores. `image` is `downscale` times smaller than its original."""
        (proposals,) = self._pipeline.run_steps(image, create_request(ScanLimits(downscale=downscale)))
        return convert_to_rows(proposals), np.log(proposals["weight"])


class BoxRefiner:
    """The ferns of a `refiner`, compiled to the `steps` that correct and classify the proposals."""

    def __init__(self, refiner: Refiner, *, is_mirrored: bool = False) -> None:
        extractor = PatchExtractor(refiner.layout, is_mirrored=is_mirrored)
        classifier, regressor = (
            EnsembleEvaluator(ensemble, extractor.row_size).compiled
            for ensemble in (refiner.classifier, refiner.regressor)
        )
        patches = extractor.create_constants(
            pass_count=refiner.pass_count,
            alternates_mirroring=refiner.alternates_mirroring,
            update_weight=refiner.update_weight,
            min_logit=refiner.min_logit,
            logit_weight=refiner.logit_weight,
            competition_weight=refiner.competition_weight,
            proposal_weight=refiner.proposal_weight,
            proposal_logit_weight=refiner.proposal_logit_weight,
        )
        allocate_scratch = partial(
            extractor.allocate_scratch, max(classifier.output_count, regressor.output_count)
        )
        self._class_count = classifier.output_count
        self.steps = [
            Step(_start_refinement, (self._class_count,)),
            Step(_refine_proposals, (patches, classifier, regressor), allocate_scratch, is_parallel=True),
        ]
        self._pipeline = Pipeline(self.steps, proposals=BOX, class_scores=float)

    def refine_boxes(
        self, source: PatchSource, boxes: np.ndarray, scores: np.ndarray | float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the corrected (n, 5) `boxes` of proposals with these `scores`, and (n, classes) scores."""
        refined, class_scores = source.run_pipeline(self._pipeline, boxes, scores)
        return convert_to_rows(refined), class_scores.reshape(-1, self._class_count)


class RefinedScanner(Scanner):
    """Views with the same refiner and mirroring."""

    def __init__(self, views: Sequence[RefinedView]) -> None:
        self._views, self._refiner, mirror = views, views[0].refiner, views[0].is_mirrored
        self._angles = angles = list(dict.fromkeys(view.angle for view in views))
        proposers = [mirror_view(view) if mirror else view for view in self._refiner.proposers]
        if tolerance := self._refiner.angle_tolerance:
            self._angles = select_proposer_angles(angles, tolerance)
        regresses_angles = not tolerance and (len(angles) > 1 or self._refiner.regresses_angles)
        self._proposer = BoxProposer(proposers, self._angles, regresses_angles)
        # Objects may have kept their size in pixels, or their size relative to the image.
        min_size, max_size = self._refiner.image_size_range
        self._searches: list[dict[str, float]] = [
            {},
            {"min_image_size": min_size, "max_image_size": max_size},
        ]

    def list_steps(self, view_indices: Sequence[int], image_types: int) -> list[Step]:
        views, refiner = self._views, self._refiner
        calibrations, ranges = concatenate_calibrations(views)
        records = create_records(
            REFINED_VIEW,
            source=view_indices,
            class_index=[view.class_index for view in views],
            angle_index=self._assign_angle_indices(),
            angle=[view.angle for view in views],
            calibration=ranges,
        )
        threshold = float(views[0].scan_params.min_score or 0)
        refinement_steps = [
            *BoxRefiner(refiner, is_mirrored=views[0].is_mirrored).steps,
            Step(
                _collect_windows,
                (records, len(views), calibrations, refiner.classifier.output_count, threshold),
            ),
        ]
        steps, min_scores = [], [refiner.min_proposal_score] * len(self._angles)
        if refiner.angle_tolerance:  # objects are usually at the first angle, the nearest to upright
            rotated_score = max(min_scores[0], refiner.proposers[0].scoring.min_rotated_proposal_score)
            min_scores[1:] = [rotated_score] * (len(min_scores) - 1)
        for fields in self._searches:
            steps += self._proposer.list_steps(min_scores, image_types=image_types, **fields)
            steps += refinement_steps
        return [*steps, _COMPARE_SEARCHES]

    def _assign_angle_indices(self) -> list[int]:
        """Return each view's nearest proposal angle, or NO_ANGLE if a nearer view of its class has it."""
        distances = np.array(
            [[abs(wrap_angle(view.angle - angle)) for angle in self._angles] for view in self._views]
        )
        keys = [
            (view.class_index, view.label, row.argmin())
            for view, row in zip(self._views, distances, strict=True)
        ]
        nearest_angles: dict[Hashable, float] = {}
        for index in distances.min(axis=1).argsort(kind="stable"):
            nearest_angles.setdefault(keys[index], self._views[index].angle)
        return [
            int(key[-1]) if nearest_angles[key] == view.angle else NO_ANGLE
            for view, key in zip(self._views, keys, strict=True)
        ]

    def list_box_sizes(self, size: Size, limits: ScanLimits) -> np.ndarray:
        return np.concatenate(
            [
                scanner.list_box_sizes(size, limits, **fields)
                for fields in self._searches
                for scanner in self._proposer.scanners
            ]
        )


def create_refined_scanners(views: Sequence[RefinedView]) -> Iterator[tuple[RefinedScanner, Sequence[int]]]:
    """Group `views` into scanners, and yield each with the indices of its views."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, view in enumerate(views):
        groups[view.refiner, view.is_mirrored].append(index)
    for indices in groups.values():
        yield RefinedScanner([views[index] for index in indices]), indices
