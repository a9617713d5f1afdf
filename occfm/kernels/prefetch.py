"""A hint to the CPU, for kernels that know which memory they will need next."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from occfm.kernels.arrays import CACHE_LINE


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing: Any, array: Any, row: Any, line: Any) -> Any:
    """`prefetch(array, row, line)` starts to bring that line of `array[row]` into the cache.

    It never faults, so the place may lie outside the array. The line stops short of the first level, which
    has room for little more than the example in hand.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = context.make_array(array)(context, builder, values[0])
        rows, lines = (context.cast(builder, values[at], signature.args[at], types.intp) for at in (1, 2))
        to_row = builder.mul(rows, builder.extract_value(given.strides, 0))
        offset = builder.add(to_row, builder.mul(lines, cgutils.intp_t(CACHE_LINE)))
        address = builder.gep(builder.bitcast(given.data, cgutils.voidptr_t), [offset])
        arguments = [address, *map(cgutils.int32_t, (0, 2, 1))]  # To read, into level 2, and as data.
        shape = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0"), arguments)
        return context.get_dummy_value()

    return types.none(array, row, line), emit
