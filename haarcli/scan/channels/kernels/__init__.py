"""The kernels of the channel backend."""
