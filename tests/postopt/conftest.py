from dataclasses import replace

import pytest

from haarcli.training.config.refinement import RefinementConfig
from haarcli.training.postopt import fern_optimiser, refined_optimiser, tree_optimiser


def create_small_config(seed):
    return replace(RefinementConfig(seed).scale_effort(0.2), image_scene_count=20)


@pytest.fixture(scope="module")
def small_samples():
    """Scale the optimisers' sample sizes and round counts down to suit toy data."""
    window_counts = {"SCANNED_WINDOW_COUNT": 2400, "RENDERED_WINDOW_COUNT": 900}
    fern_sizes = {"SCANNED_IMAGE_RANGE": (64, 64), "NEW_FERN_COUNT": 32}
    tree_sizes = {
        "SCANNED_IMAGE_COUNT": 80,
        "OBJECT_SCAN_COUNT": 200,
        "FINE_TUNING_FIT": tree_optimiser.FINE_TUNING_FIT._replace(round_count=12),
        "SUPPRESSION_FIT": tree_optimiser.SUPPRESSION_FIT._replace(round_count=12),
    }
    with pytest.MonkeyPatch.context() as patch:
        for module, sizes in ((fern_optimiser, fern_sizes), (tree_optimiser, tree_sizes)):
            for name, value in (window_counts | sizes).items():
                patch.setattr(module, name, value)
        patch.setattr(refined_optimiser, "RefinementConfig", create_small_config)
        yield
