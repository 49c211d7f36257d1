"""The probe that runs during pretraining. The command's own plan is run, with its one worker in this process."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import simplejpeg
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wisemae_ray
from benchmarks.tile_shards import write_shards
from tests.pretraining.helpers import CPU, assert_same_run, interrupt, job_in, saved_vit, tiny
from wisemae_ray.evaluation.labelled_tiles import draw_sample
from wisemae_ray.pretraining import probing
from wisemae_ray.pretraining.job import is_finished
from wisemae_ray.pretraining.loop import pretrain
from wisemae_ray.reporting.pretraining_section import pretraining_blocks
from wisemae_ray.runtime import trainers
from wisemae_ray.stages.study import open_studies
from wisemae_ray.targets.target import target_class
from wisemae_ray.workspace.files import read_table


@pytest.fixture
def jobs(monkeypatch):
    """The jobs that commands have run."""
    taken = []

    def train_here(config, pretraining, *_):
        taken.append(pretraining.job)
        pretrain(pretraining.job, CPU, threads=1)

    hardware = SimpleNamespace(device="cpu", cpus=1, gpus=0, embedded=True)
    monkeypatch.setattr("wisemae_ray.stages.pretrain.connect", lambda _: hardware)
    monkeypatch.setattr(trainers, "connect", lambda _: hardware)
    monkeypatch.setattr(trainers, "_train", train_here)
    return taken


@pytest.fixture
def images(tmp_path):
    """Settings for noisy tiles, of which one class is a little redder, with a test folder that cannot be decoded."""
    random = np.random.default_rng(0)
    for redness, label in enumerate("ab"):
        for folder in ("train", "test"):
            (tmp_path / folder / label).mkdir(parents=True)
        for index in range(30):
            pixels = random.integers(0, 200, (32, 32, 3)) + random.integers(0, 30, 3) + [20 * redness, 0, 0]
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"train/{label}/{index}.png")
            (tmp_path / f"test/{label}/{index}.png").write_text(f"{label} {index}")
    folders = {"tile_folder": tmp_path / "train", "out": tmp_path / "runs", "test_folder": tmp_path / "test"}
    return folders | {"tiles": {"size": 32}, "split": {"ratios": (5, 3, 2)}}


def test_it_scores_the_start_the_end_and_colour_as_the_probe_command_does(images, jobs, tmp_path):
    encoder = wisemae_ray.pretrain(**images, pretrain=tiny())

    scores = read_table(encoder / "probe.csv").query("metric == 'auc'").set_index(["model", "step"]).value
    assert {("colour", 0), ("encoder", 0), ("encoder", 12)} <= set(scores.index)
    charted = EventAccumulator(str(encoder / "tensorboard")).Reload().Scalars("probe/auc")
    assert {event.step: event.value for event in charted} == pytest.approx(scores["encoder"].to_dict())
    # The command needs test images that it can read, and is given the tiles as the shards' JPEG left them.
    for path in images["test_folder"].glob("*/*"):
        Image.new("RGB", (32, 32), (int(path.stem), ord(path.parent.name), 0)).save(path)
    for row in pd.concat(map(pd.read_parquet, jobs[0].shards)).itertuples():
        Image.fromarray(simplejpeg.decode_jpeg(row.image)).save(images["tile_folder"] / row.slide_id)
    result = wisemae_ray.probe(**images, encoder=encoder, embed={"precision": "float32"})
    expected = read_table(result / "metrics.csv").query("split == 'val' and metric == 'auc'").set_index("model").value
    assert 0.5 < expected.probe < 1
    assert (scores["encoder", 12], scores["colour", 0]) == pytest.approx((expected.probe, expected.colour))
    (table,) = (block for block in pretraining_blocks(SimpleNamespace(folder=encoder)) if block.kind == "TextTable")
    shown = {"After 12 steps": ("encoder", 12), "Starting weights": ("encoder", 0), "Colour alone": ("colour", 0)}
    assert {row[0]: row[1].text for row in table.rows} == {name: f"{scores[at]:.3f}" for name, at in shown.items()}


def test_a_run_that_learns_nothing_gets_one_warning_and_a_corrected_label_does_not_redo_it(
    images, jobs, warned, monkeypatch
):
    monkeypatch.setattr(probing, "_JUDGED_AFTER_S", 0)
    monkeypatch.setattr(probing, "_TIME_SHARE", np.inf)
    folder = images["tile_folder"]
    table = pd.DataFrame({"path": sorted(str(path.relative_to(folder)) for path in folder.glob("*/*"))})
    table.assign(label=table.path.str[0]).to_csv(folder / "labels.csv", index=False)
    settings = tiny(lr=1e-9, max_steps=3)

    encoder = wisemae_ray.pretrain(**images, pretrain=settings)
    table.assign(label=["b", *table.path.str[0][1:]]).to_csv(folder / "labels.csv", index=False)

    assert sum("no better on validation than its starting weights" in text for text in warned) == 1
    assert read_table(encoder / "probe.csv").step.unique().tolist() == [0, 1, 2, 3]
    assert pretraining_blocks(SimpleNamespace(folder=encoder))[1].kind == "Alert"
    assert wisemae_ray.pretrain(**images, pretrain=replace(settings, probe=False)) == encoder
    assert len(jobs) == 1


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    """Slides of 3 to 40 tiles, which grow brighter with their number."""
    random = np.random.default_rng(0)
    sizes = [40, *random.integers(3, 9, 23)]
    drawn = [(random.integers(0, 30, (size, 32, 32, 3)) + 9 * at).astype(np.uint8) for at, size in enumerate(sizes)]
    shards = write_shards(tmp_path_factory.mktemp("slides"), [list(map(simplejpeg.encode_jpeg, own)) for own in drawn])
    rows = pd.DataFrame({"slide_id": map(str, range(24)), "split": ["train", "train", "val"] * 8, "fold": 0})
    return rows.assign(patient=rows.slide_id, shard=shards, first_tile=0, tiles=sizes)


def probed_job(folder, slides, kind="class", label=lambda at: "ab"[at // 12]):
    rows = slides.assign(label=list(map(label, range(len(slides)))))
    target = target_class(kind).of(rows)
    job = job_in(folder, tuple(slides.shard), px=32)
    return replace(job, probe=lambda most: draw_sample(rows, target, 0, most))


@pytest.mark.parametrize(
    ("kind", "label", "metric"),
    [
        ("number", str, "pearson"),
        ("ordinal", lambda at: str(at // 8), "kappa"),
        ("survival", lambda at: f"{at + 1}" + "+" * (at % 5 == 0), "c_index"),
    ],
)
def test_every_kind_of_target_is_scored_on_slides(tmp_path, slides, kind, label, metric):
    sample = probed_job(tmp_path, slides, kind, label).probe(200)

    scores = sample.score(sample.pixels.mean(axis=(1, 2))).set_index("metric")

    assert len(sample.pixels) == slides.tiles.clip(upper=8).sum()
    assert scores.value[metric] > 0.8


def test_neither_the_probe_nor_its_failure_changes_the_weights(tmp_path, slides, monkeypatch, warned):
    monkeypatch.setattr(probing, "_TIME_SHARE", np.inf)
    monkeypatch.setattr(probing, "_PROBES_A_RUN", 3)
    plain, probed = job_in(tmp_path / "plain", tuple(slides.shard), px=32), probed_job(tmp_path / "probed", slides)
    failing = probed_job(tmp_path / "failing", slides.assign(first_tile=1000))
    interrupt(probed, monkeypatch, at=11)
    shutil.copytree(probed.folder, tmp_path / "relabelled")
    relabelled = probed_job(tmp_path / "relabelled", slides, label=lambda at: "ab"[at // 13])

    for job in (plain, probed, failing, relabelled):
        pretrain(job, CPU, threads=1)
        assert_same_run(job, plain)

    assert is_finished(failing.folder)
    assert ["without its probe" in text for text in warned] == [True]
    for job, steps in ((probed, [0, 4, 8, 12]), (relabelled, [8, 12])):
        scores = read_table(job.folder / "probe.csv").query("model == 'encoder' and metric == 'auc'")
        assert scores.step.tolist() == steps
        assert ("starting weights" in json.loads((job.folder / "probe.json").read_text())["scores"]) == (0 in steps)


def test_a_vit_that_pools_by_attention_is_probed(tmp_path, slides):
    init = saved_vit(tmp_path / "start", "vit_base_patch16_siglip_224", img_size=32)
    job = replace(probed_job(tmp_path / "run", slides), settings=tiny(objective="invariance", init=init, max_steps=1))

    pretrain(job, CPU, threads=1)

    assert set(read_table(job.folder / "probe.csv").step) == {0, 1}


@pytest.mark.parametrize("named_as", ["encoder", "pretrain.init"])
def test_adapt_with_an_encoder_says_that_nothing_is_adapted(images, tmp_path, warned, named_as):
    config = wisemae_ray.load_config("adapt", images, {named_as: saved_vit(tmp_path / "start")})

    open_studies([config], ["probe"], writes=False)

    assert any("Nothing is adapted" in text for text in warned) == (named_as == "encoder")
