"""The project's JSON format, which stores every field of a `Model`. docs/formats.md is its specification."""

import base64
import json
from collections.abc import Collection
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from haarcli.errors import HaarError
from haarcli.model import (
    FINGERPRINT_LISTS,
    FINGERPRINT_WORDS,
    BoxRegressor,
    FernCascade,
    FernEnsemble,
    FernView,
    HaarFeatures,
    LbpFeatures,
    Model,
    PatchLayout,
    RefinedView,
    Refiner,
    RotatedFeatures,
    ScanParams,
    ScoringParams,
    TrainingRecord,
    TreeCascade,
    Trees,
    TreeView,
    View,
    ferns,
    require_condition,
)
from haarcli.model.trees import LBP_MASK_WORDS

FORMAT_NAME = "haar-cascade"
FORMAT_VERSION = 7

# Each table's columns, with the count of numbers in a row. A column is stored as a flat list.
STAGE_COLUMNS = {"starts": 1, "thresholds": 1}
HAAR_TREE_COLUMNS = {"starts": 1, "features": 1, "children": 2, "splits": 1, "leaves": 1}
LBP_TREE_COLUMNS = HAAR_TREE_COLUMNS | {"splits": LBP_MASK_WORDS}
HAAR_COLUMNS = {"starts": 1, "rects": 5, "weights": 1}
LBP_COLUMNS = {"cells": 4}
REGRESSION_COLUMNS = {"cells": 1, "weights": ferns.DELTA_COUNT, "constants": 1}
SIZE_COLUMNS = {"box": 1, "span": 1, "calibration": 2}
BASE64_DTYPES = {"tests": "<i4", "votes": "i1"}  # fern columns may be base64, which loads faster
TEST_DTYPES = {16: "<i2", 32: "<i4"}  # of an ensemble's base64 tests, by its "test_bits"
FINGERPRINT_DTYPES = dict.fromkeys(FINGERPRINT_LISTS, "<u4")

REFINER_NUMBER_KEYS = (
    "pass_count",
    "min_proposal_score",
    "update_weight",
    "min_logit",
    "logit_weight",
    "competition_weight",
    "proposal_weight",
    "exclusive_iou",
    "proposal_logit_weight",
    "angle_tolerance",
)
REFINER_VALUE_KEYS = ("image_size_range", "alternates_mirroring")
COMMON_VIEW_KEYS = ("label", "width", "height", "scan", "stages")
REFINED_VIEW_KEYS = ("class", "proposer", "angle", "mirrored", "calibration")
OPTIONAL_FERN_KEYS = ("both_ways", "pictures")
ROTATION_NUMBER_KEYS = ("angle", "scale", "width", "height")
ATTRIBUTE_NAMES = {  # by file key, where they differ
    "votes": "leaf_values",
    "leaves": "leaf_values",
    "constants": "intercepts",
    "norm": "normalisation_rect",
    "both_ways": "horizontal_flip",
    "pictures": "image_type",
    "class": "class_index",
    "proposer": "proposer_index",
    "mirrored": "is_mirrored",
}

# The values of "scoring" keys that a file omits: those that were built in up to version 3. Stored models
# depend on them, so they never change. A new field of `ScoringParams` gets the value that it replaces.
VERSION_3_SCORING = {
    "unit_area": 4.0,
    "unit_scale_factor": 1.1,
    "max_scale_factor": 1.5,
    "sum_weight": 0.5,
    "max_box_delta": 1.0,
    "nms": [0.45, 0.4, 0.85],
    "rotated_nms": [0.45, 0.4, 0.85],
    "rotated_power": 3,
    "rotated_gain": 4.5,
    "proposal_nms": [0.55, 0.55, 1.0],
    "bias_per_octave": 0.75,
    "bias_start_octave": 0.4,
    "bias_max_octaves": 2.5,
    "min_rotated_proposal_score": 1.5,
    "cluster_nms": [0.45, 1.0, 0.5],
    "cluster_min_cosine": 0.6,
}
VERSION_3_TWO_STAGE_SCORING = VERSION_3_SCORING | {
    "nms": [0.35, 0.35, 0.85],
    "rotated_nms": [0.35, 0.25, 0.55],
    "rotated_power": 2,
    "rotated_gain": 1.4,
}
VERSION_2_REFINEMENT_OFFSET = -0.5  # score units; refinement summed the weights of 9 windows, and now sums 16
# The keys that a refiner lacks up to version 6.
VERSION_6_REFINER = {"proposal_logit_weight": 0.0, "angle_tolerance": 0.0, "alternates_mirroring": False}
VERSION_5_FERN_STEP = 2  # pixels; a fern view's scan had this step, whatever its "scan" stored


