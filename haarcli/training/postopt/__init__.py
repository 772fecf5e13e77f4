"""Post-optimisation of a trained model.

There are two tasks, `fine_tuning.py` and `suppression.py`. Either runs on a `ViewOptimiser`, or, for a hard
cascade with enough data, stage by stage in `stagewise.py`.
"""

lazy from haarcli.training.postopt.api import postopt

__all__ = ["postopt"]
