"""numba intrinsics for a vector of 64 float32 values, which occupies four AVX-512 registers.

numba keeps the accumulators of a nested-loop matrix product in registers only if they have such an explicit type.
``offset`` is an index into a flattened contiguous float32 array, and is not bounds-checked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

LANES = 64
#: A decorated function is called without its first parameter, the typing context.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)
#: The signature and the code generator of an intrinsic.
type _Definition = tuple[Any, Callable[..., Any]]


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("VectorType")


VECTOR = VectorType()
extending.register_model(VectorType)(lambda manager, type_: extending.models.PrimitiveModel(manager, type_, _FLOATS))


def _get_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


def _emit_call(builder: Any, name: str, result: Any, values: Any) -> Any:
    type_ = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, type_, name), values)


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> _Definition:
    def build(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(builder.bitcast(_get_address(context, builder, *call), _FLOATS.as_pointer()), align=4)

    return VECTOR(array, types.intp), build


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any) -> _Definition:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_get_address(context, builder, signature, values), _FLOATS.as_pointer())
        builder.store(values[2], address, align=4)

    return types.none(array, types.intp, VECTOR), build


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> _Definition:
    """Prefetch the cache line at ``offset``. An address outside ``array`` is harmless."""

    def build(context: Any, builder: Any, *call: Any) -> None:
        address = builder.bitcast(_get_address(context, builder, *call), cgutils.voidptr_t)
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _INT(0), _INT(2), _INT(1)])

    return types.none(array, types.intp), build


@intrinsic
def broadcast(typing: Any, value: Any) -> _Definition:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.insert_element(_FLOATS(ir.Undefined), values[0], _INT(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))

    return VECTOR(types.float32), build


@intrinsic
def multiply_add(typing: Any, left: Any, right: Any, summand: Any) -> _Definition:
    name = f"llvm.fmuladd.v{LANES}f32"
    return VECTOR(VECTOR, VECTOR, VECTOR), lambda _, builder, __, args: _emit_call(builder, name, _FLOATS, args)


@intrinsic
def multiply(typing: Any, left: Any, right: Any) -> _Definition:
    return VECTOR(VECTOR, VECTOR), lambda _, builder, __, args: builder.fmul(*args)


@intrinsic
def divide(typing: Any, left: Any, right: Any) -> _Definition:
    return VECTOR(VECTOR, VECTOR), lambda _, builder, __, args: builder.fdiv(*args)


@intrinsic
def sqrt(typing: Any, vector: Any) -> _Definition:
    return VECTOR(VECTOR), lambda _, builder, __, args: _emit_call(builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, args)
