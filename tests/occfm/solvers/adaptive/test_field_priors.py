"""The prior of each field, and the uncertainty that follows from it."""

import numpy as np
import pytest

from occfm.analysis.explain import field_effects
from occfm.features.rows import Rows
from occfm.features.tags import tag_of
from occfm.solvers.adaptive.field_priors import MOST_FIELDS
from occfm.solvers.adaptive.solver import Adaptive
from occfm.solvers.learner import Options
from occfm.solvers.losses import probabilities
from tests.support.learners import column_rows, online_losses

COUNT = 30_000


@pytest.fixture(scope="module")
def stream():
    """Users differ with a variance of 1 and shops with one of 0.1. The other fields are noise."""
    random = np.random.default_rng(0)
    useful = {"user": random.integers(1500, size=COUNT), "shop": random.integers(50, size=COUNT)}
    noise = {f"noise{size}": random.integers(size, size=COUNT) for size in (30, 300, 1000, 3000)}
    odds = random.normal(0, 1, 1500)[useful["user"]] + random.normal(0, 0.1**0.5, 50)[useful["shop"]]
    return useful, noise, (random.random(COUNT) < probabilities(odds)).astype(float)


def learned(rows, labels):
    learner = Adaptive(Options("classification"))
    return learner, online_losses(learner, rows, labels)[COUNT // 2 :].mean()


def test_fields_of_noise_come_to_cost_little(stream):
    useful, noise, labels = stream
    rows = column_rows(**useful, **noise)
    _, clean = learned(column_rows(**useful), labels)
    _, noisy = learned(rows, labels)
    _, with_fields_unknown = learned(Rows.of_keys(*rows[:3]), labels)
    assert noisy < 1.005 * clean < 0.99 * with_fields_unknown


def test_the_fields_are_listed_by_how_much_they_matter(stream):
    useful, noise, labels = stream
    rows = column_rows(**useful, **noise)
    effects = field_effects(learned(rows, labels)[0], rows.slice(0, 1000))
    assert [tag for tag, _ in effects[:2]] == [tag_of("user"), tag_of("shop")]
    assert effects[2][1] < 0.4 * effects[1][1]


def test_a_new_id_has_the_variance_of_its_field_and_evidence_lowers_it(stream):
    useful, noise, labels = stream
    learner, _ = learned(column_rows(**useful, **noise), labels)
    new_user, known_user = learner.variances(column_rows(user=np.array([-1, 7])))
    assert 0.5 < new_user < 2
    assert known_user < 0.5 * new_user
    assert learner.variances(column_rows(noise1000=np.array([-1])))[0] < 0.1 * new_user


def test_fields_past_the_most_share_one_prior_and_are_still_learned():
    random = np.random.default_rng(0)
    columns = {f"flag{number}": random.integers(2, size=1500) for number in range(MOST_FIELDS + 40)}
    rows = column_rows(**columns)
    labels = columns[f"flag{np.argmax(rows.keys[: len(columns)])}"].astype(float)
    learner = Adaptive(Options("classification"))
    assert online_losses(learner, rows, labels)[-300:].mean() < 0.4
    assert learner.ensemble.model.fields["count"] == MOST_FIELDS - 1
