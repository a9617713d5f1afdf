"""The public surface, as lines of text: each is one fact that a user's program may rely on.

Facts are worded so that a compatible change only adds lines. What may not grow either, such as the required
arguments of a function or the fields of a raw Avro record, is one line for the whole list.

`python -m tests.surface.facts > tests/surface/VERSION.txt` records a release. Never edit such a file.
"""

import contextlib
import inspect
import io
import json
import sys
import tempfile
import typing
from pathlib import Path
from unittest import mock

import numpy as np
import typer
from fastavro.schema import to_parsing_canonical_form
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import occfm
from occfm_worker.commands.main import app, main
from occfm_worker.settings.root import Settings
from tests.support.broker import any_broker
from tests.support.deployment import OCCFM, Deployment, now_ms
from tests.support.java import CHECKOUT, run_to_end
from tests.support.messages import clicks

_EVENTS = 600


def commands(command=None, name="occfm"):
    command = command or typer.main.get_command(app)
    yield f"command {name}"
    yield f"command {name} requires {[each.name for each in command.params if each.required]}"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for place, argument in enumerate(arguments, 1):
        yield f"command {name} has argument {place}, {argument.name}"
    for option in (each for each in command.params if each not in arguments):
        for flag in option.opts + option.secondary_opts:
            yield f"flag {name} {flag} takes {'no' if option.is_flag else 'a'} value"
            if option.multiple:
                yield f"flag {name} {flag} may be repeated"
    for inner_name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {inner_name}")


def settings(kind=Settings, key=""):
    if typing.get_origin(kind) is typing.Literal:
        yield from (f"setting {key} takes {value}" for value in typing.get_args(kind))
    elif inspect.isclass(kind) and issubclass(kind, BaseModel):
        required = [name for name, field in kind.model_fields.items() if field.is_required()]
        yield f"table [{key}] requires {required}"
        for name, field in kind.model_fields.items():
            inner = f"{key}.{name}".lstrip(".")
            yield f"setting {inner}"
            yield from settings(field.annotation, inner)
    else:
        for part in typing.get_args(kind):
            yield from settings(part, key)


def schemas():
    for path in (CHECKOUT / "schemas").glob("*.avsc"):
        yield f"schema {path.name} is {to_parsing_canonical_form(json.loads(path.read_text()))}"


def library():
    for name in occfm.__all__:
        exported = getattr(occfm, name)
        yield from _signature(name, exported)
        if not inspect.isclass(exported):
            continue
        fitted = exported().fit(np.eye(4), [0, 1, 0, 1]) if hasattr(exported, "fit") else exported
        for attribute in dir(fitted):
            owner = next((base for base in exported.__mro__ if attribute in vars(base)), exported)
            if attribute.startswith("_") or owner.__module__.startswith(("sklearn", "river")):
                continue
            yield f"python {name}.{attribute}"
            method = getattr(fitted, attribute, None)
            if inspect.isroutine(method) and not attribute.endswith("_request"):  # Those are scikit-learn's.
                yield from _signature(f"{name}.{attribute}", method)


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if any(each.name.startswith("_") for each in named):  # Not for users to call.
        return
    for place, each in enumerate(named, 1):
        if each.kind != each.KEYWORD_ONLY:
            yield f"python {name}() takes argument {place}, {each.name}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"python {name}() takes {each.name}="
        if each.default is not each.empty:
            yield f"python {name}() does without {each.name}"
    optional = {each.name for each in named if each.default is not each.empty}
    yield f"python {name}() requires nothing but {[each.name for each in named if each.name not in optional]}"


def file_commands(folder):
    """The keys of `--json`, where no broker is needed."""
    data = folder / "data.csv"
    rows = (f"u{n % 7},i{n % 5},0.5,{(n % 7 + n % 5) % 2}\n" for n in range(_EVENTS))
    data.write_text("user,item,old,label\n" + "".join(rows))
    for task in ("classification", "regression"):
        flags = ("--task", task, "--incumbent", "old", "--compare", "fm", "--optimal")
        yield from _keys(f"json backtest --task {task}", _json_of("backtest", "--data", data, *flags))
    demo = run_to_end([*OCCFM, "demo", "--events", str(_EVENTS), "--json"])
    yield from _keys("json demo", json.loads(demo))


def worker(deployment):
    """Metrics and routes, and the keys of `--json` from the commands that read what a worker left."""
    running = deployment.create_topics().start()
    deployment.send(*clicks(_EVENTS, now_ms() - 10_000))
    running.wait_for_metric("occfm_examples_total", _EVENTS)
    for route in ("/healthz", "/readyz"):
        status, body = running.get(route)
        yield from _keys(f"route {route} answers {status} with", json.loads(body))
    for family in text_string_to_metric_families(running.get("/metrics")[1]):
        if family.name.startswith("occfm_"):
            yield f"metric {family.name} is a {family.type}"
            for sample in family.samples:
                yield f"metric {sample.name}"
                for label, value in sample.labels.items():
                    is_free = label in ("application", "version", "le")
                    yield f"metric {sample.name} has {label}{'' if is_free else f'={value}'}"
    running.stop()

    event = json.dumps({"categorical": {"user": "u1", "item": "i2"}})
    for name, *arguments in [
        ("model list",),
        ("model show",),
        ("model explain", event),
        ("backtest --journal",),
    ]:
        yield from _keys(f"json {name}", _json_of(*name.split(), *arguments, "--config", deployment.config))


def _json_of(*arguments):
    """Runs a command within this process, which saves its start-up."""
    with (
        mock.patch.object(sys, "argv", ["occfm", *map(str, arguments), "--json"]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit),
    ):
        main()
    return json.loads(printed.getvalue())


def _keys(what, value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{what} {path}.{key}"
            yield from _keys(what, item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _keys(what, item, f"{path}[]")


def surface(deployment):
    folder = deployment.folder
    return {*commands(), *settings(), *schemas(), *library(), *file_commands(folder), *worker(deployment)}


if __name__ == "__main__":
    with (
        any_broker() as address,
        tempfile.TemporaryDirectory() as scratch,
        Deployment(address, Path(scratch)) as fresh,
    ):
        print(*sorted(surface(fresh)), sep="\n")
