"""OpenCV's cascade files.

In the new layout, which `opencv_traincascade` writes, tree nodes index a list of features. In the old layout,
which `opencv_haartraining` wrote, each node contains its feature and its leaf values.
"""

import logging
import re
from dataclasses import replace
from itertools import pairwise
from typing import Any
lazy from urllib.parse import quote, unquote

import numpy as np

from haarcli.errors import HaarError
from haarcli.model import (
    DEFAULT_SCORING,
    OPENCV_SCAN_PARAMS,
    HaarFeatures,
    LbpFeatures,
    Model,
    TreeCascade,
    Trees,
    TreeView,
    expand_range_indices,
    require_condition,
    require_ranges,
)
from haarcli.model.io.file_storage import (
    concatenate_items,
    get_children,
    list_items,
    read_numbers,
    read_rows,
    read_scalars,
    read_string,
    serialise_cascade,
)
from haarcli.model.lattices import TILTED, UPRIGHT
from haarcli.model.trees import LBP_MASK_WORDS
from haarcli.model.validation import compute_range_starts

NEW_TYPE_NAME = "opencv-cascade-classifier"
OLD_TYPE_NAME = "opencv-haar-classifier"
MAX_RECTS = 3  # in a feature; OpenCV's limit
MAX_LABEL_BYTES = 2000  # OpenCV's parsers accept strings of up to 4,096 bytes
STUMP_CHILDREN = (0, -1)
BRANCHES = ("left", "right")

log = logging.getLogger(__name__)


def decode_opencv_model(root: Any, default_label: str) -> Model:
    """Decode a parsed file of either layout."""
    node = next(iter(list_items(root)), None)
    node = node if isinstance(node, dict) else {}
    if "stages" not in node:
        advice = "use the cascade.xml that training writes in the same directory"
        require_condition(
            "weakClassifiers" not in node, f"is one stage's checkpoint, not a cascade; {advice}"
        )
        require_condition("stageParams" not in node, f"is the trainer's params.xml, not a cascade; {advice}")
        raise HaarError("is not a cascade: it has no stages")
    arguments = _decode_old_layout(node) if "size" in node else _decode_new_layout(node)
    width, height = map(_convert_window_side, arguments.pop("size"))
    try:
        cascade = TreeCascade(width, height, **arguments)
    except HaarError:
        require_condition(
            arguments["features"].fits_window(width, height)
            or not arguments["features"].fits_window(height, width),
            f"has its width and height swapped: the features do not fit a {width}x{height} window; "
            f"edit the file to make the width {height} and the height {width}",
        )
        raise
    label = unquote(read_string(node, "label")) if "label" in node else default_label
    return Model((TreeView(cascade, label),))


def _convert_window_side(side: float) -> int:
    require_condition(abs(side) < 2**31 and side.is_integer(), f"the window has a side of {side:g}")
    return int(side)


def _decode_new_layout(node: dict[str, Any]) -> dict[str, Any]:
    """Return the window's `size` and the other arguments of `TreeCascade`."""
    feature_type = read_string(node, "featureType").upper()
    advice = "retrain from the same samples with `haar train`"
    require_condition(
        feature_type != "HOG", f"is a HOG cascade, which neither haar nor OpenCV since 3.0 can run; {advice}"
    )
    require_condition(
        feature_type in ("HAAR", "LBP"), f"has the feature type {feature_type[:40]!r}; expected HAAR or LBP"
    )
    require_condition(read_string(node, "stageType").upper() == "BOOST", "has a stage type other than BOOST")
    is_lbp, stages = feature_type == "LBP", list_items(node["stages"])
    features = list_items(get_children([node], "features")[0])
    trees, stage_starts = concatenate_items(get_children(stages, "weakClassifiers"))
    return {
        "size": [read_scalars([node], key)[0] for key in ("width", "height")],
        "features": _decode_lbp_features(features) if is_lbp else _decode_haar_features(features),
        "trees": _decode_new_trees(trees, is_lbp),
        "stage_starts": stage_starts,
        "stage_thresholds": read_scalars(stages, "stageThreshold"),
    }


def _decode_new_trees(trees: list[Any], is_lbp: bool) -> Trees:
    node_length = 3 + (LBP_MASK_WORDS if is_lbp else 1)  # two children, a feature index and the split
    nodes, value_counts = read_numbers(get_children(trees, "internalNodes"), "internalNodes")
    require_condition(
        value_counts % node_length == 0,
        f"is a damaged cascade: an <internalNodes> must contain {node_length} numbers a node",
    )
    nodes, node_counts = nodes.reshape(-1, node_length), value_counts // node_length
    leaf_values, leaf_counts = read_numbers(get_children(trees, "leafValues"), "leafValues")
    require_condition(
        leaf_counts == node_counts + 1,
        "is a damaged cascade: a tree must have one more leaf than it has nodes",
    )
    if np.all(node_counts == 1):  # OpenCV then ignores the child fields
        nodes[:, :2] = STUMP_CHILDREN
    splits = nodes[:, 3:] if is_lbp else nodes[:, 3]
    if is_lbp:  # third-party programs may write the mask words unsigned
        splits = np.where(splits >= 2**31, splits - 2**32, splits)
    return Trees(compute_range_starts(node_counts), nodes[:, 2], nodes[:, :2], splits, leaf_values)


