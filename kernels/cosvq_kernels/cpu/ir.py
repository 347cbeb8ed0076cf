"""Helpers for writing vector code as LLVM IR inside Numba functions. Addresses are plain integers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
Vector = ir.VectorType
Value = Any


class Emitter:
    """An `IRBuilder` with shorthands for the operations that the kernels share."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def offset(self, address: Value, index: Value | int, stride: Value | int = 1) -> Value:
        index, stride = (I64(term) if isinstance(term, int) else term for term in (index, stride))
        return self.add(address, self.mul(index, stride))

    def read(self, value_type: ir.Type, address: Value, offset: int = 0) -> Value:
        return self.load(self.inttoptr(self.offset(address, offset), value_type.as_pointer()), align=1)

    def write(self, value: Value, address: Value, offset: int = 0) -> None:
        self.store(value, self.inttoptr(self.offset(address, offset), value.type.as_pointer()), align=1)

    def allocate_variable(self, initial: Value) -> Value:
        slot = cgutils.alloca_once(self._builder, initial.type)
        self.store(initial, slot)
        return slot

    def loop(self, start: Value, stop: Value) -> Any:
        return cgutils.for_range(self._builder, stop, start=start)

    def call_intrinsic(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, signature, f"llvm.{name}"), arguments)

    def permute(self, vector: Value, lanes: list[int]) -> Value:
        return self.shuffle_vector(vector, vector, Vector(I32, len(lanes))(lanes))

    def splat(self, scalar: Value, count: int) -> Value:
        return self.permute(self.insert_element(Vector(scalar.type, 1)(None), scalar, I32(0)), [0] * count)

    def split_nibbles(self, packed: Value) -> list[Value]:
        return [self.and_(packed, packed.type(15)), self.lshr(packed, packed.type(4))]

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.call_intrinsic(f"fmuladd.v{a.type.count}f32", a.type, a, b, c)

    def prefetch(self, address: Value, offset: int) -> None:
        byte_pointer = self.inttoptr(self.offset(address, offset), I8.as_pointer())
        self.call_intrinsic("prefetch.p0", ir.VoidType(), byte_pointer, I32(0), I32(3), I32(1))


def vector_intrinsic(
    constant_count: int = 0, returns: Any = types.void
) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(emitter, *constants, *values)` callable from Numba as `emit(constants..., (values...))`.

    The first `constant_count` arguments must be compile-time constants. Integer values are cast to int64.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def define_signature(*argument_types: Any) -> Any:
            *literals, value_types = argument_types
            if not all(isinstance(literal, types.Literal) for literal in literals):
                return None

            def generate_code(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> Value:
                values = [
                    context.cast(
                        builder,
                        value,
                        value_type,
                        types.int64 if isinstance(value_type, types.Integer) else value_type,
                    )
                    for value, value_type in zip(
                        cgutils.unpack_tuple(builder, arguments[-1]), value_types, strict=True
                    )
                ]
                result = emit(Emitter(builder), *(literal.literal_value for literal in literals), *values)
                return context.get_dummy_value() if result is None else result

            return returns(*argument_types), generate_code

        # Numba reads the number of arguments from the definition's signature.
        definitions = (
            lambda _, values: define_signature(values),
            lambda _, first, values: define_signature(first, values),
            lambda _, first, second, values: define_signature(first, second, values),
            lambda _, first, second, third, values: define_signature(first, second, third, values),
            lambda _, first, second, third, fourth, values: define_signature(
                first, second, third, fourth, values
            ),
        )
        return intrinsic(prefer_literal=True)(definitions[constant_count])

    return decorate


@intrinsic
def as_pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Cast `address` to a pointer to `dtype`. Unlike an array, it has no wraparound check to block SIMD."""
    result = types.CPointer(dtype.dtype)
    return result(types.int64, dtype), lambda context, builder, _, arguments: builder.inttoptr(
        arguments[0], context.get_value_type(result)
    )
