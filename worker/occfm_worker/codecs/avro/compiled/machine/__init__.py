"""The numba kernel that runs plans over a batch of messages. Start at `interpreter.py`.

`execute/` says what each instruction does, to the registers and arrays of `state.py`. Rows go into the
buffers of `output.py`. `texts.py`, `names.py` and `times.py` do the work on text, feature names and dates.
"""
