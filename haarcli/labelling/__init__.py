"""`haar label`: a local page for drawing boxes, with a model that trains in the background and suggests more.

`server.py` translates HTTP to calls on a `LabellingProject`, which joins three parts. `store.py` keeps the
labels and their file, `learner.py` trains drafts, and `suggester.py` runs them. The last two compute in
child processes, so that no request waits for the GIL.
"""

lazy from haarcli.labelling.project import LabellingProject
lazy from haarcli.labelling.server import LabellingServer

__all__ = ["LabellingProject", "LabellingServer"]
