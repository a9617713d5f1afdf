"""`occfm init`: settings drafted from a sample of the topics. Start at `drafting.py`.

`sampling.py` finds each topic's format and reads it, and `table.py` lays the records out by path. Then
`event_types.py`, `joining.py`, `outcomes.py` and `fields.py` each decide some settings of the `Draft`, or
raise `OpenChoice`. What the user has set is never decided again.
"""
