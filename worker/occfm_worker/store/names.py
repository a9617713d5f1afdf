"""Names in the store: a version, and a random part, since a fenced worker may write beside its successor."""

import re
import uuid

_NUMBERED = re.compile(r"(\d{12,})-[0-9a-f]{12}")


def unique_name(number: int) -> str:
    return f"{number:012d}-{uuid.uuid4().hex[:12]}"


def is_ours(name: str) -> bool:
    return _NUMBERED.fullmatch(name) is not None


def number_of(name: str) -> int:
    return int(name.partition("-")[0])
