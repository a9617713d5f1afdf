"""Compiles a writer's schema and a mapping into instructions that do what `record_of` does."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from occfm.features.mapping import MappedField, child_name
from occfm.features.named import pair_key
from occfm_worker.avro import program as op
from occfm_worker.avro.program import Program, real
from occfm_worker.avro.scalar_ops import Scalars, seed_of
from occfm_worker.avro.schema_check import Fit
from occfm_worker.avro.uses import FeatureUse, InRegister, KeysUse, KeyUse, Use, ValuesUse, uses_of
from occfm_worker.avro.writer_schema import Node, kind_of

# Named types can repeat within each other, so a plan that spelt them all out could grow exponentially.
_MOST_ROWS = 200_000


class _Place(NamedTuple):
    depth: int = 0
    """How many records, arrays and maps lie around the node."""
    stacked: int = 0
    """The depth that the machine knows of. It does not count a record that is spelt out in place."""
    records: frozenset[str] = frozenset()

    @property
    def step(self) -> int:
        return self.depth + 1 - self.stacked

    def in_loop(self) -> "_Place":
        return _Place(self.depth + 1, self.depth + 1, self.records)

    def in_record(self, record: Node) -> "_Place":
        return _Place(self.depth + 1, self.stacked, self.records | {record["name"]})


def add_plan(program: Program, frame: bytes, fit: Fit, max_depth: int) -> None:
    trial = _Planner(Program(), fit, max_depth)
    trial.message(keys_first=False)
    address = program.here
    _Planner(program, fit, max_depth).message(keys_first=trial.has_late_keys)
    program.enter(frame, address)


class _Planner:
    def __init__(self, program: Program, fit: Fit, max_depth: int) -> None:
        self._program = program
        self._schema = fit.schema
        self._mapping = fit.mapping
        self._scalars = Scalars(program, fit.mapping, fit.schema.lacks_length)
        self._max_depth = max_depth
        self._last_row = program.here + _MOST_ROWS
        self._calls: list[tuple[list[int], Node]] = []
        self._popped: set[int] = set()
        self.has_late_keys = False
        """Whether some parallel array comes before the array of its keys."""

    def message(self, keys_first: bool) -> None:
        add, mapping, uses = self._program.add, self._mapping, uses_of(self._mapping)
        queues = [use.queue for use in uses if isinstance(use, KeysUse)]
        if mapping.id is None:
            add(op.MESSAGE_KEY)
            add(op.ID)
        if mapping.time is None and not mapping.is_key:
            add(op.MESSAGE_TIME)
        if mapping.absent_label == 1:
            add(op.CONSTANT, 1)
            add(op.STORE, op.LABEL, real(0), real(1))
        for queue in queues:
            add(op.CLEAR, queue)
        if keys_first:
            add(op.MARK)
            self._value(self._schema.root, [use for use in uses if isinstance(use, KeysUse)], _Place())
            add(op.REWIND)
            uses = [use for use in uses if not isinstance(use, KeysUse)]
        self._value(self._schema.root, uses, _Place())
        for queue in queues:
            add(op.NEED_BALANCE, queue)
        if not mapping.is_key:
            add(op.NEED_TIME)
        if mapping.absent_label is None:
            add(op.NEED_LABEL)
        add(op.END)
        self._subroutines()

    def _subroutines(self) -> None:
        """One for each record that is only passed over. This is also what lets a schema be recursive."""
        addresses: dict[str, int] = {}
        while self._calls:
            call, record = self._calls.pop()
            if record["name"] not in addresses:
                addresses[record["name"]] = self._program.here
                for field in record["fields"]:
                    self._value(field["type"], [], _Place())
                self._program.add(op.RETURN)
            call[1] = addresses[record["name"]]

    def _value(self, node: Node, uses: list[Use], place: _Place) -> None:
        node = self._schema.resolve(node)
        match kind_of(node):
            case "union":
                self._union(node, uses, place)
            case "record":
                self._record(node, uses, place)
            case "array":
                self._array(node, uses, place)
            case "map":
                self._map(node, uses, place)
            case _:
                self._scalars.emit(node, uses)

    def _union(self, branches: Node, uses: list[Use], place: _Place) -> None:
        program = self._program
        program.add(op.UNION, len(branches))
        exits = []
        for choice, branch in zip([program.add(op.DATA) for _ in branches], branches, strict=True):
            choice[1] = program.here
            self._value(branch, uses, place)
            # A branch with nothing to do, as null has, goes straight to the end.
            exits.append(choice if choice[1] == program.here else program.add(op.JUMP))
        program.converge(exits)

    def _record(self, record: Node, uses: list[Use], place: _Place) -> None:
        endless = record["name"] in place.records and any(not use.path for use in uses)
        uses = self._only(
            uses, lambda use: not endless and self._program.here < self._last_row and _has_children(use)
        )
        if not uses or place.depth >= self._max_depth:
            self._calls.append((self._program.add(op.CALL, 0, place.step), record))
            return
        fields = {field["name"]: field["type"] for field in record["fields"]}
        first = uses[0]
        if isinstance(first, FeatureUse) and first.is_item and (key := pair_key(fields, first.source)):
            self._pair(fields, key, first, place.in_record(record))
            return
        for name, node in fields.items():
            self._value(node, _into_child(uses, name), place.in_record(record))

    def _pair(self, fields: dict[str, Node], key: str, use: FeatureUse, place: _Place) -> None:
        names, value = list(fields), use.source.pair_value
        naming: list[Use] = [KeyUse((), _known_name(use))]
        self._scalars.names.pop(None, None)
        if names.index(value) <= names.index(key):
            self._program.add(op.MARK)
            for name in names[: names.index(key) + 1]:
                self._value(fields[name], naming if name == key else [], place)
            self._program.add(op.REWIND)
            naming = []
        for name, node in fields.items():
            uses = [self._paired(use.source, None)] if name == value else naming if name == key else []
            self._value(node, uses, place)

    def _paired(self, source: MappedField, queue: int | None) -> Use:
        """The use of a value whose key has just been put in the register."""
        return FeatureUse((), source, self._scalars.names.get(queue, InRegister.NAME))

    def _array(self, array: Node, uses: list[Use], place: _Place) -> None:
        # Only the path of a feature leads into an array.
        uses = self._only([use for use in uses if not use.path or isinstance(use, FeatureUse)], _has_items)
        opening = self._program.add(op.OPEN, 0, place.step)
        body = self._program.here
        self._value(array["items"], [self._into_item(use) for use in uses], place.in_loop())
        self._close(opening, body)

    def _into_item(self, use: Use) -> Use:
        match use:
            case KeysUse():
                self.has_late_keys |= use.queue in self._popped
                return KeyUse((), use.prefix, use.queue)
            case ValuesUse():
                self._popped.add(use.queue)
                self._program.add(op.POP, use.queue)
                return self._paired(use.source, use.queue)
        assert isinstance(use, FeatureUse)
        return replace(use, is_item=not use.path)

    def _map(self, node: Node, uses: list[Use], place: _Place) -> None:
        # A map in an array may or may not turn out to be a pair.
        uses = self._only(
            uses, lambda use: _has_children(use) and not (isinstance(use, FeatureUse) and use.is_item)
        )
        program, exits = self._program, []
        opening = program.add(op.OPEN, 0, place.step)
        body = program.here
        program.add(op.STRING)
        if chosen := list(dict.fromkeys(use.path[0] for use in uses if use.path)):
            program.add(op.NAME, 0, True)
            select, choices = program.select(chosen)
            for key, choice in zip(chosen, choices, strict=True):
                choice[1] = program.here
                self._value(node["values"], _into_child(uses, key), place.in_loop())
                exits.append(program.add(op.JUMP))
            select[2] = program.here
        whole = [use for use in uses if isinstance(use, FeatureUse) and not use.path]
        for use in whole:
            program.add(op.NAME, seed_of(_known_name(use)), not chosen)
        self._value(node["values"], [replace(use, name=InRegister.NAME) for use in whole], place.in_loop())
        program.converge(exits)
        self._close(opening, body)

    def _close(self, opening: list[int], body: int) -> None:
        opening[1] = self._program.here
        self._program.add(op.NEXT, body, opening[2])

    def _only(self, uses: list[Use], can_plan: Callable[[Use], bool]) -> list[Use]:
        """The uses as they are, or none and an instruction to leave the record to Python."""
        if all(map(can_plan, uses)):
            return uses
        self._program.add(op.DEFER)
        return []


def _has_children(use: Use) -> bool:
    """The machine holds one name, so at most one part of a feature's name can come from the data."""
    return bool(use.path) or (isinstance(use, FeatureUse) and isinstance(use.name, str))


def _known_name(use: FeatureUse) -> str:
    """For a use that has passed `_has_children`."""
    assert isinstance(use.name, str)
    return use.name


def _has_items(use: Use) -> bool:
    if isinstance(use, FeatureUse):
        return use.name is not InRegister.INDEX and (use.source.categorical or not use.is_item)
    return isinstance(use, KeysUse | ValuesUse)


def _into_child(uses: list[Use], child: str) -> list[Use]:
    """The uses whose paths lead to this field or key, and those that make features of every one."""
    inside: list[Use] = []
    for use in uses:
        if use.path[:1] == (child,):
            inside.append(replace(use, path=use.path[1:]))
        elif isinstance(use, FeatureUse) and not use.path:
            inside.append(replace(use, name=child_name(_known_name(use), child), is_item=False))
    return inside
