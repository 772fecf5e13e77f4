"""What the format readers have in common: record types, parsing, path resolution, shapes and splits."""
