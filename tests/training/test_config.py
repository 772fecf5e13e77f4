"""Options, and the hyperparameters that are planned from them and from the labels."""

from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from toy_data import make_tree_config

from haarcli import HaarError
from haarcli.datasets import LabelledImage
from haarcli.model import OPENCV_SCAN_PARAMS, SOFT_TREE_SCAN_PARAMS
from haarcli.training.api import get_default_label, parse_options
from haarcli.training.config.base import serialise_config
from haarcli.training.config.ferns import plan_fern_views
from haarcli.training.config.model_type import log_model_type
from haarcli.training.config.options import TrainingOptions
from haarcli.training.config.trees import (
    MIN_POSTOPT_OBJECT_COUNT,
    plan_tree_view,
    resolve_sample_counts,
    select_window_size,
)


def make_boxes(*box_shapes, count=1):
    """Each pose is (width, height, angle)."""
    return np.array([(0, 0, *pose) for pose in box_shapes] * count, float)


def resolve_tree_config(object_count=54, object_size=(30, 30), **options):
    images = [LabelledImage(Path("image"), "test", make_boxes((*object_size, 0)))]
    options = TrainingOptions(**options)
    config = plan_tree_view(options, "glyph", images, has_backgrounds=False)
    return resolve_sample_counts(config, options, object_count, 6)


def plan_ferns(boxes, has_crops=False, **options):
    return plan_fern_views(TrainingOptions(soft=True, **options), "a", boxes, has_crops=has_crops)


@pytest.mark.parametrize(
    ("options", "output", "is_soft", "uses_ferns"),
    [
        ({}, "m.json", True, True),
        ({}, "m.xml", False, False),
        ({}, None, False, False),
        ({"features": "extended"}, "m.json", True, False),
        ({"features": "planes"}, None, True, True),
        ({"soft": None, "depth": 5}, "m.json", True, True),
    ],
)
def test_output_format_and_options_select_model_type(options, output, is_soft, uses_ferns):
    parsed = parse_options(options, output)
    assert (parsed.soft, parsed.uses_ferns) == (is_soft, uses_ferns)


@pytest.mark.parametrize(
    ("options", "output", "level", "model_type", "reason"),
    [
        ({}, "m.json", "INFO", "a fern model", "that is the default"),
        ({}, "m.xml", "INFO", "a hard Haar cascade", "the output is in OpenCV's format"),
        ({"features": "lbp"}, "m.xml", "INFO", "a hard LBP cascade", "--features is lbp"),
        ({"features": "basic"}, "m.json", "INFO", "a soft Haar cascade", "--features is basic"),
        ({"soft": False}, "m.json", "INFO", "a hard Haar cascade", "--hard is given"),
        ({"depth": 6}, "m.json", "WARNING", "a soft Haar cascade", "a depth above 5 applies only to trees"),
        ({"max_trees": 9}, "m.json", "WARNING", "a soft Haar cascade", "--max-trees applies only to trees"),
        ({}, None, "WARNING", "a hard Haar cascade", "there is no output"),
    ],
)
def test_model_type_is_logged_with_its_reason(options, output, level, model_type, reason, caplog):
    caplog.set_level("INFO")
    log_model_type(parse_options(options, output), options, has_output=output is not None, has_crops=False)
    (record,) = caplog.records
    assert record.levelname == level
    assert record.message.startswith(f"Training {model_type} (")
    assert f"because {reason}" in record.message


@pytest.mark.parametrize(
    "options",
    [
        {"boost": "real"},
        {"false_alarm": 0.4},
        {"max_trees": 9},
        {"postopt": True, "refit": False},
        {"depth": 6},
        {"soft": False},
    ],
)
def test_tree_only_option_selects_trees(options):
    assert not parse_options(options, "m.json").uses_ferns
    with pytest.raises(HaarError, match="is incompatible with ferns"):
        parse_options(options | {"features": "planes"}, "m.json")


@pytest.mark.parametrize(
    ("options", "has_crops", "reason"),
    [
        ({}, False, None),
        ({"features": "extended"}, True, None),
        ({}, True, "the positives include crops"),
        ({"refine": False}, False, "--no-refine is given"),
    ],
)
def test_missing_refinement_stage_is_logged_with_its_reason(options, has_crops, reason, caplog):
    caplog.set_level("INFO")
    log_model_type(parse_options(options, "m.json"), options, has_output=True, has_crops=has_crops)
    assert f"no refinement stage, because {reason}" in caplog.text if reason else len(caplog.records) == 1


@pytest.mark.parametrize(
    ("output", "label"), [(Path("a/p5.xml"), "p5"), (Path("a.b.json.gz"), "a.b"), (None, "object")]
)
def test_default_label_is_output_stem(output, label):
    assert get_default_label(output) == label


