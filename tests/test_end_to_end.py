"""Real data through the real broker, judged by a consumer that shares no code with the worker."""

import numpy as np
import pytest

from tests.support.messages import decode
from tests.support.topics import read_topic


@pytest.fixture
def ratings_file(data_folder):
    return data_folder / "ml-100k.tsv"


def feed(deployment, *arguments):
    fed = deployment.occfm("feed", *arguments)
    assert fed.returncode == 0, fed.stderr


def rmse(errors):
    return np.sqrt(np.mean(errors**2))


def judge(deployment, worker, ratings):
    """Each rating has one prediction, and the metrics tell their error. Returns the errors, by time."""
    worker.wait_for_metric("occfm_examples_total", len(ratings))
    loss, weight = (
        worker.metric("occfm_loss_total", predictor="model"),
        worker.metric("occfm_example_weight_total"),
    )
    assert worker.metric("occfm_dead_letters_total") == 0
    worker.stop()

    sent = read_topic(deployment.bootstrap, deployment.topics.labels)
    rating_of = {label["event_id"]: label["label"] for label in (decode("label", m.value()) for m in sent)}
    assert sorted(rating_of.values()) == sorted(ratings)
    predictions = sorted(deployment.predictions(), key=lambda prediction: prediction["event_time"])
    assert sorted(prediction["event_id"] for prediction in predictions) == sorted(rating_of)

    errors = np.array([prediction["score"] - rating_of[prediction["event_id"]] for prediction in predictions])
    assert rmse(errors) == pytest.approx(np.sqrt(loss / weight), rel=1e-9)
    return errors


def test_a_backlog_is_drained_and_learned(deployment, ratings_file):
    deployment.configure({"task": "regression", "merge.max_wait": "5m"}).create_topics(input_partitions=3)
    feed(deployment, ratings_file, "--order", "file")
    errors = judge(deployment, deployment.start(), np.loadtxt(ratings_file, usecols=2))
    assert rmse(errors) < 0.97


def test_a_live_stream_is_learned_as_it_comes(deployment, ratings_file):
    ratings = np.loadtxt(ratings_file, usecols=2, max_rows=30_000)
    deployment.configure({"task": "regression"}).create_topics(input_partitions=3)
    worker = deployment.start()
    feed(deployment, ratings_file, "--order", "file", "--events", len(ratings), "--rate", 6000)
    errors = judge(deployment, worker, ratings)
    # A race decides how many events are scored before the first label, so only the second half is judged.
    half = len(ratings) // 2
    assert rmse(errors[half:]) < 0.95 * ratings[half:].std()
