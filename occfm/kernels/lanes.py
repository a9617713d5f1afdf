"""Eight float32 numbers that kernels treat as one value: a SIMD register with a lane for each member.

`+ - * /` work lane by lane, and a plain number on either side goes to every lane. The functions here exist
only inside kernels. They become LLVM's portable vector operations, so any CPU runs them.

A **block** is `BLOCK` such values that lie side by side. It takes fewer instructions where registers are
wide, and its sums do not wait for each other. Combined with a block, a single value is repeated to fill it.

Arrays must be in C order. An index into one is never checked, and never counts from the end.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
BLOCK = 4
DOUBLES = 4
"""The count of float64 numbers that `add_multiple` works on."""

Lanes = Any
"""For annotations: the type exists only in compiled code."""

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_WIDE_FLOATS = ir.VectorType(ir.DoubleType(), LANES)
_BITS_OF_ONE = float(0x3F800000)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        super().__init__(name=f"Lanes{count}")
        self.count = count

    @property
    def vector(self) -> Any:
        return ir.VectorType(ir.FloatType(), self.count)


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.vector)


_lanes = _LanesType(LANES)
_block = _LanesType(BLOCK * LANES)


def _widest(argument_types: Sequence[Any]) -> _LanesType:
    return _block if _block in argument_types else _lanes


class _Call:
    """One call while it is compiled: LLVM's builder, and the arguments with their numba types."""

    def __init__(self, context: Any, builder: Any, argument_types: Sequence[Any], values: Any) -> None:
        self.context = context
        self.builder = builder
        self.types = argument_types
        self.values = values

    def lanes(self, position: int) -> Any:
        """An argument as a vector that is as wide as the widest argument."""
        value = self.values[position]
        kind = self.types[position]
        count = _widest(self.types).count
        if not isinstance(kind, _LanesType):
            return self.repeated(self.context.cast(self.builder, value, kind, types.float32), count)
        if kind.count == count:
            return value
        return self.picked(value, [at % LANES for at in range(count)])

    def repeated(self, number: Any, count: int) -> Any:
        """A vector of `count` copies of a number."""
        empty = ir.VectorType(number.type, 1)(ir.Undefined)
        single = self.builder.insert_element(empty, number, ir.IntType(32)(0))
        return self.picked(single, [0] * count)

    def picked(self, vector: Any, positions: Sequence[int]) -> Any:
        """A vector of the items at these positions."""
        mask = ir.VectorType(ir.IntType(32), len(positions))(list(positions))
        return self.builder.shuffle_vector(vector, vector, mask)

    def halved_to(self, count: int) -> Any:
        """The first argument, with its two halves added until it has `count` items."""
        sums = self.lanes(0)
        while sums.type.count > count:
            half = sums.type.count // 2
            sums = self.builder.fadd(self.picked(sums, range(half)), self.picked(sums, range(half, 2 * half)))
        return sums

    def scaled_logarithm(self) -> Any:
        """About 2²³ log₂ of the first argument: a positive float's bits, as an integer, are close to that."""
        bits = self.builder.sitofp(self.builder.bitcast(self.lanes(0), _INTEGERS), _FLOATS)
        return self.builder.fsub(bits, _FLOATS([_BITS_OF_ONE] * LANES))

    def array(self, position: int) -> Any:
        return self.context.make_array(self.types[position])(
            self.context, self.builder, self.values[position]
        )

    def address(self, stop: int | None, pointee: Any) -> Any:
        """A pointer to where `arguments[0][*arguments[1:stop]]` begins."""
        array = self.array(0)
        dimensions = self.types[0].ndim
        given = zip(self.values[1:stop], self.types[1:stop], strict=True)
        index = [self.context.cast(self.builder, value, kind, types.intp) for value, kind in given]
        index += [cgutils.intp_t(0)] * (dimensions - len(index))
        shape = cgutils.unpack_tuple(self.builder, array.shape)
        if dimensions > 1:
            shape[-1] = cgutils.intp_t(LANES)  # As a constant, it saves a multiplication.
        item = cgutils.get_item_pointer2(self.context, self.builder, array.data, shape, None, "C", index)
        return self.builder.bitcast(item, pointee.as_pointer())

    def llvm_function(self, name: str, argument: Any) -> Any:
        """The result of one of LLVM's own functions from a vector to a vector."""
        function_type = ir.FunctionType(_FLOATS, [_FLOATS])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, f"{name}.v{LANES}f32")
        return self.builder.call(function, [argument])


