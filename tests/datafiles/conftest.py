import pytest

from occfm_worker.datafiles import text
from occfm_worker.errors import UsageError
from tests.support.data_files import read


@pytest.fixture
def saved(tmp_path):
    """Writes text or bytes to a file whose name says nothing of its format."""

    def save(content):
        path = tmp_path / "data"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def refusal(saved):
    """The message with which this content is refused."""

    def message(content, **options):
        with pytest.raises(UsageError) as caught:
            read(saved(content), **options)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return message


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a file of a few thousand bytes as long, to the reader, as one of many megabytes."""
    monkeypatch.setattr(text, "BLOCK_BYTES", 997)
