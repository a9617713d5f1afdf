"""Turns a typed kernel into less LLVM code than numba would, which is then quicker to write and to optimise.

numba gives each variable a stack slot, copies a whole named tuple out of its slot to reach one field, and
copies an array's header into another slot to reach one item. LLVM then takes all of that out again.
"""

import operator
from collections import Counter
from typing import Any

from llvmlite import ir as llvm
from numba.core import cgutils, ir, types
from numba.core.analysis import compute_cfg_from_blocks, compute_use_defs, must_use_alloca
from numba.core.imputils import lower_builtin
from numba.core.lowering import Lower
from numba.core.types.containers import BaseTuple
from numba.core.types.misc import VarArg, unliteral
from numba.core.typing.templates import signature
from numba.cpython.builtins import do_minmax
from numba.np.arrayobj import load_item, store_item


class _Builder(llvm.IRBuilder):  # type: ignore[misc]
    def extract_value(self, agg: Any, idx: Any, name: str = "") -> Any:
        """A field that was put in by this function needs no instruction to get it out."""
        place = list(idx) if isinstance(idx, tuple | list) else [idx]
        source = agg
        while isinstance(source, llvm.InsertValue) and len(source.indices) == len(place) == 1:
            if source.indices[0] == place[0]:
                return source.value
            source = source.aggregate
        return super().extract_value(agg, idx, name)


class KernelLower(Lower):  # type: ignore[misc]
    def setup_function(self, fndesc: Any) -> None:
        super().setup_function(fndesc)
        self.builder.__class__ = _Builder

    def lower_normal_function(self, fndesc: Any) -> None:
        super().lower_normal_function(fndesc)
        _drop_unused_tuples(self.function)

    def _find_singly_assigned_variable(self) -> None:
        """These get no slot. Blocks are lowered in order, so the assignment must also come first in that."""
        if self.context.enable_nrt:
            super()._find_singly_assigned_variable()
            return
        blocks = self.func_ir.blocks
        assigned = [(each.target.name, at) for at in blocks for each in blocks[at].find_insts(ir.Assign)]
        counts, home = Counter(name for name, _ in assigned), dict(assigned)
        plain = {name for name, count in counts.items() if count == 1} - must_use_alloca(blocks)
        dominators = compute_cfg_from_blocks(blocks).dominators()
        for at, used in compute_use_defs(blocks).usemap.items():
            plain -= {name for name in used & plain if home[name] >= at or home[name] not in dominators[at]}
        self._singly_assigned_vars, self._blk_local_varmap = plain, dict[str, Any]()

    def lower_block(self, block: Any) -> None:
        self.pre_block(block)
        for statement in block.body:
            self.loc = statement.loc
            self.lower_inst(statement)
        self.post_block(block)

    def lower_getitem(self, resty: Any, expr: Any, value: Any, index: Any, typed: Any) -> Any:
        if (item := self._item(value, index)) is None:
            return super().lower_getitem(resty, expr, value, index, typed)
        array = self.typeof(value.name)
        loaded = load_item(self.context, self.builder, array, item)
        return self.context.cast(self.builder, loaded, array.dtype, resty)

    def lower_setitem(self, target_var: Any, index_var: Any, value_var: Any, typed: Any) -> None:
        is_number = isinstance(self.typeof(value_var.name), types.Number | types.Boolean)
        if not is_number or (item := self._item(target_var, index_var)) is None:
            super().lower_setitem(target_var, index_var, value_var, typed)
            return
        array, value = self.typeof(target_var.name), self._cast_var(value_var, typed.args[2])
        value = self.context.cast(self.builder, value, typed.args[2], array.dtype)
        store_item(self.context, self.builder, array, value, item)

    def _item(self, array_variable: Any, index_variable: Any) -> Any:
        """The address of `array[index]` if that is one number. An index does not count from the end, which
        would cost three more instructions each time."""
        context, builder = self.context, self.builder
        kind, index_kind = self.typeof(array_variable.name), self.typeof(index_variable.name)
        is_tuple = isinstance(index_kind, BaseTuple)
        kinds = list(index_kind) if is_tuple else [index_kind]
        if (
            not isinstance(kind, types.Array)
            or not isinstance(kind.dtype, types.Number | types.Boolean)
            or len(kinds) != kind.ndim
            or not all(isinstance(each, types.Integer) for each in kinds)
        ):
            return None
        array, index = self.loadvar(array_variable.name), self.loadvar(index_variable.name)
        model = context.data_model_manager[kind]
        shape, strides = (
            cgutils.unpack_tuple(builder, model.get(builder, array, part)) for part in ("shape", "strides")
        )
        given = cgutils.unpack_tuple(builder, index) if is_tuple else [index]
        place = [context.cast(builder, *each, types.intp) for each in zip(given, kinds, strict=True)]
        data, checked = model.get(builder, array, "data"), context.enable_boundscheck
        return cgutils.get_item_pointer2(
            context, builder, data, shape, strides, kind.layout, place, boundscheck=checked
        )


def _drop_unused_tuples(function: Any) -> None:
    """Most are built from the arguments only to be taken apart, and each step would print their long type."""
    building = (llvm.InsertValue, llvm.ExtractValue)
    instructions = [each for block in function.blocks for each in block.instructions]
    queue = [each for each in instructions if not isinstance(each, building)]
    used = set(map(id, queue))
    while queue:
        user = queue.pop()
        operands = (
            [value for value, _ in user.incomings] if isinstance(user, llvm.PhiInstr) else user.operands
        )
        fresh = [each for each in operands if isinstance(each, building) and id(each) not in used]
        used.update(map(id, fresh))
        queue += fresh
    for block in function.blocks:
        block.instructions = [each for each in block.instructions if id(each) in used]


def extreme_signature(typing: Any, arguments: Any) -> Any:
    """Of `min` or `max` on plain numbers, for each mix of which numba would compile a function. Or None."""
    kinds = [unliteral(each) for each in arguments]
    if len(kinds) > 1 and all(isinstance(kind, types.Integer | types.Float) for kind in kinds):
        return signature(typing.unify_types(*kinds), *kinds)
    return None


def _extreme(comparison: Any) -> Any:
    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return do_minmax(context, builder, call.args, values, comparison)

    return lower_builtin(lower, VarArg(types.Number))(lower)


EXTREMES = {min: _extreme(operator.lt), max: _extreme(operator.gt)}
