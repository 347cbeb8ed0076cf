"""The instruction sets that the integer kernels are built for, and their detection."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache

from llvmlite import binding
from numba.core.registry import cpu_target

from .ir import I8, I16, I32, Emitter, Value, Vector

PORTABLE = "portable"


@dataclass(frozen=True)
class Target(ABC):
    width: int  # bytes in a register
    has_dot: bool  # sums four byte products into 32 bits in one instruction; others sum two into 16

    @abstractmethod
    def is_supported(self, triple: str, cpu: str, features: str) -> bool:
        """Return whether LLVM's target machine has this instruction set."""

    @abstractmethod
    def shuffle(self, emit: Emitter, table: Value, nibbles: Value) -> Value:
        """Emit table[nibbles], where the 16-byte table is repeated across the register."""

    @abstractmethod
    def add_products(self, emit: Emitter, sums: Value, weights: Value, x: Value) -> Value:
        """Add the products of the bytes `weights` (0 to 127) and `x` (signed) to `sums`."""

    def split_selectors(self, emit: Emitter, packed: Value) -> list[Value]:
        """Return the low and high nibbles of `packed` as operands of `shuffle`. Bits 3 and 7 must be 0."""
        return emit.split_nibbles(packed)

    def widen(self, emit: Emitter, sums: Value) -> Value:
        """Convert the `sums` of `add_products` to 32-bit lanes."""
        return sums if self.has_dot else self.multiply_words(emit, sums, sums.type(1))

    def multiply_words(self, emit: Emitter, a: Value, b: Value) -> Value:
        return multiply_words_portable(emit, a, b)


def multiply_words_portable(emit: Emitter, a: Value, b: Value) -> Value:
    """Multiply signed 16-bit lanes and add adjacent pairs into 32-bit lanes, like `pmaddwd`."""
    count = a.type.count
    products = emit.mul(*(emit.sext(operand, Vector(I32, count)) for operand in (a, b)))
    return emit.add(*(emit.permute(products, list(range(first, count, 2))) for first in (0, 1)))


@dataclass(frozen=True)
class X86(Target):
    features: tuple[str, ...]

    def is_supported(self, triple: str, cpu: str, features: str) -> bool:
        return all(f"+{feature}" in features.split(",") for feature in self.features)

    def _get_intrinsic_name(self, name: str) -> str:
        return f"x86.avx512.{name}.512" if self.width == 64 else f"x86.avx2.{name}"

    def shuffle(self, emit: Emitter, table: Value, nibbles: Value) -> Value:
        return emit.call_intrinsic(
            self._get_intrinsic_name("pshuf.b"), Vector(I8, self.width), table, nibbles
        )

    def split_selectors(self, emit: Emitter, packed: Value) -> list[Value]:
        """`pshufb` ignores bits 4 to 6, so neither result needs a mask."""
        words = emit.bitcast(packed, Vector(I16, self.width // 2))
        return [packed, emit.bitcast(emit.lshr(words, words.type(4)), packed.type)]

    def add_products(self, emit: Emitter, sums: Value, weights: Value, x: Value) -> Value:
        if not self.has_dot:
            name = self._get_intrinsic_name("pmaddubs.w" if self.width == 64 else "pmadd.ub.sw")
            return emit.add(sums, emit.call_intrinsic(name, Vector(I16, self.width // 2), weights, x))
        if binding.llvm_version_info[0] < 22:  # the operands were declared as 32-bit lanes
            weights, x = (emit.bitcast(operand, sums.type) for operand in (weights, x))
        return emit.call_intrinsic(f"x86.avx512.vpdpbusd.{self.width * 8}", sums.type, sums, weights, x)

    def multiply_words(self, emit: Emitter, a: Value, b: Value) -> Value:
        name = self._get_intrinsic_name("pmaddw.d" if self.width == 64 else "pmadd.wd")
        return emit.call_intrinsic(name, Vector(I32, self.width // 4), a, b)


_DOT_PROBE = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @probe(<16 x i8> %a, <16 x i8> %b) {
  %x = sext <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}"""


class Neon(Target):
    def is_supported(self, triple: str, cpu: str, features: str) -> bool:
        """An ARM CPU name implies features that `features` omits, so test whether LLVM emits `sdot`."""
        if not triple.startswith(("aarch64", "arm64")):
            return False
        machine = binding.Target.from_triple(triple).create_target_machine(cpu, features)
        return "sdot" in machine.emit_assembly(binding.parse_assembly(_DOT_PROBE))

    def shuffle(self, emit: Emitter, table: Value, nibbles: Value) -> Value:
        return emit.call_intrinsic("aarch64.neon.tbl1.v16i8", table.type, table, nibbles)

    def add_products(self, emit: Emitter, sums: Value, weights: Value, x: Value) -> Value:
        return emit.call_intrinsic("aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights, x)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw")
# Fastest first.
TARGETS = {
    "avx512_vnni": X86(64, True, (*_AVX512, "avx512vnni")),
    "avx512": X86(64, False, _AVX512),
    "avx2_vnni": X86(32, True, (*_AVX2, "avxvnni")),
    "avx2": X86(32, False, _AVX2),
    "neon_dot": Neon(16, True),
}


def list_available_targets() -> list[str]:
    # Query Numba's target, not the CPU: LLVM aborts the process on an intrinsic of a disabled feature.
    machine = cpu_target.target_context.codegen().magic_tuple()
    return [*(name for name, target in TARGETS.items() if target.is_supported(*machine)), PORTABLE]


@cache
def get_default_target() -> str:
    available = list_available_targets()
    name = os.environ.get("COSVQ_CPU_KERNEL") or available[0]
    if name not in available:
        raise ValueError(f"COSVQ_CPU_KERNEL must be one of {available} on this CPU, got {name!r}")
    return name
