"""Eight float32 numbers that kernels treat as one value: a SIMD register with a lane for each member.

`+ - * /` work lane by lane, and a plain number on either side goes to every lane. The functions here exist
only inside kernels. They become LLVM's portable vector operations, so any CPU runs them.

A **block** is `BLOCK` such values that lie side by side. It takes fewer instructions where registers are
wide, and its sums do not wait for each other. Beside a block, one value counts for each part of it.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

LANES, BLOCK = 8, 4
DOUBLES = 4
"""The float64 numbers that `add_multiple` works on."""

Lanes = Any
"""For annotations: the type exists only in compiled code."""

_BITS = ir.VectorType(ir.IntType(32), LANES)
_WIDE = ir.VectorType(ir.DoubleType(), LANES)
_BITS_OF_ONE = float(0x3F800000)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        super().__init__(name=f"Lanes{count}")
        self.count = count

    @property
    def vector(self) -> Any:
        return ir.VectorType(ir.FloatType(), self.count)


_lanes, _block = _LanesType(LANES), _LanesType(BLOCK * LANES)
_VECTOR = _lanes.vector


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.vector)


def _widest(arguments: Any) -> _LanesType:
    return _block if _block in arguments else _lanes


class _Call:
    """One call while it is compiled: LLVM's builder, and the arguments."""

    def __init__(self, context: Any, builder: Any, call_signature: Any, values: Any) -> None:
        self.context, self.builder, self.types, self.values = context, builder, call_signature.args, values

    def lanes(self, position: int) -> Any:
        """As wide as the widest argument."""
        value, kind, count = self.values[position], self.types[position], _widest(self.types).count
        if not isinstance(kind, _LanesType):
            return self.repeated(self.context.cast(self.builder, value, kind, types.float32), count)
        return value if kind.count == count else self.picked(value, [at % LANES for at in range(count)])

    def repeated(self, number: Any, count: int) -> Any:
        alone = ir.VectorType(number.type, 1)(ir.Undefined)
        return self.picked(self.builder.insert_element(alone, number, ir.IntType(32)(0)), [0] * count)

    def picked(self, vector: Any, places: list[int]) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(places))(places))

    def address(self, stop: int | None, pointee: Any) -> Any:
        """Where `arguments[0][*arguments[1:stop]]` begins, in a C-ordered array."""
        builder, kind = self.builder, self.types[0]
        array = self.context.make_array(kind)(self.context, builder, self.values[0])
        given = zip(self.values[1:stop], self.types[1:stop], strict=True)
        index = [self.context.cast(builder, value, source, types.intp) for value, source in given]
        index += [cgutils.intp_t(0)] * (kind.ndim - len(index))
        shape = cgutils.unpack_tuple(builder, array.shape)
        if kind.ndim > 1:
            shape[-1] = cgutils.intp_t(LANES)
        item = cgutils.get_item_pointer2(self.context, builder, array.data, shape, None, "C", index)
        return builder.bitcast(item, pointee.as_pointer())

    def data(self, position: int) -> Any:
        kind, value = self.types[position], self.values[position]
        return self.context.make_array(kind)(self.context, self.builder, value).data

    def llvm(self, name: str, result: Any, *arguments: Any) -> Any:
        shape = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, shape, name), arguments)


def _register(function: Any, result: Any, emit: Callable[[_Call], Any], *patterns: tuple[Any, ...]) -> None:
    """Without a `result`, it is of the widest argument's type."""

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            if patterns and not {_lanes, _block} & set(arguments):
                return None
            return signature(result or _widest(arguments), *arguments)

    def lower(context: Any, builder: Any, call_signature: Any, values: Any) -> Any:
        value = emit(_Call(context, builder, call_signature, values))
        return context.get_dummy_value() if result == types.none else value

    infer_global(function, types.Function(Typing))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *pattern)(lower)


def _primitive(result: Any = None) -> Callable[[Callable[[_Call], Any]], Callable[..., Any]]:
    """Turn a function that emits LLVM code into one that kernels can call."""

    def define(emit: Callable[[_Call], Any]) -> Callable[..., Any]:
        _register(emit, result, emit)
        return emit

    return define


