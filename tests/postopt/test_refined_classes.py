"""Post-optimising a refiner that has several classes. `test_adaptation.py` covers a single class."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from fern_jobs import draw_test_image, evaluate_model, shares_multiclass_model
from random_ferns import generate_refined_model
from toy_data import make_square_sampler, write_shape_dataset

import haarcli
from haarcli.training.postopt.refined_optimiser import extend_proposer_sizes
from haarcli.training.postopt.results import HeldOutImages

pytestmark = [shares_multiclass_model, pytest.mark.usefixtures("small_samples")]


def test_class_without_labels_is_unchanged_and_others_share_new_refiner(
    multiclass_result, shape_data, tmp_path
):
    original = multiclass_result.model
    images = write_shape_dataset(tmp_path / "p", 10, make_square_sampler("red", "flag", "ring?"), 2)
    result = haarcli.postopt(original, images, output=tmp_path / "m.json", force=True)
    assert "blue: unchanged; it has no labels here" in result.summary()
    assert result.model.views[0] is original.views[0]
    blue, flag, red = haarcli.load_model(tmp_path / "m.json").views
    assert flag.refiner is red.refiner and len(red.refiner.classifier) > len(blue.refiner.classifier)
    classes = evaluate_model(tmp_path / "m.json", shape_data / "test")["classes"]
    assert min(metrics["f1"] for metrics in classes.values()) >= 90


@pytest.fixture(scope="module")
def new_images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("refined") / "new"
    return write_shape_dataset(directory, 12, make_square_sampler("red", "blue", "flag", "ring?"), 2)


@pytest.fixture
def single_fold(monkeypatch):
    monkeypatch.setattr("haarcli.training.postopt.api.REFINED_HELD_OUT_COUNT", 1)


@pytest.mark.usefixtures("single_fold")
def test_refiner_is_retrained_if_training_images_are_included(
    multiclass_result, shape_data, new_images, monkeypatch
):
    monkeypatch.setattr("haarcli.training.postopt.api.select_class_offsets", lambda *_: [-99, 0, 0])
    model = multiclass_result.model
    old = replace(model.views[0].refiner, min_proposal_score=-7.0, min_logit=-4.0)
    model = replace(model, views=[replace(view, refiner=old) for view in model.views])
    result = haarcli.postopt(model, [shape_data / "train", new_images], force=True)
    new, change = result.model.views[0].refiner, result.classes[0]
    assert "with a new refinement stage" in result.summary()
    assert (change.held_out_images, change.recall.samples) == (HeldOutImages.UNSEEN, 4)
    assert (len(new.classifier), len(new.regressor)) == (len(old.classifier), len(old.regressor))
    assert (new.min_proposal_score, new.min_logit) == (-7, -4)
    assert len(result.model.training_record.images) == 30
    classes = evaluate_model(result.model, shape_data / "test")["classes"]
    assert [metrics["f1"] >= 90 for metrics in classes.values()] == [False, True, True]
    assert [change.recall.after > 0 for change in result.classes] == [False, True, True]


@pytest.mark.usefixtures("single_fold")
@pytest.mark.parametrize("case", ["only new images", "only old images", "no record", "one class"])
def test_refiner_is_otherwise_extended(multiclass_result, shape_data, new_images, case):
    model, images = multiclass_result.model, [shape_data / "train", new_images]
    result = haarcli.postopt(
        haarcli.Model(model.views) if case == "no record" else model,
        {"only new images": images[1], "only old images": images[0]}.get(case, images),
        label="red" if case == "one class" else None,
        mirror=False,
        force=True,
    )
    old, new = (candidate.views[-1].refiner.classifier for candidate in (model, result.model))
    assert len(new) > len(old) and (new.tests[: len(old)] == old.tests).all()
    assert ("trained on all or nearly all" in result.summary()) == (case == "only old images")
    assert ("no complete record" in result.summary()) == (case == "no record")
    assert result.model.training_record.is_complete == (case != "no record")


def test_proposer_searches_only_sizes_of_its_own_classes():
    views = generate_refined_model(np.random.default_rng(0)).views[:2]
    proposer = views[0].proposer.replace_scan_params(min_size=(80, 80), max_size=(200, 200))
    refiner = replace(views[0].refiner, proposers=[*map(proposer.replace_label, "abbc")])
    views = [replace(view, refiner=refiner, proposer_index=view.class_index) for view in views]
    boxes = np.array([(0, 0, 150, 150, 0), (0, 0, 20, 20, 0)], float)
    proposers = extend_proposer_sizes(views, boxes, np.array([0, 1]))
    assert [min(view.scan_params.min_size) < 20 for view in proposers] == [False, True, True, False]


def test_suppression_changes_only_classifier(multiclass_result, tmp_path):
    original, sample_shapes = multiclass_result.model, make_square_sampler("red", "blue", "flag")
    image = write_shape_dataset(
        tmp_path / "p", 1, lambda rng: sample_shapes(rng) * 4, 2
    )  # too few to fine-tune on
    backgrounds = write_shape_dataset(tmp_path / "b", 3, make_square_sampler(*["ring?"] * 6), 3)
    tuned = haarcli.postopt(original, image, sorted(backgrounds.glob("*.png")), force=True).model
    old, new = (model.views[0].refiner for model in (original, tuned))
    assert new.proposers == old.proposers and new.regressor is old.regressor
    ring = draw_test_image(("ring", 36, 36, 0))[0]
    before, after = (
        haarcli.Detector(model).detect(ring, min_score=-99).scores[0] for model in (original, tuned)
    )
    assert after < before
    assert evaluate_model(tuned, image)["hits"] == 12


@pytest.mark.parametrize(("angle", "mirror"), [(180, False), (0, True)])
def test_rotated_or_mirrored_model_is_tuned_on_objects_as_it_sees_them(
    multiclass_result, tmp_path, angle, mirror
):
    def write_transformed_dataset(name, seed):
        directory = write_shape_dataset(
            tmp_path / name, 10, lambda _: [("flag", 34, 34, angle), ("bar?", 34, 34, 0)], seed
        )
        if mirror:
            header, *rows = (row.split(",") for row in (directory / "truth.csv").read_text().splitlines())
            for row in rows:
                pixels = cv2.imread(str(directory / row[0]))
                cv2.imwrite(str(directory / row[0]), pixels[:, ::-1])
                row[1] = str(pixels.shape[1] - int(row[1]) - 34)
            (directory / "truth.csv").write_text("\n".join(map(",".join, [header, *rows])))
        return directory

    flag = next(view for view in multiclass_result.model.views if view.label == "flag")
    original, test_images = haarcli.rotate(flag, angle, mirror=mirror), write_transformed_dataset("test", 3)
    tuned = haarcli.postopt(original, write_transformed_dataset("new", 2), force=True, mirror=False).model
    assert (tuned.view.angle, tuned.view.is_mirrored) == (original.view.angle, mirror)
    assert len(tuned.view.refiner.classifier) > len(flag.refiner.classifier)
    assert evaluate_model(tuned, test_images)["f1"] == 100
    upright = draw_test_image(("flag", 34, 34, 0))[0]
    assert not len(haarcli.Detector(tuned).detect(upright))
