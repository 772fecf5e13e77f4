"""Folds, detection on held-out images, and the thresholds that are selected from it."""
