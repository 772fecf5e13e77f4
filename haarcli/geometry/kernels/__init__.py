"""The kernels of non-maximum suppression."""
