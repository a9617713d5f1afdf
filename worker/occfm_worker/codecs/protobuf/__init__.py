"""Protobuf, whose library is an extra. Start at `format.py`.

`descriptors.py` gets the message types from a descriptor set or from the registry, and `values.py` turns a
parsed message into the dictionaries that the mapper takes.
"""
