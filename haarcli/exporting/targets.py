"""The processors and operating systems that a model can be exported for."""

from typing import NamedTuple

lazy from haarcli.jit import get_target_cpu, get_target_triple

NATIVE = "native"
_AVX2 = "x86-64-v3", "+avx2,+ssse3"  # the features repeat those of the CPU that `has_feature` is asked for


class Target(NamedTuple):
    triple: str  # LLVM's
    cpu: str
    features: str
    linker_target: str  # Zig's

    @property
    def is_web(self) -> bool:
        return self.triple.startswith("wasm")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def is_macos(self) -> bool:
        return "apple" in self.triple

    @property
    def checks_for_avx2(self) -> bool:
        return (self.cpu, self.features) == _AVX2

    def format_library_name(self, name: str) -> str:
        """Return the file name of the shared library, or of the WebAssembly module."""
        if self.is_web or self.is_windows:
            return f"{name}.wasm" if self.is_web else f"{name}.dll"
        return f"lib{name}.dylib" if self.is_macos else f"lib{name}.so"


_TARGETS = {
    "x86_64-linux": Target("x86_64-unknown-linux-gnu", *_AVX2, "x86_64-linux-gnu.2.17"),
    "aarch64-linux": Target("aarch64-unknown-linux-gnu", "generic", "+neon", "aarch64-linux-gnu.2.17"),
    "armv7-linux": Target("armv7-unknown-linux-gnueabihf", "cortex-a9", "+neon", "arm-linux-gnueabihf.2.17"),
    "x86_64-windows": Target("x86_64-w64-windows-gnu", *_AVX2, "x86_64-windows-gnu"),
    "aarch64-macos": Target("arm64-apple-macosx11.0", "apple-m1", "+neon", "aarch64-macos.11.0"),
    "wasm32": Target("wasm32-unknown-unknown", "generic", "+simd128", "wasm32-wasi"),
}
TARGET_NAMES = (NATIVE, *_TARGETS)


def get_target(name: str) -> Target:
    return Target(get_target_triple(), *get_target_cpu(), NATIVE) if name == NATIVE else _TARGETS[name]
