"""Data files, as people save them, to batches of events. Only backtests, the feeder and the demo use it.

Start at `reader.py`. It finds the files (`parts.py`), has each format's reader (`readers/`) cut them into
groups of rows held as columns (`row_groups.py`), gives each column a role (`inference/`), and reads its cells
as labels, times or features. A first pass over the times and labels decides the rows' order
(`timeline.py`), in which `ordering.py` puts them, with each list together (`lists.py`). `delay.py` then holds
the labels back, as a live system would get them.

Nested records get their features from the library's `RecordMapper` (`nested.py`, `mapped.py`). Flat tables
take a faster way to the same features, a column at a time (`features.py`). Either way, `fields.py` keeps the
signature by which a saved model reads such rows again.
"""
