"""`Scorer`, which scores records in the caller's own process."""

import os
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

from occfm.features.mapper import Record
from occfm.kernels.arrays import Floats
from occfm.ranking.policy import Policy, Ranking
from occfm.scoring.follower import Fixed, Follower, Source
from occfm.scoring.requests import listed, map_request
from occfm.scoring.version import Version
from occfm.storage.model_file import FilePath


class Scorer:
    """Scores records as the worker does. It never learns, and threads may share it without waiting.

    Make one with `load` or `follow`.
    """

    def __init__(self, _source: Source, /) -> None:
        self._source = _source

    @classmethod
    def load(cls, path: FilePath, *, storage_options: Mapping[str, Any] | None = None) -> Self:
        """From a model file at a path or an fsspec URL.

        Raises OSError if it cannot be read, and ValueError if it is damaged or is not a model.
        """
        return cls(Fixed(Version.at(os.fspath(path), storage_options or {})))

    @classmethod
    def follow(
        cls,
        store: FilePath,
        application: str = "occfm",
        *,
        timeout: float = 30.0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Keep current with what a worker publishes to its `checkpoint.store`, until `close`.

        Raises TimeoutError, with the cause, if there is no model to start from within `timeout` seconds.
        """
        follower = Follower(os.fspath(store), application, storage_options or {})
        deadline_s = time.monotonic() + timeout
        pause_s = follower.poll()
        while follower.current is None:
            left_s = deadline_s - time.monotonic()
            if left_s <= 0:
                raise TimeoutError(f"there is no model to follow after {timeout:g} s: {follower.failure}")
            time.sleep(min(pause_s, left_s))
            pause_s = follower.poll()
        follower.start()
        return cls(follower)

    def score(self, records: Iterable[Record], context: Record | None = None) -> Floats:
        """The probability, or for regression the estimate, of each record, all by one version of the model.

        `records` are dictionaries, or the rows of a pandas frame.
        `context` holds the fields that all the records share. A record that cannot be scored raises
        ValueError, whose `index` and `field` say where.
        """
        version = self._current()
        scores, _ = version.score(map_request(version.mapper, listed(records), context).events)
        return scores

    def rerank(
        self,
        records: Iterable[Record],
        context: Record | None = None,
        k: int | None = None,
        explore: bool | float = True,
        seed: int | None = None,
    ) -> Ranking:
        """Choose `k` of the records to show, or put all in order. They are given as to `score`.

        Records of which the model is unsure get a chance, so that it can learn about them. `explore` may be
        a strength, where True is 1. With False the best score comes first. A `seed` repeats a draw, so each
        request needs another.
        """
        policy = Policy.of(k, explore, seed)
        version = self._current()
        ranking, _ = version.rerank(map_request(version.mapper, listed(records), context).events, policy)
        return ranking

    @property
    def version(self) -> int | None:
        """The worker's step that ended with this model. None for a model that no worker saved."""
        return self._current().number

    @property
    def signature(self) -> list[dict[str, Any]]:
        """The model's fields, each with its `name`, `kind`, `unit`, `list` and `usually_present`."""
        return self._current().signature.described()

    @property
    def age(self) -> float:
        """The seconds since the worker last had this model, or since a loaded one's file was written."""
        return self._current().age_s

    def pinned(self) -> Self:
        """A scorer that stays at the present version, so that `version` is surely the one that scored."""
        return type(self)(Fixed(self._current()))

    def close(self) -> None:
        """Stop following. The last model goes on scoring."""
        self._source.close()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the model itself, in a stored format, so it needs no file and outlives a release."""
        version = self._current()
        if version.snapshot is None:
            raise TypeError(
                "only a Scorer from load can be pickled: call Scorer.follow in each process instead"
            )
        return {"snapshot": version.snapshot, "version": version.number, "time_s": version.time_s}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        # The arrays of a pickle may be read-only.
        self._source = Fixed(Version.restored(saved["snapshot"].copy(), saved["version"], saved["time_s"]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _current(self) -> Version:
        version = self._source.current
        assert version is not None
        return version
