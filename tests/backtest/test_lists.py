"""Backtests of ranked lists."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

from occfm_worker.backtest.measures.list_log import LoggedLists
from occfm_worker.backtest.measures.within_lists import measure_lists
from occfm_worker.datafiles import ordering
from tests.support.backtests import backtest
from tests.support.deployment import Deployment, now_ms
from tests.support.lists import ranked_log
from tests.support.messages import event
from tests.support.topics import create_topics

LINEAR_ONLY = ("--set", "model.solver=linear")


def logged(labels, scores, sizes, weights=None):
    unknown = np.full(len(labels), np.nan)
    weights = np.ones(len(labels)) if weights is None else weights
    bounds = np.append(0, np.cumsum(sizes))
    return LoggedLists(["model"], bounds, unknown + np.inf, unknown, labels, weights, scores[:, None])


def means_of(lists):
    estimates = measure_lists(lists, is_ranked=True).estimates["model"]
    return {measure: estimate.mean for measure, estimate in estimates.items()}


def saved(frame, path):
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def log():
    return ranked_log(600)


@pytest.fixture
def log_file(log, tmp_path):
    return saved(log, tmp_path / "log.csv")


def test_the_measures_are_scikit_learns_with_ties_and_weights():
    random = np.random.default_rng(0)
    sizes = random.integers(1, 9, 80)
    labels = (random.random(sizes.sum()) < 0.3).astype(float)
    scores = random.integers(4, size=len(labels)) + labels
    weights = random.choice([0.5, 1.0, 3.0], len(labels))
    parts = zip(*(np.split(each, np.cumsum(sizes)[:-1]) for each in (labels, scores, weights)), strict=True)
    telling = [part for part in parts if np.ptp(part[0])]
    found = means_of(logged(labels, scores, sizes, weights))
    assert found["group_auc"] == pytest.approx(
        np.mean([roc_auc_score(y, s, sample_weight=w) for y, s, w in telling])
    )
    assert found["ndcg"] == pytest.approx(np.mean([ndcg_score([y], [s]) for y, s, _ in telling]))


def test_graded_labels_and_the_rank_of_tied_items():
    labels = np.array([0, 5, 2, 5, 3, 0.0])
    scores = np.array([9, 4, 4, 4, 1, 1.0])
    found = means_of(logged(labels, scores, [6]))
    pairs = [
        np.sign(s - t) / 2 + 0.5 for y, s in zip(labels, scores, strict=True) for t in scores[labels < y]
    ]
    assert found["group_auc"] == pytest.approx(np.mean(pairs))
    assert found["ndcg"] == pytest.approx(ndcg_score([labels], [scores]))
    assert found["mrr"] == pytest.approx(2 / 3 / 2 + 1 / 3 / 3)
    assert "ndcg" not in means_of(logged(labels - 1, scores, [6]))


def test_an_interval_over_lists_covers_the_truth_where_the_items_of_a_list_go_together():
    random = np.random.default_rng(0)
    labels = np.tile([1.0, 1, 1, 0, 0, 0], 150)
    covered = 0
    for _ in range(40):
        is_right = (random.random(150) < 0.7).repeat(6)
        lists = logged(labels, np.where(is_right, labels, -labels), np.full(150, 6))
        low, high = measure_lists(lists, is_ranked=True).estimates["model"]["group_auc"].interval
        covered += low <= 0.7 <= high
        assert high - low < 0.2
    assert covered >= 35


def test_the_json_agrees_with_the_predictions(log, log_file, tmp_path):
    flags = ("--group", "request", "--position", "place", "--propensity", "chance", "--json")
    path = tmp_path / "predictions.parquet"
    done = backtest(log_file, *flags, "--predictions", path, "--set", 'output.copy=["item", "label"]')
    result, table = done.result, pd.read_parquet(path)
    assert "categorical: user, item\n" in done.err
    assert table["group"].tolist() == log["request"].tolist()
    assert table["item"].tolist() == log["item"].tolist()
    assert table["label_"].astype(int).tolist() == log["label"].tolist()
    np.testing.assert_array_equal(table["position"], log["place"])
    np.testing.assert_allclose(table["propensity"], log["chance"])

    is_shown = log["place"].notna()
    assert table["label"].notna().tolist() == is_shown.tolist()
    assert table["model"].notna().all()
    assert (result["examples"], result["join"]["not_shown"]) == (is_shown.sum(), (~is_shown).sum())

    lists = [rows for _, rows in table[is_shown].groupby("group") if rows["label"].nunique() > 1]
    assert (result["lists"]["count"], result["lists"]["measured"]) == (600, len(lists))
    for name in ("model", "linear"):
        figures = result["candidates"][name]
        pairs = [(rows["label"].to_numpy(), rows[f"{name}_held"].to_numpy()) for rows in lists]
        assert figures["group_auc"] == pytest.approx(np.mean([roc_auc_score(*pair) for pair in pairs]))
        assert figures["ndcg"] == pytest.approx(np.mean([ndcg_score([y], [s]) for y, s in pairs]))
        ranks = [1 + np.count_nonzero(s > s[y == 1].max()) for y, s in pairs]
        assert figures["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)), abs=0.01)  # But for ties.
        low, high = figures["mrr_interval"]
        assert low < figures["mrr"] < high
    assert result["group_auc"] == result["candidates"]["model"]["group_auc"] > 0.55


def test_a_challenger_that_sees_only_the_position_does_not_win(log_file):
    learners = ("--set", "model.ignore=place", "--set", 'challengers.seat.ignore=["user", "item"]')
    flags = (log_file, "--position", "place", "--ignore", "chance", *learners, "--fail-if-worse-than", "seat")
    done = backtest(*flags, "--group", "request", "--json")
    model, seat = (done.result["candidates"][name] for name in ("model", "seat"))
    assert seat["log_loss"] < model["log_loss"]
    assert (seat["group_auc"], seat["group_auc_interval"]) == (0.5, [0.5, 0.5])
    assert "Its AUC within lists is" in done.err
    assert "beaten by seat" not in done.err

    without_lists = backtest(*flags, "--ignore", "request")
    assert "The model ignores the position, and seat can see it." in without_lists.out
    assert "beaten by seat" not in without_lists.out


@pytest.mark.parametrize("flags", [(), ("--label-delay", 2), ("--set", "labels.mode=implicit")])
@pytest.mark.parametrize("shape", ["as logged", "scattered", "sorted by label", "no times"])
def test_one_label_of_a_list_tells_nothing_of_the_others(tmp_path, monkeypatch, shape, flags):
    """Each list has one click among items that are alike, so only a leak can give them different scores."""
    monkeypatch.setattr(ordering, "RUN_SIZE", 500)
    rows = np.arange(300)
    frame = pd.DataFrame({"request": rows // 3, "user": "u", "time": 1_700_000_000 + 5 * rows})
    frame["label"] = (rows % 3 == np.random.default_rng(0).integers(3, size=100).repeat(3)).astype(int)
    if shape == "scattered":
        frame["request"] = 10 * (rows // 30) + rows % 10
    if shape in ("sorted by label", "no times"):
        frame = frame.drop(columns="time")
    if shape == "sorted by label":
        frame = frame.sort_values("label")
    path = tmp_path / "predictions.csv"
    done = backtest(
        saved(frame, tmp_path / "log.csv"), "--group", "request", *flags, *LINEAR_ONLY, "--predictions", path
    )
    assert ("brought together" in done.out) == (shape in ("scattered", "sorted by label"))
    table = pd.read_csv(path)
    assert table["label"].notna().all()
    assert table["group"].diff().ne(0).sum() == 100
    scores = table["model"].to_numpy().reshape(-1, 3)
    alike = scores[:1] if flags else scores  # Late labels of the list before may come in between.
    assert (alike == alike[:, :1]).all()
    assert len(set(scores[:, 0])) > 50


def test_each_record_of_a_file_is_a_list_if_it_is_exploded(log, log_file, tmp_path):
    with (tmp_path / "log.jsonl").open("w") as file:
        for request, rows in log.groupby("request", sort=False):
            items = json.loads(rows[["item", "place", "chance", "label"]].to_json(orient="records"))
            print(json.dumps({"request": request, "user": rows["user"].iloc[0], "items": items}), file=file)
    (tmp_path / "occfm.toml").write_text("""
        [input.features]
        explode = "items"
        id = ["request", "@index"]
        fields = ["user", { path = "items.item", name = "item" }, { path = "items.place", name = "place" }]
        label = "items.label"
        position = "items.place"
        propensity = "items.chance"
    """)
    nested = backtest(tmp_path / "log.jsonl", "--config", tmp_path / "occfm.toml", "--json").result
    flat = backtest(
        log_file, "--group", "request", "--position", "place", "--propensity", "chance", "--json"
    ).result
    assert nested["lists"]["measured"] == flat["lists"]["measured"]
    assert nested["group_auc"] == pytest.approx(flat["group_auc"], abs=0.02)
    assert nested["model"]["features"] == flat["model"]["features"]


def test_the_incumbent_is_judged_on_the_lists_that_it_scored(log, tmp_path):
    frame = log.assign(old=log["label"].mask(log.index < 601) / 2 + 0.1).drop(columns="chance")
    flags = ("--group", "request", "--position", "place", "--incumbent", "old", *LINEAR_ONLY)
    done = backtest(saved(frame, tmp_path / "log.csv"), *flags, "--json")
    assert done.result["candidates"]["incumbent"]["group_auc"] == 1
    assert "The model loses to the incumbent. Its AUC within lists" in done.err
    assert "If the incumbent chose the positions, that favours it" in done.err


def test_what_counts_as_no_position_and_no_list(tmp_path):
    rows = ["a,x,1,1", "a,y,NA,0", "a,z,2.0,0", "NULL,x,null,1", ",y,1,0", "=b,y,,1", "=b,x,1,0"]
    (tmp_path / "log.csv").write_text("\n".join(["request,item,place,label", *rows]))
    path = tmp_path / "predictions.csv"
    backtest(tmp_path / "log.csv", "--group", "request", "--position", "place", "--predictions", path)
    table = pd.read_csv(path, dtype=str).fillna("")
    assert table["group"].tolist() == ["a", "a", "a", "", "", "'=b", "'=b"]
    assert table["position"].tolist() == ["1", "", "2", "", "1", "", "1"]


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"chance": 20}, ("--propensity", "chance"), "is not between 0 and 1"),
        ({}, ("--group", "query"), "--group names"),
        ({"place": None}, ("--position", "place"), "No event has a position"),
        (
            {"request": np.arange(3600)},
            ("--group", "request"),
            "No list has two items with different outcomes",
        ),
    ],
)
def test_faults_are_named(log, tmp_path, change, flags, message):
    done = backtest(saved(log.assign(**change), tmp_path / "log.csv"), *flags, *LINEAR_ONLY)
    assert message in " ".join((done.out + done.err).split())


def test_a_topic_and_its_export_give_the_same_lists(bootstrap, log, tmp_path):
    """Each item is a message of its own, and a list's are spread over the partitions."""
    start_ms = now_ms() - 3_600_000
    messages = []
    for number, row in enumerate(log[:1200].itertuples()):
        categories = {"request": row.request, "item": row.item}
        numbers = {}
        if row.place == row.place:
            categories["place"], numbers["chance"] = str(int(row.place)), row.chance
        time_ms = start_ms + 200 * number
        messages.append(event(number, time_ms, categorical=categories, numeric=numbers, label=row.label))
    settings = {
        "labels.mode": "inline",
        "input.features.group": "categorical.request",
        "input.features.position": "categorical.place",
        "input.features.propensity": "numeric.chance",
        "output.copy": ["categorical.item"],
    }
    with Deployment(bootstrap, tmp_path, settings) as deployment:
        create_topics(bootstrap, {deployment.topics.features: 3})
        deployment.send(messages, [])
        outputs = ("--json", "--predictions", tmp_path / "topic.csv", "--export", tmp_path / "export")
        found = backtest("--config", deployment.config, *outputs).result
    assert (found["lists"]["count"], found["examples"], found["open_events"]) == (200, 800, 0)
    table = pd.read_csv(tmp_path / "topic.csv")
    assert table["group"].tolist() == log["request"][:1200].tolist()
    assert table["categorical.item"].tolist() == log["item"][:1200].tolist()
    np.testing.assert_allclose(table["propensity"], log["chance"][:1200])

    again = backtest(tmp_path / "export", "--json", "--predictions", tmp_path / "export.csv").result
    assert again == found
    replayed = pd.read_csv(tmp_path / "export.csv")
    assert replayed["group"].str.startswith("#").all() and replayed["group"].nunique() == 200
    pd.testing.assert_frame_equal(
        replayed.drop(columns="group"), table.drop(columns=["group", "categorical.item"])
    )


def test_the_queries_of_libsvm_are_lists_if_asked(tmp_path):
    grades = np.random.default_rng(0).integers(4, size=400)
    lines = [f"{grade} qid:{row // 8} 1:{grade + 1} 2:1 # doc" for row, grade in enumerate(grades)]
    (tmp_path / "letor.txt").write_text("\n".join(lines))
    plain = backtest(tmp_path / "letor.txt", *LINEAR_ONLY, "--json").result
    listed = backtest(tmp_path / "letor.txt", *LINEAR_ONLY, "--json", "--group", "qid").result
    assert "lists" not in plain and plain["model"]["features"] == listed["model"]["features"]
    assert (listed["task"], listed["lists"]["count"], listed["judged"]["ndcg"]) == ("regression", 50, 1)
