"""The compiled pipeline: a sequence of kernels, called steps, that one native call runs on an image.

Steps exchange arrays through a workspace, which the caller owns. Their kernels import `layout` and `kernels`.
"""

lazy from haarcli.pipeline.boxes import convert_to_rows, create_box_records
lazy from haarcli.pipeline.requests import DEFAULT_REQUEST, Request, ScanLimits, create_request
lazy from haarcli.pipeline.runner import Pipeline, Step, create_placeholder_context, create_placeholder_image
lazy from haarcli.pipeline.workspace import ScratchPool

__all__ = [
    "DEFAULT_REQUEST",
    "Pipeline",
    "Request",
    "ScanLimits",
    "ScratchPool",
    "Step",
    "convert_to_rows",
    "create_box_records",
    "create_placeholder_context",
    "create_placeholder_image",
    "create_request",
]