def encode_json_model(model: Model) -> bytes:
    """Return the content of a model file, with a line for each key of a view."""
    format_value = partial(json.dumps, separators=(",", ":"), default=_convert_numpy_value)
    first_indices, view_texts = dict[object, int](), []
    for index, view in enumerate(model.views):
        section = _encode_view(view)
        if isinstance(view, FernView) and view.proposer:
            first_index = first_indices.setdefault(view.proposer.fingerprint, index)
            section["proposer"] = _encode_view(view.proposer) if first_index == index else first_index
        elif isinstance(view, RefinedView):
            first_index = first_indices.setdefault(view.refiner, index)
            section["refiner"] = _encode_refiner(view.refiner) if first_index == index else first_index
        view_texts.append(",\n".join(f'"{key}": {format_value(value)}' for key, value in section.items()))
    body = "\n}, {\n".join(view_texts)
    text = f'{{"format": "{FORMAT_NAME}", "version": {FORMAT_VERSION}, "views": [{{\n{body}\n}}]'
    if record := model.training_record:
        section = {"complete": record.is_complete} | _encode_base64_columns(record, FINGERPRINT_DTYPES)
        text += f',\n"training_record": {format_value(section)}'
    return f"{text}}}\n".encode()


def _encode_view(view: View) -> dict[str, Any]:
    section: dict[str, Any] = {
        "label": view.label,
        "scan": view.scan_params.get_non_defaults(),
        "scoring": {field.name: getattr(view.scoring, field.name) for field in fields(ScoringParams)},
    }
    if isinstance(view, RefinedView):
        return section | _get_attributes(view, REFINED_VIEW_KEYS)
    cascade = view.cascade
    section |= {
        "width": cascade.width,
        "height": cascade.height,
        "stages": {"starts": cascade.stage_starts, "thresholds": cascade.stage_thresholds},
    }
    if isinstance(view, FernView):
        return section | _encode_fern_keys(view)
    assert isinstance(view, TreeView)
    return section | _encode_tree_keys(view)


def _encode_fern_keys(view: FernView) -> dict[str, Any]:
    options = _get_attributes(view, OPTIONAL_FERN_KEYS)
    return {
        "angle": view.angle,
        "depth": view.cascade.depth,
        "sizes": {"box": view.box_size, "span": view.size_range, "calibration": view.calibration},
        "ferns": _encode_base64_columns(view.cascade, BASE64_DTYPES),
        "regression": _get_attributes(view.regressor, REGRESSION_COLUMNS),
    } | {key: value for key, value in options.items() if value != getattr(FernView, ATTRIBUTE_NAMES[key])}


def _encode_base64_columns(owner: object, dtypes: dict[str, str]) -> dict[str, str]:
    columns = _get_attributes(owner, dtypes)
    return {
        key: base64.b64encode(columns[key].astype(dtype).tobytes()).decode() for key, dtype in dtypes.items()
    }


def _encode_refiner(refiner: Refiner) -> dict[str, Any]:
    def encode_ensemble(ensemble: FernEnsemble) -> dict[str, Any]:
        test_bits = 16 if ensemble.tests.max(initial=0) <= np.iinfo(np.int16).max else 32
        return {
            "unit": ensemble.unit,
            "intercepts": ensemble.intercepts,
            "test_bits": test_bits,
            "ferns": _encode_base64_columns(ensemble, BASE64_DTYPES | {"tests": TEST_DTYPES[test_bits]}),
        }

    return _get_attributes(refiner, (*REFINER_NUMBER_KEYS, *REFINER_VALUE_KEYS)) | {
        "patch": _get_attributes(refiner.layout, ("side", "context", "rectangles")),
        "proposers": [_encode_view(view) for view in refiner.proposers],
        "classifier": encode_ensemble(refiner.classifier),
        "regressor": encode_ensemble(refiner.regressor),
    }


def _encode_tree_keys(view: TreeView) -> dict[str, Any]:
    cascade = view.cascade
    feature_key, feature_columns = ("lbp", LBP_COLUMNS) if cascade.is_lbp else ("haar", HAAR_COLUMNS)
    section = {
        "cumulative": cascade.cumulative,
        "trees": _get_attributes(cascade.trees, HAAR_TREE_COLUMNS),
        feature_key: _get_attributes(cascade.features, feature_columns),
    }
    if rotation := view.rotation:
        features = _get_attributes(rotation.features, HAAR_COLUMNS)
        section["turn"] = _get_attributes(rotation, (*ROTATION_NUMBER_KEYS, "norm")) | {"haar": features}
    return section


