"""What an entry of the catalogue is made of, and how it becomes Prometheus samples."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from prometheus_client.core import Metric as Family
from prometheus_client.utils import floatToGoString

View = TypeVar("View")


class Label(NamedTuple):
    """A label and all of its values: each has a series from the start, and no other value gets one."""

    name: str
    values: tuple[str, ...]
    more: str = ""
    """What the further values are, if the settings or the data add some."""


class Buckets(NamedTuple):
    bounds: tuple[float, ...]
    counts: Iterable[int]
    """One for each bound, then the overflow. Not cumulative."""
    total: float


Series = list[tuple[dict[str, str], float]]
"""Each with its own labels."""

Reading = float | Mapping[Any, float] | Series | Buckets | None
"""A mapping holds a value for each value of the metric's label. None leaves the series out."""


@dataclass(frozen=True)
class Metric(Generic[View]):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    read: Callable[[View], Reading]
    label: Label | None = None

    def family(self, views: Iterable[tuple[dict[str, str], View]]) -> Family:
        """Read each view, and give its samples the labels that come with it."""
        family = Family(self.name.removesuffix("_total"), self.help.replace("`", ""), self.kind)
        for labels, view in views:
            reading = self.read(view)
            if isinstance(reading, Buckets):
                self._add_histogram(family, labels, reading)
            elif isinstance(reading, Mapping):
                assert self.label is not None
                for value in dict.fromkeys((*self.label.values, *(reading if self.label.more else ()))):
                    family.add_sample(self.name, labels | {self.label.name: value}, reading.get(value, 0))
            elif isinstance(reading, list):
                for own, value in reading:
                    family.add_sample(self.name, labels | own, value)
            elif reading is not None:
                family.add_sample(self.name, labels, reading)
        return family

    def _add_histogram(self, family: Family, labels: dict[str, str], buckets: Buckets) -> None:
        running = list(accumulate(map(int, buckets.counts)))
        for bound, count in zip((*map(floatToGoString, buckets.bounds), "+Inf"), running, strict=True):
            family.add_sample(f"{self.name}_bucket", labels | {"le": bound}, count)
        family.add_sample(f"{self.name}_count", labels, running[-1])
        family.add_sample(f"{self.name}_sum", labels, buckets.total)
