"""`occfm run` as a process, on the real broker."""

from pathlib import Path

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions

import occfm
from tests.support import messages
from tests.support.deployment import now_ms
from tests.support.topics import read_topic


@pytest.mark.parametrize("solver", ["adaptive", "ocg"])
def test_after_sigterm_it_resumes_from_the_announced_checkpoint(deployment, solver):
    deployment.configure({"model.solver": solver, "model.min_labels": 500}).create_topics(input_partitions=3)
    events, labels = messages.clicks(2000, now_ms() - 60_000)
    deployment.send([*events[:1000], {"key": b"bad", "value": b"\xff\xff"}], labels[:900])
    worker = deployment.start()
    worker.wait_for_metric("occfm_predictions_total", 1000)
    worker.wait_for_metric("occfm_examples_total", 900)
    worker.stop()

    (announced,) = [
        messages.decode("announcement", each.value())
        for each in read_topic(deployment.bootstrap, deployment.topics.models)
    ]
    assert (announced["solver"], announced["examples"]) == (solver, 900)
    assert isinstance(occfm.load(Path(announced["model"])), occfm.OCCFMClassifier)
    (letter,) = [
        messages.decode("dead_letter", each.value())
        for each in read_topic(deployment.bootstrap, deployment.topics.dead_letters)
    ]
    assert (letter["topic"], letter["key"], letter["value"]) == (
        deployment.topics.features,
        b"bad",
        b"\xff\xff",
    )

    deployment.send(events[1000:], labels[900:])
    worker = deployment.start()
    worker.wait_for_metric("occfm_examples_total", 1100)
    worker.stop()
    predictions = {int(each["event_id"]): each for each in deployment.predictions()}
    assert len(deployment.predictions()) == len(predictions) == 2000
    assert predictions[0]["warming_up"] and not predictions[1000]["warming_up"]
    assert (
        predictions[999]["model_version"] <= announced["model_version"] < predictions[1000]["model_version"]
    )


def test_records_lost_to_retention_stop_it_until_the_gap_is_accepted(deployment):
    deployment.create_topics()
    events, labels = messages.clicks(300, now_ms() - 60_000)
    deployment.send(events[:200], labels[:200])
    worker = deployment.start()
    deployment.predictions(at_least=200)
    worker.kill()
    admin = AdminClient({"bootstrap.servers": deployment.bootstrap})
    for future in admin.delete_records([TopicPartition(deployment.topics.features, 0, 50)]).values():
        future.result()
    deployment.send(events[200:], labels[200:])

    refused = deployment.occfm("run", "--set", "metrics.enabled=false")
    assert refused.returncode == 1
    assert f"topic {deployment.topics.features}, partition 0" in refused.stderr
    assert "--accept-gap" in refused.stderr and "Traceback" not in refused.stderr
    deployment.start("--accept-gap")
    assert sorted(int(each["event_id"]) for each in deployment.predictions(at_least=300)) == list(range(300))


def test_it_reads_partitions_that_are_added_while_it_runs(deployment):
    deployment.create_topics().start()
    admin = AdminClient({"bootstrap.servers": deployment.bootstrap})
    for future in admin.create_partitions([NewPartitions(deployment.topics.features, 2)]).values():
        future.result()
    events, _ = messages.clicks(10, now_ms())
    deployment.send([event | {"partition": number % 2} for number, event in enumerate(events)])
    assert sorted(int(each["event_id"]) for each in deployment.predictions(at_least=10)) == list(range(10))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [([], "does not exist"), (["--set", "model.solvr=ocg"], "did you mean model.solver")],
)
def test_a_wrong_setting_is_one_line_and_status_2(deployment, arguments, named):
    ended = deployment.occfm(
        "run", "--set", "metrics.enabled=false", "--set", "log.level=warning", *arguments
    )
    assert ended.returncode == 2
    (line,) = ended.stderr.splitlines()
    assert named in line
