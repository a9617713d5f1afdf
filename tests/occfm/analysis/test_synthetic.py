import numpy as np
import pytest

from occfm.analysis.synthetic import ClickStream
from occfm.features.rows import concat_rows
from tests.support.plain_features import unmapped_rows


def test_the_events_do_not_depend_on_how_they_are_taken():
    whole, stream = ClickStream(3, change_at=450).take(1000), ClickStream(3, change_at=450)
    parts = [stream.take(count) for count in (1, 0, 399, 100, 500)]
    np.testing.assert_equal(concat_rows([part.rows for part in parts]), whole.rows)
    np.testing.assert_array_equal(np.concatenate([part.labels for part in parts]), whole.labels)


def test_a_change_alters_the_chances_from_its_event_on():
    steady, changed = ClickStream().take(20_000), ClickStream(change_at=500).take(20_000)
    np.testing.assert_array_equal(steady.probabilities[:500], changed.probabilities[:500])
    assert np.corrcoef(steady.probabilities[500:], changed.probabilities[500:])[0, 1] < 0.4
    assert changed.labels.mean() == pytest.approx(changed.probabilities.mean(), abs=0.01)


def test_rows_and_names_agree_with_the_fields():
    stream = ClickStream()
    clicks = stream.take(1)
    fields = {field: stream.vocabulary[field][chosen[0]] for field, chosen in clicks.categories.items()}
    np.testing.assert_equal(unmapped_rows([fields | {"price": clicks.numbers["price"][0]}]), clicks.rows)
    names = [stream.names()[key] for key in clicks.rows.keys.tolist()]
    assert names == [*(f"{field}={value}" for field, value in fields.items()), "price"]
