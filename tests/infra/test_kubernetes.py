import re

import kubernetes_validate
import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)

# A provider's label, its value on a spot node and on any other, and whether spot is tainted so.
PROVIDERS = [
    ("karpenter.sh/capacity-type", "spot", "on-demand", False),
    ("eks.amazonaws.com/capacityType", "SPOT", "ON_DEMAND", False),
    ("cloud.google.com/gke-spot", "true", None, True),
    ("kubernetes.azure.com/scalesetpriority", "spot", None, True),
]


@pytest.fixture
def cluster(load):
    return load("kubernetes/ray-cluster.yaml")


@pytest.fixture
def keeper(load):
    return load("kubernetes/prefect-worker.yaml")


@pytest.fixture
def pods(cluster):
    """The head's pod template, then each worker group's."""
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    return [group["template"] for group in groups]


def validate(manifest):
    kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)


def may_run(pod, labels):
    rule = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return any(
        all(
            (labels.get(test["key"]) in test["values"])
            == {"In": True, "NotIn": False}[test["operator"]]
            for test in term["matchExpressions"]
        )
        for term in rule["nodeSelectorTerms"]
    )


def test_kubernetes_schemas_accept_every_pod_and_refuse_a_misspelling(load, pods, keeper):
    validate(load("kubernetes/network-policy.yaml"))
    validate(keeper)
    for pod in pods:
        validate({"apiVersion": "v1", "kind": "Pod"} | pod)
    pods[0]["spec"]["containers"][0]["envfrom"] = []
    with pytest.raises(kubernetes_validate.ValidationError, match="envfrom"):
        validate({"apiVersion": "v1", "kind": "Pod"} | pods[0])


def test_rays_autoscaler_finds_gpus_that_scale_to_zero(cluster, load):
    assert cluster["spec"]["enableInTreeAutoscaling"] is True
    cluster["metadata"]["namespace"] = "orbit"
    config = _derive_autoscaling_config_from_ray_cr(cluster)
    assert config["upscaling_speed"] >= config["max_workers"]
    types = config["available_node_types"]
    launcher = load("ray-aws.yaml")["available_node_types"].values()
    assert [node["labels"] for node in types.values()] == [n.get("labels", {}) for n in launcher]
    head = types.pop("headgroup")["resources"]
    assert (head["CPU"], head["GPU"]) == (0, 0)
    assert [node["resources"].get("GPU") for node in types.values()] == [1, None]
    assert all(node["min_workers"] == 0 < node["max_workers"] for node in types.values())


@pytest.mark.parametrize(("label", "spot", "steady", "tainted"), PROVIDERS)
def test_workers_are_on_spot_nodes_and_the_head_is_not(pods, label, spot, steady, tainted):
    assert [may_run(pod, {label: spot}) for pod in pods] == [False, True, True]
    assert [may_run(pod, {label: steady}) for pod in pods] == [True, False, False]
    for worker in pods[1:] if tainted else []:
        assert label in [toleration["key"] for toleration in worker["spec"]["tolerations"]]


def test_the_jobs_driver_stays_on_the_head(load, cluster):
    job = load("kubernetes/ray-job.yaml")["spec"]
    assert job["clusterSelector"] == {"ray.io/cluster": cluster["metadata"]["name"]}
    assert job["submissionMode"] == "HTTPMode"
    # Reserving anything lets Ray put the driver on a worker, and KubeRay refuses backoffLimit here.
    assert job.keys() == {"clusterSelector", "submissionMode", "entrypoint"}


def test_every_pod_has_the_one_image_and_kuberay_knows_its_ray(cluster, pods, keeper, installed):
    everyone = [*pods, keeper["spec"]["template"]]
    assert len({pod["spec"]["containers"][0]["image"] for pod in everyone}) == 1
    assert f"ray[default]=={cluster['spec']['rayVersion']}" in installed("pip")


def test_the_token_is_on_and_the_keeper_has_it(cluster, keeper):
    name = cluster["metadata"]["name"]
    assert cluster["spec"]["authOptions"] == {"mode": "token"}
    (container,) = keeper["spec"]["template"]["spec"]["containers"]
    address, token = container["env"]
    assert address["value"] == f"http://{name}-head-svc:8265"
    assert token["valueFrom"]["secretKeyRef"] == {"name": name, "key": "auth_token"}


def test_nothing_is_exposed_or_privileged(root, pods, keeper):
    opening = "LoadBalancer|NodePort|kind: Ingress|enableIngress|host(Port|Network|Path)|ipBlock"
    for file in (root / "infra/kubernetes").iterdir():
        assert not re.search(f"{opening}|RAY_AUTH_MODE", file.read_text()), file
    for pod in [*pods, keeper["spec"]["template"]]:
        for container in pod["spec"]["containers"]:
            assert container["securityContext"]["runAsNonRoot"]
            assert container["securityContext"]["allowPrivilegeEscalation"] is False


def test_the_policy_admits_only_ray_the_keeper_and_the_operator(load, cluster, keeper):
    policy = load("kubernetes/network-policy.yaml")["spec"]
    ray = {"matchLabels": {"ray.io/cluster": cluster["metadata"]["name"]}}
    assert (policy["podSelector"], policy["policyTypes"]) == (ray, ["Ingress"])
    inside, outside = policy["ingress"]
    assert inside == {"from": [{"podSelector": ray}]}
    assert [port["port"] for port in outside["ports"]] == [8265]
    ours, operator = outside["from"]
    assert ours == {"podSelector": keeper["spec"]["selector"]}
    assert operator["namespaceSelector"]["matchLabels"]
    assert operator["podSelector"]["matchLabels"]
