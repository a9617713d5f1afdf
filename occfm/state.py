"""Pickled estimators of format 1 name this module, so it stays."""

from typing import Any

from occfm.storage import state


class State:
    def __new__(cls, values: dict[str, Any], arrays: dict[str, Any]) -> Any:
        return state.State(values, arrays, version=1)
