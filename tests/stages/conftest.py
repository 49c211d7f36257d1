import shutil
from types import SimpleNamespace

import pytest

from tests.commands import DEMO_SETTINGS, wisemae
from wisemae_ray import load_config
from wisemae_ray.cohort.synthetic import draw_cohort


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """One real `wisemae demo`, with its sockets traced where strace is at hand. Tests only read it."""
    folder = tmp_path_factory.mktemp("demo")
    trace = folder / "sockets.log"
    strace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=bind,connect", "-o", str(trace)]
    run = wisemae("demo", "--out", folder / "runs", prefix=strace if shutil.which("strace") else ())
    assert run.returncode == 0, run.err
    return SimpleNamespace(run=run, out=folder / "runs", trace=trace)


@pytest.fixture
def finished(demo, tmp_path):
    """A moved copy of the demo's workspace and slides, to change at will."""
    out = tmp_path / "runs"
    shutil.copytree(demo.out, out)
    slides, labels = draw_cohort(out / "synthetic")
    config = load_config(DEMO_SETTINGS, slides=slides, labels=labels, out=out)
    arguments = ["--config", DEMO_SETTINGS, "--slides", slides, "--labels", labels, "--out", out]
    return SimpleNamespace(
        out=out,
        slides=slides,
        labels=labels,
        config=config,
        arguments=arguments,
        mil=out / "mil" / demo.run.result.name,
    )


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    slides, labels = draw_cohort(tmp_path_factory.mktemp("drawn") / "cohort")
    return {"slides": slides, "labels": labels}


@pytest.fixture
def no_ray(monkeypatch):
    def refuse():
        raise AssertionError("this should have needed no Ray")

    monkeypatch.setattr("wisemae_ray.stages.cluster._start", refuse)
