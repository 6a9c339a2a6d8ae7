"""The Helm chart, as `helm` renders it."""

import json
import os
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from bulkhead.cli import build_parser
from bulkhead.config.settings import Settings
from bulkhead.protocol.stats import LOAD_GAUGES
from support.pages import ROOT

pytestmark = pytest.mark.slow

CHART = ROOT / "charts" / "bulkhead"
EVERYTHING = {
    "settings": {"model": "a/b", "chat_template": "{{ messages }}: 'it' \"is\"\n# text"},
    "huggingFaceSecret": "hub",
    "modelRepositoryClaim": "theirs",
    "imagePullSecrets": [{"name": "registry"}],
    "worker": {"gpus": 0, "cacheClaim": "cache", "tlsSecret": "inner", "tritonArgs": ["--log-verbose=1"]},
    "gateway": {"serviceType": "LoadBalancer", "apiKeysSecret": "keys", "tlsSecret": "outer", "args": ["--trace"]},
    "store": {"urlSecret": "valkey"},
    "networkPolicy": {"tritonClients": [{"podSelector": {"matchLabels": {"app": "pipeline"}}}]},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    **{name: {"enabled": True} for name in ("autoscaling", "dashboard")},
}


def helm(command, values):
    """`make helm` puts one in the virtual environment."""
    path = os.pathsep.join([os.environ["PATH"], os.path.join(sys.prefix, "helm", "bin")])
    arguments = ["helm", *command, CHART, "--values=-"]
    return subprocess.run(arguments, input=json.dumps(values), capture_output=True, text=True, env={"PATH": path})


@pytest.fixture(scope="module", params=[{}, EVERYTHING], ids=["defaults", "everything"])
def values(request):
    return request.param


@pytest.fixture(scope="module")
def resources(values):
    rendered = helm(["template", "mine"], values)
    assert rendered.returncode == 0, rendered.stderr
    return list(filter(None, yaml.safe_load_all(rendered.stdout)))


def of_kind(resources, kind):
    return {each["metadata"]["name"].removeprefix("mine-bulkhead-"): each for each in resources if each["kind"] == kind}


def pod_of(deployment):
    return deployment["spec"]["template"]["spec"]


def test_it_passes_helms_lint(values):
    linted = helm(["lint", "--strict"], values)
    assert linted.returncode == 0, linted.stdout


def test_each_resource_is_valid(resources):
    assert {"Deployment", "Service", "PodDisruptionBudget", "NetworkPolicy"} <= {each["kind"] for each in resources}
    for resource in resources:
        if resource["kind"] != "ServiceMonitor":  # not of Kubernetes itself
            kubernetes_validate.validate(resource, "1.37", strict=True)


def test_what_refers_to_something_finds_it(resources, values):
    deployments, services = of_kind(resources, "Deployment"), of_kind(resources, "Service").values()
    for deployment in deployments.values():
        (container,), labels = pod_of(deployment)["containers"], deployment["spec"]["template"]["metadata"]["labels"]
        volumes = {volume["name"] for volume in pod_of(deployment).get("volumes", ())}
        assert {mount["name"] for mount in container.get("volumeMounts", ())} == volumes
        (service,) = (each for each in services if each["spec"]["selector"] == labels)
        assert [port["port"] for port in service["spec"]["ports"]] == [p["containerPort"] for p in container["ports"]]
    monitors, autoscalers = of_kind(resources, "ServiceMonitor"), of_kind(resources, "HorizontalPodAutoscaler")
    assert (len(monitors), len(autoscalers), "store" in deployments) == ((2, 1, False) if values else (0, 0, True))
    for monitor in (each["spec"] for each in monitors.values()):
        (service,) = (each for each in services if each["metadata"]["labels"] == monitor["selector"]["matchLabels"])
        assert monitor["endpoints"][0]["port"] in {port["name"] for port in service["spec"]["ports"]}
    for autoscaler in (each["spec"] for each in autoscalers.values()):
        assert autoscaler["scaleTargetRef"]["name"] == deployments["worker"]["metadata"]["name"]
        assert {each["pods"]["metric"]["name"] for each in autoscaler["metrics"]} < dict(LOAD_GAUGES.values()).keys()


def test_the_gateway_understands_its_flags_and_has_the_workers_settings(resources, values):
    deployments = of_kind(resources, "Deployment")
    gateway, worker = (pod_of(deployments[name])["containers"][0] for name in ("gateway", "worker"))
    args = build_parser().parse_args(gateway["command"][1:])
    assert args.worker == [(of_kind(resources, "Service")["workers"]["metadata"]["name"], 8001)]
    assert gateway["env"][0] == worker["env"][0]
    assert (settings := json.loads(gateway["env"][0]["value"])) == values.get("settings", {})
    assert settings.keys() <= Settings.model_fields.keys()
    assert worker["resources"]["limits"].get("nvidia.com/gpu") == (None if values else 1)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"gateway": {"apiKeySecret": "k"}}, "apiKeySecret"),
        ({"gateway": {"serviceType": "NodePort"}}, "apiKeysSecret"),
        ({"settings": {"tensor_parallel_size": 2}}, "worker.gpus"),
        ({"settings": {"pipeline_parallel_size": 2}}, "worker.gpus"),
        ({"autoscaling": {"enabled": True, "minReplicas": 9}}, "maxReplicas"),
    ],
)
def test_a_mistake_that_would_leave_it_open_or_broken_is_refused(mistake, cause):
    rendered = helm(["template"], mistake)
    assert rendered.returncode and cause in rendered.stderr