def _get_attributes(instance: object, keys: Collection[str]) -> dict[str, Any]:
    return {key: getattr(instance, ATTRIBUTE_NAMES.get(key, key)) for key in keys}


def _convert_numpy_value(value: np.ndarray | np.generic) -> Any:
    """Return a scalar or a flat list, with the fewest digits that restore each float32."""
    if isinstance(value, np.generic):
        return value.item()
    if value.dtype == np.float32:
        shortest = value.astype(str).astype(np.float64)
        # Readers round twice, to float64 and then to float32, which can change a short number.
        value = np.where(shortest.astype(np.float32) == value, shortest, value)
    return value.ravel().tolist()


def decode_json_model(document: dict[str, Any]) -> Model:
    """Decode a parsed file of any released version."""
    require_condition(
        document.get("format") == FORMAT_NAME,
        f'is JSON, but not a model: its "format" is not "{FORMAT_NAME}"',
    )
    version: Any = document.get("version")
    require_condition(type(version) is int and version >= 1, '"version" must be a positive integer')
    require_condition(version <= FORMAT_VERSION, f"has format version {version}; upgrade haarcli to read it")
    if version == 1:
        document = _migrate_version_1(document)
    _check_keys(document, "the model", ("format", "version", "views"), optional=("training_record",))
    require_condition(isinstance(document["views"], list), '"views" must be a list')
    views: list[View] = []
    for section in document["views"]:
        require_condition(isinstance(section, dict), "a view must be a JSON object")
        if version <= 5:
            _migrate_version_5_steps(section)
        if version <= 6 and isinstance(section.get("refiner"), dict):
            section["refiner"] = VERSION_6_REFINER | section["refiner"]
        if "refiner" in section:
            views.append(_decode_refined_view(section, views))
        else:
            views.append(
                _decode_fern_view(section, views) if "ferns" in section else _decode_tree_view(section)
            )
    record = _decode_training_record(document["training_record"]) if "training_record" in document else None
    return Model(tuple(map(_migrate_version_2_view, views) if version == 2 else views), record)


