"""Writes the files that are derived from others: `python -m deploy.generate`. A test keeps them current."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from deploy.grafana.dashboard import dashboard_json
from occfm_worker.monitoring.catalogue import ASSIGNED, INFO, MODEL_METRICS, SHARD_METRICS, WORKER_METRICS
from occfm_worker.monitoring.metric import Label, Metric
from occfm_worker.serving.measures import SERVE_METRICS

ROOT = Path(__file__).parent.parent

TABLES: dict[str, tuple[Metric[Any], ...]] = {
    "For each worker": (INFO, ASSIGNED, *WORKER_METRICS),
    "For each shard, from when it is assigned": SHARD_METRICS,
    "For each shard, once it has recovered": MODEL_METRICS,
    "For each `occfm serve`, on its own port": SERVE_METRICS,
}


def generated_files() -> dict[Path, str]:
    """The text that each generated file should have, by its path."""
    manual = ROOT / "docs/reference/monitoring.md"
    marked = re.compile(r"(?<=<!-- catalogue: make generate -->\n).*(?=<!-- end of catalogue -->)", re.DOTALL)
    return {
        ROOT / "deploy/grafana/occfm.json": dashboard_json(),
        ROOT / "deploy/kubernetes/monitored/rules.json": _prometheus_rule(),
        manual: marked.sub(lambda _: _catalogue(), manual.read_text("utf-8")),
    }


def _prometheus_rule() -> str:
    """The Prometheus Operator wants the alerts inside a resource, and kustomize cannot put a file there."""
    resource = {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {"name": "occfm", "annotations": {"generated-from": "deploy/prometheus/alerts.yml"}},
        "spec": yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text("utf-8")),
    }
    return json.dumps(resource, indent=2) + "\n"


def _catalogue() -> str:
    """The manual's tables of metrics and of their labels' values, as Markdown."""
    lines = []
    for title, metrics in TABLES.items():
        lines += ["", f"### {title}", "", "| Metric | Type | Meaning |", "|---|---|---|"]
        for metric in metrics:
            names = ", ".join(label.name for label in _labels_of(metric))
            label = f"{{{names}}}" if names else ""
            lines.append(f"| `{metric.name}{label}` | {metric.kind} | {metric.help} |")
    lines += ["", "### Label values", "", "| Label | Values |", "|---|---|"]
    labels = {label for metrics in TABLES.values() for metric in metrics for label in _labels_of(metric)}
    # Of two labels with one name, the one that describes further values sorts last, and is kept.
    by_name = {label.name: label for label in sorted(labels)}
    for name, values, more, _ in by_name.values():
        listed = [f"`{value}`" for value in values]
        if more:
            listed.append(more)
        lines.append(f"| `{name}` | {', '.join(listed)} |")
    return "\n".join([*lines, "", ""])


def _labels_of(metric: Metric[Any]) -> list[Label]:
    return metric.label.with_coarser() if metric.label else []


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, "utf-8")
