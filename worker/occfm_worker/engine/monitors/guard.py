"""Watches for what an upstream bug looks like. docs/guides/steering.md says what counts."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occfm.features.example import FIRST_CATEGORY
from occfm.features.keys import INDEXED, MAX_INDEX, kind_of
from occfm.features.rows import Rows
from occfm.features.tags import UNKNOWN
from occfm.kernels.arrays import Floats, Record, unsigned
from occfm.kernels.jit import kernel
from occfm.storage.checked import array_in, require
from occfm.storage.state import State
from occfm_worker.engine.monitors.jumps import (
    BLOCK,
    FALLS,
    NEVER,
    RISES,
    SIGNAL,
    Alarm,
    add_value,
    alarm_of,
    clear_alarms,
    clear_block,
    close_block,
    learn_jump,
    start_afresh,
)
from occfm_worker.engine.monitors.outcomes import OutcomeWatch, Rules, Scored
from occfm_worker.engine.records import Examples

# Fields are watched in a small hash table. A slot whose `key` is zero is free.
_FIELD = np.dtype([("key", "u8"), ("tag", "i8"), ("last_event", "i8"), ("events", "i8")])
_SLOTS = 512
_PROBES = 8
_NO_SLOT = -1
_PRESENCE, _SIZE = range(2)
"""A field's signals: whether an event has it, and log₂ of its numbers' sizes."""
_LEAST_PRESENCE = 0.1
_LEAST_PRESENCE_OF_AN_INDEX = 0.95
"""Rarer fields are not watched. An index may be one category, which can well come and go."""
_LEAST_SIZE_JUMP = math.log2(1.5)
_LEAST_SPREAD = 0.01
"""Of log₂ sizes. A number that all events of a block share, such as the hour, is free to jump."""
_WANDERING = 16.0
_LEAST_WANDERING_JUMP = math.log2(8)
"""A number wanders, as a sensor's readings do, if its blocks' variance is `_WANDERING` times what chance
gives. It may well double by nature, so only a larger factor suggests other units."""


class Guard:
    """Trips when the labels, the loss or a field change suddenly, and stays tripped until acknowledged."""

    def __init__(self, classification: bool) -> None:
        self._classification = classification
        self.repeats_format_2 = False
        """Set for a step that format 2 journaled, which must trip the guard where it did then."""
        self._outcomes = OutcomeWatch(classification)
        self._fields = np.zeros(_SLOTS, _FIELD)
        self._field_signals = np.zeros((_SLOTS, 2), SIGNAL)

    @property
    def tripped(self) -> bool:
        return self._outcomes.tripped or bool(self._field_signals["alarm_at"].any())

    def see_events(self, rows: Rows, first_number: int) -> None:
        """Watch the fields of a step's events, the first of which has this number."""
        _see_events(
            self._fields,
            self._field_signals,
            rows,
            rows.values.view(np.int32),
            first_number,
            self.repeats_format_2,
        )

    def see_examples(self, scored: Scored, examples: Examples, losses: Floats, first_number: int) -> None:
        """Watch the outcomes of a step's examples, as `OutcomeWatch.see` does."""
        rules = Rules(self._classification, self.repeats_format_2)
        self._outcomes.see(scored, examples, losses, first_number, rules)

    def alarms(self, names: Mapping[int, str]) -> list[Alarm]:
        """One alarm for each thing that has jumped. `names` are those of fields, by tag."""
        by_subject: dict[str, Alarm] = {}
        for subject, alarm in (*self._outcomes.alarms(), *self._field_alarms(names)):
            by_subject.setdefault(subject, alarm)
        return list(by_subject.values())

    def acknowledge(self) -> None:
        """Clear the alarms. What has happened so far is known, so the blocks that hold it do not count."""
        self._outcomes.acknowledge()
        clear_alarms(self._field_signals)

    def expect_other_losses(self) -> None:
        """Learn anew what losses are usual, since the model has been changed on purpose."""
        self._outcomes.expect_other_losses()

    def expect_other_fields(self) -> None:
        """Learn anew what fields are usual, since the mapping has been changed on purpose."""
        start_afresh(self._field_signals)

    def state(self) -> State:
        arrays = self._outcomes.arrays._asdict() | {"fields": self._fields, "of_fields": self._field_signals}
        return State({}, {name: array.reshape(-1).view(np.uint8) for name, array in arrays.items()})

    def restore(self, state: State) -> None:
        own_arrays = self.state().arrays
        if state.version == 2:  # It had the signals alone. All else starts from zero.
            zeros = {name: np.zeros_like(own_bytes) for name, own_bytes in own_arrays.items()}
            state = state._replace(arrays=zeros | state.arrays)
        for name, own_bytes in own_arrays.items():
            own_bytes[:] = array_in(state, name, np.uint8, own_bytes.shape)
        for signals in (self._outcomes.arrays.outcomes, self._field_signals):
            require((signals["blocks"] >= 0).all(), "the guard's counts are negative")

    def _field_alarms(self, names: Mapping[int, str]) -> Iterator[tuple[str, Alarm]]:
        for slot, column in np.argwhere(self._field_signals["alarm_at"]).tolist():
            signal = self._field_signals[slot, column]
            subject = _field_name(self._fields[slot], names)
            before, after = signal["before"], signal["after"]
            if column == _PRESENCE:
                cause = f"{subject} went missing: it was in {before:.0%} of events, and is in {after:.0%}"
            else:
                cause = f"{subject} may have other units: it is {2 ** (after - before):.3g} times as large"
            yield subject, alarm_of(signal, cause, "events", BLOCK)


