"""Lays out a plan as up to three passes over the message, since Avro's bytes can only be read in order.

1. With `where`: the conditions outside the exploded array. A message that fails them ends here.
2. The values outside the exploded array. Without `explode`, they are the whole row.
3. With `explode`: the array's items, each of which starts its row from a copy of those values.
"""

from dataclasses import replace

from occfm.features.mapping import INDEX, is_of_item
from occfm_worker.codecs.avro.compiled.instructions import Flow, Instruction, Name, Read, Row
from occfm_worker.codecs.avro.compiled.planner.naming import NamePlanner
from occfm_worker.codecs.avro.compiled.planner.program import Program
from occfm_worker.codecs.avro.compiled.planner.structure import Nesting, StructurePlanner
from occfm_worker.codecs.avro.compiled.planner.uses import (
    ExplodeUse,
    FeatureUse,
    KeyArrayUse,
    TimePartUse,
    Use,
    ValueArrayUse,
    VectorUse,
    WhereUse,
    products_of,
    uses_of,
)
from occfm_worker.codecs.avro.compiled.planner.values import ValuePlanner
from occfm_worker.codecs.avro.writer_schema import Node, WriterSchema
from occfm_worker.codecs.format import BoundMapping
from occfm_worker.codecs.mapping import is_in_key
from occfm_worker.settings.input import TIMESTAMP


def add_plan(
    program: Program, frame: bytes, schema: WriterSchema, bound: BoundMapping, max_depth: int
) -> None:
    """Appends the plan for the messages that begin with this frame."""
    # Only planning shows whether some values come before their keys, so a first plan is thrown away.
    trial = _PassPlanner(Program(), schema, bound, max_depth, reads_keys_ahead=False)
    trial.plan_message()
    address = program.here
    _PassPlanner(program, schema, bound, max_depth, trial.names.has_late_keys).plan_message()
    program.add_entry(frame, address)


