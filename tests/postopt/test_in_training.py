"""Fine-tuning as the last step of training ferns."""

from dataclasses import replace

import numpy as np
import pytest
from toy_data import make_square_sampler, write_shape_dataset

import haarcli
from haarcli.model.io import encode_json_model
from haarcli.training.checkpoint import CheckpointStore
from haarcli.training.config.options import TrainingOptions
from haarcli.training.data.inputs import read_inputs
from haarcli.training.fern_class_trainer import FernClassTrainer

OPTIONS = {"soft": True, "size": (16, 16), "stages": 1, "num_pos": 150, "num_neg": 150, "mirror": False}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("training") / "images"
    return write_shape_dataset(
        directory, 12, lambda rng: [("flag", *rng.integers(28, 44, 2).tolist(), 0)] * 2
    )


class StubTuningTrainer(FernClassTrainer):
    """In place of fine-tuning, it records the held-out images and inverts the scores."""

    def __init__(self, directory, postopt):
        super().__init__(
            "flag", read_inputs(directory, None, label=None, size=None), TrainingOptions(**OPTIONS), 1, False
        )
        self.held_out_masks = []
        self.plans = [
            plan._replace(config=plan.config.override_fields(postopt=postopt)) for plan in self.plans
        ]

    def _fine_tune_views(self, states, configs, fold):
        self.held_out_masks.append(fold.image_mask)
        [state] = states
        cascade = replace(state.view.cascade, leaf_values=-state.view.cascade.leaf_values)
        return [replace(state, view=state.view.replace_cascade(cascade))]

    def train_encoded_model(self):
        return encode_json_model(
            haarcli.Model(self.train_classes(CheckpointStore(None, ""), np.arange(12))[0].views)
        )


@pytest.mark.parametrize(("refine", "seed_count"), [(True, 5), (False, 1)])
def test_fine_tuning_adds_ferns_and_tightens_boxes_at_any_thread_count(images, refine, seed_count):
    """A refinement stage this small varies more between seeds than it gains, so its seeds are summed."""
    options = OPTIONS | {"refine": refine}
    plain = haarcli.train(images, **options).model
    tuned, threaded = (
        haarcli.train(images, postopt=True, threads=count, **options).model for count in (1, 3)
    )
    assert encode_json_model(tuned) == encode_json_model(threaded)
    old, new = (model.view.refiner.classifier if refine else model.view.cascade for model in (plain, tuned))
    assert len(new) > len(old)
    before, after = (
        sum(
            haarcli.evaluate(images, model, match="iou").summary()["ap_50_95"]
            for model in (
                first,
                *(
                    haarcli.train(images, seed=seed, **options | changes).model
                    for seed in range(1, seed_count)
                ),
            )
        )
        for first, changes in ((plain, {}), (tuned, {"postopt": True}))
    )
    assert after > before


def test_fine_tuning_runs_in_each_fold_then_on_all_images(images):
    trainer = StubTuningTrainer(images, True)
    trainer.train_encoded_model()
    *fold_masks, final_mask = trainer.held_out_masks
    assert len(fold_masks) == 3 and (np.sum(fold_masks, axis=0) == 1).all() and not final_mask.any()


def test_harmful_fine_tuning_is_dropped(tmp_path):
    """Missing labels keep the precision low, so that fine-tuning is tried by default."""
    images = write_shape_dataset(tmp_path / "images", 12, make_square_sampler("flag", "flag?"))
    automatic, disabled = (StubTuningTrainer(images, postopt) for postopt in (None, False))
    assert automatic.train_encoded_model() == disabled.train_encoded_model()
    assert (len(automatic.held_out_masks), len(disabled.held_out_masks)) == (3, 0)


def test_fine_tuning_does_not_scan_rotated_backgrounds(images):
    paths, scanned_indices = sorted(images.glob("*.png")), set()

    class ObservedTrainer(FernClassTrainer):
        def make_folds(self, groups):
            return []

        def _fine_tune_views(self, states, configs, fold):
            load_background = self.data.load_background
            self.data.load_background = lambda index: scanned_indices.add(index) or load_background(index)
            return super()._fine_tune_views(states, configs, fold)

    inputs = read_inputs(images, paths[0], paths[1:4], label=None, size=None)
    trainer = ObservedTrainer("flag", inputs, TrainingOptions(postopt=True, **OPTIONS), 1, False)
    trainer.train_classes(CheckpointStore(None, ""), np.arange(12))
    assert max(scanned_indices) == len(paths)  # the one upright background
