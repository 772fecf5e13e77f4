"""Detection over many sources: finding inputs, assigning output paths, and the multithreaded pipeline."""

lazy from haarcli.batch.destinations import Destinations
lazy from haarcli.batch.inputs import Inputs, find_inputs
lazy from haarcli.batch.labelled_boxes import LabelledBoxes
lazy from haarcli.batch.pipeline import BatchPipeline, FrameResult, RenderOptions, SourceError

__all__ = [
    "BatchPipeline",
    "Destinations",
    "FrameResult",
    "Inputs",
    "LabelledBoxes",
    "RenderOptions",
    "SourceError",
    "find_inputs",
]