class _PassPlanner:
    """Emits one plan. With `reads_keys_ahead`, the arrays of `keyed_by` get a pass of their own first."""

    def __init__(
        self,
        program: Program,
        schema: WriterSchema,
        bound: BoundMapping,
        max_depth: int,
        reads_keys_ahead: bool,
    ) -> None:
        self._program = program
        self._root = schema.root
        self._bound = bound
        self._mapping = bound.mapping
        self._reads_keys_ahead = reads_keys_ahead
        self.names = NamePlanner(program)
        self._values = ValuePlanner(program, self.names, bound.mapping, schema.lacks_length)
        self._structure = StructurePlanner(program, schema, self.names, self._values, max_depth, self._item)
        conditions: list[Use] = [WhereUse(*condition) for condition in bound.mapping.where]
        self._shared_conditions, self._item_conditions = self._shared_and_of_item(conditions)
        self._shared_uses, self._item_uses = self._shared_and_of_item(uses_of(bound.mapping))

    def plan_message(self) -> None:
        program = self._program
        skips = []
        if self._bound.excluded:
            program.emit(Read.REST)
        elif self._bound.fault:
            # Python words the fault, but only for the messages that `where` keeps.
            skips.append(self._test_shared_conditions())
            program.emit(Flow.DEFER)
        else:
            if self._shared_conditions:
                skips.append(self._test_shared_conditions())
                program.emit(Flow.RESTART)
            self._rows()
        program.land(skips)
        program.emit(Flow.END)
        self._structure.plan_subroutines()

    def _shared_and_of_item(self, uses: list[Use]) -> tuple[list[Use], list[Use]]:
        of_item = [use for use in uses if is_of_item(use.path, self._mapping.explode)]
        shared = [use for use in uses if use not in of_item]
        return shared, of_item

    def _test_shared_conditions(self) -> Instruction:
        """The first pass. Returns the jump that is taken if a condition is not met."""
        self._structure.plan(self._root, self._shared_conditions, Nesting())
        return self._program.emit(Flow.SKIP_UNLESS_MET, b=len(self._shared_conditions))

    def _rows(self) -> None:
        uses = self._serve_from_kafka(self._shared_uses)
        if self._mapping.absent_label == 1:
            self._values.set_label(1)
        self._fill_row(self._root, uses, Nesting())
        if self._mapping.explode:
            self._program.emit(Flow.RESTART)
            self._program.emit(Row.SHARE)
            self._structure.plan(self._root, [ExplodeUse(self._mapping.explode)], Nesting())
        else:
            self._finish_row()

    def _serve_from_kafka(self, uses: list[Use]) -> list[Use]:
        """Plans what comes from the message's key and timestamp, and returns the uses of its value."""
        program, mapping = self._program, self._mapping
        key_slots = [slot for slot, path in enumerate(mapping.id) if is_in_key(path)]
        for part, slot in enumerate(key_slots):
            program.emit(Read.KAFKA_KEY, part)
            program.emit(Row.HOLD_TEXT, slot)
        timestamp_uses: list[Use] = [
            use for use in uses if isinstance(use, TimePartUse) and use.path == (TIMESTAMP,)
        ]
        if timestamp_uses:
            program.emit(Read.KAFKA_TIMESTAMP)
            self._values.serve("long", timestamp_uses)
        if mapping.time is None and not mapping.is_key:
            program.emit(Row.TIME_FROM_KAFKA)
        return [use for use in uses if use not in timestamp_uses]

    def _item(self, node: Node, nesting: Nesting, is_in_map: bool) -> None:
        """The body of the exploded array's loop, which makes one row of an item that meets `where`."""
        program = self._program
        skips = []
        program.emit(Row.BEGIN_ITEM, int(not is_in_map))
        if self._item_conditions:
            program.emit(Flow.MARK)
            self._structure.plan(node, self._serve_item_index(self._item_conditions), nesting)
            skips.append(program.emit(Flow.SKIP_UNLESS_MET, b=len(self._item_conditions)))
            program.emit(Flow.REWIND)
        self._fill_row(node, self._serve_item_index(self._item_uses), nesting)
        self._finish_row()
        program.land(skips)

    def _serve_item_index(self, uses: list[Use]) -> list[Use]:
        """Serves the uses of `@index`, and returns the others with their paths from the item on."""
        index_uses = [use for use in uses if use.path == (INDEX,)]
        if index_uses:
            self._program.emit(Read.ITEM_INDEX)
            self._values.serve("long", index_uses)
        item_depth = len(self._mapping.explode)
        return [replace(use, path=use.path[item_depth:]) for use in uses if use not in index_uses]

    def _fill_row(self, node: Node, uses: list[Use], nesting: Nesting) -> None:
        """A pass over the message or over one item, with the queues of its parallel arrays seen to."""
        program = self._program
        key_arrays = [use for use in uses if isinstance(use, KeyArrayUse)]
        value_arrays = [use for use in uses if isinstance(use, ValueArrayUse)]
        for use in uses:
            if isinstance(use, KeyArrayUse | VectorUse):
                program.emit(Name.CLEAR_QUEUE, use.queue)
        # The keys of an item's values may be shared ones, which each item then goes through anew.
        for values in value_arrays:
            program.emit(Name.REWIND_QUEUE, values.queue)
        if self._reads_keys_ahead and key_arrays:
            program.emit(Flow.MARK)
            self._structure.plan(node, list(key_arrays), nesting)
            program.emit(Flow.REWIND)
            uses = [use for use in uses if use not in key_arrays]
        self._structure.plan(node, uses, nesting)
        for values in value_arrays:
            program.emit(Name.CHECK_QUEUE, values.queue)

    def _finish_row(self) -> None:
        program, mapping = self._program, self._mapping
        for queue, source in products_of(mapping):
            program.emit(Name.PRODUCT, queue)
            self._values.serve("double", [FeatureUse((), source, source.name)])
        if not mapping.is_key:
            program.emit(Row.CHECK_TIME)
        if mapping.absent_label is None:
            program.emit(Row.CHECK_LABEL)
        copy_names = program.table_of_texts(copy.name for copy in mapping.copy) if mapping.copy else 0
        program.emit(Row.FINISH, len(mapping.id), copy_names, len(mapping.copy))