def _arithmetic(instruction: str, *operators: Any) -> None:
    def emit(call: _Call) -> Any:
        return getattr(call.builder, instruction)(call.lanes(0), call.lanes(1), flags=["contract"])

    patterns = (_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)
    for function in operators:
        _register(function, None, emit, *patterns)


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul, operator.imul)
_arithmetic("fdiv", operator.truediv)


@_primitive(_lanes)
def splat(call: _Call) -> Any:
    """`splat(number)`: the number in every lane."""
    return call.lanes(0)


@_primitive(_lanes)
def load(call: _Call) -> Any:
    """`load(array, *index)`, from a float32 array whose last axis is the lanes."""
    return call.builder.load(call.address(None, _VECTOR), align=1)


@_primitive(_block)
def zero_block(call: _Call) -> Any:
    return _block.vector(None)


@_primitive()
def load_like(call: _Call) -> Any:
    """`load_like(array, *index, like)` loads a block if `like` is one, so that one kernel serves both."""
    return call.builder.load(call.address(-1, call.types[-1].vector), align=1)


@_primitive(_lanes)
def folded(call: _Call) -> Any:
    """`folded(block)`: the sum of its parts. A single value stays as it is."""
    total = call.lanes(0)
    while (half := total.type.count // 2) >= LANES:
        total = call.builder.fadd(*(call.picked(total, list(range(at, at + half))) for at in (0, half)))
    return total


@_primitive(types.none)
def store(call: _Call) -> None:
    """`store(array, *index, lanes)`."""
    call.builder.store(call.lanes(-1), call.address(-1, _widest(call.types).vector), align=1)


@_primitive(types.none)
def add_multiple(call: _Call) -> None:
    """`add_multiple(target, source, factor, at)`: `target += factor * source` on `DOUBLES` items from `at`.

    LLVM leaves a short loop over two arrays scalar, since they might overlap.
    """
    builder, vector = call.builder, ir.VectorType(ir.DoubleType(), DOUBLES).as_pointer()
    target, source = (
        builder.bitcast(builder.gep(call.data(position), [call.values[3]]), vector) for position in (0, 1)
    )
    term = builder.fmul(call.repeated(call.values[2], DOUBLES), builder.load(source, align=1))
    builder.store(builder.fadd(builder.load(target, align=1), term), target, 1)


@_primitive(types.none)
def accumulate(call: _Call) -> None:
    """`accumulate(array, *index, lanes)` adds to a float64 array, for sums too long for float32."""
    builder, address = call.builder, call.address(-1, _WIDE)
    builder.store(
        builder.fadd(builder.load(address, align=1), builder.fpext(call.lanes(-1), _WIDE)), address, 1
    )


@_primitive(_lanes)
def larger(call: _Call) -> Any:
    """`larger(a, b)`, which is b where a is NaN."""
    first, second = call.lanes(0), call.lanes(1)
    return call.builder.select(call.builder.fcmp_ordered(">", first, second), first, second)


@_primitive(_lanes)
def smaller(call: _Call) -> Any:
    """`smaller(a, b)`, which is b where a is NaN."""
    first, second = call.lanes(0), call.lanes(1)
    return call.builder.select(call.builder.fcmp_ordered("<", first, second), first, second)


@_primitive(_lanes)
def magnitude(call: _Call) -> Any:
    """`magnitude(a)`: the absolute value."""
    return call.llvm(f"llvm.fabs.v{LANES}f32", _VECTOR, call.lanes(0))


@_primitive(_lanes)
def root(call: _Call) -> Any:
    """`root(a)`: the square root."""
    return call.llvm(f"llvm.sqrt.v{LANES}f32", _VECTOR, call.lanes(0))


@_primitive(_lanes)
def rough_power(call: _Call) -> Any:
    """`rough_power(base, exponent)` within 7%, for exponents from 0 to 1, and exactly 1 at exponent 0.

    The bits of a positive float, read as an integer, are close to a linear function of its logarithm.
    """
    builder, one = call.builder, _VECTOR([_BITS_OF_ONE] * LANES)
    logarithm = builder.fsub(builder.sitofp(builder.bitcast(call.lanes(0), _BITS), _VECTOR), one)
    bits = builder.fadd(builder.fmul(logarithm, call.lanes(1)), one)
    return builder.bitcast(builder.fptosi(bits, _BITS), _VECTOR)
