import yaml

from tests.commands import ROOT


def test_the_cluster_file_fits_rays_schema_and_opens_only_ssh():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)

    commands = " ".join(line for name, lines in config.items() if name.endswith("_commands") for line in lines)
    assert "0.0.0.0" not in commands
    assert "pip install" not in commands
    assert [rule["ToPort"] for rule in config["provider"]["security_group"]["IpPermissions"]] == [22]
    assert "--env RAY_AUTH_MODE=token" in config["docker"]["run_options"]
    assert all(node.get("min_workers", 0) == 0 for node in config["available_node_types"].values())
