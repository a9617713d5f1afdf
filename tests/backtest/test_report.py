import numpy as np
import pytest

from tests.support.backtests import backtest, click_columns, write_csv
from tests.support.browser import find_chromium, offline_browser
from tests.support.lists import ranked_log


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        pytest.skip("no chromium on PATH")
    with offline_browser() as context:
        yield context


@pytest.fixture
def open_report(browser, tmp_path):
    """Also checks that the page asked for nothing more, and that the browser had no complaint."""
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    report = tmp_path / "report.html"

    def run_and_open(*arguments):
        found = backtest(*arguments, "--report", report, "--json").result
        page.goto(report.as_uri())
        return page, found

    yield run_and_open
    page.close()
    assert (requests, complaints) == ([report.as_uri()], [])


def test_it_leads_with_the_verdict_and_draws_every_chart(open_report, clicks_file):
    page, found = open_report("--data", clicks_file, "--incumbent", "truth", "--sweep", "model.rank=1")
    assert page.inner_text("h1") == "The model loses to the incumbent"
    assert page.locator("h1").bounding_box()["y"] < 100
    rows = [row.split() for row in page.locator("#candidates tr").all_inner_texts()[1:]]
    assert {row[0]: row[2] for row in rows} == {
        name: f"{measures['log_loss']:.4f}" for name, measures in found["judged"]["candidates"].items()
    }
    for chart, lines in {"loss": 5, "regret": 2, "calibration": 4}.items():
        boxes = [line.bounding_box() for line in page.locator(f"#{chart} polyline").all()]
        assert len(boxes) == lines
        assert all(box["width"] > 50 and box["height"] > 5 for box in boxes)
    # A lower loss is drawn lower on the page.
    model, constant = (page.locator(f"#loss .{name} polyline").bounding_box() for name in ("model", "guide"))
    assert model["y"] + model["height"] > constant["y"] + constant["height"]
    assert page.locator("#spectrum .bar").count() > 5
    assert page.locator("#spectrum .negative").count() > 0
    assert {"user", "item"} <= set(page.inner_text("#fields").split())
    assert "item=i" in page.inner_text("#pairs") and " × user=u" in page.inner_text("#pairs")
    assert "model.solver\tadaptive" in page.inner_text("#settings")
    page.click("summary")
    assert page.locator(".pill:visible").count() == len(found["differences"])
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_an_incumbent_is_drawn_only_where_it_has_scores(open_report, tmp_path):
    columns = click_columns(4000)
    columns["truth"] = [*columns["truth"][:2000], *[""] * 2000]
    page, _ = open_report("--data", write_csv(tmp_path / "data.csv", columns), "--incumbent", "truth")
    model, incumbent = (page.locator(f"#loss .{n} polyline").bounding_box() for n in ("model", "incumbent"))
    assert incumbent["x"] == pytest.approx(model["x"], abs=10)
    assert incumbent["width"] == pytest.approx(model["width"] / 2, rel=0.1)


def test_it_names_what_matters_and_users_text_stays_text(open_report, tmp_path):
    field, strong = "<b>tag</b>", '</td><img src="x.png"> & {{ 7 * 7 }}'
    random = np.random.default_rng(0)
    tags = random.choice([strong, *"abcdefgh"], 3000)
    columns = {
        field: tags,
        "other": random.choice(list("pqr"), 3000),
        "gain": 5.0 * (tags == strong) + random.random(3000),
    }
    data = write_csv(tmp_path / "<i>.csv", columns)
    page, _ = open_report("--data", data, "--label", "gain", "--set", "model.solver=linear")
    assert page.locator("#features .name").first.inner_text() == f"{field}={strong}"
    assert "<i>.csv" in page.inner_text("header")
    assert page.locator("img, i, td b, script").count() == 0


def test_segments_are_worst_first_and_their_values_stay_text(open_report, tmp_path):
    field = "<i>land</i>"
    values = ['</td><img src="x.png" onerror="alert(1)">', "=cmd|'/c calc'!A1", "{{ 7 * 7 }} &amp;", "[red]"]
    random = np.random.default_rng(0)
    places = random.integers(len(values), size=4000)
    # One value's rate jumps halfway, and the model ignores the field.
    labels = random.random(4000) < np.where((places == 1) & (np.arange(4000) > 2000), 0.8, 0.2)
    columns = {field: np.array(values)[places], "slot": random.choice(list("pq"), 4000), "click": labels * 1}
    given = ("--data", write_csv(tmp_path / "data.csv", columns), "--label", "click", "--by", field)
    page, found = open_report(*given, "--set", f'model.ignore=["{field}"]')
    shown = page.locator(".segments .name").all_inner_texts()
    assert shown == [row["value"] for row in found["segments"][field]]
    assert shown[0] == values[1] and sorted(shown) == sorted(values)
    assert f"By {field}" in page.locator("h2").all_inner_texts()
    assert page.locator("img, i, script").count() == 0
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.parametrize("labels", [[0, 1], [0] * 500, [2.5] * 500, [1e12, -1e12, 3.0] * 200])
def test_data_with_little_to_say_still_gives_a_sound_page(open_report, tmp_path, labels):
    data = write_csv(tmp_path / "data.csv", {"colour": ["red"] * len(labels), "label": labels})
    task = "classification" if max(labels) <= 1 else "regression"
    page, _ = open_report("--data", data, "--task", task, "--header", 1)
    assert page.inner_text("h1")
    assert not {"nan", "inf", "none"} & set(page.inner_text("main").lower().split())


def test_lists_have_a_section_of_their_own(open_report, tmp_path):
    ranked_log(300).to_csv(tmp_path / "log.csv", index=False)
    columns = ("--group", "request", "--position", "place", "--propensity", "chance")
    page, found = open_report(tmp_path / "log.csv", *columns)
    earned = found["off_policy"]["candidates"]["model"]["estimate"]
    assert f"model\t{earned:.4f}" in page.inner_text("#earnings")
    assert "AUC within lists" in page.inner_text(".evidence")
    rows = [row.split() for row in page.locator("#lists tr").all_inner_texts()[1:]]
    assert {row[0]: row[2::3] for row in rows} == {
        name: [f"{figures[key]:.4f}" for key in ("group_auc", "ndcg", "mrr")]
        for name, figures in found["judged"]["candidates"].items()
    }
    assert "Candidates that were not shown\t600" in page.inner_text("#join")
