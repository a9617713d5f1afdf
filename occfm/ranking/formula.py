"""A candidate's value, as a weighted sum of products of several applications' predictions.

It imports no numerical library, since reading the settings needs it.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE]-?\d+)?")
_NAME = re.compile(r"(?!\.+$)[A-Za-z0-9._][A-Za-z0-9._-]{0,199}")
_EXAMPLE = "as in 0.1 * click + purchase * amount"


class Term(NamedTuple):
    """A weight, times the product of some applications' predictions."""

    weight: float
    applications: tuple[str, ...]


class Formula(NamedTuple):
    """Such as `0.1 * click + purchase * amount`. Make one with `parse`.

    >>> Formula.parse("2 * click - click * refund").of({"click": 0.5, "refund": 0.25})
    0.875
    """

    terms: tuple[Term, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError, which says what is wrong. A name may have hyphens, so a minus needs spaces."""
        if not isinstance(text, str):
            raise TypeError(f"a formula is text, {_EXAMPLE}")
        parts = re.split(r"(\+|\s-\s)", text)
        signs = [1.0, *(1.0 if operator == "+" else -1.0 for operator in parts[1::2])]
        return cls(tuple(map(_term, signs, parts[::2])))

    @property
    def applications(self) -> tuple[str, ...]:
        """Each one once, in the order in which they are first named."""
        return tuple(dict.fromkeys(name for term in self.terms for name in term.applications))

    def of(self, predictions: Mapping[str, Any]) -> Any:
        """The value, given each application's prediction. Those may be numbers, or arrays of one shape."""
        return sum(weight * math.prod(predictions[name] for name in names) for weight, names in self.terms)


def _term(sign: float, text: str) -> Term:
    weight = sign
    names = []
    for factor in map(str.strip, text.split("*")):
        if _NUMBER.fullmatch(factor):
            weight *= float(factor)
        elif _NAME.fullmatch(factor):
            names.append(factor)
        else:
            found = (
                f"{factor[:50]!r} is neither a number nor an application" if factor else "a factor is missing"
            )
            raise ValueError(f"{found}: a formula is a sum of products, {_EXAMPLE}")
    if not names:
        raise ValueError(f"the term {text.strip()!r} names no application, so it would change no order")
    if not math.isfinite(weight):
        raise ValueError(f"the weight of {text.strip()!r} is too large")
    return Term(weight, tuple(names))
