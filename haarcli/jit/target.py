"""The compilation target: the processor, the vector width and the calling convention of compiled kernels."""

import os
from functools import cache
from typing import Any

lazy import llvmlite.binding as llvm

ENTRY_SYMBOL = "haar_kernel"  # the only symbol that a kernel's object file exports
ERROR_RESULT = -(2**63)  # returned for a kernel that raised an exception; no count or index has this value
LANES = 16  # 32-bit lanes in a vector, which is the size of an AVX-512 register and of a cache line
BYTE_LANES = 64  # 8-bit lanes in a vector
BOUNDS_CHECKED = os.environ.get("NUMBA_BOUNDSCHECK", "0") != "0"
# A process that compiles for export has the triple, the CPU and its features here, and cannot run kernels.
TARGET_VARIABLE = "HAAR_EXPORT_TARGET"
_EXPORT_TARGET = os.environ[TARGET_VARIABLE].split(" ") if TARGET_VARIABLE in os.environ else None

_PROBE_IR = """
declare <64 x i8> @llvm.abs.v64i8(<64 x i8>, i1)
define <64 x i8> @probe(<64 x i8> %a) {
  %b = call <64 x i8> @llvm.abs.v64i8(<64 x i8> %a, i1 0)
  ret <64 x i8> %b
}"""
# For each x86 feature, the substrings of the probe's assembly that imply it.
_PROBE_MARKERS = {"avx512bw": ("zmm",), "avx2": ("zmm", "vpabsb\t%ymm"), "ssse3": ("pabsb",)}


@cache
def get_target_cpu() -> tuple[str, str]:
    """Return the host's CPU name and features, unless Numba's environment variables override them."""
    if _EXPORT_TARGET:
        return _EXPORT_TARGET[1], _EXPORT_TARGET[2]
    name = os.environ.get("NUMBA_CPU_NAME")
    features = "" if name else llvm.get_host_cpu_features().flatten()
    return name or llvm.get_host_cpu_name(), os.environ.get("NUMBA_CPU_FEATURES", features)


def get_target_triple() -> str:
    return _EXPORT_TARGET[0] if _EXPORT_TARGET else str(llvm.get_process_triple())


def is_wasm_target() -> bool:
    return get_target_triple().startswith("wasm")


@cache
def has_feature(name: str) -> bool:
    """Return whether the target has the feature `name`.

    LLVM lists no features for a CPU that is given only by name, so they are inferred from its assembly.
    """
    cpu_name, features = get_target_cpu()
    if features or cpu_name == "generic" or not get_target_triple().startswith("x86"):
        return f"+{name}" in features.split(",")
    assembly = create_target_machine().emit_assembly(llvm.parse_assembly(_PROBE_IR))
    return any(marker in assembly for marker in _PROBE_MARKERS[name])


def count_block_lanes(bit_width: int) -> int:
    """Return the lane count of a block of `bit_width`-bit elements: one register, but at least LANES."""
    return BYTE_LANES * 8 // bit_width if has_feature("avx512bw") else LANES


def create_target_machine() -> Any:
    if _EXPORT_TARGET:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()
        target = llvm.Target.from_triple(get_target_triple())
        relocation = "static" if is_wasm_target() else "pic"
        return target.create_target_machine(*get_target_cpu(), opt=3, reloc=relocation, codemodel="default")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(get_target_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(*get_target_cpu(), opt=3, reloc=relocation, jit=True)
