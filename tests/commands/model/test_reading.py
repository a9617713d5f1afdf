"""`occfm model list`, `show`, `explain` and `export`, which need only the store."""

import json
import sys

import numpy as np
import pytest

from occfm.analysis.synthetic import ClickStream
from occfm.solvers.learner import Options, in_order
from occfm.solvers.registry import new_learner
from occfm.solvers.saving import load_model, model_state
from occfm.storage.model_file import write_state
from occfm_worker.codecs.mapping import mapping_digest
from occfm_worker.commands.main import main
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.records import StepInput
from occfm_worker.settings.engine import EngineSettings
from occfm_worker.settings.root import load_settings
from occfm_worker.store.store import CheckpointStore
from tests.support.checkpoints import checkpoint_of
from tests.support.plain_features import unmapped_rows
from tests.support.streams import shop, table_of

EVENT = {"categorical": {"user": "u1", "item": "i2", "note": "[red]:smile:"}, "numeric": {"price": 9.5}}
ROW = unmapped_rows([EVENT["categorical"] | EVENT["numeric"]])


@pytest.fixture
def scores(tmp_path, monkeypatch):
    """Fills the default store of the working folder. Gives each version's score for `EVENT`."""
    monkeypatch.chdir(tmp_path)
    settings, scores = load_settings(), {}
    store = CheckpointStore(settings.checkpoint, settings.application, 0)
    learner, stream = new_learner(Options("classification")), ClickStream(seed=1)
    for version in (7, 12):
        clicks = stream.take(3000)
        learner.run(clicks.rows, in_order(clicks.labels))
        fields = {"task": "classification", "mapping_digest": mapping_digest(settings.input)}
        parts, examples = {"model": model_state(learner)}, learner.summary().examples
        store.write(checkpoint_of(version, parts=parts, examples=examples, **fields))
        scores[version] = learner.predict(ROW)[0]
    return scores


@pytest.fixture
def model(monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["occfm", "model", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed

    return run


def test_list_shows_versions_newest_first(scores, model):
    found = json.loads(model("list", "--json").out)["checkpoints"]
    assert [(each["version"], each["examples"]) for each in found] == [(12, 6000), (7, 3000)]
    assert [line.split()[:2] for line in model("list").out.splitlines()[1:]] == [["0", "12"], ["0", "7"]]
    assert "other has no checkpoint" in model("list", "--set", "application=other").out


def test_show_describes_a_version(scores, model):
    shown = json.loads(model("show", 7, "--json").out)
    assert (shown["version"], shown["solver"], shown["examples"]) == (7, "adaptive", 3000)
    assert 0 < np.abs(shown["eigenvalues"]).sum() <= shown["nuclear_norm"] <= shown["radius"]
    assert model("show").out.split()[:2] == ["version", "12"]


def test_show_begins_with_the_fields_that_matter(scores, model):
    engine = Engine(EngineSettings(task="classification", labels={"mode": "inline"}))
    engine.step(StepInput({0: table_of(*shop(3000))}, {}))
    write_state(engine.model_state(), "shop.safetensors")
    heading, *lines = model("show", "shop.safetensors").out.partition("\n\n")[0].splitlines()
    assert heading.split() == ["Strongest", "fields", "Effect"]
    effects = [float(line.split()[-1]) for line in lines]
    assert len(effects) == 6 and effects == sorted(effects, reverse=True)


def test_the_terms_of_an_explanation_add_up_to_the_models_score(scores, model):
    found = json.loads(model("explain", json.dumps(EVENT), "--version", 7, "--json").out)
    assert found["score"] == scores[7]
    total = found["bias"] + sum(term["contribution"] for term in found["contributions"])
    assert total == pytest.approx(scores[7], abs=1e-4)
    assert {"user=u1", "item=i2"} in [set(term["features"]) for term in found["contributions"]]
    assert "note=[red]:smile:" in model("explain", json.dumps(EVENT)).out


def test_an_export_is_a_model_file(scores, model):
    model("export", "old.safetensors", "--version", 7)
    assert load_model("old.safetensors").predict(ROW)[0] == scores[7]
    assert json.loads(model("show", "old.safetensors", "--json").out)["examples"] == 3000


def test_a_corrupt_newest_version_is_passed_over_aloud(scores, model, tmp_path):
    next(tmp_path.glob("**/000000000012-*/model.safetensors")).write_bytes(b"damaged")
    printed = model("export", "model.safetensors")
    assert "version 7" in printed.out and "corrupt" in printed.err
    assert "damaged" in model("show", 12, status=1).err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["show", 8], "which has 7, 12"),
        (["show", "absent.safetensors"], "does not exist"),
        (["show", "--shard", 1], "no shard 1"),
        (["explain", "{user: 1}"], "not JSON"),
        (["explain", '{"user": "u1"}'], "fields values, numeric, categorical"),
        (["export", "m.onnx"], "not as .onnx"),
        (["explain", '{"numeric": {"price": "cheap"}}'], "price is text that is not a number"),
        (["explain"], "either a record, or --event-id"),
        (["rollback", "yesterday"], "neither a version"),
        (["export", "old.safetensors", "--version", "2h"], "is that old: the oldest is version 7"),
        (["unpin", 7], "is not pinned"),
        (["promote", "wide"], "no challenger 'wide'"),
        (["export", "no/such/folder"], "cannot write no/such/folder"),
        (["rollback", 8], "which has 7, 12"),
        (["freeze", "--wait", "5"], "needs a unit"),
    ],
)
def test_a_mistake_is_named(scores, model, arguments, cause):
    assert cause in model(*arguments, status=2).err
