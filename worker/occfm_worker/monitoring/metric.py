"""The definition of a metric, and how its readings become Prometheus samples."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from prometheus_client.core import Metric as Family
from prometheus_client.utils import floatToGoString

View = TypeVar("View")


class Label(NamedTuple):
    """A metric's label with all its values. Each value has a series from the start, even at zero."""

    name: str
    values: tuple[str, ...]
    more: str = ""
    """If the settings or the data add further values, a description of them. Otherwise none is exported."""
    within: "Label | None" = None
    """A coarser label that the same series have too."""

    def with_coarser(self) -> "list[Label]":
        """All the labels of a metric that has this one."""
        return [self.within, self] if self.within else [self]


class Buckets(NamedTuple):
    """The reading of a histogram: upper bounds, the count in each bucket, and the sum of all values."""

    bounds: tuple[float, ...]
    counts: Iterable[int]
    """One for each bound, then the overflow. Not cumulative."""
    total: float


Series = list[tuple[dict[str, str], float]]
"""Values, each with the labels that set it apart."""

Reading = float | Mapping[Any, float] | Series | Buckets | None
"""A mapping holds a value for each value of the metric's label. None leaves the series out."""


@dataclass(frozen=True)
class Metric(Generic[View]):
    """An entry of the catalogue. `read` gets its value from a view of a worker or of a shard."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    read: Callable[[View], Reading]
    label: Label | None = None

    def family(self, views: Iterable[tuple[dict[str, str], View]]) -> Family:
        """Read the metric from each view, and give its samples the labels that are paired with the view."""
        family = Family(self.name.removesuffix("_total"), self.help.replace("`", ""), self.kind)
        for labels, view in views:
            reading = self.read(view)
            if isinstance(reading, Buckets):
                self._add_histogram(family, labels, reading)
            elif isinstance(reading, Mapping):
                assert self.label is not None
                values = [*self.label.values, *reading] if self.label.more else self.label.values
                for value in dict.fromkeys(values):
                    family.add_sample(self.name, labels | {self.label.name: value}, reading.get(value, 0))
            elif isinstance(reading, list):
                for own, value in reading:
                    family.add_sample(self.name, labels | own, value)
            elif reading is not None:
                family.add_sample(self.name, labels, reading)
        return family

    def _add_histogram(self, family: Family, labels: dict[str, str], buckets: Buckets) -> None:
        cumulative = list(accumulate(map(int, buckets.counts)))
        bounds = [*map(floatToGoString, buckets.bounds), "+Inf"]
        for bound, count in zip(bounds, cumulative, strict=True):
            family.add_sample(f"{self.name}_bucket", labels | {"le": bound}, count)
        family.add_sample(f"{self.name}_count", labels, cumulative[-1])
        family.add_sample(f"{self.name}_sum", labels, buckets.total)
