"""Training and post-optimisation.

`api.py` runs a job, `class_trainer.py` one class, and `cascade_trainer.py` the stage loop of one view.
Their `tree_` and `fern_` subclasses supply the decisions that differ between the model types. The
subpackages import only those before them in: `config`, `data`, `backends`, `validation`, `postopt`.
"""

lazy from haarcli.training.api import train, train_draft_model
lazy from haarcli.training.checkpoint import load_checkpoint_model
lazy from haarcli.training.config.options import OPTION_CHOICES, OPTION_RANGES
lazy from haarcli.training.results import TrainingResult

__all__ = [
    "OPTION_CHOICES",
    "OPTION_RANGES",
    "TrainingResult",
    "load_checkpoint_model",
    "train",
    "train_draft_model",
]
