"""The settings of the metrics endpoint and of the log."""

from datetime import timedelta
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from occfm_worker.settings.engine import SegmentSettings
from occfm_worker.settings.section import Duration, Section

_ANY_CASE = BeforeValidator(lambda text: text.lower() if isinstance(text, str) else text)


class MetricsSettings(SegmentSettings):
    """`[metrics]`: the endpoint for Prometheus and for health probes."""

    enabled: bool = True
    """Whether to serve `/metrics`, `/healthz` and `/readyz`."""
    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. `0.0.0.0` or `::` opens the endpoints to the network, with no login."""
    port: int = Field(9464, ge=0, le=65_535)
    """The port to listen on. With 0 the system chooses one, and the log names it. If this is not set and
    9464 is taken, as by another worker, the next free port up to 9479 is used."""
    stall_after: Duration = Field(timedelta(minutes=5), gt=timedelta(0))
    """`/healthz` fails once the worker or one of its shards has hung for this long. Retrying during an outage
    does not count as hanging."""


class LogSettings(Section):
    """`[log]`: what is logged, and in which format."""

    level: Annotated[Literal["debug", "info", "warning", "error"], _ANY_CASE] = "info"
    """The least severe messages to write: `debug`, `info`, `warning` or `error`."""
    format: Annotated[Literal["text", "json"], _ANY_CASE] = "text"
    """`text`, or `json` for one object a line. Both go to standard error."""