def test_tree_defaults_depend_on_cascade_type():
    hard, soft = (resolve_tree_config(soft=soft, size=(14, 14), mirror=False) for soft in (False, True))
    assert hard == make_tree_config(positive_count=4000, negative_count=4000)
    assert (hard.scan_params, hard.is_cumulative, hard.hit_rate) == (OPENCV_SCAN_PARAMS, False, 0.998)
    assert soft.scan_params == replace(SOFT_TREE_SCAN_PARAMS, context=1.25, first_scale=0.85)
    assert (soft.is_cumulative, soft.hit_rate, soft.early_loss) == (True, 0.999, 0.03)
    assert (hard.boosting.learning_rate, soft.boosting.learning_rate) == (1, 0.3)
    assert resolve_tree_config(soft=True, hit_rate=0.99).resolve_stage(0).hit_rate == 0.99


def test_early_soft_stages_use_stumps_and_lower_hit_rate():
    config = make_tree_config(depth=3, hit_rate=0.999, early_loss=0.03, learning_rate=0.3)
    first = config.resolve_stage(0)
    assert (first.boosting.depth, first.hit_rate, first.boosting.learning_rate) == (1, 0.97, 1)
    assert config.resolve_stage(20) == config


@pytest.mark.parametrize(
    ("options", "object_count", "expected"),
    [
        ({}, MIN_POSTOPT_OBJECT_COUNT, True),
        ({}, MIN_POSTOPT_OBJECT_COUNT - 1, False),
        ({"postopt": True}, 10, True),
        ({"postopt": False}, MIN_POSTOPT_OBJECT_COUNT, False),
        ({"augment": False}, MIN_POSTOPT_OBJECT_COUNT, False),
        ({"features": "lbp"}, MIN_POSTOPT_OBJECT_COUNT, False),
        ({"soft": True}, MIN_POSTOPT_OBJECT_COUNT, False),
    ],
)
def test_tree_postopt_defaults_to_large_hard_haar_jobs(options, object_count, expected):
    assert resolve_tree_config(object_count, **options).postopt == expected


@pytest.mark.parametrize(
    ("object_size", "window_size"), [((90, 90), (24, 24)), ((100, 40), (48, 19)), ((12, 16), (12, 16))]
)
def test_window_has_aspect_ratio_of_objects(object_size, window_size):
    assert select_window_size(np.array([object_size], float), 1) == window_size


@pytest.mark.parametrize(("size", "warns"), [((900, 12), True), ((200, 12), False), ((4, 5), False)])
def test_aspect_mismatch_logs_warning(caplog, size, warns):
    resolve_tree_config(object_size=size)
    assert (f"The median object is {size[0]}x{size[1]} pixels" in caplog.text) == warns


def list_changed_copies(config):
    """Return a copy of `config` for each field, nested ones too, with only that field changed."""
    copies = []
    for field in fields(config):
        value = getattr(config, field.name)
        if field.name == "scan_params":
            values = [SOFT_TREE_SCAN_PARAMS]
        else:
            values = list_changed_copies(value) if is_dataclass(value) else [12345]
        copies += [replace(config, **{field.name: changed}) for changed in values]
    return copies


def test_serialised_config_depends_on_every_field():
    config = make_tree_config(stage_count=3, max_rotation=8.0)
    texts = [serialise_config(copy) for copy in [config, *list_changed_copies(config)]]
    assert len(set(texts)) == len(texts) > 40
    assert serialise_config(config.override_fields(max_rotation=8, stage_count=np.int64(3))) == texts[0]


@pytest.mark.parametrize("box_shapes", [((56, 20, 0), (20, 56, 0)), ((15, 15, 0), (44, 44, 0))])
def test_second_fern_view_requires_enough_objects(box_shapes):
    assert len(plan_ferns(make_boxes(*box_shapes, count=120))) == 2
    assert len(plan_ferns(make_boxes(*box_shapes, count=30))) == 1


def test_options_override_fern_defaults():
    options = {"size": (24, 16), "depth": 2, "stages": 2, "num_pos": 70, "num_neg": 190, "max_turn": 3}
    [(config, _)] = plan_ferns(make_boxes((30, 30, 0)), **options)
    assert (config.window_size, config.boosting.depth, config.stage_count) == ((24, 16), 2, 2)
    assert (config.sampling.positive_count, config.sampling.negative_count) == (70, 190)
    assert config.augmentation.max_rotation == 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        ({"postopt": False}, False),
        ({"stages": 1}, False),
        ({"augment": False}, False),
        ({"has_crops": True}, False),
        ({"stages": 1, "postopt": True}, True),
    ],
)
def test_fern_postopt_is_automatic_unless_option_excludes_it(options, expected):
    assert plan_ferns(make_boxes((30, 30, 0)), **options)[0].config.postopt is expected


def test_fern_postopt_rejects_crops():
    with pytest.raises(HaarError, match="--postopt for ferns requires labelled images"):
        plan_ferns(make_boxes((30, 30, 0)), has_crops=True, postopt=True)
