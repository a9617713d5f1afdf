"""The topics of one input role, read as if they were one topic with the partitions of all."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

TOPIC_STRIDE = 1 << 20
"""Partition p of a list's topic k has the *number* k · TOPIC_STRIDE + p. Journals and checkpoints keep these
numbers, so a list may grow at its end and change in no other way."""


@dataclass(frozen=True)
class TopicList:
    """Where topics are kept by role, the first has the list's own role, and the next `<role>.1` and so on."""

    names: tuple[str, ...]
    role: str = ""

    def __str__(self) -> str:
        return ", ".join(self.names)

    @property
    def by_role(self) -> dict[str, str]:
        return {self.role_of(place * TOPIC_STRIDE): name for place, name in enumerate(self.names)}

    def role_of(self, number: int) -> str:
        return f"{self.role}.{number // TOPIC_STRIDE}".removesuffix(".0")

    def locate(self, number: int) -> tuple[str, int]:
        """The topic and the partition."""
        return self.names[number // TOPIC_STRIDE], number % TOPIC_STRIDE

    def number(self, topic: str | None, partition: int) -> int:
        return self.names.index(topic) * TOPIC_STRIDE + partition

    def place(self, number: int) -> str:
        return "topic {}, partition {}".format(*self.locate(number))

    def ranges(self, counts: Mapping[str, int], shard: int = 0, shards: int = 1) -> Iterator[range]:
        """For each topic, the numbers of a shard's partitions. `counts` has the partitions by role."""
        for place, role in enumerate(self.by_role):
            yield range(place * TOPIC_STRIDE + shard, place * TOPIC_STRIDE + counts[role], shards)

    def numbers(self, counts: Mapping[str, int], shard: int = 0, shards: int = 1) -> list[int]:
        return [number for each in self.ranges(counts, shard, shards) for number in each]


Topics = str | TopicList
"""As text: one name, or a list as it prints."""


def as_list(topics: Topics) -> TopicList:
    return TopicList(tuple(topics.split(", "))) if isinstance(topics, str) else topics


def shard_of(number: int, shards: int) -> int:
    return number % TOPIC_STRIDE % shards


def base_role(role: str) -> str:
    """`features` for `features.1`."""
    return role.partition(".")[0]
