"""River takes only its own classes' instances for models. Where it is installed, ours descend from them."""

import contextlib
from typing import TYPE_CHECKING

__all__ = ["Classifier", "Regressor"]


class Classifier:
    pass


class Regressor:
    pass


if not TYPE_CHECKING:
    with contextlib.suppress(ImportError):
        from river.base import Classifier, Regressor
