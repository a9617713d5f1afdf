"""Scoring at request time. Start at `scorer.py`.

A record becomes features in `reading.py`. The default solver's model scores them in a compact form
(`compact.py`), which `changes.py` takes from a learner, whole or as the rows that have changed. A worker
writes those to the store as `publications.py` lays out, and `follower.py` reads them.
"""
