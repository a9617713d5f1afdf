"""How much of each input partition a step takes, and how far time has got.

Records pass through `input_topic.py` (fetch and decode) into a `partition_buffer.py`, where `wrong_clocks.py`
judges their times. Start at `intake.py`, which cuts the steps.
"""
