"""A generated log of ranked lists."""

import numpy as np
import pandas as pd

CANDIDATES, SHOWN = 6, 4


def ranked_log(requests):
    """A row for each candidate. Four of six are shown at random, and the place matters more than the item."""
    random = np.random.default_rng(0)
    request = np.arange(requests).repeat(CANDIDATES)
    item = np.argsort(random.random((requests, 12)))[:, :CANDIDATES].reshape(-1)
    place = np.argsort(random.random((requests, CANDIDATES))).reshape(-1)
    is_shown = place < SHOWN
    is_clicked = is_shown & (random.random(len(item)) < (0.3 + 0.06 * item) / (1 + place) ** 1.5)
    return pd.DataFrame(
        {
            "request": [f"r{number}" for number in request],
            "user": [f"u{number % 5}" for number in request],
            "item": [f"i{number}" for number in item],
            "place": np.where(is_shown, place, np.nan),
            "chance": np.where(is_shown, 1 / CANDIDATES, np.nan),
            "label": is_clicked.astype(int),
        }
    )
