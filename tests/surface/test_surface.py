import re
from pathlib import Path

from tests.surface.facts import surface


def test_nothing_that_was_released_is_gone(deployment):
    files = Path(__file__).parent.glob("*.txt")
    released = {fact for file in files for fact in file.read_text("utf-8").splitlines()}
    assert released
    now = surface(deployment)
    # To require nothing is no break.
    gone = sorted(fact for fact in released - now if re.sub(r"(?<=requires )\[.*", "[]", fact) not in now)
    assert not gone, "\n".join(gone)
