"""A generated shop whose true chances of a click are known. The demo and the benchmarks rank its products."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from occfm.features.mapper import Record
from occfm.kernels.arrays import Bools, Floats, Ints
from occfm.solvers.losses import probabilities

REQUESTS_A_ROUND = 100

_SHOPPERS, _REGIONS, _DEPARTMENTS = 1500, 6, 12
_ON_SALE = 300
_SEEN_ONE_PLACE_LOWER = 0.7
_REGIONAL_TASTE = 0.6
_FAVOURITE_DEPARTMENT = 0.7
"""These two are in log-odds: the spread of a region's tastes, and what a shopper's own favourite adds."""


class Request(NamedTuple):
    """A shopper's visit. A ranker may see only `context` and `candidates`."""

    context: Record
    candidates: list[Record]
    products: Ints
    """(candidates,): the products' numbers."""
    chances: Floats
    """(candidates,): of a click in the first place."""
    thresholds: Floats
    """(places,): the least of those chances that gets a click there. So all rankers have the same luck."""

    def clicks(self, order: Ints) -> Bools:
        """Whether each place is clicked, if these candidates are shown."""
        return self.chances[order] > self.thresholds


@dataclass
class Market:
    """After each round of requests, the oldest product makes way for a new one.

    A click depends on the place, on the product's quality, and on how well the shopper likes its department.
    """

    rounds: int
    seed: int = 0
    candidates: int = 50
    places: int = 4
    usual_log_odds: float = -3.5
    quality_spread: float = 0.8

    def __post_init__(self) -> None:
        self.attention = _SEEN_ONE_PLACE_LOWER ** np.arange(self.places)
        """(places,): how likely a click is in each place, beside the first."""
        random = np.random.default_rng([self.seed, 0])
        self._region = random.integers(_REGIONS, size=_SHOPPERS)
        self._taste = random.normal(0, _REGIONAL_TASTE, (_REGIONS, _DEPARTMENTS))[self._region]
        favourites = random.integers(_DEPARTMENTS, size=_SHOPPERS)
        self._taste[np.arange(_SHOPPERS), favourites] += _FAVOURITE_DEPARTMENT
        self._department = random.integers(_DEPARTMENTS, size=_ON_SALE + self.rounds)
        self._quality = random.normal(0, self.quality_spread, _ON_SALE + self.rounds)
        self._records: list[Record] = [
            {"product": f"p{number}", "department": f"d{department}"}
            for number, department in enumerate(self._department)
        ]

    def requests(self, round_number: int) -> list[Request]:
        """The requests of one round, which are the same at every call."""
        random = np.random.default_rng([self.seed, 1, round_number])
        requests = []
        for shopper in random.integers(_SHOPPERS, size=REQUESTS_A_ROUND):
            products = round_number + random.choice(_ON_SALE, self.candidates, replace=False)
            appeal = self._quality[products] + self._taste[shopper, self._department[products]]
            request = Request(
                context={"shopper": f"s{shopper}", "region": f"r{self._region[shopper]}"},
                candidates=[self._records[product] for product in products.tolist()],
                products=products,
                chances=probabilities(self.usual_log_odds + appeal),
                thresholds=random.random(self.places) / self.attention,
            )
            requests.append(request)
        return requests

    def best_new_products(self) -> Ints:
        """The best tenth, by quality, of the products that go on sale after the first round."""
        new = np.arange(_ON_SALE, _ON_SALE + self.rounds - 1)
        return new[np.argsort(-self._quality[new])[: round(len(new) / 10)]]


class Tally:
    """What one ranker has earned in a market."""

    FAIR_TRIAL = 10
    """A product has been tried once it was shown this often."""

    def __init__(self, market: Market) -> None:
        self.clicks = np.zeros(market.rounds, np.int64)
        """By round."""
        self._showings = np.zeros(_ON_SALE + market.rounds, np.int64)
        self._best_new = market.best_new_products()

    def show(self, round_number: int, request: Request, order: Ints) -> Bools:
        """Shows these candidates to the shopper, and returns which are clicked."""
        clicks = request.clicks(order)
        self.clicks[round_number] += clicks.sum()
        self._showings[request.products[order]] += 1
        return clicks

    @property
    def best_new_tried(self) -> tuple[int, int]:
        """How many of the best new products have had a fair trial, and how many there are."""
        return int((self._showings[self._best_new] >= self.FAIR_TRIAL).sum()), len(self._best_new)
