"""The results of `occfm model`, as text."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from occfm.features.signature import Field, Kind
from occfm_worker.commands.terminal import table_console, text_table
from occfm_worker.formats.command import Command
from occfm_worker.settings.engine import LEARNING
from occfm_worker.settings.root import Settings
from occfm_worker.wording import figure

if TYPE_CHECKING:
    from occfm_worker.control.steering import CommandOutcome

_FIELDS_SHOWN = 60
_PINS = {"operator": "pinned", "guard": "guard's pin"}
_STATE_AFTER = {
    "freeze": "frozen",
    "resume": "learning",
    "rollback": "rolled back, with effect",
    "promote": "promoted, with effect",
    "checkpoint": "writing a checkpoint",
    "forget": "forgotten, with effect",
}


def warn_of_corruption(error: Exception) -> None:
    """Says on standard error that a checkpoint could not be read."""
    print(f"occfm: passing over a corrupt checkpoint: {error}", file=sys.stderr)


def print_listing(listing: dict[str, Any], settings: Settings) -> None:
    """Prints one row for each version. A version that is a checkpoint and a kept model is a checkpoint."""
    rows = {}
    for kind, versions in (("model", listing["models"]), ("checkpoint", listing["checkpoints"])):
        for facts in versions:
            rows[facts["shard"], -facts["version"]] = [
                facts["shard"],
                facts["version"],
                facts["created"],
                f"{facts['examples']:,}",
                f"{facts['features']:,}",
                decimal(facts["bytes"]),
                _PINS.get(facts["pinned"], kind),
            ]
    if not rows:
        print(f"The application {settings.application} has no checkpoint in {settings.checkpoint.store}.")
        return
    headings = ["Shard", "Version", "Written", "Examples", "Features", "Size", "Kept as"]
    _print_table(headings, (rows[key] for key in sorted(rows)))


def print_description(description: dict[str, Any]) -> None:
    """Prints the fields that matter, a line for each fact, the signature, and the strongest terms."""
    strongest = description["strongest"]
    if fields := [(term["name"], term["effect"]) for term in strongest["fields"]]:
        _print_terms(["Strongest fields", "Effect"], fields)
        print()
    for key, value in description.items():
        if key not in ("eigenvalues", "signature", "strongest"):
            print(f"{key.replace('_', ' '):14}{_fact_text(value)}")
    _print_signature(description["signature"])
    features = [(term["name"], term["weight"]) for term in strongest["features"]]
    pairs = [(" × ".join(term["names"]), term["weight"]) for term in strongest["pairs"]]
    for heading, terms in (("Strongest features", features), ("Strongest pairs", pairs)):
        if terms:
            print()
            _print_terms([heading, "Weight"], terms)


def print_explanation(explanation: dict[str, Any], top: int) -> None:
    """Prints the bias, the `top` largest contributions, the sum of the others, and the score."""
    score = explanation["score"]
    if "published" in explanation:
        published = explanation["published"]
        what = "the same score" if published == score else f"{published}, with another build"
        print(f"Shard {explanation['shard']} published {what} at version {explanation['version']}.")

    contributions = explanation["contributions"]
    terms = [("bias", explanation["bias"])]
    terms += [(" × ".join(term["features"]), term["contribution"]) for term in contributions[:top]]
    if rest := contributions[top:]:
        terms.append((f"{len(rest)} more", sum(term["contribution"] for term in rest)))
    probability = explanation["probability"]
    terms.append(("score" if probability is None else f"score (probability {probability:.4f})", score))
    _print_terms(["Term", "Contribution"], terms)


def print_comparison(comparison: dict[str, Any]) -> None:
    """Prints one row for each challenger."""
    if not comparison["challengers"]:
        print("No challenger is running. Add [challengers.NAME] to the settings, and restart the workers.")
        return
    rows = [
        [
            name,
            f"{figures['examples']:,}",
            figure(figures["loss"], ".5g"),
            figure(figures["model_loss"], ".5g"),
            figure(figures["difference"], "+.4g"),
            "{:+.4g} to {:+.4g}".format(*figures["interval"]) if figures["interval"] else "too early",
            figures["finding"],
        ]
        for name, figures in comparison["challengers"].items()
    ]
    headings = ["Challenger", "Examples", "Its loss", "Model's", "Difference", "95% interval", "It is"]
    _print_table(headings, rows)


def print_outcome(command: Command, outcome: "CommandOutcome", commands_topic: str) -> None:
    """Prints where a command was sent, and what each shard that carried it out now does."""
    if outcome.has_other_mapping:
        print(f"Version {command.version} had another feature mapping, so it will need time to adapt.")
    print(f"Sent {command.action} to {commands_topic}, at offset {outcome.offset}.")
    for shard, version in outcome.versions.items():
        print(f"Shard {shard}: {_STATE_AFTER[command.action]} from version {version}.")
    if outcome.promoted_settings is not None:
        name = command.challenger
        print(f"The former model runs on as the challenger {name}. To go back, promote {name} again.")
    if outcome.promoted_settings:
        print(
            "This lasts through restarts. To bring the settings file into line, give these tables these keys,"
        )
        print(f"and no others of {', '.join(LEARNING)}:\n")
        print("\n".join(outcome.promoted_settings))


def _fact_text(value: object) -> str:
    if value is None:
        return "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _print_signature(fields: list[dict[str, Any]]) -> None:
    if not fields:
        return
    usual_first = sorted(fields, key=lambda field: not field["usually_present"])
    rows = [
        [field["name"], _kind_text(field), "usually" if field["usually_present"] else "seldom"]
        for field in usual_first[:_FIELDS_SHOWN]
    ]
    print()
    _print_table(["Field", "Kind", "Present"], rows)
    if len(fields) > _FIELDS_SHOWN:
        print(f"and {len(fields) - _FIELDS_SHOWN:,} more, which --json lists")


def _kind_text(field: dict[str, Any]) -> str:
    return Field(field["name"], Kind(field["kind"]), field["unit"] or "", field["list"]).describe()


def _print_terms(headings: Sequence[str], terms: Iterable[tuple[str, float]]) -> None:
    _print_table(headings, ([name, f"{amount:+.4f}"] for name, amount in terms))


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table_console().print(text_table(headings, rows))


def warn_of_hashes(error: Exception) -> None:
    """Says why the features' values could not be looked up in the topic."""
    print(
        f"occfm: values are shown as hashes, since no recent record could be read: {error}", file=sys.stderr
    )
