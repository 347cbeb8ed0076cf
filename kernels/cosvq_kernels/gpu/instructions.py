"""The two PTX instructions that the kernels use, with emulations for Triton's interpreter."""

import triton
import triton.language as tl

EMULATED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def permute_bytes_emulated(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    result = 0
    for i in tl.static_range(4):
        nibble = selector >> 4 * i
        byte = tl.where(nibble & 4 == 0, low, high) >> (nibble & 3) * 8 & 255
        result |= tl.where(nibble & 8 == 0, byte, (byte >> 7) * 255) << 8 * i
    return result


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i of the result is the byte of `high:low` that nibble i of `selector` selects.

    A nibble of 8 or more replicates that byte's sign bit. All values are int32.
    """
    if EMULATED:
        result = permute_bytes_emulated(low, high, selector)
    else:
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
        )
    return result


@triton.jit
def dot4_emulated(first: tl.tensor, second: tl.tensor, weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    total += (first << 16 >> 16) * (weights << 24 >> 24) + (first >> 16) * (weights << 16 >> 24)
    return total + (second << 16 >> 16) * (weights << 8 >> 24) + (second >> 16) * (weights >> 24)


@triton.jit
def dot4(first: tl.tensor, second: tl.tensor, weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return total + (the four int16 of `second:first`) · (the four int8 of `weights`), all as int32."""
    if EMULATED:
        total = dot4_emulated(first, second, weights, total)
    else:
        total = tl.inline_asm_elementwise(
            "dp2a.lo.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [first, weights, total], tl.int32, True, 1
        )
        total = tl.inline_asm_elementwise(
            "dp2a.hi.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [second, weights, total], tl.int32, True, 1
        )
    return total
