"""The kernels of the integral-image backend."""
