"""Compilation, caching and invocation of kernels.

This interface does not import Numba. Kernels also import `arrays`, `compiler`, `simd` and `sorting`; the last
three do. A kernel allocates no memory and receives each array as a flat pointer.
"""

lazy from haarcli.jit.calls import (
    CACHE_LINE_BYTES,
    Kernel,
    PackedArguments,
    allocate_aligned,
    get_address,
    load_addresses,
)
lazy from haarcli.jit.compiler import compile_library
lazy from haarcli.jit.records import create_record, create_records, define_record
lazy from haarcli.jit.target import (
    BOUNDS_CHECKED,
    BYTE_LANES,
    ERROR_RESULT,
    LANES,
    TARGET_VARIABLE,
    count_block_lanes,
    get_target_cpu,
    get_target_triple,
    has_feature,
)

__all__ = [
    "BOUNDS_CHECKED",
    "BYTE_LANES",
    "CACHE_LINE_BYTES",
    "ERROR_RESULT",
    "LANES",
    "TARGET_VARIABLE",
    "Kernel",
    "PackedArguments",
    "allocate_aligned",
    "compile_library",
    "count_block_lanes",
    "create_record",
    "create_records",
    "define_record",
    "get_address",
    "get_target_cpu",
    "get_target_triple",
    "has_feature",
    "load_addresses",
]
