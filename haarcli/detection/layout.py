"""The constants of the steps that merge windows into detections."""

from haarcli.geometry.nms import VOTING_RULES
from haarcli.jit import define_record

NO_LABEL = -1  # in the labels of an exclusion, for a group that does not compete

# Consecutive views whose windows pass through one NMS and one threshold.
GROUP = define_record(
    index=int,  # of its thresholds, and the `source` of its boxes
    first_view=int,
    view_count=int,
    rules=VOTING_RULES,
    # A merged weight is `gain` times the `power`-norm of its windows' weights.
    power=float,
    gain=float,
)

GROUP_VIEW = define_record(
    angle=float,
    regresses_angle=int,
    weight_factor=float,  # raises its threshold to the group's; 0 excludes its windows
)
