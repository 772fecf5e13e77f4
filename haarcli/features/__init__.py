"""Integral images and Haar-like features, computed by the kernels that the scan and the trainer use.

References:
    R. Lienhart and J. Maydt, "An Extended Set of Haar-like Features for Rapid Object Detection", 2002.
    A. L. C. Barczak, M. J. Johnson and C. H. Messom, "Real-time Computation of Haar-like Features at
    Generic Angles for Detection Algorithms", 2006.
"""

lazy from haarcli.features.drawing import draw_haar_feature
lazy from haarcli.features.integral_images import IntegralImage, compute_integral_image
lazy from haarcli.features.lighting import compute_rectangle_statistics, correct_lighting
lazy from haarcli.features.pools import FeaturePool, HaarFeature, enumerate_haar_features
lazy from haarcli.features.values import compute_haar_features

__all__ = [
    "FeaturePool",
    "HaarFeature",
    "IntegralImage",
    "compute_haar_features",
    "compute_integral_image",
    "compute_rectangle_statistics",
    "correct_lighting",
    "draw_haar_feature",
    "enumerate_haar_features",
]
