"""Whether a field's name says that its whole numbers are ids, or amounts."""

import functools
import re

_ID_WORDS = frozenset(
    """id ids uid iid userid itemid movieid user item movie product customer ad campaign advertiser publisher
    site app device category cat type code zip zipcode postcode sku store shop country city region genre
    segment group key session agent company vendor seller merchant brand account channel""".split()  # noqa: SIM905
)
_AMOUNT_WORDS = frozenset(
    """count counts cnt num n total sum amount price cost age quantity qty size length width height weight
    duration seconds minutes hours days views visits score rate income salary distance nights""".split()  # noqa: SIM905
)
_DECLARED_TYPE = re.compile(
    r":(token|float|double|int|integer|long|bool|boolean|str|string)(_seq)?$", re.IGNORECASE
)


@functools.lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """The words of a name's last part, in lower case. `userId` and `USER ID:token` give user, id."""
    last_part = _DECLARED_TYPE.sub("", name).rpartition(".")[2]
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", last_part)
    return tuple(re.findall(r"[^\W_]+", spaced.casefold()))


def names_id(name: str) -> bool:
    """Whether the name is that of an id, such as `user`, `movieId` or `category_2`, but not `price_type`."""
    if says_id(name):
        return True
    last = _last_word(name)
    return (last in _ID_WORDS or last.removesuffix("id") in _ID_WORDS) and not names_amount(name)


def says_id(name: str) -> bool:
    """Whether the name ends in the very word, as `id` and `user_id` do."""
    return _last_word(name) == "id"


def names_amount(name: str) -> bool:
    """Whether the name is that of something counted or measured, such as `price` or `lead_time`."""
    return not _AMOUNT_WORDS.isdisjoint(words(name)) or words(name)[-1:] == ("time",)


def _last_word(name: str) -> str:
    unnumbered = [word for word in words(name) if not word.isdigit()]
    return unnumbered[-1] if unnumbered else ""
