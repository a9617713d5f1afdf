import json
import logging
import re

import pytest

from occfm_worker.monitoring.logs import configure_logging, report_failure
from occfm_worker.settings.monitoring import LogSettings

log = logging.getLogger("occfm_worker.example")


@pytest.fixture(autouse=True)
def restored_logging():
    loggers = [logging.getLogger(name) for name in ("", "occfm_worker", "occfm")]
    before = [(logger.level, logger.handlers[:]) for logger in loggers]
    yield
    logging.captureWarnings(False)
    logging.getLogger("librdkafka").filters = []
    for logger, (level, logger.handlers) in zip(loggers, before, strict=True):
        logger.setLevel(level)


def test_json_is_one_object_a_line_with_fields_and_the_exception(capsys):
    configure_logging(LogSettings(format="JSON"))
    try:
        raise OSError("disk full")
    except OSError:
        log.exception("step %d\nfailed", 7, extra={"shard": 2, "level": "not this"})
    (line,) = map(json.loads, capsys.readouterr().err.splitlines())
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}Z", line.pop("time"))
    assert line.pop("exception").endswith("OSError: disk full")
    assert line == {"level": "error", "logger": "worker.example", "message": "step 7\nfailed", "shard": 2}


def test_text_from_outside_stays_on_its_line(capsys):
    configure_logging(LogSettings())
    log.warning("the broker said: %s", "né\nERROR \x1b[2J", extra={"shard": 0})
    assert capsys.readouterr().err.endswith("Z WARNING the broker said: né\\nERROR \\x1b[2J shard=0\n")


def test_debug_is_only_for_our_own_loggers_and_the_last_call_wins(capsys):
    configure_logging(LogSettings(level="error"))
    log.warning("hidden")
    configure_logging(LogSettings(level="debug"))
    log.debug("ours")
    logging.getLogger("botocore").info("Authorization: secret")
    logging.getLogger("botocore").warning("theirs")
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == ["ours", "theirs"]


def test_the_clients_repeated_errors_come_once_a_minute_for_each_broker(capsys):
    configure_logging(LogSettings())
    for second in range(120):
        for broker in ("b1:9092", "b2:9092"):
            text = f"FAIL [occfm#consumer-{second}] {broker}: refused (after {second}ms in state CONNECT)"
            fields = {"msg": text, "created": second, "levelno": logging.ERROR, "levelname": "ERROR"}
            logging.getLogger("librdkafka").handle(logging.makeLogRecord(fields))
    assert re.findall(r"-(\d+)] (b\d)", capsys.readouterr().err) == [
        (second, broker) for second in ("0", "60") for broker in ("b1", "b2")
    ]


def test_the_last_line_follows_the_format(capsys):
    configure_logging(LogSettings())
    report_failure("100% of it is gone")
    assert capsys.readouterr().err == "occfm: 100% of it is gone\n"
    configure_logging(LogSettings(format="json"))
    report_failure("100% of it is gone")
    assert json.loads(capsys.readouterr().err)["message"] == "100% of it is gone"
