"""What the library stores. A `State` (`state.py`) is written as a model file (`model_file.py`).

Whoever restores one brings it up to date with `migrations.py`, and takes its arrays through `checked.py`.
"""