def _decode_old_layout(node: dict[str, Any]) -> dict[str, Any]:
    """As `_decode_new_layout`. Like OpenCV 4, this ignores a stage's `parent` and `next`."""
    size = read_rows([node["size"]], "size", 2)[0]
    stages = list_items(node["stages"])
    trees, stage_starts = concatenate_items(get_children(stages, "trees"))
    nodes, starts = concatenate_items(trees)
    return {
        "size": size,
        "features": _decode_haar_features(get_children(nodes, "feature")),
        "trees": _decode_old_trees(nodes, starts),
        "stage_starts": stage_starts,
        "stage_thresholds": read_scalars(stages, "stage_threshold"),
    }


def _decode_old_trees(nodes: list[dict[str, Any]], starts: np.ndarray) -> Trees:
    is_leaf = np.array([f"{branch}_val" in node for node in nodes for branch in BRANCHES])
    targets = [node.get(f"{branch}_val", node.get(f"{branch}_node")) for node in nodes for branch in BRANCHES]
    require_condition(None not in targets, "is a damaged cascade: a node lacks its left or right branch")
    values = read_rows(targets, "branch", 1)[:, 0]
    require_condition(values[~is_leaf] > 0, "is a damaged cascade: a node's child is outside its tree")
    leaf_offsets = compute_range_starts(is_leaf)
    require_condition(
        np.diff(leaf_offsets[2 * starts]) == np.diff(starts) + 1, "a tree has the wrong leaf count"
    )
    leaf_indices = leaf_offsets[:-1] - leaf_offsets[2 * starts][expand_range_indices(2 * starts)]
    children = np.where(is_leaf, -leaf_indices, values).reshape(-1, 2)
    return Trees(starts, np.arange(len(nodes)), children, read_scalars(nodes, "threshold"), values[is_leaf])


def _decode_lbp_features(features: list[Any]) -> LbpFeatures:
    return LbpFeatures(read_rows(get_children(features, "rect"), "rect", 4))


def _decode_haar_features(features: list[Any]) -> HaarFeatures:
    rect_nodes, starts = concatenate_items(get_children(features, "rects"))
    require_ranges(starts, len(rect_nodes), "feature")
    require_condition(
        np.diff(starts) <= MAX_RECTS, f"a feature has over {MAX_RECTS} rectangles, OpenCV's limit"
    )
    rows = read_rows(rect_nodes, "rectangle", 5)
    is_tilted = read_rows([feature.get("tilted", 0) for feature in features], "tilted", 1)[:, 0] != 0
    lattices = np.where(is_tilted, TILTED, UPRIGHT)[expand_range_indices(starts)]
    rects, weights = np.column_stack([lattices, rows[:, :4]]), rows[:, 4]
    # A rectangle of weight 0 may lie anywhere. It is dropped, unless that would leave its feature empty.
    keep = weights != 0
    rects[~keep] = 0
    keep[starts[:-1]] |= ~np.logical_or.reduceat(keep, starts[:-1])
    return HaarFeatures(compute_range_starts(keep)[starts], rects[keep], weights[keep])


def encode_opencv_model(model: Model, syntax: str, old_layout: bool) -> bytes:
    """Return the content of an "xml" or "yaml" file. Reject a model that the format cannot store in full."""
    advice = "write a .json model, or train one for OpenCV with `-o model.xml`"
    require_condition(
        len(model.views) == 1, f"OpenCV's format cannot hold {len(model.views)} views; {advice}"
    )
    if not isinstance(view := model.view, TreeView):
        raise HaarError(f"OpenCV's format cannot hold a fern model; {advice}")
    for is_supported, content in (
        (not view.cascade.cumulative, "a soft cascade"),
        (view.scan_params == OPENCV_SCAN_PARAMS, "this model's scan parameters"),
        (view.scoring == DEFAULT_SCORING, "this model's scoring parameters"),
    ):
        require_condition(is_supported, f"OpenCV's format cannot hold {content}; {advice}")
    cascade = _flatten_rotation(view)
    node = _encode_old_layout(cascade) if old_layout else encode_new_layout(cascade)
    # Percent-encoding keeps quotes, markup and control characters away from OpenCV's parsers.
    node["label"] = re.sub(r"[^\w .-]|^ | $", lambda match: quote(match[0], errors="replace"), view.label)
    require_condition(
        len(node["label"].encode()) <= MAX_LABEL_BYTES, "the label is too long for OpenCV's format"
    )
    if view.angle % 360:
        message = (
            "OpenCV's format has no angle: the file detects objects rotated by %g degrees but reports angle 0"
        )
        log.warning(message, view.angle)
    return serialise_cascade(node, OLD_TYPE_NAME if old_layout else NEW_TYPE_NAME, syntax)


def _require_support(condition: Any, content: str) -> None:
    require_condition(condition, f"OpenCV's format cannot hold {content}; write a .json model")


