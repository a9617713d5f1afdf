"""`occfm model forget` on the simulated cluster: the value is gone, and nothing old brings it back."""

import numpy as np
import pytest

import occfm
from occfm.features.keys import category_key
from occfm.solvers.learner import Options, in_order
from occfm.solvers.registry import SOLVERS, new_learner
from occfm_worker.control.forgetting import erasure_of
from occfm_worker.control.models import store_of
from occfm_worker.errors import UsageError
from occfm_worker.formats.command import Command, packed_keys, unpacked_keys
from tests.support import messages
from tests.support.streams import EPOCH_MS, table_of

GONE, STAYS = category_key("user", "u3"), category_key("user", "u4")


def forget(simulation, until_ms):
    simulation.command(Command("forget", keys=packed_keys([GONE]), until_ms=until_ms))


def holders(shard, key):
    """The names of the arrays of a checkpoint that hold a key, but for the list of those forgotten."""
    parts = shard.state.checkpoint().parts.values()
    arrays = {
        name: array for part in parts for name, array in part.arrays.items() if array.dtype == np.uint64
    }
    return {name for name, array in arrays.items() if np.uint64(key) in array and "forgotten" not in name}


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_forgets_a_feature_and_keeps_the_others(solver):
    numbers = np.arange(600)
    rows = table_of({"user": numbers % 7, "item": numbers % 5}, numbers % 2).features
    learner = new_learner(Options("classification", solver))
    learner.run(rows, in_order(1.0 * (numbers % 7 == 3)))
    key = np.uint64(category_key("user", "3"))
    stranger = np.uint64(category_key("user", "never seen"))
    expected = learner.predict(rows._replace(keys=np.where(rows.keys == key, stranger, rows.keys)))
    assert not np.allclose(learner.predict(rows), expected, atol=1e-3)

    learner.forget(np.array([key, key, 5], np.uint64))
    assert not learner.has_feature(key)
    np.testing.assert_allclose(learner.predict(rows), expected, atol=1e-4)
    learner.run(rows, in_order(1.0 * (numbers % 7 == 3)))
    assert learner.has_feature(key)


def test_open_events_a_backlog_a_restart_and_a_rollback_do_not_bring_it_back(simulate, tmp_path):
    settings = {"challengers": {"plain": {"solver": "linear"}}, "explain": {"names": 50}}
    simulation = simulate(publish={"interval": "100ms"}, **settings)
    simulation.feed(200)
    events, labels = messages.clicks(100, EPOCH_MS + 200, 200)
    simulation.cluster.append(simulation.names.features, [each | {"partition": 0} for each in events])
    simulation.run(shard := simulation.start())
    assert shard.finish() is None and len(holders(shard, GONE)) >= 4
    with_value = store_of(simulation.settings, 0).model_at(None)[0].version

    forget(simulation, until_ms=EPOCH_MS + 399)
    simulation.run(shard := simulation.start(), polls=5)
    simulation.cluster.append(simulation.names.labels, [each | {"partition": 0} for each in labels])
    simulation.feed(100, 300)
    simulation.run(shard)
    assert shard.status.statistics.model.examples == 400
    assert holders(shard, GONE) == set() and len(holders(shard, STAYS)) >= 4
    with occfm.Scorer.follow(tmp_path / "store") as scorer:
        gone, unknown, stays = scorer.score([{"categorical": {"user": user}} for user in ("u3", "new", "u4")])
    assert gone == unknown != stays

    simulation.command(Command("rollback", version=with_value))
    simulation.run(shard := simulation.start(), polls=5)
    assert shard.state.engine.learner.summary().examples == 200 and holders(shard, GONE) == set()

    simulation.feed(100, 400)
    simulation.run(shard)
    assert shard.state.engine.learner.has_feature(GONE), "events after the command teach as ever"
    simulation.assert_equals_a_clean_rerun(shard)


def test_a_peer_that_has_yet_to_forget_does_not_bring_it_back(simulate):
    simulation = simulate(shards=2, sharing={"interval": "100ms", "examples": 10})
    first, second = simulation.start(0), simulation.start(1)
    simulation.feed(400)
    simulation.run(second)
    forget(simulation, until_ms=EPOCH_MS + 399)
    simulation.run(first)
    assert first.state.exchange.merged[1] > 0 and holders(first, GONE) == set()
    simulation.run(first, second)
    for shard in (first, second):
        assert holders(shard, GONE) == set() and shard.state.engine.learner.has_feature(STAYS)
        simulation.assert_equals_a_clean_rerun(shard)


def test_values_become_hashes_and_what_would_erase_nothing_is_refused(simulate, tmp_path):
    simulation = simulate()
    simulation.feed(50)
    priced = messages.event(50, EPOCH_MS + 50, numeric={"price": 2})
    simulation.cluster.append(simulation.names.features, [priced])
    simulation.run(shard := simulation.start(), polls=10)
    shard.finish()

    file = tmp_path / "values.csv"
    file.write_text('user = u3 \r\n\r\n"user=Doe, ""J"""\r\n', encoding="utf-16", newline="")
    erasure = erasure_of(simulation.settings, ["user=u4"], file)
    (command,) = erasure.commands
    assert (erasure.values, erasure.known) == (3, 2) and b"Doe" not in command.encode()
    keys = unpacked_keys(Command.decode(command.encode()).keys)
    assert {GONE, STAYS, category_key("user", 'Doe, "J"')} <= set(keys)
    for text, cause in [
        ("usr=u3", "no field 'usr'. It has item, user"),
        ("price=2", "amount"),
        ("u3", "FIELD="),
    ]:
        with pytest.raises(UsageError, match=cause):
            erasure_of(simulation.settings, [text], None)