def _primitive(result: Any = None) -> Callable[[Callable[[_Call], Any]], Callable[..., Any]]:
    """Turn a function that emits LLVM code into one that kernels can call.

    `result` is the numba type that it returns. The default is the type of its widest argument.
    """

    def define(emit: Callable[[_Call], Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = cgutils.unpack_tuple(builder, values[0])
            value = emit(_Call(context, builder, tuple(signature.args[0]), arguments))
            return context.get_dummy_value() if result == types.none else value

        def typer(typing_context: Any, *argument_types: Any) -> Any:
            result_type = result or _widest(argument_types)
            return result_type(types.StarArgTuple.from_types(argument_types)), lower

        typer.__name__ = emit.__name__
        typer.__doc__ = emit.__doc__
        return intrinsic(typer)

    return define


def _define_operator(function: Any, instruction: str) -> None:
    """Give an operator a meaning for lanes. It keeps its meaning for every other type."""

    def typer(left: Any, right: Any) -> Any:
        if isinstance(left, _LanesType) or isinstance(right, _LanesType):
            return _widest((left, right))
        return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        call = _Call(context, builder, signature.args, values)
        return getattr(builder, instruction)(call.lanes(0), call.lanes(1), flags=["contract"])

    type_callable(function)(lambda context: typer)
    for operands in (_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType):
        lower_builtin(function, *operands)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.isub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.imul, "fmul")
_define_operator(operator.truediv, "fdiv")


@_primitive(_lanes)
def splat(call: _Call) -> Any:
    """`splat(number)` puts the number in every lane."""
    return call.lanes(0)


@_primitive(_block)
def zero_block(call: _Call) -> Any:
    """`zero_block()` is a block of zeros."""
    return _block.vector(None)


@_primitive(_lanes)
def load(call: _Call) -> Any:
    """`load(array, *index)` reads `array[*index]` from a float32 array whose last axis is the lanes."""
    return call.builder.load(call.address(None, _FLOATS), align=1)


@_primitive()
def load_like(call: _Call) -> Any:
    """`load_like(array, *index, like)` loads a block if `like` is one, so that one kernel serves both."""
    return call.builder.load(call.address(-1, call.types[-1].vector), align=1)


@_primitive(types.none)
def store(call: _Call) -> None:
    """`store(array, *index, lanes)` writes one value or a block, from `array[*index]` on."""
    call.builder.store(call.lanes(-1), call.address(-1, _widest(call.types).vector), align=1)


@_primitive(types.none)
def accumulate(call: _Call) -> None:
    """`accumulate(array, *index, lanes)` adds to a float64 array, for sums too long for float32."""
    builder = call.builder
    address = call.address(-1, _WIDE_FLOATS)
    total = builder.fadd(builder.load(address, align=1), builder.fpext(call.lanes(-1), _WIDE_FLOATS))
    builder.store(total, address, align=1)


@_primitive(types.none)
def add_multiple(call: _Call) -> None:
    """`add_multiple(target, source, factor, at)` adds `factor * source` to `DOUBLES` items from `at` on.

    LLVM leaves a short loop over two arrays scalar, since they might overlap.
    """
    builder = call.builder
    factor, at = call.values[2:]
    pointer = ir.VectorType(ir.DoubleType(), DOUBLES).as_pointer()
    target = builder.bitcast(builder.gep(call.array(0).data, [at]), pointer)
    source = builder.bitcast(builder.gep(call.array(1).data, [at]), pointer)
    term = builder.fmul(call.repeated(factor, DOUBLES), builder.load(source, align=1))
    builder.store(builder.fadd(builder.load(target, align=1), term), target, align=1)


@_primitive(_lanes)
def narrowed(call: _Call) -> Any:
    """`narrowed(array, *index)` is like `load`, from a float64 array."""
    return call.builder.fptrunc(call.builder.load(call.address(None, _WIDE_FLOATS), align=1), _FLOATS)


@_primitive(_lanes)
def folded(call: _Call) -> Any:
    """`folded(block)` is the sum of the block's values. A single value stays as it is."""
    return call.halved_to(LANES)


@_primitive(types.float32)
def total(call: _Call) -> Any:
    """`total(a)` is the sum of the lanes."""
    return call.builder.extract_element(call.halved_to(1), ir.IntType(32)(0))


@_primitive(_lanes)
def larger(call: _Call) -> Any:
    """`larger(a, b)` is the maximum in each lane, and b where a is NaN."""
    first, second = call.lanes(0), call.lanes(1)
    return call.builder.select(call.builder.fcmp_ordered(">", first, second), first, second)


@_primitive(_lanes)
def smaller(call: _Call) -> Any:
    """`smaller(a, b)` is the minimum in each lane, and b where a is NaN."""
    first, second = call.lanes(0), call.lanes(1)
    return call.builder.select(call.builder.fcmp_ordered("<", first, second), first, second)


@_primitive(_lanes)
def magnitude(call: _Call) -> Any:
    """`magnitude(a)` is the absolute value in each lane."""
    return call.llvm_function("llvm.fabs", call.lanes(0))


@_primitive(_lanes)
def root(call: _Call) -> Any:
    """`root(a)` is the square root in each lane."""
    return call.llvm_function("llvm.sqrt", call.lanes(0))


@_primitive(_lanes)
def rough_log2(call: _Call) -> Any:
    """`rough_log2(a)` is within 0.09 of the logarithm to base 2."""
    return call.builder.fmul(call.scaled_logarithm(), _FLOATS([2.0**-23] * LANES))


@_primitive(_lanes)
def rough_power(call: _Call) -> Any:
    """`rough_power(base, exponent)` is within 7% for exponents from 0 to 1, and exactly 1 at exponent 0."""
    builder = call.builder
    exponent = builder.fmul(call.scaled_logarithm(), call.lanes(1))
    bits = builder.fadd(exponent, _FLOATS([_BITS_OF_ONE] * LANES))
    return builder.bitcast(builder.fptosi(bits, _INTEGERS), _FLOATS)
