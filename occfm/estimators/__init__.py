"""The solvers behind the conventions of scikit-learn and of River. Start at `base.py`."""
