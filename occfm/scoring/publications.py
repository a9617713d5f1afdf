"""What a worker publishes, under `<store>/<application>/published/`:

    head.safetensors                      what there is to read; rewritten at each interval
    <line>/<sequence>.whole.safetensors   a model to start from
    <line>/<sequence>.change.safetensors  what turns the sequence before into this one

A line lasts for as long as one worker goes on with one model under one mapping. Followers need not list.
"""

from typing import Literal, NamedTuple, Self

from occfm.storage.checked import count_in, require, value_in
from occfm.storage.state import State

Kind = Literal["whole", "change"]

HEAD = "head.safetensors"


class Head(NamedTuple):
    line: str
    wholes: list[int]
    """The sequences that have a whole model, oldest first. Every change after the first of them is kept."""
    sequence: int
    """The newest."""
    shard: int
    version: int
    time_ms: int
    """With `version`: the last step and time at which the shard's model was that of `sequence`."""
    interval_ms: int

    def state(self) -> State:
        return State(self._asdict(), {})

    @classmethod
    def of(cls, state: State) -> Self:
        line, wholes = value_in(state, "line", str), value_in(state, "wholes", list)
        require(line.replace("-", "").isalnum(), f"no line is called {line!r}")
        require(bool(wholes) and all(type(each) is int for each in wholes), "it lists no whole models")
        return cls(line, wholes, *(count_in(state, name) for name in cls._fields[2:]))


def home_of(application: str) -> str:
    return f"{application}/published"


def file_name(line: str, sequence: int, kind: Kind) -> str:
    return f"{line}/{sequence:012d}.{kind}.safetensors"
