"""Loss, AUC, calibration and intervals, from a stream of examples.

Start at `evaluation.py`, which keeps the `sums.py` and the scores for `auc.py`, and calls `bootstrap.py`.
The items of lists are collected by `list_log.py`, and measured by `within_lists.py` and `off_policy.py`.
"""
