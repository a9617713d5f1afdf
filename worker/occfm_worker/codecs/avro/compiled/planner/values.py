"""Plans what happens to a single value: it is read into the registers, converted, and given to its uses.

A value's **kind** is Avro's name for its type, or its logical type where that changes what the bytes mean.
"""

from typing import Any

from occfm.features import keys
from occfm.features.mapping import MappedField
from occfm.features.signature import Kind, wildcard_of
from occfm.features.values import as_text
from occfm_worker.codecs.avro.compiled.instructions import (
    DATA,
    INCUMBENT,
    LABEL,
    PROPENSITY,
    WEIGHT,
    Add,
    Convert,
    Flow,
    Name,
    Read,
    Row,
    float_operand,
    hash_operand,
)
from occfm_worker.codecs.avro.compiled.machine.readings import ITEM_SHIFT, Value, time_value
from occfm_worker.codecs.avro.compiled.machine.times import PART_VALUES, PARTS, offsets_of
from occfm_worker.codecs.avro.compiled.planner.naming import NamePlanner
from occfm_worker.codecs.avro.compiled.planner.program import Program
from occfm_worker.codecs.avro.compiled.planner.uses import (
    Column,
    ColumnUse,
    EntryUse,
    FeatureUse,
    InRegister,
    KeyUse,
    SlotUse,
    TimePartUse,
    Use,
    WhereUse,
)
from occfm_worker.codecs.avro.wire import EXACT_INTEGERS, EXACT_POWERS_OF_TEN
from occfm_worker.codecs.avro.writer_schema import Node, logical_type, type_of
from occfm_worker.codecs.mapping import Mapping
from occfm_worker.codecs.record import LARGEST_WEIGHT, NANOSECONDS, outcome_range
from occfm_worker.logical_types import TIME_UNITS

_INTEGERS = ("int", "long")
_DECIMALS = ("decimal", "big-decimal")
_REALS = ("float", "double", *_DECIMALS)
_NUMBERS = _INTEGERS + _REALS
_LOGICAL_KINDS = (*_DECIMALS, "uuid")
_READS = {
    "int": Read.LONG,
    "long": Read.LONG,
    "float": Read.FLOAT,
    "double": Read.DOUBLE,
    "string": Read.STRING,
    "bytes": Read.BYTES,
}
_DIGITS_OF_EXACT_INTEGERS = len(str(EXACT_INTEGERS))


