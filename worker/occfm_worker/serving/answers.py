"""From a request's body to its answer, within the limits."""

import codecs
from http import HTTPStatus
from typing import Any, NamedTuple

from pydantic_core import from_json

from occfm.analysis.contributions import contributions
from occfm.features.encoding import names_by_key
from occfm.features.mapper import EventRows, MappedRecords
from occfm.ranking.policy import Policy
from occfm.scoring.requests import RecordError, count_events, map_request
from occfm.scoring.value import Valuation
from occfm.scoring.version import Version
from occfm_worker.codecs.json.depth import depth_of
from occfm_worker.settings.root import Settings

Model = Version | Valuation
"""What a name in a route stands for: an application's model, or one of `serve.values`."""

MOST_FEATURES = 1_000_000
"""In one request, where the context counts for each instance."""
MOST_TERMS = 100_000
"""The features and pairs of one request's explanations."""

_ENVELOPE_DEPTH = 2
_KEYS = ("instances", "context")
_POLICY_KEYS = ("k", "explore", "seed")
_IGNORED_KEY = "signature_name"
"""TensorFlow Serving's clients send it. It chooses nothing here: a model has one signature."""


class Refusal(Exception):
    """A request that gets an error. Only the client sees the text, which may name parts of a record."""

    def __init__(self, status: HTTPStatus, message: str, **where: object) -> None:
        self.status, self.body = status, {"error": message, **where}


class Question(NamedTuple):
    """What a request asks to have scored."""

    instances: list[Any]
    context: Any
    options: dict[str, Any]
    """Those of the route's own keys that the body has."""


class Counts(NamedTuple):
    """How many features a model has scored, and how many of those it does not know."""

    features: int
    unknown: int


class Answer(NamedTuple):
    """The body of a response, with the counts of each application that had a part in it."""

    body: dict[str, Any]
    counts: list[Counts]


def load_kernels(settings: Settings) -> None:
    """Load or compile the kernels, or else the first request would wait for them."""
    parse(b'{"instances": []}', settings)


def parse(body: bytes, settings: Settings, own_keys: tuple[str, ...] = ()) -> Question:
    """The records of a request's body, which may also have the route's `own_keys`. Raises `Refusal`."""
    if depth_of(body) > settings.limits.max_depth + _ENVELOPE_DEPTH:
        problem = f"a record is nested more deeply than limits.max_depth = {settings.limits.max_depth}"
        raise Refusal(HTTPStatus.BAD_REQUEST, problem)
    try:
        # It takes NaN, as TensorFlow Serving does, so that the record with one can be named.
        request = from_json(body.removeprefix(codecs.BOM_UTF8), cache_strings="keys")
    except ValueError as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"the body is not JSON: {error}") from None
    if not (isinstance(request, dict) and isinstance(request.get("instances"), list)):
        raise Refusal(HTTPStatus.BAD_REQUEST, 'the body must be an object whose "instances" lists records')
    if unknown := request.keys() - {*_KEYS, *own_keys, _IGNORED_KEY}:
        *others, last = (f'"{key}"' for key in (*_KEYS, *own_keys))
        taken = f"{', '.join(others)} and {last}"
        problem = f"the body has the unknown key {min(unknown)[:100]!r}: it takes {taken}"
        raise Refusal(HTTPStatus.BAD_REQUEST, problem)
    # Clients in typed languages send null for what was not set.
    options = {key: request[key] for key in own_keys if request.get(key) is not None}
    return Question(request["instances"], request.get("context"), options)


def predictions(body: bytes, model: Model, settings: Settings) -> Answer:
    """The answer of `:predict`."""
    question = parse(body, settings)
    if isinstance(model, Version):
        return _scored(model, _mapped(question, model, settings).events)
    events = model.events(lambda version: _mapped(question, version, settings).events)
    values, unknown = model.score(events)
    return Answer({"predictions": values.tolist()} | versions_of(model), _counts(events, unknown))


def ranking(body: bytes, model: Model, settings: Settings) -> Answer:
    """The answer of `:rerank`."""
    question = parse(body, settings, _POLICY_KEYS)
    try:
        policy = Policy.of(**question.options)
    except ValueError as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, str(error)) from None
    if isinstance(model, Version):
        own_events = _mapped(question, model, settings).events
        ranked, own_unknown = model.rerank(own_events, policy)
        counts = [Counts(int(own_events.widths().sum()), own_unknown)]
    else:
        events = model.events(lambda version: _mapped(question, version, settings).events)
        ranked, unknown = model.rerank(events, policy)
        counts = _counts(events, unknown)
    arrays = {name: array.tolist() for name, array in ranked._asdict().items()}
    return Answer(arrays | versions_of(model), counts)


def explanations(body: bytes, model: Model, settings: Settings) -> Answer:
    """The answer of `:explain`. Each explanation is as `occfm model explain --json` gives it."""
    if not isinstance(model, Version):
        problem = f"a value has no explanation of its own: ask {', '.join(model.versions)}"
        raise Refusal(HTTPStatus.BAD_REQUEST, problem)
    mapped = _mapped(parse(body, settings), model, settings)
    widths = mapped.events.widths()
    terms = int((widths * (widths + 1) // 2 + 1).sum())
    if terms > MOST_TERMS:
        problem = f"the explanations would have {terms:,} terms, and the most is {MOST_TERMS:,}"
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)
    answer = _scored(model, mapped.events)
    rows = model.marked(mapped.events).joined()
    answer.body["explanations"] = [
        contributions(model.model, rows.slice(event, event + 1), names_by_key(features))
        for event, features in enumerate(mapped.named())
    ]
    return answer


def versions_of(model: Model) -> dict[str, Any]:
    """The keys of an answer that say which versions gave it."""
    if isinstance(model, Version):
        return {"model_version": model.number}
    numbers = {name: version.number for name, version in model.versions.items()}
    return {"model_version": None, "model_versions": numbers}


def _counts(events: dict[str, EventRows], unknown: dict[str, int]) -> list[Counts]:
    return [Counts(int(events[name].widths().sum()), unknown[name]) for name in events]


def _scored(version: Version, events: EventRows) -> Answer:
    scores, unknown = version.score(events)
    body = {"predictions": scores.tolist()} | versions_of(version)
    return Answer(body, [Counts(int(events.widths().sum()), unknown)])


def _mapped(question: Question, version: Version, settings: Settings) -> MappedRecords:
    """The features of a request. Raises `RecordError`, or `Refusal` if it is past a limit."""
    count = count_events(version.mapper, question.instances, question.context)
    if count > settings.serve.max_instances:
        problem = f"there are {count:,} instances, and serve.max_instances = {settings.serve.max_instances}"
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)
    mapped = map_request(version.mapper, question.instances, question.context)
    widths, most = mapped.events.widths(), settings.limits.max_features
    if widths.max(initial=0) > most:
        index = int(widths.argmax())
        if count != len(question.instances):
            index = int(mapped.events.groups()[index])
        raise RecordError(index, None, f"it has more features than limits.max_features = {most}")
    if widths.sum() > MOST_FEATURES:
        problem = f"the instances have more than {MOST_FEATURES:,} features, with the context in each"
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)
    return mapped
