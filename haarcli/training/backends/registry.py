"""The choice of tree backend."""

from haarcli.training.backends.haar import HaarBackend
from haarcli.training.backends.lbp import LbpBackend
from haarcli.training.backends.trees import TreeBackend
from haarcli.training.config.trees import TreeConfig


def create_tree_backend(config: TreeConfig, threads: int) -> TreeBackend:
    return (LbpBackend if config.features == "lbp" else HaarBackend)(config, threads)