class ValuePlanner:
    """Emits the instructions for values that hold no others. `lacks_length` is that of `WriterSchema`."""

    def __init__(self, program: Program, names: NamePlanner, mapping: Mapping, lacks_length: bool) -> None:
        self._program = program
        self._names = names
        self._mapping = mapping
        self._lacks_length = lacks_length

    def plan(self, node: Node, uses: list[Use]) -> None:
        """Reads a value of this type and serves its uses. A path that leads further in finds nothing."""
        kind = logical_type(node) if logical_type(node) in _LOGICAL_KINDS else type_of(node)
        uses = [use for use in uses if not use.path]
        if kind == "null":
            if any(isinstance(use, KeyUse | EntryUse) for use in uses):
                self._program.emit(Flow.DEFER)
            return
        self._read(node)
        if uses and kind in _DECIMALS:
            self._decimal_to_number(node)
        self.serve(kind, uses, TIME_UNITS.get(logical_type(node), ""))

    def plan_constant(self, value: Any, uses: list[Use]) -> None:
        """Serves the uses of a default, which is not in the bytes."""
        program = self._program
        if not isinstance(value, bool | int | float | str) or (
            isinstance(value, int) and abs(value) >= 2**63
        ):
            if uses:
                program.emit(Flow.DEFER)
            return
        if isinstance(value, bool | str):
            program.emit_text(str(as_text(value)))
        if isinstance(value, float):
            program.emit(Read.CONSTANT_REAL, float_operand(value))
        elif isinstance(value, int):
            program.emit(Read.CONSTANT_NUMBER, int(value))
        kind = {bool: "boolean", int: "long", float: "double", str: "string"}[type(value)]
        self.serve(kind, [use for use in uses if not use.path])

    def plan_scaled_decimal(self, fields: list[Node], uses: list[Use]) -> None:
        """Likewise for Debezium's record of a scale and unscaled bytes, which fill different registers."""
        for node in fields:
            self._read(node)
        if any(logical_type(node) in _LOGICAL_KINDS for node in fields):
            self._program.emit(Flow.DEFER)
        else:
            self._program.emit(Convert.SCALED_DECIMAL_TO_NUMBER)
        self.serve("decimal", uses)

    def serve(self, kind: str, uses: list[Use], unit: str = "") -> None:
        """Converts the value in the registers to the forms that its uses need, and then gives it to each.

        `unit` is that of a logical type of times.
        """
        if any(self._needs_text(use, kind) for use in uses):
            self._to_text(kind, is_condition=any(isinstance(use, WhereUse) for use in uses))
        for use in uses:
            if not self._try_to_serve(use, kind, unit):
                self._program.emit(Flow.DEFER)

    def set_label(self, label: int) -> None:
        """Gives the row a label that does not depend on the message."""
        self._program.emit(Read.CONSTANT_NUMBER, label)
        self._set_number(LABEL, 0, 1)

    def _read(self, node: Node) -> None:
        program = self._program
        match type_of(node):
            case "fixed":
                program.emit(Read.FIXED, node["size"])
            case "bytes" if self._lacks_length:
                program.emit(Read.REST)
            case "boolean":
                program.emit(Read.BOOLEAN, program.table_of_texts(["false", "true"]))
            case "enum":
                program.emit(Read.ENUM, program.table_of_texts(node["symbols"]), len(node["symbols"]))
            case primitive:
                program.emit(_READS[primitive])

    def _decimal_to_number(self, decimal: Node) -> None:
        if logical_type(decimal) == "big-decimal":
            self._program.emit(Convert.BIG_DECIMAL_TO_NUMBER)
        elif decimal["scale"] > EXACT_POWERS_OF_TEN:
            self._program.emit(Flow.DEFER)
        else:
            # fastavro rounds an integer with more digits than the precision, so that one is deferred too.
            digits = min(decimal["precision"], _DIGITS_OF_EXACT_INTEGERS)
            bound = min(10**digits, EXACT_INTEGERS)
            self._program.emit(Convert.DECIMAL_TO_NUMBER, bound, float_operand(10.0 ** decimal["scale"]))

    def _needs_text(self, use: Use, kind: str) -> bool:
        match use:
            case FeatureUse():
                return _is_category(use, kind)
            case ColumnUse():
                return use.column == "label" and bool(self._mapping.positive)
        return isinstance(use, SlotUse | WhereUse)

    def _to_text(self, kind: str, is_condition: bool) -> None:
        """Strings, enums and booleans are read as text already."""
        if kind in _INTEGERS:
            self._program.emit(Convert.INTEGER_TO_TEXT)
        elif kind in ("bytes", "fixed", "uuid"):
            self._program.emit(Convert.BYTES_TO_HEX, int(kind == "uuid"))
        elif kind in _REALS:
            # A fraction gets its text between two runs, which must take the same path through the plan.
            allows_fraction = not is_condition
            self._program.emit(Convert.NUMBER_TO_TEXT, int(allows_fraction))

    def _try_to_serve(self, use: Use, kind: str, unit: str) -> bool:
        """False if the machine has no instruction for this use of this kind."""
        match use:
            case FeatureUse():
                return self._try_feature(use, kind, unit)
            case TimePartUse() if unit != "days":
                return self._try_time_part(use.source, kind)
            case ColumnUse():
                return self._try_column(use.column, kind)
            case KeyUse() if kind in (*_INTEGERS, "string", "enum"):
                return self._names.from_key(use, is_integer=kind in _INTEGERS)
            case EntryUse() if kind in _NUMBERS:
                self._program.emit(Name.PUSH_NUMBER, use.queue)
                return True
            case SlotUse():
                self._program.emit(Row.HOLD_TEXT, use.slot)
                return True
            case WhereUse():
                self._if_text_among(use.values, Flow.CONDITION_MET)
                return True
        return False

    def _try_feature(self, use: FeatureUse, kind: str, unit: str) -> bool:
        program = self._program
        needs_a_number = use.name is InRegister.INDEX or use.source.kind is Kind.NUMBER
        if needs_a_number and kind not in _NUMBERS:
            return False
        if use.name is InRegister.INDEX:
            program.emit(Add.PLAIN_NUMBER, 0, keys.INDEXED)
            return True
        value_type = _value_type(use, kind, unit) << (ITEM_SHIFT if use.is_item else 0)
        wildcard = hash_operand(keys.hash_text(wildcard_of(use.source.name)))
        field = self._names.field_operand(use)
        if _is_category(use, kind):
            program.emit(Add.CATEGORY, field, value_type, wildcard)
        elif use.is_item:
            program.emit(Add.ITEM, field, value_type, wildcard)
            self._names.from_position(use)
            program.emit(Add.PLAIN_NUMBER, 0, keys.NUMERIC)
        else:
            program.emit(Add.NUMBER, field, value_type, wildcard)
        return True

    def _try_time_part(self, source: MappedField, kind: str) -> bool:
        if kind in _INTEGERS:
            conversion = Convert.INTEGER_TO_SECOND
        elif kind in _REALS:
            conversion = Convert.NUMBER_TO_SECOND
        elif kind == "string":
            conversion = Convert.TEXT_TO_SECOND
        else:
            return False
        program = self._program
        offsets = offsets_of(source.zone)
        offsets_table = program.table(offsets)
        part_keys = [keys.category_key(source.name, str(value)) for value in range(PART_VALUES)]
        keys_table = program.table(tuple((hash_operand(key),) for key in part_keys))
        field = hash_operand(keys.hash_text(source.name))
        program.emit(conversion)
        program.emit(Add.TIME_PART, field, PARTS.index(source.part), keys_table)
        program.emit(DATA, offsets_table, offsets_table + len(offsets))
        return True

    def _try_column(self, column: Column, kind: str) -> bool:
        program, mapping = self._program, self._mapping
        is_numeric = kind in (*_NUMBERS, "boolean")
        match column:
            case "time" if kind in _INTEGERS:
                program.emit(Row.TIME_FROM_INTEGER, NANOSECONDS[mapping.time_unit])
            case "time" if kind in _REALS:
                program.emit(Row.TIME_FROM_NUMBER, NANOSECONDS[mapping.time_unit])
            case "time" if kind == "string":
                program.emit(Row.TIME_FROM_TEXT)
            case "label" if mapping.positive:
                program.emit(Read.CONSTANT_NUMBER, 0)
                self._if_text_among(mapping.positive, Read.CONSTANT_NUMBER, 1)
                self._set_number(LABEL, 0, 1)
            case "label" if is_numeric:
                self._set_number(LABEL, *outcome_range(mapping))
            case "incumbent" if is_numeric:
                self._set_number(INCUMBENT, *outcome_range(mapping))
            case "propensity" if is_numeric:
                self._set_number(PROPENSITY, 0, 1)
            case "weight" if is_numeric:
                self._set_number(WEIGHT, 0, LARGEST_WEIGHT)
            case _:
                return False
        return True

    def _set_number(self, column: int, lowest: float, highest: float) -> None:
        self._program.emit(Row.SET_NUMBER, column, float_operand(lowest), float_operand(highest))

    def _if_text_among(self, texts: tuple[str, ...], opcode: int, operand: int = 0) -> None:
        """Emits one instruction that runs only if `text` is one of these. It overwrites `name`."""
        program = self._program
        program.emit(Name.FROM_TEXT)
        choices, otherwise = program.emit_match(texts)
        program.land(choices)
        program.emit(opcode, operand)
        program.land([otherwise])


def _value_type(use: FeatureUse, kind: str, unit: str) -> int:
    """The value's bit in `Value`. What bytes and times give as categories depends on their field's form."""
    if use.source.kind is Kind.NUMBER:
        return int(Value.DECLARED)
    if unit:
        return time_value(unit)
    if kind in ("bytes", "fixed"):
        return int(Value.BYTES)
    if use.source.categorical:
        return int(Value.DECLARED)
    if kind in _NUMBERS:
        return int(Value.WHOLE if kind in _INTEGERS else Value.REAL)
    return int(Value.BOOLEAN if kind == "boolean" else Value.TEXT)


def _is_category(use: FeatureUse, kind: str) -> bool:
    if use.name is InRegister.INDEX:  # An index can only have a number.
        return False
    return use.source.categorical or kind not in _NUMBERS
