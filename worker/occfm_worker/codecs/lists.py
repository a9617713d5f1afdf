"""Gives decoded events their lists and their positions, whatever format and path they came by."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from confluent_kafka import Message

from occfm.features.mapping import INDEX, name_at, position_name
from occfm.kernels.arrays import Bools, Ints
from occfm_worker.codecs.mapping import sources_of
from occfm_worker.engine.positions import with_positions, without_field
from occfm_worker.engine.records import LIST_ENDS, LIST_GOES_ON, LIST_MAY_GO_ON, Events, blobs_of
from occfm_worker.settings.input import KEY, EventInput

Lacks = Callable[[str], Bools | bool]
"""For a path: whether the schema of each message has no such field."""


class ListReader:
    """Applies the settings `group`, `position` and `propensity`, and makes a list of an exploded message."""

    def __init__(self, settings: EventInput) -> None:
        self._settings = settings
        sources = sources_of(settings)
        self._position_name = position_name(sources, settings.position)
        self._propensity_name = settings.propensity and name_at(
            sources, tuple(settings.propensity.split("."))
        )
        """The name that it has as a feature, if it lies within a record or a map that is listed whole."""

    def completed(self, events: Events, messages: Sequence[Message], sources: Ints, lacks: Lacks) -> Events:
        """`sources` has the index of each event's message, and never falls."""
        settings = self._settings
        if self._propensity_name:
            events = without_field(events, self._propensity_name)
        if self._position_name:
            # Records from before positions were logged are of items that were shown.
            path = settings.position or INDEX
            is_unlogged = np.broadcast_to(path == INDEX or lacks(path), len(messages))
            events = with_positions(events, self._position_name, may_be_null=~is_unlogged[sources])
        if settings.group == KEY:
            events = replace(events, group=blobs_of(map(_key_text, messages)).take(sources))
        if settings.group:
            return replace(events, rest_of_list=np.full(len(events), LIST_MAY_GO_ON))
        if settings.explode:
            is_last = np.diff(sources, append=-1) != 0
            first_ids = events.ids.take(np.searchsorted(sources, sources))
            return replace(events, group=first_ids, rest_of_list=np.where(is_last, LIST_ENDS, LIST_GOES_ON))
        return events


def _key_text(message: Message) -> bytes:
    """The key itself if it is text, and otherwise its hexadecimal."""
    key = message.key() or b""
    try:
        is_text = key.decode().isprintable()
    except UnicodeDecodeError:
        is_text = False
    return key if is_text else key.hex().encode()
