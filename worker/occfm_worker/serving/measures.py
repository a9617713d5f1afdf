"""The server's metrics. docs/reference/monitoring.md lists them."""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from http import HTTPStatus

from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from occfm.scoring.follower import Source
from occfm_worker.monitoring.metric import Buckets, Label, Metric

_BOUNDS_S = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)
_CODES = Label("code", ("200", "400", "401", "404", "413", "500", "503"))


class Measures:
    """Counts one application's requests and features. Only the event loop's thread touches it."""

    def __init__(self, application: str, source: Source) -> None:
        self.application = application
        self.source = source
        self.codes: Counter[str] = Counter()
        self.durations = [0] * (len(_BOUNDS_S) + 1)
        self.duration_sum_s = 0.0
        self.features = self.unknown = 0

    def note_request(self, status: HTTPStatus, duration_s: float) -> None:
        """Count a request, and its duration if it was scored."""
        self.codes[str(status.value)] += 1
        if status == HTTPStatus.OK:
            self.durations[bisect.bisect_left(_BOUNDS_S, duration_s)] += 1
            self.duration_sum_s += duration_s


class EveryApplication(Collector):
    """Gives Prometheus the measures of all the applications that are served."""

    def __init__(self, measures: Sequence[Measures]) -> None:
        self._labelled = [({"application": each.application}, each) for each in measures]

    def collect(self) -> Iterator[Family]:
        return (metric.family(self._labelled) for metric in SERVE_METRICS)


# fmt: off
SERVE_METRICS: tuple[Metric[Measures], ...] = (
    Metric("occfm_serve_requests_total", "counter",
           "Requests to predict, rerank or explain, by status. A request for one of `serve.values` counts "
           "for each of its applications.",
           lambda seen: seen.codes, _CODES),
    Metric("occfm_serve_request_duration_seconds", "histogram",
           "From a request's headers to its answer, for those that were scored.",
           lambda seen: Buckets(_BOUNDS_S, seen.durations, seen.duration_sum_s)),
    Metric("occfm_serve_features_total", "counter",
           "Features in the instances that were scored.",
           lambda seen: seen.features),
    Metric("occfm_serve_unknown_features_total", "counter",
           "Those of them that the model does not know.",
           lambda seen: seen.unknown),
    Metric("occfm_serve_model_loaded", "gauge",
           "1 once there is a model to score with.",
           lambda seen: float(seen.source.current is not None)),
    Metric("occfm_serve_model_version", "gauge",
           "The worker's step that ended with the model in use.",
           lambda seen: version.number if (version := seen.source.current) else None),
    Metric("occfm_serve_model_age_seconds", "gauge",
           "The time since the worker last had the model in use, or since its file was written.",
           lambda seen: version.age_s if (version := seen.source.current) else None),
    Metric("occfm_serve_publish_interval_seconds", "gauge",
           "The worker's `publish.interval`. Absent with `--model`.",
           lambda seen: head.interval_ms / 1000 if (head := seen.source.head) else None),
    Metric("occfm_serve_follow_failures_total", "counter",
           "Attempts to catch up with the store that failed.",
           lambda seen: seen.source.failures),
)
# fmt: on
