"""Settings in the making, each with its reason, and their text as TOML."""

import copy
import json
import re
import shlex
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from occfm_worker.errors import UsageError
from occfm_worker.settings.root import Settings
from occfm_worker.settings.sources import leaves, validate
from occfm_worker.wording import printable

_WIDTH = 110
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_TABLES_OF_SECRETS = ("kafka.client", "checkpoint.options")
_PUBLIC_OPTION = re.compile(
    r"security\.protocol|sasl\.(mechanisms?|username|oauthbearer\.(method|scope|client\.id))|.*\.(location|ms)"
    r"|client\.(id|rack)|endpoint_url|region_name|account_name|project|max_concurrency"
)
_TABLE_ORDER = ("", "kafka", "registry", "topics", "labels", "input.features", "input.labels")


class OpenChoice(UsageError):
    """The records do not settle a setting. The message says how the user can."""

    def __init__(self, question: str, *answers: tuple[str, Any]) -> None:
        flags = [f"--set {shlex.quote(f'{key}={_flag_value(value)}')}" for key, value in answers]
        super().__init__(printable(f"{question} Run it again with {' or '.join(flags)}"))


class Draft:
    """`given` is the tree of settings from the user's file, variables and flags."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._values = dict(_by_setting(given))
        self._given = set(self._values)
        self._reasons: dict[str, str] = {}
        self.notes: dict[str, list[str]] = defaultdict(list)
        """Remarks that end a table, by its name."""
        self.variables: list[str] = []
        """Those that `text` has put in the place of secrets."""

    def is_given(self, key: str) -> bool:
        """Whether the user has set this."""
        return key in self._given

    def get(self, key: str, default: Any = None) -> Any:
        """A setting's value so far, unchecked."""
        return self._values.get(key, default)

    def decide(self, key: str, value: Any, reason: str = "") -> None:
        """Set a value, unless the user has."""
        if key not in self._given:
            self._values[key] = value
            self._reasons[key] = reason

    def settings(self, *tables: str, **changes: Any) -> Settings:
        """The draft as checked settings: all of it, or only these tables with `changes` at the top."""
        tree: dict[str, Any] = {}
        for key, value in self._values.items():
            *parents, name = key.split(".")
            if not tables or key.startswith(tables):
                table = tree
                for parent in parents:
                    table = table.setdefault(parent, {})
                table[name] = copy.deepcopy(value)
        return validate(Settings, tree | changes)

    def text(self) -> str:
        """The settings file. A secret that was given as text becomes the name of a variable."""
        by_table: dict[str, list[str]] = {table: [] for table in _TABLE_ORDER}
        for key, value in self._values.items():
            table, _, name = key.rpartition(".")
            lines = by_table.setdefault(table, [])
            lines += _comment(self._reasons.get(key, ""))
            lines.append(_assignment(name, self._without_secrets(key, value)))
        blocks = []
        for table, lines in by_table.items():
            lines += [line for note in self.notes[table] for line in _comment(note)]
            if lines:
                blocks.append("\n".join([f"[{table}]", *lines] if table else lines))
        return "\n\n".join(blocks) + "\n"

    def _without_secrets(self, key: str, value: Any) -> Any:
        if key in _TABLES_OF_SECRETS:
            prefix = key.partition(".")[0]
            return {
                option: each if _PUBLIC_OPTION.fullmatch(option) else self._hidden(f"{prefix}_{option}", each)
                for option, each in _options(value)
            }
        if key in _secret_settings():
            return self._hidden(key, value)
        return value

    def _hidden(self, name: str, value: Any) -> Any:
        if isinstance(value, bool) or (isinstance(value, dict) and value.keys() <= {"env", "file"}):
            return value
        variable = re.sub(r"\W", "_", name).upper()
        self.variables.append(variable)
        return {"env": variable}


def _secret_settings() -> set[str]:
    return {key for key, field in leaves(Settings) if "Secret" in str(field.annotation)}


def _options(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML makes nested tables of a name with dots, unless it is in quotes."""
    for name, value in table.items():
        if isinstance(value, dict) and not value.keys() <= {"env", "file", "text"}:
            yield from _options(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _by_setting(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    settings = {key for key, _ in leaves(Settings)}
    for name, value in tree.items():
        if isinstance(value, dict) and prefix + name not in settings:
            yield from _by_setting(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _comment(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _WIDTH, initial_indent="# ", subsequent_indent="# ")


def _assignment(name: str, value: Any) -> str:
    line = f"{name} = {_toml(value)}"
    if len(line) <= _WIDTH or not isinstance(value, list):
        return line
    return "\n".join([f"{name} = [", *(f"    {_toml(item)}," for item in value), "]"])


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        keys = (key if _BARE_KEY.fullmatch(key) else _toml(key) for key in value)
        entries = (f"{key} = {_toml(item)}" for key, item in zip(keys, value.values(), strict=True))
        return f"{{ {', '.join(entries)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


def _flag_value(value: Any) -> str:
    return value if isinstance(value, str) else _toml(value)
