"""Ray's real autoscaler on loopback. Its fake provider starts each node as local processes."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from benchmarks.loopback import QUIET, free_port, ray_home
from tests.servers import ROOT, started, wait_for

_HEAD = "f" * 51 + "00000"  # the id and the type that the fake provider expects of the head
_HEAD_TYPE = "ray.head.default"
_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_SMALL = 200 * 2**20


def _configuration(address, most_nodes):
    """The node types of `infra/`, which leave after 6 s instead of two minutes."""
    given = yaml.safe_load((ROOT / "infra/ray-aws.yaml").read_text())
    types = given["available_node_types"]
    for node in types.values():
        node.pop("docker", None)
        node |= {"node_config": {}, "max_workers": min(node.get("max_workers", 0), most_nodes)}
        node["resources"] |= {"object_store_memory": _SMALL}
    types[_HEAD_TYPE] = types.pop(given["head_node_type"])
    provider = {"gcs_address": address, "head_node_id": _HEAD, "launch_multiple": True}
    # By its own name, it would look for a file of defaults that Ray's wheel leaves out.
    provider |= {"type": "external", "module": _PROVIDER, "use_node_id_as_ip": True}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    return {
        "cluster_name": "orbit",
        "provider": provider,
        "head_node_type": _HEAD_TYPE,
        "available_node_types": types,
        "idle_timeout_minutes": 0.1,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{kind}setup_commands": [] for kind in ("", "head_", "worker_")},
        **{key: given[key] for key in ("max_workers", "upscaling_speed")},
    }


class Autoscaled:
    def __init__(self, address):
        self.address = address

    def nodes(self, alive=True):
        """The type of each worker node that is alive, or that ever was."""
        from ray._raylet import GcsClient

        nodes = GcsClient(address=self.address).get_all_node_info().values()
        wanted = (n for n in nodes if not n.is_head_node and (n.state == n.ALIVE or not alive))
        return sorted(node.node_type_name for node in wanted)


@contextlib.contextmanager
def autoscaled_cluster(most_nodes=1):
    port = free_port()
    with ray_home() as home:
        configuration = _configuration(address := f"127.0.0.1:{port}", most_nodes)
        Path(home, "cluster.json").write_text(json.dumps(configuration))
        labels = configuration["available_node_types"][_HEAD_TYPE]["labels"]
        environment = os.environ | QUIET | {"HOME": home, "PYTHONUNBUFFERED": "1"}
        environment |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
        environment |= {"RAY_CLOUD_INSTANCE_ID": _HEAD, "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        environment |= {"RAY_OVERRIDE_LABELS": json.dumps(labels)}  # as `ray up` passes them
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block"]
        command += [f"--port={port}", f"--temp-dir={home}", f"--object-store-memory={_SMALL}"]
        command += [f"--autoscaling-config={home}/cluster.json", "--num-cpus=0", "--num-gpus=0"]
        command += ["--include-dashboard=false", "--dashboard-agent-listen-port=0"]
        log = Path(home, "head.log")
        with (
            log.open("w") as output,
            started(*command, env=environment, stdout=output, stderr=subprocess.STDOUT) as head,
        ):
            wait_for(lambda: "Ray runtime started" in log.read_text() or head.poll() is not None)
            assert head.poll() is None, log.read_text()
            yield Autoscaled(address)
