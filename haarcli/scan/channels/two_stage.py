"""Two-stage views: a fast proposer scans the image, and the view is evaluated only at its proposals.

Each proposal becomes a level at exactly its scale, with a patch of windows around its centre. Views with
the same proposer use one scan of it, and those that also have the same angle use one patch.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, chain, groupby
from typing import Any

import numpy as np

from haarcli.geometry import wrap_angle
from haarcli.jit import Kernel, create_records
from haarcli.model import FernView, Size, expand_mirrored_views, ferns
from haarcli.pipeline import ScanLimits, Step
from haarcli.scan.channels.compiler import InterleavedPatchLayout
from haarcli.scan.channels.scanner import START_SCAN, FernScanner
from haarcli.scan.channels.step_layout import PATCH_GROUP
from haarcli.scan.common.layout import MAX_CASCADES

PROPOSER_ANGLE_TOLERANCE = 20.0  # degrees within which a view uses the proposals of another angle's scan
MAX_PROPOSERS = MAX_CASCADES // int(360 / PROPOSER_ANGLE_TOLERANCE)  # per scanner, so that all angles fit
_plan_patches = Kernel("scan.channels.kernels.two_stage.plan_patches")
_evaluate_patches = Kernel("scan.channels.kernels.two_stage.evaluate_patches")


class TwoStageScanner(FernScanner):
    """Views with proposers. Those with the same proposer and angle must be adjacent in `views`."""

    supports_level_step = False

    def __init__(self, views: Sequence[FernView]) -> None:
        super().__init__(views)
        patch_keys = [(_get_proposer_key(view), view.angle, view.object_size) for view in views]
        groups = [list(group) for _, group in groupby(range(len(views)), patch_keys.__getitem__)]
        first_views = [views[group[0]] for group in groups]
        self._groups = create_records(
            PATCH_GROUP,
            first_view=[group[0] for group in groups],
            end_view=[group[-1] + 1 for group in groups],
            object_size=[view.object_size for view in first_views],
            angle=[view.angle for view in first_views],
        )
        proposers: list[FernView] = []
        for group_indices in _group_by_proposer(first_views):
            view_angles = [first_views[index].angle for index in group_indices]
            for angle in select_proposer_angles(view_angles, PROPOSER_ANGLE_TOLERANCE):
                self._groups["proposer_mask"][group_indices] |= 1 << len(proposers)
                proposers.append(_create_proposer(first_views[group_indices[0]], angle))
        self._proposal_scanner = FernScanner(proposers)

    def create_plan_step(self, **fields: Any) -> Step:
        """Plan the levels of the proposal stage, with the initial sums that `ScoringParams` defines."""
        scoring = self.views[0].scoring
        return self._proposal_scanner.create_plan_step(
            bias_per_octave=scoring.bias_per_octave,
            bias_start_octave=scoring.bias_start_octave,
            bias_max_octaves=scoring.bias_max_octaves,
            finest_scale=min(
                max(view.scan_params.first_scale, (view.scan_params.min_size or (0, 0))[0] / view.box_size[0])
                for view in self._proposal_scanner.views
            ),
            **fields,
        )

    def list_window_steps(self, view_indices: Sequence[int]) -> list[Step]:
        """Each view gives its best window in each patch. Its sum includes the proposal's score."""
        scoring, angles = self.views[0].scoring, [view.angle for view in self._proposal_scanner.views]
        min_scores = [scoring.min_rotated_proposal_score * (angle != 0) for angle in angles]
        bounds = self._groups[["first_view", "end_view"]].tolist()
        patches = InterleavedPatchLayout([self.views[first:end] for first, end in bounds])
        score_unit = scoring.sum_weight * ferns.LEAF_UNIT
        return [
            *self._proposal_scanner.list_proposal_steps(
                range(len(angles)), min_scores, regresses_angles=True
            ),
            Step(_plan_patches, (np.array(angles, float), self._groups, len(self._groups))),
            START_SCAN,
            self._create_scan_step(_evaluate_patches, patches, score_unit, patches.tilings),
            self._create_collect_step(view_indices, adds_proposal_scores=True),
        ]

    def list_box_sizes(self, size: Size, limits: ScanLimits, **fields: Any) -> np.ndarray:
        return self._proposal_scanner.list_box_sizes(size, limits, **fields)


def _create_proposer(view: FernView, angle: float) -> FernView:
    """Return the proposer of `view` at `angle`, with the parameters of `view` that govern both stages."""
    assert view.proposer
    return replace(
        view.proposer,
        angle=angle,
        scan_params=view.scan_params,
        size_range=view.size_range,
        scoring=view.scoring,
    )


def _get_proposer_key(view: FernView) -> Hashable:
    """Return a key that is equal for views of one scanner whose proposal stages differ at most in angle."""
    assert view.proposer
    return view.proposer.fingerprint, view.scan_params, view.size_range


def _group_by_proposer(views: Sequence[FernView]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, view in enumerate(views):
        groups[_get_proposer_key(view)].append(index)
    return list(groups.values())


def select_proposer_angles(view_angles: Sequence[float], tolerance: float) -> list[float]:
    """Return angles that cover `view_angles`. Multiples of 45 degrees need no interpolated channels."""
    selected: list[float] = []
    for angle in sorted(set(view_angles), key=lambda angle: (angle % 45 != 0, abs(angle), angle)):
        if all(abs(wrap_angle(angle - other)) > tolerance for other in selected):
            selected.append(angle)
    return selected


def create_fern_scanners(views: Sequence[FernView]) -> Iterator[tuple[FernScanner, Sequence[int]]]:
    """Group `views` and their mirror images into scanners, and yield each with the indices of its views."""
    groups: dict[Hashable, list[tuple[int, FernView]]] = defaultdict(list)
    for index, view in enumerate(views):
        key = view.scan_params.scale_factor, view.scoring, view.proposer is None
        groups[key] += [(index, variant) for variant in expand_mirrored_views(view)]
    for group in groups.values():
        indices, variants = zip(*group, strict=True)
        for batch in _split_into_batches(variants):
            yield (
                create_fern_scanner([variants[index] for index in batch]),
                [indices[index] for index in batch],
            )


def create_fern_scanner(views: Sequence[FernView]) -> FernScanner:
    """Return the scanner for `views`, of which all or none have a proposer."""
    return TwoStageScanner(views) if views[0].proposer else FernScanner(views)


def _split_into_batches(views: Sequence[FernView]) -> list[Sequence[int]]:
    """Return the indices of the views for each scanner, in the order that it requires."""
    if not views[0].proposer:
        return list(batched(range(len(views)), MAX_CASCADES, strict=False))
    groups = [sorted(group, key=lambda index: views[index].angle) for group in _group_by_proposer(views)]
    return [list(chain(*batch)) for batch in batched(groups, MAX_PROPOSERS, strict=False)]