def _migrate_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Version 1 is a single view, in which a "soft" section implies a cumulative sum and scan parameters."""
    view = {key: value for key, value in document.items() if key not in ("format", "version", "soft")}
    _check_keys(document, "the model", (), optional=document.keys() - {"cumulative", "scan", "scoring"})
    is_soft, scan = "soft" in document, dict[str, Any]()
    if is_soft:
        scan = {"min_contrast": 4.0, "context": 1.0, "first_scale": 1.0, "min_score": 0.0}
        _check_keys(document["soft"], '"soft"', (), optional=scan)
        scan |= _read_numbers(document["soft"], document["soft"])
        scan |= {"step": 2, "overhang": 0.15, "grouping": "evidence"}
    return {"format": FORMAT_NAME, "version": 2, "views": [view | {"cumulative": is_soft, "scan": scan}]}


def _migrate_version_2_view(view: View) -> View:
    return (
        view.offset_scores(VERSION_2_REFINEMENT_OFFSET)
        if isinstance(view, FernView) and view.proposer
        else view
    )


def _migrate_version_5_steps(section: dict[str, Any]) -> None:
    """Set "step" in the view `section` and its proposers, if they have ferns. Decoding reports any damage."""
    proposers = refiner.get("proposers") if isinstance(refiner := section.get("refiner"), dict) else None
    for view in (section, section.get("proposer"), *(proposers if isinstance(proposers, list) else ())):
        if isinstance(view, dict) and "ferns" in view and isinstance(view.get("scan"), dict):
            view["scan"]["step"] = VERSION_5_FERN_STEP


def _decode_training_record(section: Any) -> TrainingRecord:
    _check_keys(section, '"training_record"', ("complete", *FINGERPRINT_LISTS))
    images, backgrounds = (
        _read_column(section[key], f"training_record.{key}", FINGERPRINT_WORDS, dtype)
        for key, dtype in FINGERPRINT_DTYPES.items()
    )
    return TrainingRecord(images, backgrounds, section["complete"])


def _decode_fern_view(section: Any, earlier_views: list[View] | None) -> FernView:
    """`earlier_views` is None if `section` is a proposer."""
    required = (*COMMON_VIEW_KEYS, "angle", "depth", "sizes", "ferns", "regression")
    optional = () if earlier_views is None else ("proposer", *OPTIONAL_FERN_KEYS)
    _check_keys(section, "a view", required, ("scoring", *optional))
    depth = section["depth"]
    require_condition(type(depth) is int and 1 <= depth <= ferns.MAX_FERN_DEPTH, '"depth" is out of range')
    stages, sizes = _read_table(section, "stages", STAGE_COLUMNS), _read_table(section, "sizes", SIZE_COLUMNS)
    table = _read_table(section, "ferns", {"tests": 3 * depth, "votes": 2**depth})
    cascade = FernCascade(
        **_read_numbers(section, ("width", "height")),
        tests=table["tests"].reshape(-1, depth, 3),
        leaf_values=table["votes"],
        stage_starts=stages["starts"],
        stage_thresholds=stages["thresholds"],
    )
    return FernView(
        cascade,
        tuple(sizes["box"]),
        section["label"],
        _decode_scan_params(section["scan"]),
        BoxRegressor(*_read_table(section, "regression", REGRESSION_COLUMNS).values()),
        size_range=tuple(sizes["span"]),
        calibration=sizes["calibration"],
        proposer=_decode_proposer(section["proposer"], earlier_views or [])
        if "proposer" in section
        else None,
        scoring=_decode_scoring(section),
        **_read_numbers(section, ("angle",)),
        **{ATTRIBUTE_NAMES[key]: section[key] for key in OPTIONAL_FERN_KEYS if key in section},
    )


def _decode_proposer(section: Any, earlier_views: list[View]) -> FernView:
    if type(section) is not int:
        return _decode_fern_view(section, None)
    earlier = earlier_views[section] if 0 <= section < len(earlier_views) else None
    if not isinstance(earlier, FernView) or earlier.proposer is None:
        raise HaarError('"proposer" must be a view, or the index of an earlier view that has a proposer')
    return earlier.proposer


def _decode_refined_view(section: dict[str, Any], earlier_views: list[View]) -> RefinedView:
    _check_keys(section, "a view", ("label", "scan", "scoring", "refiner", *REFINED_VIEW_KEYS))
    if type(stored := section["refiner"]) is not int:
        refiner = _decode_refiner(stored)
    elif 0 <= stored < len(earlier_views) and isinstance(earlier := earlier_views[stored], RefinedView):
        refiner = earlier.refiner
    else:
        raise HaarError('"refiner" must be a refiner, or the index of an earlier view that has one')
    return RefinedView(
        refiner,
        section["class"],
        section["proposer"],
        section["label"],
        _decode_scan_params(section["scan"]),
        is_mirrored=section["mirrored"],
        calibration=_read_column(section["calibration"], "calibration", 2),
        scoring=_decode_scoring(section),
        **_read_numbers(section, ("angle",)),
    )


def _decode_refiner(section: Any) -> Refiner:
    keys = *REFINER_VALUE_KEYS, "patch", "proposers", "classifier", "regressor"
    _check_keys(section, '"refiner"', (*REFINER_NUMBER_KEYS, *keys))
    _check_keys(patch := section["patch"], '"patch"', ("side", "context", "rectangles"))
    require_condition(isinstance(section["proposers"], list), '"proposers" must be a list')
    return Refiner(
        tuple(_decode_fern_view(proposer, None) for proposer in section["proposers"]),
        PatchLayout(patch["side"], patch["context"], _read_column(patch["rectangles"], "rectangles", 4)),
        _decode_ensemble(section, "classifier"),
        _decode_ensemble(section, "regressor"),
        **{key: section[key] for key in REFINER_VALUE_KEYS},
        **_read_numbers(section, REFINER_NUMBER_KEYS),
    )


def _decode_ensemble(parent: dict[str, Any], name: str) -> FernEnsemble:
    _check_keys(section := parent[name], f'"{name}"', ("unit", "intercepts", "ferns"), ("test_bits",))
    test_bits = section.get("test_bits", 32)
    require_condition(type(test_bits) is int and test_bits in TEST_DTYPES, '"test_bits" must be 16 or 32')
    intercepts, depth = _read_column(section["intercepts"], f"{name}.intercepts", 1), ferns.MAX_FERN_DEPTH
    require_condition(len(intercepts), f'"{name}" has no output')
    columns = {"tests": 3 * depth, "votes": 2**depth * len(intercepts)}
    table = _read_table(section, "ferns", columns, BASE64_DTYPES | {"tests": TEST_DTYPES[test_bits]})
    tests, leaf_values = (
        table["tests"].reshape(-1, depth, 3),
        table["votes"].reshape(-1, 2**depth, len(intercepts)),
    )
    return FernEnsemble(tests, leaf_values, intercepts, section["unit"])


def _decode_tree_view(section: dict[str, Any]) -> TreeView:
    is_lbp = "lbp" in section
    required = (*COMMON_VIEW_KEYS, "cumulative", "trees", "lbp" if is_lbp else "haar")
    _check_keys(section, "a view", required, optional=("scoring", "turn"))
    stages = _read_table(section, "stages", STAGE_COLUMNS)
    cascade = TreeCascade(
        **_read_numbers(section, ("width", "height")),
        features=LbpFeatures(**_read_table(section, "lbp", LBP_COLUMNS))
        if is_lbp
        else _decode_haar_features(section),
        trees=Trees(
            *_read_table(section, "trees", LBP_TREE_COLUMNS if is_lbp else HAAR_TREE_COLUMNS).values()
        ),
        stage_starts=stages["starts"],
        stage_thresholds=stages["thresholds"],
        cumulative=section["cumulative"],
    )
    rotation = _decode_rotation(section["turn"]) if "turn" in section else None
    return TreeView(
        cascade, section["label"], _decode_scan_params(section["scan"]), rotation, _decode_scoring(section)
    )


def _decode_haar_features(parent: dict[str, Any]) -> HaarFeatures:
    return HaarFeatures(**_read_table(parent, "haar", HAAR_COLUMNS))


def _decode_rotation(section: Any) -> RotatedFeatures:
    _check_keys(section, '"turn"', (*ROTATION_NUMBER_KEYS, "norm", "haar"))
    return RotatedFeatures(
        **_read_numbers(section, ROTATION_NUMBER_KEYS),
        features=_decode_haar_features(section),
        normalisation_rect=section["norm"],
    )


def _decode_scan_params(section: Any) -> ScanParams:
    _check_keys(section, '"scan"', (), optional=[field.name for field in fields(ScanParams)])
    return ScanParams(**section)


def _decode_scoring(view_section: dict[str, Any]) -> ScoringParams:
    """A field is a number, or a named tuple that is stored as a list. `ScoringParams` checks the ranges."""
    defaults: dict[str, Any] = {field.name: field.default for field in fields(ScoringParams)}
    stored = view_section.get("scoring", {})
    _check_keys(stored, '"scoring"', (), optional=defaults)
    values = (VERSION_3_TWO_STAGE_SCORING if "proposer" in view_section else VERSION_3_SCORING) | stored
    for name, value in values.items():
        if isinstance(default := defaults[name], tuple):
            has_length = isinstance(value, list) and len(value) == len(default)
            require_condition(has_length, f"scoring.{name} must be a list of {len(default)} numbers")
            values[name] = type(default)(*value)
    return ScoringParams(**values)


def _check_keys(section: Any, name: str, required: Collection[str], optional: Collection[str] = ()) -> None:
    require_condition(isinstance(section, dict), f"{name} must be a JSON object")
    for key in section:
        require_condition(key in required or key in optional, f"{name} has an unknown key, {key[:40]!r}")
    for key in required:
        require_condition(key in section, f'{name} lacks "{key}"')


def _read_numbers(section: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    for key in keys:
        require_condition(isinstance(section[key], int | float), f'"{key}" must be a number')
    return {key: section[key] for key in keys}


def _read_table(
    parent: dict[str, Any], name: str, columns: dict[str, int], dtypes: dict[str, str] = BASE64_DTYPES
) -> dict[str, np.ndarray]:
    _check_keys(parent[name], f'"{name}"', columns)
    return {
        column: _read_column(parent[name][column], f"{name}.{column}", row_length, dtypes.get(column))
        for column, row_length in columns.items()
    }


def _read_column(stored: Any, name: str, row_length: int, base64_dtype: str | None = None) -> np.ndarray:
    try:
        if isinstance(stored, str) and base64_dtype:
            values = np.frombuffer(base64.b64decode(stored, validate=True), base64_dtype)
        else:
            values = np.asarray(stored, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise HaarError(f"{name} is not a list of numbers") from error
    require_condition(values.ndim == 1, f"{name} is not a flat list of numbers")
    require_condition(len(values) % row_length == 0, f"{name} must contain {row_length} numbers a row")
    return values.reshape(-1, row_length) if row_length > 1 else values
