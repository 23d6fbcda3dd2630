import boto3
import botocore.session
import pytest
import ray
from botocore.client import BaseClient
from botocore.validate import validate_parameters
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config, validate_config


@pytest.fixture
def config(load):
    """As `ray up` sees it, with Ray's defaults for whatever the file leaves out."""
    return prepare_config(load("ray-aws.yaml"))


@pytest.mark.skipif(ray.__version__ < "2.61", reason="this Ray's launcher has no auth_mode")
def test_rays_schema_accepts_it_and_the_image_has_what_ray_up_runs(config, installed):
    validate_config(config)
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    assert {"openssh-client", "rsync"} <= set(installed("apt-get"))
    assert "boto3" in installed("pip")


def test_ec2_would_understand_each_machine(config):
    ec2 = botocore.session.get_session().get_service_model("ec2")
    for node in config["available_node_types"].values():
        request = node["node_config"] | {"MinCount": 1, "MaxCount": 1}
        request["SubnetId"] = request.pop("SubnetIds")[0]  # Ray tries them in turn
        validate_parameters(request, ec2.operation_model("RunInstances").input_shape)


def test_the_heads_policy_allows_just_what_rays_provider_calls(config, load, s3, monkeypatch):
    """The test's S3 server plays EC2 too. A node is started, listed, tagged and ended."""
    ec2 = boto3.client("ec2", config["provider"]["region"])
    machine = config["available_node_types"]["spot-cpu"]["node_config"] | {
        "ImageId": ec2.describe_images()["Images"][0]["ImageId"],
        "SubnetIds": [ec2.describe_subnets()["Subnets"][0]["SubnetId"]],
        "SecurityGroupIds": [ec2.describe_security_groups()["SecurityGroups"][0]["GroupId"]],
    }
    boto3.client("iam", config["provider"]["region"]).create_instance_profile(
        InstanceProfileName=machine["IamInstanceProfile"]["Name"]
    )
    called, call = set(), BaseClient._make_api_call

    def noted(client, name, arguments):
        called.add(f"{client.meta.service_model.service_name}:{name}")
        return call(client, name, arguments)

    monkeypatch.setattr(BaseClient, "_make_api_call", noted)
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    provider.create_node(machine, {}, 1)
    (node,) = provider.non_terminated_nodes({})
    assert provider.internal_ip(node)
    provider.set_node_tags(node, {"ray-node-status": "up-to-date"})
    tags = {f"ec2:ResourceTag/{name}": value for name, value in provider.node_tags(node).items()}
    provider.terminate_nodes([node])
    assert provider.non_terminated_nodes({}) == []

    statements = {each["Sid"]: each for each in load("aws-head-policy.json")["Statement"]}
    allowed = {action for each in statements.values() for action in each["Action"]}
    assert allowed == called | {"iam:PassRole"}  # EC2 itself asks for that, in RunInstances
    assert statements["TagAndEndItsOwnNodes"]["Condition"]["StringEquals"].items() <= tags.items()


def test_workers_are_spot_and_scale_to_zero_and_the_head_is_neither(config):
    workers = config["available_node_types"]
    head = workers.pop(config["head_node_type"])
    assert head["resources"] == {"CPU": 0}
    assert "InstanceMarketOptions" not in head["node_config"]
    assert [node["resources"].get("GPU") for node in workers.values()] == [1, None]
    for node in workers.values():
        assert node["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
        assert node["min_workers"] == 0 < node["max_workers"]


def test_every_node_that_is_asked_for_starts_in_the_first_round(config):
    assert config["upscaling_speed"] >= config["max_workers"]


def test_the_token_is_on_and_no_port_is_open(config):
    assert config["auth_mode"] == "token"
    assert config["provider"]["use_internal_ips"]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1].split()
    for node in config["available_node_types"].values():
        # For a node without one, Ray makes a group that admits SSH from everywhere.
        assert node["node_config"]["SecurityGroupIds"]