def _flatten_rotation(view: TreeView) -> TreeCascade:
    """Express a rotation by a multiple of 90 degrees as an ordinary cascade of the rotated window."""
    if (rotation := view.rotation) is None:
        return view.cascade
    content = f"this model, rotated by {rotation.angle:g} degrees"
    _require_support(rotation.angle % 90 == 0 and rotation.scale == 1, content)
    cascade = replace(view.cascade, width=rotation.width, height=rotation.height, features=rotation.features)
    _require_support(np.array_equal(rotation.normalisation_rect, cascade.normalisation_rect), content)
    return cascade


def encode_new_layout(cascade: TreeCascade) -> dict[str, Any]:
    trees = _encode_new_trees(cascade.trees)
    stage_rows = zip(pairwise(cascade.stage_starts.tolist()), cascade.stage_thresholds.tolist(), strict=True)
    stages = [
        {"maxWeakCount": end - start, "stageThreshold": threshold, "weakClassifiers": trees[start:end]}
        for (start, end), threshold in stage_rows
    ]
    if isinstance(cascade.features, HaarFeatures):
        features = _encode_haar_features(cascade.features, *cascade.size)
    else:
        _require_support(cascade.features.cells[:, :2] < cascade.size, "a corner outside the window")
        features = [{"rect": tuple(cell)} for cell in cascade.features.cells.tolist()]
    return {
        "stageType": "BOOST",
        "featureType": "LBP" if cascade.is_lbp else "HAAR",
        "height": cascade.height,
        "width": cascade.width,
        "stageParams": {"maxWeakCount": int(np.diff(cascade.stage_starts).max())},
        "featureParams": {"maxCatCount": 256 if cascade.is_lbp else 0, "featSize": 1},
        "stageNum": cascade.stage_count,
        "stages": stages,
        "features": features,
    }


def _encode_new_trees(trees: Trees) -> list[dict[str, tuple[float, ...]]]:
    children, leaf_values = trees.children, trees.leaf_values
    if len(children) == len(trees):  # all are stumps, so OpenCV reads the leaves as left, then right
        children, leaf_values = (
            np.tile(STUMP_CHILDREN, (len(trees), 1)),
            leaf_values[trees.child_leaves].ravel(),
        )
    indices, splits = np.column_stack([children, trees.features]), trees.splits.reshape(len(children), -1)
    nodes = [
        index_row + split_row for index_row, split_row in zip(indices.tolist(), splits.tolist(), strict=True)
    ]
    return [
        {
            "internalNodes": tuple(number for node in nodes[start:end] for number in node),
            "leafValues": tuple(leaf_values[start + index : end + index + 1].tolist()),
        }
        for index, (start, end) in enumerate(pairwise(trees.starts))
    ]


def _encode_old_layout(cascade: TreeCascade) -> dict[str, Any]:
    if not isinstance(cascade.features, HaarFeatures):
        raise HaarError("the old layout cannot hold LBP features")
    features = _encode_haar_features(cascade.features, *cascade.size)
    trees, nodes = cascade.trees, []
    for index, feature_index in enumerate(trees.features):
        node = {"feature": features[feature_index], "threshold": float(trees.splits[index])}
        for branch, child, leaf in zip(
            BRANCHES, trees.children[index], trees.child_leaves[index], strict=True
        ):
            if child > 0:
                node[f"{branch}_node"] = int(child)
            else:
                node[f"{branch}_val"] = float(trees.leaf_values[leaf])
        nodes.append(node)
    tree_nodes = [nodes[start:end] for start, end in pairwise(trees.starts)]
    stage_rows = zip(pairwise(cascade.stage_starts), cascade.stage_thresholds.tolist(), strict=True)
    stages = [
        {"trees": tree_nodes[start:end], "stage_threshold": threshold, "parent": index - 1, "next": -1}
        for index, ((start, end), threshold) in enumerate(stage_rows)
    ]
    return {"size": cascade.size, "stages": stages}


def _encode_haar_features(features: HaarFeatures, width: int, height: int) -> list[dict[str, Any]]:
    lattices, x, y, m, n = features.rects.T
    is_tilted = lattices[features.starts[:-1]] == TILTED
    _require_support(np.diff(features.starts) <= MAX_RECTS, f"a feature with over {MAX_RECTS} rectangles")
    _require_support(
        np.isin(lattices, (UPRIGHT, TILTED)), "rectangles other than its upright and tilted ones"
    )
    is_consistent = (lattices == TILTED) == is_tilted[expand_range_indices(features.starts)]
    _require_support(is_consistent, "a feature that is only partly tilted")
    is_inside = (x < width) & (y < height) & (x + m <= width) & (y + n <= height)
    _require_support(is_inside, "a corner outside the window")
    rects = [
        (*rect[1:], weight)
        for rect, weight in zip(features.rects.tolist(), features.weights.tolist(), strict=True)
    ]
    feature_rows = zip(pairwise(features.starts), is_tilted, strict=True)
    return [{"rects": rects[start:end], "tilted": int(flag)} for (start, end), flag in feature_rows]
