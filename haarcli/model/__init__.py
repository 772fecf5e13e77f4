"""The immutable model. It is validated on construction, because kernels check no bounds."""

from haarcli.model.features import (
    MAX_RECTS_PER_FEATURE,
    MAX_ROTATED_PIXELS,
    HaarFeatures,
    LbpFeatures,
    RotatedFeatures,
)
from haarcli.model.fern_view import FernView, expand_mirrored_views, mirror_view
from haarcli.model.ferns import BoxRegressor, FernCascade
from haarcli.model.patches import PatchLayout
from haarcli.model.refined_view import RefinedView
from haarcli.model.refiner import FernEnsemble, Refiner
from haarcli.model.scan_params import (
    FERN_SCAN_PARAMS,
    GROUPINGS,
    MAX_ANGLES,
    MIN_FIRST_SCALE,
    OPENCV_SCAN_PARAMS,
    SOFT_TREE_SCAN_PARAMS,
    ScanParams,
    Size,
)
from haarcli.model.scoring import DEFAULT_SCORING, ScoringParams
from haarcli.model.training_record import (
    FINGERPRINT_LISTS,
    FINGERPRINT_WORDS,
    TrainingRecord,
    create_empty_record,
)
from haarcli.model.tree_view import TreeView
from haarcli.model.trees import (
    MAX_TREE_DEPTH,
    THRESHOLD_TOLERANCE,
    TreeCascade,
    Trees,
    create_empty_cascade,
    join_stages,
    split_stages,
)
from haarcli.model.validation import (
    MAX_WINDOW_SIDE,
    compute_range_starts,
    expand_range_indices,
    require_condition,
    require_ranges,
    require_window_size,
)
from haarcli.model.views import ANY_IMAGES, COLOUR_IMAGES, GREY_IMAGES, FeatureMaps, Model, View
lazy from haarcli.model.equivalent_features import check_rotation, orient_features
lazy from haarcli.model.feature_pool import PROTOTYPES, HaarFeaturePool
lazy from haarcli.model.rectangles import DIRECTIONS, compute_centres, snap_angle

__all__ = [
    "ANY_IMAGES",
    "COLOUR_IMAGES",
    "DEFAULT_SCORING",
    "DIRECTIONS",
    "FERN_SCAN_PARAMS",
    "FINGERPRINT_LISTS",
    "FINGERPRINT_WORDS",
    "GREY_IMAGES",
    "GROUPINGS",
    "MAX_ANGLES",
    "MAX_RECTS_PER_FEATURE",
    "MAX_ROTATED_PIXELS",
    "MAX_TREE_DEPTH",
    "MAX_WINDOW_SIDE",
    "MIN_FIRST_SCALE",
    "OPENCV_SCAN_PARAMS",
    "PROTOTYPES",
    "SOFT_TREE_SCAN_PARAMS",
    "THRESHOLD_TOLERANCE",
    "BoxRegressor",
    "FeatureMaps",
    "FernCascade",
    "FernEnsemble",
    "FernView",
    "HaarFeaturePool",
    "HaarFeatures",
    "LbpFeatures",
    "Model",
    "PatchLayout",
    "RefinedView",
    "Refiner",
    "RotatedFeatures",
    "ScanParams",
    "ScoringParams",
    "Size",
    "TrainingRecord",
    "TreeCascade",
    "TreeView",
    "Trees",
    "View",
    "check_rotation",
    "compute_centres",
    "compute_range_starts",
    "create_empty_cascade",
    "create_empty_record",
    "expand_mirrored_views",
    "expand_range_indices",
    "join_stages",
    "mirror_view",
    "orient_features",
    "require_condition",
    "require_ranges",
    "require_window_size",
    "snap_angle",
    "split_stages",
]
