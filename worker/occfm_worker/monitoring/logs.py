"""One line for each message on standard error, as text or JSON.

Log with `logging.getLogger(__name__)`. Whatever is passed as `extra` becomes a field of the line. Messages
name topics, offsets and settings, and never the content of a record.
"""

import json
import logging
import re
import sys
from datetime import UTC, datetime

from occfm_worker.settings.monitoring import LogSettings

_OWN_LOGGERS = ("occfm_worker", "occfm")
_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_INCIDENTAL = re.compile(r"#\w+-\d+|\(after \d+ms.*")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name.removeprefix("occfm_"),  # Log pipelines filter on `worker.*`.
            "message": record.getMessage(),
        }
        line |= {name: value for name, value in _fields(record).items() if name not in line}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in _fields(record).items())
        line = f"{_time(record)} {record.levelname:<7} {record.getMessage()}{fields}"
        # Text from a broker or a file must not start a line of its own, nor steer the terminal.
        line = _CONTROL.sub(lambda found: repr(found[0])[1:-1], line)
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class _StandardError(logging.Handler):
    """Looks the stream up for each line, because a progress display replaces it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


class _OnceAMinute(logging.Filter):
    """While a broker is down, librdkafka reports each refused connection: dozens of lines a second."""

    def __init__(self) -> None:
        super().__init__()
        self._minute = 0
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if (minute := int(record.created // 60)) != self._minute:
            self._minute, self._seen = minute, set()
        gist = _INCIDENTAL.sub("", record.getMessage())
        fresh = gist not in self._seen
        self._seen.add(gist)
        return fresh


def configure_logging(log: LogSettings) -> None:
    """Send the process's messages and warnings to standard error. A second call replaces the first."""
    handler = _StandardError()
    handler.setFormatter(JsonFormatter() if log.format == "json" else TextFormatter())
    root = logging.getLogger()
    root.handlers = [*(other for other in root.handlers if not isinstance(other, _StandardError)), handler]
    level = logging.getLevelNamesMapping()[log.level.upper()]
    # Below warnings, other libraries log request headers, with their credentials, and compiler passes.
    root.setLevel(max(level, logging.WARNING))
    for name in _OWN_LOGGERS:
        logging.getLogger(name).setLevel(level)
    # librdkafka masks its own secrets, and says more only about what `kafka.client.debug` names.
    logging.getLogger("librdkafka").setLevel(level if level == logging.DEBUG else logging.NOTSET)
    logging.getLogger("librdkafka").filters = [_OnceAMinute()]
    logging.captureWarnings(True)


def report_failure(message: str) -> None:
    """A command's last line. A log collector that expects JSON must not lose it."""
    if any(isinstance(handler.formatter, JsonFormatter) for handler in logging.getLogger().handlers):
        logging.getLogger("occfm_worker").error(message)
    else:
        print(f"occfm: {message}", file=sys.stderr)


def _time(record: logging.LogRecord) -> str:
    return (
        datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    )


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD_ATTRIBUTES}
