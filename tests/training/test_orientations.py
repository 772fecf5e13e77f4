"""Combining the orientation counts of several folds."""

import pytest

from haarcli.training.validation import orientations


@pytest.mark.parametrize(
    ("fold_counts", "expected"),
    [([], 2), ([8], 8), ([1, 8], 1), ([2, 1], 2), ([8, 4], 4), ([4, 8], 4), ([4, 2], 2), ([8, 8, 1], 2)],
)
def test_every_fold_must_confirm_flips(monkeypatch, fold_counts, expected):
    counts = iter(fold_counts)
    monkeypatch.setattr(orientations, "validate_orientations", lambda *_: next(counts))
    folds = [[] for _ in fold_counts]
    assert orientations.cross_validate_orientations(folds, folds, 1) == expected
