import copy

import pytest

from occfm_worker.shard.state import MERGE_DELTA
from tests.chaos.audit import audit, gather
from tests.chaos.campaign import Campaign
from tests.chaos.volume import why_no_volume
from tests.support.stream import frappe
from tests.support.topics import drop_before, produce, read_topic

# Those that take no time of their own come first, and last through the others. `promote` kills
# a worker in a step, and `roll_back` in a checkpoint.
KINDS = (
    "stray_records",
    "labels_ahead",
    "events_ahead",
    "open_transaction",
    "promote",
    "registry_outage",
    "kill_broker",
    "roll_back",
    "zombie",
    "fill_store",
    "kill_mid_recovery",
    "write_protect_store",
    "corrupt_checkpoint",
)


@pytest.fixture(scope="module")
def campaign(apicurio, data_folder, tmp_path_factory):
    if reason := why_no_volume():
        pytest.skip(reason)
    with Campaign(tmp_path_factory.mktemp("chaos"), apicurio, frappe(data_folder), seed=1) as running:
        running.run(KINDS)
        yield running


@pytest.fixture(scope="module")
def evidence(campaign):
    """Gathered before anything is planted."""
    return gather(campaign.deployment)


def test_the_guarantees_hold_through_the_faults(campaign, evidence):
    learned = audit(evidence, campaign.traffic)
    assert {label for _, label, _ in learned} == {0, 1}
    assert sum(campaign.fleet.recoveries()) > 0 and evidence.letters
    for journal in evidence.journals:
        assert any(action.do == MERGE_DELTA for entry in journal for action in entry.actions)


def test_the_audit_catches_a_planted_repeat_and_a_planted_loss(campaign, evidence):
    deployment = campaign.deployment
    topic = campaign.deployment.topics.predictions
    first = next(each for each in read_topic(deployment.bootstrap, topic) if each.partition() == 0)
    produce(deployment.bootstrap, topic, [{"key": first.key(), "value": first.value(), "partition": 0}])
    with pytest.raises(AssertionError, match=r"predictions: 0 lost \[\], 1 too many"):
        audit(gather(deployment), campaign.traffic)

    _, second, *_ = (each for each in read_topic(deployment.bootstrap, topic) if each.partition() == 0)
    drop_before(deployment.bootstrap, topic, second.offset() + 1)
    with pytest.raises(AssertionError, match=r"predictions: 1 lost \[.*\], 0 too many"):
        audit(gather(deployment), campaign.traffic)


def test_the_audit_catches_a_label_that_was_not_learned_and_a_step_that_was_learned_twice(campaign, evidence):
    ledger = copy.copy(campaign.traffic)
    negative = next(name for name, (label, _) in ledger.labels.items() if not label)
    ledger.labels = ledger.labels | {negative: (1.0, 1.0)}
    with pytest.raises(AssertionError, match="1 true positives were learned as negatives"):
        audit(evidence, ledger)
    ledger.labels[negative] = (0.0, 7.0)
    with pytest.raises(AssertionError, match="examples learned: 1 lost"):
        audit(evidence, ledger)

    first, second = evidence.journals
    with pytest.raises(AssertionError, match="steps of shard 0 repeat"):
        audit(evidence._replace(journals=[[*first[:5], *first[4:]], second]), campaign.traffic)
