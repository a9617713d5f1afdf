"""Plans the names of features, as `RecordMapper` defines them.

A name that the schema determines, such as `user.age`, is worked out here and hashed into an operand. One that
depends on the data, such as that of a map's entry, is hashed by the machine into its register `name`.
"""

from dataclasses import replace

from occfm.features import keys
from occfm.features.mapping import MappedField, child_name
from occfm_worker.codecs.avro.compiled.instructions import Name, Read, hash_operand
from occfm_worker.codecs.avro.compiled.planner.program import Program
from occfm_worker.codecs.avro.compiled.planner.uses import (
    FeatureUse,
    InRegister,
    KeyArrayUse,
    KeyUse,
    ParentName,
    SavedParent,
    Use,
    ValueArrayUse,
)


class NamePlanner:
    """Emits the instructions of the group `Name` for one plan, and renames the uses to match."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._key_kinds: dict[int | None, InRegister] = {}
        """By `KeyUse.queue`, whether the keys are names or indices. One plan cannot follow both."""
        self._popped_queues: set[int] = set()
        self.has_late_keys = False
        """Whether some parallel array comes before the array of its keys."""

    def save_parents(self, uses: list[Use], depth: int) -> list[Use]:
        """Saves a name that is in the register, before those of a record's or a loop's children go there."""
        renamed: list[Use] = []
        for use in uses:
            if isinstance(use, FeatureUse) and use.name is InRegister.NAME:
                self._program.emit(Name.SAVE_PARENT, depth)
                use = replace(use, name=SavedParent(depth))
            renamed.append(use)
        return renamed

    def known_child(self, use: FeatureUse, child: str) -> FeatureUse:
        """The use of a record's field or a map's entry whose own name is known now."""
        parent = parent_name(use)
        if isinstance(parent, str):
            return FeatureUse((), use.source, child_name(parent, child))
        self._program.emit_text(child)
        self.child_from_text(parent)
        return FeatureUse((), use.source, InRegister.NAME)

    def child_from_text(self, parent: ParentName, is_map_key: bool = False) -> None:
        """Puts the name `parent.text` in the register. A map's key is also checked for repeating."""
        # Two passes over one map must not see each other's keys. The low bits are for the map's position.
        pass_id = (self._program.here + 1) << 32 if is_map_key else 0
        if isinstance(parent, SavedParent):
            self._program.emit(Name.FROM_PARENT, parent.depth, pass_id)
        else:
            seed = keys.prefix_seed(child_name(parent, ""))
            self._program.emit(Name.FROM_TEXT, hash_operand(seed), pass_id)

    def by_item_index(self, uses: list[Use]) -> list[Use]:
        """For an array: if it is an item of another, names it by its index, as in `scores.0`."""
        renamed: list[Use] = []
        for use in uses:
            if isinstance(use, FeatureUse) and use.is_item and not use.source.categorical:
                self.from_position(use)
                use = replace(use, name=InRegister.NAME)
            renamed.append(use)
        return renamed

    def from_position(self, use: FeatureUse) -> None:
        """Puts the name of an array's current item in the register, in two instructions."""
        self._program.emit(Read.POSITION)
        self.child_from_text(parent_name(use))

    def from_key(self, use: KeyUse, is_integer: bool) -> bool:
        """Makes a name of the text at hand, or an index of the integer. False if the keys are mixed."""
        kind = InRegister.INDEX if is_integer else InRegister.NAME
        if self._key_kinds.setdefault(use.queue, kind) is not kind:
            return False
        if is_integer:
            self._program.emit(Name.FROM_INDEX)
        else:
            self.child_from_text(use.parent)
        if use.queue is not None:
            self._program.emit(Name.PUSH, use.queue)
        return True

    def key_of_pair(self, use: FeatureUse) -> KeyUse:
        """The use of the key of a record such as `{name, value}`."""
        self._key_kinds.pop(None, None)
        return KeyUse((), parent_name(use))

    def value_of_pair(self, use: FeatureUse) -> FeatureUse:
        """The use of a pair's value. Its key must have been planned, so that the name is in the register."""
        return self._named_by_key(use.source, None)

    def item_of_keys(self, use: KeyArrayUse) -> KeyUse:
        """The use of each item in the array of keys."""
        if use.queue in self._popped_queues:
            self.has_late_keys = True
        return KeyUse((), use.parent, use.queue)

    def item_of_values(self, use: ValueArrayUse) -> FeatureUse:
        """The use of each item in the array of values, which takes its name from the queue."""
        self._popped_queues.add(use.queue)
        self._program.emit(Name.POP, use.queue)
        return self._named_by_key(use.source, use.queue)

    def field_operand(self, use: FeatureUse) -> int:
        """The first operand of an `Add`: the hash of the name, or zero once the name is in the register."""
        if isinstance(use.name, str):
            return hash_operand(keys.hash_text(use.name))
        if isinstance(use.name, SavedParent):
            self._program.emit(Name.LOAD_PARENT, use.name.depth)
        return 0

    def _named_by_key(self, source: MappedField, queue: int | None) -> FeatureUse:
        return FeatureUse((), source, self._key_kinds.get(queue, InRegister.NAME))


def parent_name(use: FeatureUse) -> ParentName:
    """The name of a use that has been through `save_parents`, and is no index."""
    assert not isinstance(use.name, InRegister)
    return use.name
