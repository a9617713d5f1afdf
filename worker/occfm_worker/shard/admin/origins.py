"""Finds which partition each record in the join came from, so that it can follow it to a new shard.

The join keeps only a hash of each id, and a key's partition is its producer's choice. So the partitions are
read again, backwards from where the shard stands, until every id is found.
"""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
from confluent_kafka import Consumer

from occfm.features.signature import Signature
from occfm.kernels.arrays import Ints
from occfm_worker.codecs.decoder import Reading, in_parts
from occfm_worker.engine.join.arrivals import id_hashes
from occfm_worker.engine.records import FOREVER, Records
from occfm_worker.formats.journal import InputRole
from occfm_worker.kafka.reader import TopicReader
from occfm_worker.settings.topic_list import shard_of
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.state import ShardState

# The offsets to read from each partition in one pass. The number doubles with each pass, up to the longest.
_FIRST_STRETCH = 10_000
_LONGEST_STRETCH = 1_000_000
_MESSAGES_AT_ONCE = 500
_UNKNOWN = -1


def new_shards_of(context: ShardContext, state: ShardState, shards: int) -> tuple[Ints, int]:
    """Find which of `shards` new shards each record of `Engine.waiting` belongs to.

    Returns an array with a shard for each record, and the number of open events whose partition was not
    found. Records that were not found go to the old shard's number, modulo `shards`.
    """
    waiting = state.engine.waiting()
    default_shard = state.number % shards
    successors = {shard_of(number, shards) for positions in state.positions.values() for number in positions}
    if len(successors) <= 1:
        return np.full(len(waiting.id_hash), default_shard), 0

    new_shards = np.full(len(waiting.id_hash), _UNKNOWN)
    for role in state.positions:
        indices = np.flatnonzero(waiting.is_label == (role == "labels"))
        if len(indices):
            search = _BackwardSearch(context, state, role, waiting.id_hash[indices], waiting.time_ms[indices])
            new_shards[indices] = search.run(shards)
    is_unknown = new_shards == _UNKNOWN
    new_shards[is_unknown] = default_shard
    return new_shards, int(np.count_nonzero(is_unknown & waiting.is_open))


class _BackwardSearch:
    """Looks for records in the partitions of one role. `hashes` and `times_ms` have shape (records,)."""

    def __init__(
        self, context: ShardContext, state: ShardState, role: InputRole, hashes: Ints, times_ms: Ints
    ) -> None:
        self._context = context
        self._topics = state.settings.inputs[role]
        self._ids, self._id_of_record = np.unique(hashes, return_inverse=True)
        self._shard_of_id = np.full(len(self._ids), _UNKNOWN)
        self._times_ms = times_ms
        self._ends = {number: position.offset for number, position in state.positions[role].items()}
        """For each partition that is still being searched, the offset from which it has been read."""
        # Only ids matter, so no record may be refused for a kind that a field has been given since.
        signature = Signature.by_type()
        signature.defaults = state.engine.signature.defaults
        reading = Reading(signature, follows_schemas=False)
        with state.settings.with_schemas_on_disk(context.settings.input) as readable:
            self._decoders = {
                name: context.decoder(readable, role, name, reading, live=False)
                for name in self._topics.names
            }

    def run(self, shards: int) -> Ints:
        """The new shard of each record, or `_UNKNOWN`."""
        context = self._context
        oldest_offsets = context.starts(self._topics, self._ends)
        stretch = _FIRST_STRETCH
        with closing(context.cluster.reader()) as consumer:
            while self._ends:
                is_missing = self._shard_of_id[self._id_of_record] == _UNKNOWN
                if not is_missing.any():
                    break
                oldest_missing_ms = int(self._times_ms[is_missing].min())
                for number, end in list(self._ends.items()):
                    start = max(oldest_offsets[number], end - stretch)
                    newest_ms = self._search(consumer, number, range(start, end), shard_of(number, shards))
                    if start <= oldest_offsets[number] or newest_ms < oldest_missing_ms:
                        del self._ends[number]
                    else:
                        self._ends[number] = start
                stretch = min(2 * stretch, _LONGEST_STRETCH)
        new_shards: Ints = self._shard_of_id[self._id_of_record]
        return new_shards

    def _search(self, consumer: Consumer, number: int, offsets: range, shard: int) -> int:
        """Give a shard to the missing ids at these offsets. Returns the newest time there, or `FOREVER`."""
        newest_ms = []
        for records in self._read(consumer, number, offsets):
            hashes = id_hashes(records)
            nearest = np.minimum(np.searchsorted(self._ids, hashes), len(self._ids) - 1)
            is_wanted = (self._ids[nearest] == hashes) & (self._shard_of_id[nearest] == _UNKNOWN)
            self._shard_of_id[nearest[is_wanted]] = shard
            newest_ms.append(int(records.time_ms.max()))
        return max(newest_ms, default=FOREVER)

    def _read(self, consumer: Consumer, number: int, offsets: range) -> Iterator[Records]:
        retrier = self._context.retrier
        reader = TopicReader(consumer, self._topics, {number: offsets.start}, {number: offsets.stop})
        topic, _ = self._topics.locate(number)
        while not reader.caught_up(number):
            retrier.heartbeat()
            messages = reader.fetch(_MESSAGES_AT_ONCE).messages
            if not messages:
                retrier.sleep(0.002)
                continue
            for _, decoded in in_parts(messages, self._decoders[topic]):
                if len(decoded.records):
                    yield decoded.records
