"""Model files: OpenCV's two layouts in its three syntaxes, and the project's JSON format."""

lazy from haarcli.model.io.files import (
    ModelSource,
    check_model_output,
    check_model_path,
    is_checkpoint,
    load_model,
    save_model,
)
lazy from haarcli.model.io.json_format import encode_json_model
lazy from haarcli.model.io.opencv_format import encode_opencv_model
lazy from haarcli.model.io.registry import (
    get_opencv_cascade_directory,
    install_opencv_cascades,
    list_model_paths,
    list_named_models,
    list_search_directories,
    resolve_model,
)

__all__ = [
    "ModelSource",
    "check_model_output",
    "check_model_path",
    "encode_json_model",
    "encode_opencv_model",
    "get_opencv_cascade_directory",
    "install_opencv_cascades",
    "is_checkpoint",
    "list_model_paths",
    "list_named_models",
    "list_search_directories",
    "load_model",
    "resolve_model",
    "save_model",
]
