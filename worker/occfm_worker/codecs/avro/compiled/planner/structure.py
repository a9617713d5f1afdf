"""Plans the way through unions, records, arrays and maps, and takes each use down to its values.

Each method is given a type and the uses that have come this far, with their paths from here on. It emits the
instructions that pass over exactly one value of that type, whether or not any use wants it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from occfm.features.mapping import pair_key
from occfm_worker.codecs.avro.compiled.instructions import DATA, Flow, Instruction, Read
from occfm_worker.codecs.avro.compiled.planner.naming import NamePlanner, parent_name
from occfm_worker.codecs.avro.compiled.planner.program import Program
from occfm_worker.codecs.avro.compiled.planner.uses import (
    EntryUse,
    ExplodeUse,
    FeatureUse,
    InRegister,
    KeyArrayUse,
    TimePartUse,
    Use,
    ValueArrayUse,
    VectorUse,
)
from occfm_worker.codecs.avro.compiled.planner.values import ValuePlanner
from occfm_worker.codecs.avro.writer_schema import Node, WriterSchema, full_name, type_of
from occfm_worker.settings.input import TYPE

# Named types can repeat within each other, so a plan that inlined them all could grow exponentially.
_MOST_INSTRUCTIONS = 200_000


class Nesting(NamedTuple):
    """How deep in the schema a value lies."""

    depth: int = 0
    """How many records, arrays and maps lie around the value."""
    machine_depth: int = 0
    """What the register `depth` holds there. An inlined record is counted only by the next loop or call."""
    records: frozenset[str] = frozenset()
    """The names of the records around the value, by which recursion shows."""

    @property
    def levels_to_descend(self) -> int:
        """How much a loop or a call that begins here must add to the register `depth`."""
        return self.depth + 1 - self.machine_depth

    @property
    def is_in_loop(self) -> bool:
        """Whether an array or a map lies around the value."""
        return self.machine_depth > 0

    def inside_loop(self) -> "Nesting":
        """The nesting of the items of an array or a map that lies here."""
        return Nesting(self.depth + 1, self.depth + 1, self.records)

    def inside_record(self, record: Node) -> "Nesting":
        """The nesting of the fields of an inlined record that lies here."""
        return Nesting(self.depth + 1, self.machine_depth, self.records | {record["name"]})


class StructurePlanner:
    """Emits the instructions for a value of any type.

    `plan_exploded_item` emits the body of the exploded array's loop. It is given the items' type, their
    nesting, and whether a map lies around the array.
    """

    def __init__(
        self,
        program: Program,
        schema: WriterSchema,
        names: NamePlanner,
        values: ValuePlanner,
        max_depth: int,
        plan_exploded_item: Callable[[Node, Nesting, bool], None],
    ) -> None:
        self._program = program
        self._schema = schema
        self._names = names
        self._values = values
        self._max_depth = max_depth
        self._plan_exploded_item = plan_exploded_item
        self._address_limit = program.here + _MOST_INSTRUCTIONS
        self._unresolved_calls: list[tuple[Instruction, Node]] = []

    def plan(self, node: Node, uses: list[Use], nesting: Nesting) -> None:
        """Passes over one value of this type, and serves the uses within it."""
        node = self._schema.resolve(node)
        match type_of(node):
            case "union":
                self._union(node, uses, nesting)
            case "record":
                self._record(node, uses, nesting)
            case "array":
                self._array(node, uses, nesting)
            case "map":
                self._map(node, uses, nesting)
            case _:
                self._values.plan(node, uses)

    def plan_subroutines(self) -> None:
        """After the plan's end: one subroutine for each type of record that is only passed over.

        These keep a plan short, and let a schema be recursive.
        """
        addresses: dict[str, int] = {}
        while self._unresolved_calls:
            call, record = self._unresolved_calls.pop()
            if record["name"] not in addresses:
                addresses[record["name"]] = self._program.here
                for field in record["fields"]:
                    self.plan(field["type"], [], Nesting())
                self._program.emit(Flow.RETURN)
            call.a = addresses[record["name"]]

    def _union(self, branches: list[Node], uses: list[Use], nesting: Nesting) -> None:
        program = self._program
        program.emit(Flow.UNION, b=len(branches))
        choices = [program.emit(DATA) for _ in branches]
        exits = []
        for choice, branch in zip(choices, branches, strict=True):
            program.land([choice])
            self.plan(branch, uses, nesting)
            if choice.a == program.here:  # An empty branch, such as null, goes straight to the end.
                exits.append(choice)
            elif choice is not choices[-1]:
                exits.append(program.emit(Flow.JUMP))
        program.land(exits)

    def _record(self, record: Node, uses: list[Use], nesting: Nesting) -> None:
        """A record is a decimal, or a pair, or is inlined field by field. One with no use is a call."""
        fields = {field["name"]: field["type"] for field in record["fields"]}
        is_wanted_whole = any(not use.path for use in uses)
        is_too_deep = nesting.depth >= self._max_depth

        if is_wanted_whole and fields.keys() == {"scale", "value"} and self._may_be_decimal(**fields):
            field_types = [self._schema.branches(node) for node in fields.values()]
            is_always_decimal = all(len(branches) == 1 for branches in field_types)
            if is_always_decimal and not is_too_deep and not any(use.path for use in uses):
                self._values.plan_scaled_decimal([branches[0] for branches in field_types], uses)
                return
            uses = self._defer(uses)

        is_endless = is_wanted_whole and record["name"] in nesting.records
        if is_endless or self._program.here >= self._address_limit or not all(map(_can_enter_record, uses)):
            uses = self._defer(uses)
        uses = self._names.save_parents(uses, nesting.depth)
        uses = self._serve_type_name(record, uses)

        if not uses or is_too_deep:  # The call is also what reports a record that is too deep.
            call = self._program.emit(Flow.CALL, b=nesting.levels_to_descend)
            self._unresolved_calls.append((call, record))
            return
        constants = record.get("constants", {})
        if constants and any(isinstance(use, FeatureUse) and use.is_item for use in uses):
            # With its defaults the record may be a pair, which only Python can tell.
            all_names = {*fields, *constants}
            if any(isinstance(use, FeatureUse) and pair_key(all_names, use.source) for use in uses):
                uses = self._defer(uses)
        self._inlined_fields(fields, uses, nesting.inside_record(record))
        for name, value in constants.items():
            self._values.plan_constant(value, self._uses_of_child(uses, name))

    def _may_be_decimal(self, scale: Node, value: Node) -> bool:
        """Whether values of these types can have the shape that the mapper takes for a decimal."""
        scale_types = {type_of(branch) for branch in self._schema.branches(scale)}
        value_types = {type_of(branch) for branch in self._schema.branches(value)}
        return bool(scale_types & {"int", "long"} and value_types & {"bytes", "fixed"})

    def _serve_type_name(self, record: Node, uses: list[Use]) -> list[Use]:
        """Serves the uses of `@type`, which is not in the bytes, and returns the others."""
        type_uses = [use for use in uses if use.path == (TYPE,)]
        if type_uses:
            self._program.emit_text(full_name(record))
            self._values.serve("enum", type_uses)
        return [use for use in uses if use not in type_uses]

    def _inlined_fields(self, fields: dict[str, Node], uses: list[Use], nesting: Nesting) -> None:
        item_uses = [use for use in uses if isinstance(use, FeatureUse) and use.is_item]
        for use in item_uses:
            key_field = pair_key(fields, use.source)
            if key_field:
                if len(uses) > 1:  # A pair is planned for one use alone.
                    self._program.emit(Flow.DEFER)
                self._pair(fields, key_field, use, nesting)
                return
        for name, node in fields.items():
            self.plan(node, self._uses_of_child(uses, name), nesting)

    def _pair(self, fields: dict[str, Node], key_field: str, use: FeatureUse, nesting: Nesting) -> None:
        """A record such as `{name, value}`. If its key is not before its value, the key is read ahead."""
        order = list(fields)
        value_field = use.source.pair_value
        key_uses: list[Use] = [self._names.key_of_pair(use)]
        if order.index(key_field) >= order.index(value_field):
            self._program.emit(Flow.MARK)
            for name in order[: order.index(key_field)]:
                self.plan(fields[name], [], nesting)
            self.plan(fields[key_field], key_uses, nesting)
            self._program.emit(Flow.REWIND)
            key_uses = []
        for name, node in fields.items():
            if name == value_field:
                self.plan(node, [self._names.value_of_pair(use)], nesting)
            else:
                self.plan(node, key_uses if name == key_field else [], nesting)

    def _array(self, array: Node, uses: list[Use], nesting: Nesting) -> None:
        # Only the path of a feature leads through an array.
        uses = [use for use in uses if not use.path or isinstance(use, FeatureUse | TimePartUse)]
        if not all(map(_can_enter_array, uses)):
            uses = self._defer(uses)
        uses = self._names.by_item_index(uses)
        uses = self._names.save_parents(uses, nesting.depth)

        loop = self._begin_loop(nesting)
        if any(isinstance(use, ExplodeUse) for use in uses):
            # No path to the exploded array leads through another array, so a loop around it is a map.
            self._plan_exploded_item(array["items"], nesting.inside_loop(), nesting.is_in_loop)
        else:
            self.plan(array["items"], [self._use_of_item(use) for use in uses], nesting.inside_loop())
        self._end_loop(loop)

    def _use_of_item(self, use: Use) -> Use:
        match use:
            case KeyArrayUse():
                return self._names.item_of_keys(use)
            case ValueArrayUse():
                return self._names.item_of_values(use)
            case VectorUse():
                return EntryUse((), use.queue)
            case FeatureUse():
                return replace(use, is_item=not use.path)
        return use

    def _map(self, node: Node, uses: list[Use], nesting: Nesting) -> None:
        """Each key that a path names has a branch of its own. All other keys share the last branch."""
        program, value_type = self._program, node["values"]
        if not all(map(_can_enter_record, uses)):
            uses = self._defer(uses)
        uses = self._names.save_parents(uses, nesting.depth)
        whole_uses = [use for use in uses if isinstance(use, FeatureUse) and not use.path]
        ambiguous_keys = self._ambiguous_keys(value_type, whole_uses)
        path_keys = [use.path[0] for use in uses if use.path]
        special_keys = list(dict.fromkeys(ambiguous_keys + path_keys))

        loop = self._begin_loop(nesting)
        program.emit(Read.STRING)
        exits = []
        if special_keys:
            self._names.child_from_text("", is_map_key=True)
            choices, otherwise = program.emit_match(special_keys)
            for key, choice in zip(special_keys, choices, strict=True):
                program.land([choice])
                entry_uses = self._defer(uses) if key in ambiguous_keys else self._uses_of_child(uses, key)
                self.plan(value_type, entry_uses, nesting.inside_loop())
                exits.append(program.emit(Flow.JUMP))
            program.land([otherwise])
        for use in whole_uses:
            # With special keys, the key has been checked for repeating already.
            self._names.child_from_text(parent_name(use), is_map_key=not special_keys)
        entry_uses = [FeatureUse((), use.source, InRegister.NAME) for use in whole_uses]
        self.plan(value_type, entry_uses, nesting.inside_loop())
        program.land(exits)
        self._end_loop(loop)

    def _ambiguous_keys(self, value_type: Node, whole_uses: list[FeatureUse]) -> list[str]:
        """The keys with which a map may turn out to be a pair or a decimal. Only Python can tell."""
        keys = [use.source.pair_value for use in whole_uses if use.is_item]
        if whole_uses and self._may_be_decimal(value_type, value_type):
            keys.append("scale")
        return keys

    def _begin_loop(self, nesting: Nesting) -> tuple[Instruction, int]:
        """Returns the instruction that enters the loop, and the address of the loop's body."""
        entry = self._program.emit(Flow.BEGIN_LOOP, b=nesting.levels_to_descend)
        return entry, self._program.here

    def _end_loop(self, loop: tuple[Instruction, int]) -> None:
        entry, body = loop
        self._program.land([entry])
        self._program.emit(Flow.NEXT_ITEM, body, entry.b)

    def _uses_of_child(self, uses: list[Use], child: str) -> list[Use]:
        """The uses whose paths lead to this field or key, and those that make features of every child."""
        inside: list[Use] = []
        for use in uses:
            if use.path[:1] == (child,):
                inside.append(replace(use, path=use.path[1:]))
            elif isinstance(use, FeatureUse) and not use.path:
                inside.append(self._names.known_child(use, child))
        return inside

    def _defer(self, uses: list[Use]) -> list[Use]:
        """Leaves any message that gets here to Python, and returns the uses that remain to plan: none."""
        if uses:
            self._program.emit(Flow.DEFER)
        return []


def _can_enter_record(use: Use) -> bool:
    """Whether the use makes sense of a record or a map. An index and most other uses want a single value."""
    return bool(use.path) or (isinstance(use, FeatureUse) and use.name is not InRegister.INDEX)


def _can_enter_array(use: Use) -> bool:
    return _can_enter_record(use) or isinstance(use, KeyArrayUse | ValueArrayUse | VectorUse | ExplodeUse)
