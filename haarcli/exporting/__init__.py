"""`haar export`: a detector's pipeline, compiled for another target as a C library or WebAssembly."""

lazy from haarcli.exporting.api import export
lazy from haarcli.exporting.targets import TARGET_NAMES

__all__ = ["TARGET_NAMES", "export"]