def _field_name(field: Record, names: Mapping[int, str]) -> str:
    first_key = int(field["key"])
    if first_key >> 62 == INDEXED:
        return f"feature {first_key & MAX_INDEX}"
    if name := names.get(int(field["tag"])):
        return f"the field {name!r}"
    return f"a field with the hash {field['tag']:08x}"


@kernel
def _see_events(
    fields: NDArray[Any],
    signals: NDArray[Any],
    rows: Rows,
    value_bits: NDArray[np.int32],
    first_number: int,
    format_2: bool,
) -> None:
    """`fields` has the shape (slots,) and `signals` (slots, 2). `value_bits` is a view of `rows.values`."""
    for row in range(len(rows.bounds) - 1):
        seen = first_number + row + 1
        for at in range(unsigned(rows.bounds[row]), unsigned(rows.bounds[row + 1])):
            slot = _slot_of(fields, rows.tags[at], rows.keys[at])
            if slot == _NO_SLOT:
                continue
            field = fields[unsigned(slot)]
            field.events += field.last_event != seen  # A field with several values counts once.
            field.last_event = seen
            if rows.keys[at] < FIRST_CATEGORY and rows.values[at] != 0.0:
                add_value(signals[unsigned(slot), _SIZE], _rough_log2(value_bits[at]))
        if seen % BLOCK == 0:
            _close_field_blocks(fields, signals, seen, format_2)


@kernel(inline=True)
def _rough_log2(bits: np.int32) -> float:
    """Of a float32's size: its exponent, plus its mantissa as a fraction."""
    return float((bits & 0x7FFFFFFF) * 2.0**-23 - 127.0)


@kernel(inline=True)
def _slot_of(fields: NDArray[Any], tag: np.uint32, key: np.uint64) -> int:
    """The slot of the field with this tag. A new field takes a free one, if there is any."""
    if tag == UNKNOWN:
        return _NO_SLOT
    home = np.int64(tag) * 40503 >> 4
    free = _NO_SLOT
    for probe in range(_PROBES):
        slot = int((home + probe) & (_SLOTS - 1))
        if fields[slot].key == 0:
            if free == _NO_SLOT:
                free = slot
        elif fields[slot].tag == tag:
            return slot
    if free != _NO_SLOT:
        fields[free].key = key
        fields[free].tag = tag
    return free


@kernel
def _close_field_blocks(fields: NDArray[Any], signals: NDArray[Any], seen: int, format_2: bool) -> None:
    for slot in range(_SLOTS):
        field = fields[slot]
        if field.key == 0:
            continue
        presence = signals[slot, _PRESENCE]
        size = signals[slot, _SIZE]
        fraction_present = field.events / BLOCK
        _close_presence(field, presence, seen, format_2)
        if size.count >= _LEAST_PRESENCE * BLOCK:
            _close_size(size, seen, format_2)

        is_rare = max(fraction_present, presence.level) < _LEAST_PRESENCE / 2
        if is_rare and presence.alarm_at == 0 and size.alarm_at == 0:  # Leave the slot to another field.
            field.key = 0
            presence.blocks = size.blocks = 0
            presence.level = 0.0
            clear_block(size)


@kernel(inline=True)
def _close_presence(field: Record, presence: Record, seen: int, format_2: bool) -> None:
    """A field goes missing when it is in a fifth as many events as is usual."""
    presence.count = BLOCK
    presence.sum = presence.square = field.events  # The values are zeros and ones.
    field.events = 0
    least = _LEAST_PRESENCE_OF_AN_INDEX if kind_of(field.key) == INDEXED else _LEAST_PRESENCE
    alarms_on = FALLS if presence.level >= least else NEVER
    jump = close_block(presence, 0.8 * presence.level, 0.2, alarms_on, seen)
    if jump and not format_2:
        learn_jump(presence, jump)


@kernel(inline=True)
def _close_size(size: Record, seen: int, format_2: bool) -> None:
    block_variance = size.square / size.count - (size.sum / size.count) ** 2
    usual_variance = size.noise * BLOCK
    varies = block_variance > _LEAST_SPREAD**2 and usual_variance > _LEAST_SPREAD**2
    wanders = size.variance > _WANDERING * size.noise and not format_2
    least_jump = _LEAST_WANDERING_JUMP if wanders else _LEAST_SIZE_JUMP
    jump = close_block(size, least_jump, least_jump, FALLS | RISES if varies else NEVER, seen)
    if jump and not format_2:
        learn_jump(size, jump)
