"""What a mapping wants of a value, and the instructions that take a single value to that use."""

from enum import Enum, auto
from typing import NamedTuple

from occfm.features import keys
from occfm_worker.avro import program as op
from occfm_worker.avro.features import child_name
from occfm_worker.avro.mapping import FieldNames, MappedField, Mapping
from occfm_worker.avro.program import Program, real, signed
from occfm_worker.avro.record import LARGEST_WEIGHT, NANOSECONDS, outcome_range
from occfm_worker.avro.writer_schema import Node, kind_of, logical_type

PAIR = -1
"""The queue of a pair's key, whose name is used at once and so is never queued."""

_INTEGERS = ("int", "long")
_REALS = ("float", "double", "decimal")
_READS = {
    "int": op.LONG,
    "long": op.LONG,
    "float": op.FLOAT,
    "double": op.DOUBLE,
    "string": op.STRING,
    "bytes": op.BYTES,
}
_EXACT_INTEGERS, _EXACT_POWERS_OF_TEN = 2**53, 22


class FieldRole(Enum):
    ID = auto()
    TIME = auto()
    WEIGHT = auto()
    INCUMBENT = auto()
    FEATURE = auto()
    KEYS = auto()
    """The array that names the items of a parallel one."""
    VALUES = auto()
    """That parallel array."""
    KEY = auto()
    """An item of KEYS, or the key of a pair."""
    LABEL = auto()


class Use(NamedTuple):
    role: FieldRole
    path: FieldNames
    """From the node at hand to the value."""
    source: MappedField = MappedField((), "", False, (), "", None)
    name: str | None = None
    """A feature's name so far. None once it depends on the data, and so is in the `name` register."""
    queue: int = PAIR
    indexed: bool = False
    """Whether that register holds an index."""
    is_item: bool = False
    """Whether the node is an item of a feature's array."""


def uses_of(mapping: Mapping) -> list[Use]:
    parallel = [source for source in mapping.sources if source.keyed_by]
    uses = [
        Use(FieldRole.FEATURE, source.path, source, source.name)
        for source in mapping.sources
        if not source.keyed_by
    ]
    for queue, source in enumerate(parallel):
        uses.append(Use(FieldRole.KEYS, source.keyed_by or (), source, source.name, queue))
        uses.append(Use(FieldRole.VALUES, source.path, source, None, queue))
    # The label is last, since matching it against `positive` overwrites the registers.
    for role in (FieldRole.ID, FieldRole.TIME, FieldRole.WEIGHT, FieldRole.INCUMBENT, FieldRole.LABEL):
        if (path := getattr(mapping, role.name.lower())) is not None:
            uses.append(Use(role, path))
    return uses


def seed_of(parent: str) -> int:
    """The seed with which a child's name alone hashes as the whole name does."""
    return signed(keys.prefix_seed(child_name(parent, "")))


class Scalars:
    """Writes the instructions for values that hold no others."""

    def __init__(self, program: Program, mapping: Mapping) -> None:
        self._program = program
        self._mapping = mapping
        self.indexed: dict[int, bool] = {}
        """By queue, whether its keys are indices or names."""

    def emit(self, node: Node, uses: list[Use]) -> None:
        kind = "decimal" if logical_type(node) == "decimal" else kind_of(node)
        uses = [self._positioned(use, kind) for use in uses if not use.path]
        if kind == "null":
            if any(use.role is FieldRole.KEY for use in uses):
                self._program.add(op.DEFER)
            return
        self._read(node)
        if uses and kind == "decimal":
            self._decimal(node)
        if any(self._wants_text(use, kind) for use in uses):
            self._to_text(kind)
        for use in uses:
            if not self._keep(use, kind):
                self._program.add(op.DEFER)

    def _positioned(self, use: Use, kind: str) -> Use:
        """A number in an array is named by its place."""
        if not use.is_item or kind not in _INTEGERS + _REALS or use.source.categorical:
            return use
        if use.name is None:
            self._program.add(op.DEFER)
            return use
        self._program.add(op.POSITION)
        self._program.add(op.DIGITS)
        self._program.add(op.NAME, seed_of(use.name))
        return use._replace(name=None)

    def _read(self, node: Node) -> None:
        program, kind = self._program, kind_of(node)
        if kind == "fixed":
            program.add(op.FIXED, node["size"])
        elif kind == "boolean":
            program.add(op.BOOLEAN, program.symbols(("false", "true")))
        elif kind == "enum":
            program.add(op.ENUM, program.symbols(tuple(node["symbols"])), len(node["symbols"]))
        else:
            program.add(_READS[kind])

    def _decimal(self, node: Node) -> None:
        if node.get("scale", 0) > _EXACT_POWERS_OF_TEN:
            self._program.add(op.DEFER)
        else:
            bound = min(10 ** min(node["precision"], 16), _EXACT_INTEGERS)
            self._program.add(op.DECIMAL, bound, real(10.0 ** node.get("scale", 0)))

    def _wants_text(self, use: Use, kind: str) -> bool:
        if use.role is FieldRole.FEATURE:
            return not use.indexed and (use.source.categorical or kind not in _INTEGERS + _REALS)
        return use.role is FieldRole.ID or (use.role is FieldRole.LABEL and bool(self._mapping.positive))

    def _to_text(self, kind: str) -> None:
        if kind in _INTEGERS:
            self._program.add(op.DIGITS)
        elif kind in ("bytes", "fixed"):
            self._program.add(op.HEX)
        elif kind in _REALS:
            self._program.add(op.DEFER)

    def _keep(self, use: Use, kind: str) -> bool:
        """False if there is no instruction for this use of this type."""
        add, mapping = self._program.add, self._mapping
        is_number, as_text = kind in _INTEGERS + _REALS, self._wants_text(use, kind)
        match use.role:
            case FieldRole.FEATURE if as_text or is_number:
                name = 0 if use.name is None else signed(keys.hash_text(use.name))
                if as_text:
                    add(op.CATEGORY, name, keys.CATEGORY)
                else:
                    add(op.NUMERIC, name, keys.INDEXED if use.indexed else keys.NUMERIC)
            case FieldRole.KEY if kind in (*_INTEGERS, "string", "enum"):
                return self._key(use, kind in _INTEGERS)
            case FieldRole.ID:
                add(op.ID)
            case FieldRole.TIME if is_number:
                add(op.TIME if kind in _INTEGERS else op.REAL_TIME, NANOSECONDS[mapping.time_unit])
            case FieldRole.TIME if kind == "string":
                add(op.TEXT_TIME)
            case FieldRole.LABEL if as_text:
                self._match_positive()
            case FieldRole.LABEL | FieldRole.INCUMBENT if is_number or kind == "boolean":
                add(
                    op.STORE,
                    op.LABEL if use.role is FieldRole.LABEL else op.INCUMBENT,
                    *map(real, outcome_range(mapping)),
                )
            case FieldRole.WEIGHT if is_number or kind == "boolean":
                add(op.STORE, op.WEIGHT, real(0), real(LARGEST_WEIGHT))
            case _:
                return False
        return True

    def _key(self, use: Use, indexed: bool) -> bool:
        if self.indexed.setdefault(use.queue, indexed) != indexed:
            return False
        if indexed:
            self._program.add(op.INDEX)
        else:
            self._program.add(op.NAME, seed_of(use.name or ""))
        if use.queue != PAIR:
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
