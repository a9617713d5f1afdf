"""The instructions that take a single value to its uses: read it, convert it, and keep it."""

from dataclasses import replace

from occfm.features import keys
from occfm.features.mapping import child_name
from occfm_worker.avro import program as op
from occfm_worker.avro.mapping import Mapping
from occfm_worker.avro.program import Program, real, signed
from occfm_worker.avro.record import LARGEST_WEIGHT, NANOSECONDS, outcome_range
from occfm_worker.avro.uses import Column, ColumnUse, FeatureUse, InRegister, KeyUse, Use
from occfm_worker.avro.wire import EXACT_POWERS_OF_TEN
from occfm_worker.avro.writer_schema import Node, kind_of, logical_type

_INTEGERS = ("int", "long")
_DECIMALS = ("decimal", "big-decimal")
_REALS = ("float", "double", *_DECIMALS)
_NUMBERS = _INTEGERS + _REALS
_READS = {
    "int": op.LONG,
    "long": op.LONG,
    "float": op.FLOAT,
    "double": op.DOUBLE,
    "string": op.STRING,
    "bytes": op.BYTES,
}
_EXACT_INTEGERS = 2**53


def seed_of(parent: str) -> int:
    """The seed with which a child's name alone hashes as the whole name does."""
    return signed(keys.prefix_seed(child_name(parent, "")))


class Scalars:
    """Writes the instructions for values that hold no others.

    `kind` is always Avro's name for the type, or the logical type where that changes how the bytes are read.
    """

    def __init__(self, program: Program, mapping: Mapping, lacks_length: bool) -> None:
        self._program = program
        self._mapping = mapping
        self._lacks_length = lacks_length
        self.names: dict[int | None, InRegister] = {}
        """By `KeyUse.queue`, what the keys met so far are. One plan cannot follow both names and indices."""

    def emit(self, node: Node, uses: list[Use]) -> None:
        kind = logical_type(node) if logical_type(node) in (*_DECIMALS, "uuid") else kind_of(node)
        uses = [self._positioned(use, kind) for use in uses if not use.path]
        if kind == "null":
            if any(isinstance(use, KeyUse) for use in uses):
                self._program.add(op.DEFER)
            return
        self._read(node)
        if uses and kind in _DECIMALS:
            self._to_number(node)
        if any(self._wants_text(use, kind) for use in uses):
            self._to_text(kind)
        for use in uses:
            if not self._keep(use, kind):
                self._program.add(op.DEFER)

    def _positioned(self, use: Use, kind: str) -> Use:
        """A number in an array is named by its place."""
        if not (isinstance(use, FeatureUse) and use.is_item and kind in _NUMBERS) or use.source.categorical:
            return use
        if isinstance(use.name, InRegister):
            self._program.add(op.DEFER)
            return use
        self._program.add(op.POSITION)
        self._program.add(op.DIGITS)
        self._program.add(op.NAME, seed_of(use.name))
        return replace(use, name=InRegister.NAME)

    def _read(self, node: Node) -> None:
        program, kind = self._program, kind_of(node)
        if kind == "fixed" or self._lacks_length:
            program.add(op.FIXED, node["size"] if kind == "fixed" else -1)
        elif kind == "boolean":
            program.add(op.BOOLEAN, program.symbols(("false", "true")))
        elif kind == "enum":
            program.add(op.ENUM, program.symbols(tuple(node["symbols"])), len(node["symbols"]))
        else:
            program.add(_READS[kind])

    def _to_number(self, decimal: Node) -> None:
        if logical_type(decimal) == "big-decimal":
            self._program.add(op.DECIMAL, _EXACT_INTEGERS, 0, True)
        elif decimal["scale"] > EXACT_POWERS_OF_TEN:
            self._program.add(op.DEFER)
        else:
            bound = min(10 ** min(decimal["precision"], 16), _EXACT_INTEGERS)
            self._program.add(op.DECIMAL, bound, real(10.0 ** decimal["scale"]))

    def _wants_text(self, use: Use, kind: str) -> bool:
        match use:
            case FeatureUse():
                return use.name is not InRegister.INDEX and (use.source.categorical or kind not in _NUMBERS)
            case ColumnUse():
                return use.column == "id" or (use.column == "label" and bool(self._mapping.positive))
        return False

    def _to_text(self, kind: str) -> None:
        if kind in _INTEGERS:
            self._program.add(op.DIGITS)
        elif kind in ("bytes", "fixed", "uuid"):
            self._program.add(op.HEX, kind == "uuid")
        elif kind in _REALS:
            self._program.add(op.DEFER)

    def _keep(self, use: Use, kind: str) -> bool:
        """False if there is no instruction for this use of this kind. So too for the three below."""
        match use:
            case FeatureUse():
                return self._keep_feature(use, kind)
            case ColumnUse():
                return self._keep_column(use.column, kind)
            case KeyUse():
                return self._keep_key(use, kind)
        return False

    def _keep_feature(self, use: FeatureUse, kind: str) -> bool:
        name = 0 if isinstance(use.name, InRegister) else signed(keys.hash_text(use.name))
        if self._wants_text(use, kind):
            self._program.add(op.CATEGORY, name, keys.CATEGORY)
        elif kind in _NUMBERS:
            self._program.add(
                op.NUMERIC, name, keys.INDEXED if use.name is InRegister.INDEX else keys.NUMERIC
            )
        else:
            return False
        return True

    def _keep_column(self, column: Column, kind: str) -> bool:
        add, mapping = self._program.add, self._mapping
        match column:
            case "id":
                add(op.ID)
            case "time" if kind in _NUMBERS:
                add(op.TIME if kind in _INTEGERS else op.REAL_TIME, NANOSECONDS[mapping.time_unit])
            case "time" if kind == "string":
                add(op.TEXT_TIME)
            case "label" if mapping.positive:
                self._match_positive()
            case "label" | "incumbent" if kind in (*_NUMBERS, "boolean"):
                place = op.LABEL if column == "label" else op.INCUMBENT
                add(op.STORE, place, *map(real, outcome_range(mapping)))
            case "weight" if kind in (*_NUMBERS, "boolean"):
                add(op.STORE, op.WEIGHT, real(0), real(LARGEST_WEIGHT))
            case _:
                return False
        return True

    def _keep_key(self, use: KeyUse, kind: str) -> bool:
        held = InRegister.INDEX if kind in _INTEGERS else InRegister.NAME
        if kind not in (*_INTEGERS, "string", "enum") or self.names.setdefault(use.queue, held) is not held:
            return False
        if held is InRegister.INDEX:
            self._program.add(op.INDEX)
        else:
            self._program.add(op.NAME, seed_of(use.prefix))
        if use.queue is not None:
            self._program.add(op.PUSH, use.queue)
        return True

    def _match_positive(self) -> None:
        program = self._program
        program.add(op.NAME)
        program.add(op.CONSTANT, 1)
        select, choices = program.select(self._mapping.positive)
        select[2] = program.here
        program.add(op.CONSTANT, 0)
        for choice in choices:
            choice[1] = program.here
        program.add(op.STORE, op.LABEL, real(0), real(1))
