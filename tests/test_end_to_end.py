"""Real data through the real broker, judged by a consumer that shares no code with the worker."""

import numpy as np
import pytest

from tests.support.messages import decode
from tests.support.topics import read_topic

EVENTS = 100_000


def test_each_rating_gets_one_prediction_and_the_metrics_tell_their_error(deployment, data_folder):
    ratings_file = data_folder / "ml-100k.tsv"
    deployment.configure({"task": "regression", "merge.max_wait": "5m"}).create_topics(input_partitions=3)
    fed = deployment.occfm("feed", ratings_file)
    assert fed.returncode == 0, fed.stderr
    # On a backlog the order is fixed. Live, a race decides how many events are scored before the first label.
    worker = deployment.start()
    worker.wait_for_metric("occfm_examples_total", EVENTS)
    reported = worker.metric("occfm_loss_total", predictor="model") / worker.metric(
        "occfm_example_weight_total"
    )
    assert worker.metric("occfm_dead_letters_total") == 0
    worker.stop()

    labels = [
        decode("label", each.value()) for each in read_topic(deployment.bootstrap, deployment.topics.labels)
    ]
    rating_of = {label["event_id"]: label["label"] for label in labels}
    assert sorted(rating_of.values()) == sorted(np.loadtxt(ratings_file, usecols=2))
    predictions = deployment.predictions()
    assert sorted(prediction["event_id"] for prediction in predictions) == sorted(rating_of)

    errors = np.array([prediction["score"] - rating_of[prediction["event_id"]] for prediction in predictions])
    rmse = np.sqrt(np.mean(errors**2))
    assert rmse == pytest.approx(np.sqrt(reported), rel=1e-9)
    assert rmse < 0.97
