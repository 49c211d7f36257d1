import yaml

from tests.commands import ROOT
from wisemae_ray.runtime.cluster import can_start_gpus


def test_the_cluster_file_fits_rays_schema_and_leaves_no_port_to_its_defaults():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)

    commands = " ".join(line for name, lines in config.items() if name.endswith("_commands") for line in lines)
    assert "0.0.0.0" not in commands
    assert "pip install" not in commands
    assert all(node["node_config"]["SecurityGroupIds"] for node in config["available_node_types"].values())
    assert "--env RAY_AUTH_MODE=token" in config["docker"]["run_options"]
    assert all(node.get("min_workers", 0) == 0 for node in config["available_node_types"].values())


def test_auto_counts_the_gpus_that_the_autoscaler_could_start(tmp_path):
    (tmp_path / "cpu.yaml").write_text((ROOT / "cluster.yaml").read_text().replace(", GPU: 8", ""))

    assert can_start_gpus(ROOT / "cluster.yaml")
    assert not can_start_gpus(tmp_path / "cpu.yaml")
    assert not can_start_gpus(tmp_path / "absent.yaml")
