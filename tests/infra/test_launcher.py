import botocore.session
import pytest
from botocore.validate import validate_parameters
from ray.autoscaler._private.util import prepare_config, validate_config


@pytest.fixture
def config(load):
    """As `ray up` sees it, with Ray's defaults for whatever the file leaves out."""
    return prepare_config(load("ray-aws.yaml"))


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
