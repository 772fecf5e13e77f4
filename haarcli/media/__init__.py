"""Image and video I/O, and pixel operations on rotated boxes."""

lazy from haarcli.media.box_operations import (
    COLOURS,
    Colour,
    build_montage,
    crop_upright,
    draw_box,
    extract_box,
    extract_boxes,
    resize_image,
)
lazy from haarcli.media.formats import (
    IMAGE_SUFFIXES,
    OUTPUT_SUFFIXES,
    VIDEO_SUFFIXES,
    MediaType,
    NotMediaError,
)
lazy from haarcli.media.frame import (
    MAX_PIXEL_COUNT,
    Frame,
    PixelEdit,
    check_pixel_count,
    convert_to_colour,
    convert_to_gray,
)
lazy from haarcli.media.frame_sampling import are_visibly_distinct, sample_distinct_frames
lazy from haarcli.media.frame_skipping import skip_frames
lazy from haarcli.media.image_reader import (
    EncodedImage,
    convert_pillow_image,
    read_image,
    read_image_size,
    read_raster,
)
lazy from haarcli.media.masks import MaskShape, apply_mask, check_mask_type
lazy from haarcli.media.output import encode_image, write_frames, write_image
lazy from haarcli.media.raster import convert_to_8_bit
lazy from haarcli.media.sources import (
    Source,
    find_previous_outputs,
    is_stream_url,
    list_files,
    list_images,
    open_camera,
    open_file,
    open_pipe,
    open_source,
    read_frames,
    walk_directory,
)

__all__ = [
    "COLOURS",
    "IMAGE_SUFFIXES",
    "MAX_PIXEL_COUNT",
    "OUTPUT_SUFFIXES",
    "VIDEO_SUFFIXES",
    "Colour",
    "EncodedImage",
    "Frame",
    "MaskShape",
    "MediaType",
    "NotMediaError",
    "PixelEdit",
    "Source",
    "apply_mask",
    "are_visibly_distinct",
    "build_montage",
    "check_mask_type",
    "check_pixel_count",
    "convert_pillow_image",
    "convert_to_8_bit",
    "convert_to_colour",
    "convert_to_gray",
    "crop_upright",
    "draw_box",
    "encode_image",
    "extract_box",
    "extract_boxes",
    "find_previous_outputs",
    "is_stream_url",
    "list_files",
    "list_images",
    "open_camera",
    "open_file",
    "open_pipe",
    "open_source",
    "read_frames",
    "read_image",
    "read_image_size",
    "read_raster",
    "resize_image",
    "sample_distinct_frames",
    "skip_frames",
    "walk_directory",
    "write_frames",
    "write_image",
]
