"""Reading and writing labelled data sets. Every format is read as a list of `LabelledImage`."""

lazy from haarcli.datasets.coco_entries import create_annotation, create_image_entry, format_relative_path
lazy from haarcli.datasets.coco_merging import read_document
lazy from haarcli.datasets.common.annotations import DEFAULT_CLASS, NO_BOXES, LabelledImage, class_names
lazy from haarcli.datasets.common.parsing import WarningLimiter, normalise_name, quote_text
lazy from haarcli.datasets.common.paths import is_image
lazy from haarcli.datasets.filtering import (
    MAX_CLASSES_SHOWN,
    MAX_DEGENERATE_SIDE,
    LabelFilter,
    is_valid_object,
    parse_class_names,
    select_complete_images,
)
lazy from haarcli.datasets.formats.vec import MAX_SAMPLE_SIDE, VEC_OUTPUT_TYPE, write_vec
lazy from haarcli.datasets.reader import read_backgrounds, read_labels
lazy from haarcli.datasets.writers import (
    FRAME_DIRECTORY_SUFFIX,
    CocoWriter,
    ImageDetections,
    YoloWriter,
    create_label_writer,
    format_frame_name,
    get_frame_root,
    parse_frame_index,
    write_labels,
)

__all__ = [
    "DEFAULT_CLASS",
    "FRAME_DIRECTORY_SUFFIX",
    "MAX_CLASSES_SHOWN",
    "MAX_DEGENERATE_SIDE",
    "MAX_SAMPLE_SIDE",
    "NO_BOXES",
    "VEC_OUTPUT_TYPE",
    "CocoWriter",
    "ImageDetections",
    "LabelFilter",
    "LabelledImage",
    "WarningLimiter",
    "YoloWriter",
    "class_names",
    "create_annotation",
    "create_image_entry",
    "create_label_writer",
    "format_frame_name",
    "format_relative_path",
    "get_frame_root",
    "is_image",
    "is_valid_object",
    "normalise_name",
    "parse_class_names",
    "parse_frame_index",
    "quote_text",
    "read_backgrounds",
    "read_document",
    "read_labels",
    "select_complete_images",
    "write_labels",
    "write_vec",
]
