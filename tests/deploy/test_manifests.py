import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from deploy.generate import ROOT, generated_files
from occfm_worker.settings.monitoring import MetricsSettings
from occfm_worker.settings.root import load_settings
from occfm_worker.settings.serving import ServeSettings
from tests.support.prometheus import run_tool


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifests")
    shutil.copytree(ROOT / "deploy", folder / "deploy")
    (folder / "kustomization.yaml").write_text(
        "resources: [deploy/kubernetes/monitored, deploy/kubernetes/serve]"
    )
    return run_tool("kustomize", "build", folder)


def resource(manifests, kind, name="occfm"):
    """A ConfigMap's name ends in a hash."""
    found = (each for each in yaml.safe_load_all(manifests) if each["kind"] == kind)
    return next(each for each in found if re.fullmatch(rf"{name}(-\w{{10}})?", each["metadata"]["name"]))


def test_generated_files_are_current():
    stale = [path.name for path, text in generated_files().items() if path.read_text() != text]
    assert not stale, "run: make generate"


def test_the_manifests_fit_the_schemas_of_kubernetes(manifests, tmp_path):
    (tmp_path / "all.yaml").write_text(manifests)
    report = run_tool(
        Path(sys.executable).with_name("kubernetes-validate"), "--strict", tmp_path / "all.yaml"
    )
    passed = set(re.findall(r"passed for resource (\w+)", report))
    assert passed == {"configmap", "deployment", "poddisruptionbudget", "service"}


@pytest.mark.parametrize(("name", "section"), [("occfm", MetricsSettings), ("occfm-serve", ServeSettings)])
def test_the_monitor_finds_the_port_that_the_pod_opens(manifests, name, section):
    monitor = resource(manifests, "ServiceMonitor", name)["spec"]
    service = resource(manifests, "Service", name)
    pod = resource(manifests, "Deployment", name)["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    (port,) = service["spec"]["ports"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert [endpoint["port"] for endpoint in monitor["endpoints"]] == [port["name"]]
    assert container["ports"] == [{"name": port["targetPort"], "containerPort": section().port}]


def test_the_server_has_the_workers_settings_and_none_of_their_kafka_secrets(
    manifests, tmp_path, monkeypatch
):
    pod = resource(manifests, "Deployment", "occfm-serve")["spec"]["template"]["spec"]
    shared = resource(manifests, "ConfigMap")
    assert pod["volumes"][0]["configMap"]["name"] == shared["metadata"]["name"]
    (tmp_path / "occfm.toml").write_text(shared["data"]["occfm.toml"])
    for variable in pod["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "from the secret"))
    settings = load_settings(tmp_path / "occfm.toml")
    assert (settings.serve.host, settings.serve.token.reveal()) == ("0.0.0.0", "from the secret")
    assert settings.publish.interval
    (secret,) = (each["valueFrom"] for each in pod["containers"][0]["env"] if "valueFrom" in each)
    assert not secret["secretKeyRef"].get("optional")


def test_the_settings_load_with_the_secrets_and_the_disk_of_the_pod(manifests, tmp_path, monkeypatch):
    pod = resource(manifests, "Deployment")["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert container["args"][-1] == f"{mounts['settings']}/occfm.toml"
    for key in ("username", "password"):
        (tmp_path / key).write_text(f"the {key}")
    text = resource(manifests, "ConfigMap")["data"]["occfm.toml"]
    (tmp_path / "occfm.toml").write_text(text.replace(mounts["kafka"], str(tmp_path)))
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    settings = load_settings(tmp_path / "occfm.toml")
    assert settings.kafka.client["sasl.password"].reveal() == "the password"
    assert settings.checkpoint.cache == mounts["open-events"]
    assert [volume["name"] for volume in pod["volumes"] if "ephemeral" in volume] == ["open-events"]


def test_compose_pins_its_images_keeps_to_loopback_and_mounts_what_exists():
    services = json.loads(run_tool("docker-compose", "config", "--format=json", cwd=ROOT))["services"]
    assert len(services) == 7
    cache = services["worker"]["environment"]["OCCFM_CHECKPOINT__CACHE"]
    assert cache in [volume["target"] for volume in services["worker"]["volumes"]]
    assert cache in (ROOT / "deploy/Dockerfile").read_text()  # A new volume takes its owner from the image.
    for name, service in services.items():
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
        assert "healthcheck" in service or name == "feeder"
        for volume in service.get("volumes", []):
            assert volume["type"] == "volume" or Path(volume["source"]).exists()


def test_promtool_accepts_the_configuration_that_compose_uses():
    assert "1 rule files found" in run_tool(
        "promtool", "check", "config", ROOT / "deploy/compose/prometheus.yml"
    )


def test_the_overlay_in_the_manual_builds(tmp_path):
    (overlay,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/deployment.md").read_text(), re.DOTALL)
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    (mine := tmp_path / "mine").mkdir()
    (mine / "kustomization.yaml").write_text(overlay)
    (mine / "occfm.toml").write_text("shards = 4")
    built = run_tool("kustomize", "build", mine)
    pod = resource(built, "Deployment")["spec"]["template"]["spec"]
    settings = resource(built, "ConfigMap")
    assert pod["containers"][0]["image"] == "registry.example.com/occfm:0.3.0"
    assert settings["data"] == {"occfm.toml": "shards = 4"}
    assert pod["volumes"][0]["configMap"]["name"] == settings["metadata"]["name"]
