"""What a file leaves unsaid: its dialect, the roles of its columns, and how it spells times and labels.

`dialect.py` finds a table's separator and header. For the rest, start at `roles.py`, which decides from
each column's name (`naming.py`) and first values (`profile.py`), and has `label_column.py` choose the
label and `time_columns.py` the times. `column_fields.py` gives each feature its field in the signature.
`numbers.py`, `times.py` and `labels.py` read the cells, and `order.py` chooses the order of the rows. What
is ambiguous is refused, with the flag that settles it.
"""
