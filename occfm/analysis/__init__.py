"""Questions about a model: its regret (`regret.py`, `optimal.py`), and a score's reasons (`explain.py`)."""
