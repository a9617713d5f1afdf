"""Frames: the bytes before a record that say which schema wrote it.

A **payload** is a frame followed by a **body**. With `raw`, `json` and `protobuf` the frame is empty. With
`confluent` it is byte 0 and a 4-byte id, or byte 1 and a GUID. With `single-object` it is two marker
bytes and a fingerprint.
"""

import math
import uuid
from collections.abc import Sequence
from typing import Any

from confluent_kafka import Message

from occfm_worker.codecs.headers import headers_of
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.settings.messages import UNFRAMED, Framing

SINGLE_OBJECT_MARKER = b"\xc3\x01"

_VALUE_HEADER = "__value_schema_id"
_KEY_HEADER = "__key_schema_id"
_CONFLUENT_LENGTHS = {b"\x00": 5, b"\x01": 17}
"""By the frame's first byte."""
_SINGLE_OBJECT_LENGTH = 10
_INVALID_FRAME = b"\xff"


def payloads_of(
    messages: Sequence[Message], framing: Framing, of_keys: bool
) -> tuple[list[bytes], list[int]]:
    """The payload of each message's value or key, and the indices of those that have none and get no body."""
    payloads: list[Any] = list(map(Message.key if of_keys else Message.value, messages))
    absent = []
    if not all(payloads):
        absent = [index for index, payload in enumerate(payloads) if payload is None]
        payloads = [payload or b"" for payload in payloads]
    if framing == "confluent":
        _prefix_frames_from_headers(payloads, messages, _KEY_HEADER if of_keys else _VALUE_HEADER)
    return payloads, absent


def frame_of(payload: bytes, framing: Framing) -> bytes:
    """The frame that a payload begins with. Raises `BadRecord` if it has none."""
    if framing in UNFRAMED:
        return b""
    if framing == "confluent":
        length = _CONFLUENT_LENGTHS.get(payload[:1])
    else:
        length = _SINGLE_OBJECT_LENGTH if payload.startswith(SINGLE_OBJECT_MARKER) else None
    if length is None or len(payload) < length:
        symptom = f"the message lacks {framing} framing"
        raise wrong_framing(payload, framing, symptom) or BadRecord(Reason.FRAMING, symptom)
    return payload[:length]


def schema_id(frame: bytes) -> int | str:
    """The registry's id or GUID in a `confluent` frame."""
    return int.from_bytes(frame[1:], signed=True) if frame[0] == 0 else str(uuid.UUID(bytes=frame[1:]))


def wrong_framing(payload: bytes, framing: Framing, symptom: str) -> BadRecord | None:
    """A likelier fault for bytes that could not be read, if they begin like another framing or format."""
    if payload.startswith(b"\0\0") and len(payload) > 5 and framing != "confluent":
        likeness = 'framing = "confluent"'
    elif payload.startswith(SINGLE_OBJECT_MARKER) and framing != "single-object":
        likeness = 'framing = "single-object"'
    elif payload.startswith(b"Obj\x01"):
        likeness = "a whole container file"
    elif payload.startswith((b'{"', b"{\n", b"{\r", b"{ ")) and framing != "json":
        likeness = 'JSON, which is framing = "json"'
    else:
        return None
    return BadRecord(Reason.FRAMING, f"{symptom}; it looks like {likeness}")


def _prefix_frames_from_headers(payloads: list[bytes], messages: Sequence[Message], header: str) -> None:
    """Puts each frame that travels in a header where it would otherwise be, before its body."""
    all_headers = headers_of(messages)
    if not any(all_headers):
        return
    for index, headers in enumerate(all_headers):
        # A message that was copied between topics may have several, of which the last is the newest.
        frame = dict(headers).get(header) if headers else None
        if isinstance(frame, bytes):
            # For Protobuf the message indexes follow, which are where its body begins.
            is_valid = len(frame) >= _CONFLUENT_LENGTHS.get(frame[:1], math.inf)
            payloads[index] = (frame if is_valid else _INVALID_FRAME) + payloads[index]
