"""What the worker stores, each with its version and the reading of older ones.

Start at `journal.py`: an entry describes a step, and `progress.py` is what the entries add up to. A
checkpoint holds that beside the engine's state. The arrays of checkpoints and shares are `State`s,
which whoever restores them migrates.
"""
