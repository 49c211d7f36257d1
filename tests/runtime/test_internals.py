"""The private parts of Ray and torch that we use, and what an embedded Ray's workers hand back."""

import ast
import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import requests
import torch

import wisemae_ray
from tests.commands import ROOT
from tests.runtime.test_capacity import ray_cluster
from tests.servers import wait_until
from wisemae_ray.console import log
from wisemae_ray.encoders.torch_internals import int8_product, linear_gelu
from wisemae_ray.errors import RunError
from wisemae_ray.pretraining.job import PretrainJob
from wisemae_ray.runtime import ray_internals
from wisemae_ray.runtime.cluster import connect, look, wait_for_room
from wisemae_ray.runtime.command_log import command_log
from wisemae_ray.runtime.trials import run_trials
from wisemae_ray.workspace.files import as_path
from wisemae_ray.workspace.keys import Result


@pytest.fixture
def config(tmp_path):
    return wisemae_ray.load_config(out=tmp_path, device="cpu")


def test_private_names_of_ray_and_of_torch_are_in_one_file_each():
    found = set()
    for path in (ROOT / "wisemae_ray").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        names = (ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom))
        matches = (re.match(r"(?:from |import )?(ray|torch)\b[\w., ]*[. ]_[a-zA-Z]", name) for name in names)
        found |= {(match[1], path.name) for match in matches if match and "pretraining" not in path.parts}

    assert found == {("ray", "ray_internals.py"), ("torch", "torch_internals.py")}


def test_torchs_product_with_gelu_is_the_product_then_gelu():
    bias, rows, weight = (torch.linspace(-1, 1, 4**n).reshape([4] * n) for n in (1, 2, 2))

    fused = linear_gelu(rows, weight.T, bias)

    torch.testing.assert_close(fused, torch.nn.functional.gelu(rows @ weight + bias), atol=1e-3, rtol=0)


def test_torchs_product_of_bytes_is_exact():
    left, right = (torch.arange(-128, 128).reshape(shape) for shape in ((32, 8), (8, 32)))

    assert torch.equal(int8_product(left.to(torch.int8), right.to(torch.int8)).long(), left @ right)


def test_ray_stays_on_loopback_although_it_was_imported_first(monkeypatch):
    from ray._private import ray_constants, services

    for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
        monkeypatch.setattr(ray_constants, name, True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", pytest.fail)

    ray_internals.stay_on_this_machine()

    assert not (ray_constants.ENABLE_RAY_CLUSTER or ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)
    assert services.get_node_ip_address() == "127.0.0.1"


@pytest.mark.parametrize("status", [200, 403])
def test_kuberays_groups_are_read_as_its_autoscaler_reads_them(monkeypatch, status):
    from ray._private.state import state
    from ray.autoscaler._private.kuberay import node_provider

    def kubernetes(url, **_):
        assert url.endswith("/apis/ray.io/v1/namespaces/lab/rayclusters/wisemae")
        answer = requests.Response()
        answer.status_code, answer._content = status, json.dumps(ray_cluster()).encode()
        return answer

    monkeypatch.setattr(requests, "get", kubernetes)
    monkeypatch.setattr(node_provider, "load_k8s_secrets", lambda: ({}, "", None))
    monkeypatch.setattr(state, "get_cluster_config", lambda: None)
    monkeypatch.setenv("RAY_CLUSTER_NAME", "wisemae")
    monkeypatch.setenv("RAY_CLUSTER_NAMESPACE", "lab")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")

    groups = ray_internals.startable_groups()

    found = groups and [(group.resources.get("GPU"), group.most) for group in groups]
    assert found == ([(None, 16), (8, 2)] if status == 200 else None)


def test_what_is_free_and_whose_actors_live(config):
    cores = connect(config).cpus
    wait_for_room("cpu")
    import ray

    holder = ray.remote(num_cpus=1)(type("Holder", (), {})).remote()
    wait_until(lambda: ray_internals.has_live_actor("Holder"), 120, "the actor")
    wait_until(lambda: look("cpu").free[0].get("CPU", 0) == cores - 1, 60, "its core to be taken")
    ray.kill(holder)
    wait_until(lambda: not ray_internals.has_live_actor("Holder"), 60, "its end")


def test_workers_have_the_users_home_and_the_dashboard_process_has_a_private_one(config):
    connect(config)
    import ray

    started = {" ".join(child.cmdline()): child for child in psutil.Process().children()}
    (dashboard,) = (child for line, child in started.items() if "dashboard/dashboard.py" in line)

    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == str(Path.home())
    assert Path(dashboard.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
    assert not any("/monitor.py" in line for line in started)


def test_ray_trains_controller_is_spared_torch():
    script = "import sys, wisemae_ray.runtime.trainers; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_workers_are_not_nice_and_their_warnings_output_and_exceptions_arrive(config, tmp_path, capsys):
    def chatter():
        log.warning("A slower\npath")
        os.write(2, b"from a native library\n")
        return os.nice(0)

    def stumble():
        return None.size

    def logged():
        return "".join(path.read_text() for path in tmp_path.glob("logs/*.log"))

    with command_log("mil", config):
        *nice, error = run_trials([chatter, chatter, stumble], config, "Trials")
        wait_until(lambda: logged().count("from a native library") == 2, 60, "the workers' output")

    said = capsys.readouterr()
    assert nice == [os.nice(0)] * 2
    assert (type(error), "in stumble" in error.__notes__[-1]) == (AttributeError, True)
    assert (said.err.count("warning: A slower\npath"), "native" in said.err, said.out) == (1, False, "")


@pytest.mark.slow
def test_a_crash_leaves_its_stack_in_the_log(config, tmp_path):
    def crash_here():
        ctypes.string_at(0)

    with pytest.raises(RunError, match="died 3 times"), command_log("mil", config):
        raise run_trials([crash_here], config, "Trials")[0]

    assert "in crash_here" in next(tmp_path.glob("logs/*.log")).read_text()


@pytest.mark.slow
def test_a_fault_in_pretraining_keeps_its_type_and_is_not_retried(config, tmp_path, capsys):
    connect(config)
    from wisemae_ray.runtime.trainers import Pretraining, train_all

    result = Result(as_path(tmp_path), "encoders", "faulty", {})
    job = PretrainJob(config.pretrain, 0, None, (), result.folder, 224, None)  # None is no list of shards.

    (error,) = train_all(config, [Pretraining(result, job, 100)]).values()

    assert (type(error), "in pretrain" in error.__notes__[-1]) == (TypeError, True)
    assert "was lost" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_trainer_that_finds_no_room_says_so_and_ends_promptly(config, tmp_path, monkeypatch):
    cores = connect(config).cpus
    import ray.train

    from wisemae_ray.runtime import trainers

    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "1")
    group = trainers.TrainingGroup(workers=1, request={"CPU": cores + 1}, threads=1, elastic=False, on_one_node=True)

    with pytest.raises(ray.train.TrainingFailedError) as caught:
        trainers._fit(trainers.Pretraining(Result(as_path(tmp_path), "encoders", "big", {}), None, 1), group, True)

    assert ray_internals.found_no_room(caught.value)
    assert not ray_internals.has_live_actor("PlacementGroupCleaner")
