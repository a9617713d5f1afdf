from datetime import timedelta

import pytest

from occfm_worker.errors import UsageError
from occfm_worker.settings.monitoring import MetricsSettings
from occfm_worker.settings.root import load_settings


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "occfm.toml").write_bytes(text.encode(encoding))
        return path

    return write


def test_flags_override_variables_which_override_the_file(file, monkeypatch):
    monkeypatch.setenv("OCCFM_MODEL__RANK", "2")
    monkeypatch.setenv("OCCFM_MODEL__BLOCK", "2")
    model = load_settings(file("[model]\neta = 1\nrank = 1\nblock = 1"), ["model.block=3"]).model
    assert (model.eta, model.rank, model.block) == (1, 2, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(file, encoding):
    settings = load_settings(file('[labels]\r\nwindow = "1h30m"\r\n', encoding))
    assert settings.labels.window == timedelta(minutes=90)


def test_values_that_look_like_numbers_stay_text_where_text_is_wanted():
    settings = load_settings(
        None, ["application=007", "kafka.client.sasl.password=1e3", 'input.features.fields=["a"]']
    )
    assert settings.application == "007"
    assert settings.kafka.client["sasl.password"].reveal() == "1e3"
    assert [field.path for field in settings.input.features.fields] == ["a"]


def test_variables_that_kubernetes_injects_are_ignored(monkeypatch):
    monkeypatch.setenv("OCCFM_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("OCCFM_METRICS_PORT", "tcp://127.0.0.1:9464")
    assert load_settings().metrics == MetricsSettings()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[model]\nsolvr = 'ocg'", "unknown setting model.solvr; did you mean model.solver?"),
        ("solver = 'ocg'", "did you mean model.solver?"),
        ("[lables]", "did you mean labels?"),
        ("model = 3", "setting model: should be a table"),
        ("[model]\nradius = -1", "setting model.radius: should be greater than 0, or should be 'auto'"),
        ("[model]\neta = nan", "model.eta"),
        ("[labels]\nwindow = 600", "labels.window: a duration needs a unit"),
        ("task = 'regression'\n[labels]\nmode = 'implicit'", 'needs task = "classification"'),
        ("[topics]\nfeatures = 'a'\npredictions = 'a'", "topics.features and topics.predictions are both a"),
        ("task = regression", "not valid TOML: Invalid value (at line 1, column 8)"),
    ],
)
def test_a_wrong_file_is_explained_in_one_line(file, text, named):
    with pytest.raises(UsageError) as raised:
        load_settings(file(text))
    assert named in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "named"), [("OCCFM_MODEL_SOLVER", "OCCFM_MODEL__SOLVER"), ("OCCFM_MODEL__SOLVR", "model.solver")]
)
def test_a_misspelt_variable_is_an_error(monkeypatch, name, named):
    monkeypatch.setenv(name, "ocg")
    with pytest.raises(UsageError, match=f"did you mean {named}"):
        load_settings()


def test_wrong_flags_and_missing_files_are_usage_errors(tmp_path):
    with pytest.raises(UsageError, match="KEY=VALUE"):
        load_settings(None, ["model.solver"])
    with pytest.raises(UsageError, match="No such file"):
        load_settings(tmp_path / "absent.toml")
