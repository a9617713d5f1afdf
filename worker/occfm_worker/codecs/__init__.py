"""Kafka messages to columns of events and labels, and the worker's outputs to messages.

The rest of the worker calls `factory.new_decoder`, and uses the `Decoder` of `decoder.py`. For the
outputs, start at `encoders.py`. Behind the protocol, `topic_decoder.py` takes a batch through these stages:

1. Conditions on headers leave messages out unread (`headers.py`).
2. The **frame** before each value names the schema that wrote it (`framing.py`). `catalog.py` gets a new
   frame's schema from a file or from `registry.py`, and binds the mapping (`mapping.py`) to it.
3. A fast path decodes all the messages that it can, at once: `avro/compiled/`, or else `batches.py`.
4. Each other message is parsed by its schema, and `record.py` maps it to records. That defines the result,
   which the fast path must match. Ids may come from the message's key (`key_ids.py`).
5. What cannot be used is a reject (`rejects.py`), and becomes a dead letter.
6. `lists.py` gives the events their lists and positions.

One message gives any number of records: none if `where` skips it, and many with `explode`. Only `avro/`,
`json/` and `protobuf/` know a format. `format.py` says what one has to provide.
"""
