import dataclasses

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import simplejpeg
import torch
from upath import UPath

from benchmarks.tile_shards import draw_tile, write_shards
from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.encoders.backbone import build_backbone, save_backbone
from wisemae_ray.pretraining.job import PretrainJob
from wisemae_ray.pretraining.loader import ViewBatch
from wisemae_ray.pretraining.loop import pretrain
from wisemae_ray.pretraining.trainer import Trainer

PX = 64
CPU = torch.device("cpu")
TINY = PretrainSettings(
    model="tiny",
    depth=2,
    width=32,
    decoder_depth=1,
    decoder_width=32,
    batch_size=12,
    contrastive_group=4,
    max_steps=12,
    checkpoint_every=4,
    lr=3e-3,
    precision="float32",
)
ROBUST = {"objective": "invariance", "colour_jitter": 0.4, "optimiser": "muon", "view_size": 0.5}
LIKE_DINOV2 = {
    "patch_size": 14,
    "reg_tokens": 4,
    "init_values": 0.5,
    "no_embed_class": True,
    "mlp_layer": "SwiGLUPacked",
}


def saved_vit(folder, architecture="vit_tiny_patch16_224", classes=0, **arguments):
    """Write a small ViT with random weights as a timm folder."""
    arguments = {"img_size": 112, "embed_dim": 32, "depth": 2, "num_heads": 2} | arguments
    pixels = {"input_size": [3, *[arguments["img_size"]] * 2], "mean": [0.7, 0.6, 0.7], "std": [0.2, 0.3, 0.2]}
    config = {"architecture": architecture, "num_classes": classes, "model_args": arguments, "pretrained_cfg": pixels}
    save_backbone(build_backbone(config, None, seed=1), UPath(folder))
    return str(folder)


def tiny(**changes):
    return dataclasses.replace(TINY, **changes)


def drawn_shards(folder, sizes, px=PX):
    random = np.random.default_rng(0)
    return write_shards(folder, [[simplejpeg.encode_jpeg(draw_tile(random, px), 95) for _ in range(n)] for n in sizes])


def job_in(folder, shards, px=PX, **changes):
    return PretrainJob(tiny(**changes), 0, shards, shards[-1:], UPath(folder), px, 0.25)


def random_batch(tiles, views=1, px=PX, step=0):
    generator = torch.Generator().manual_seed(step)
    random = np.random.default_rng(step)
    pixels = torch.from_numpy(np.stack([draw_tile(random, px) for _ in range(tiles * views)])).unflatten(0, (-1, views))
    shuffles = torch.rand(tiles, views, (px // 16) ** 2, generator=generator).argsort(dim=2)
    return ViewBatch(step, random.permutation(2 * tiles)[:tiles], range(tiles), [pixels], shuffles)


def losses_of(job):
    with (job.folder / "history.csv").open("rb") as file:
        history = pd.read_csv(file)
    assert history.step.tolist() == list(range(1, len(history) + 1))
    return history.loss.to_numpy()


def weights_of(job):
    return safetensors.torch.load((job.folder / "model" / "model.safetensors").read_bytes())


def checkpoints_of(job):
    return sorted(path.name for path in (job.folder / "checkpoints").iterdir())


def assert_same_run(job, other):
    np.testing.assert_array_equal(losses_of(job), losses_of(other))
    torch.testing.assert_close(weights_of(job), weights_of(other), rtol=0, atol=0)


def run_with(job, monkeypatch, before_step, device=CPU):
    """Pretrain, calling `before_step(trainer, step)` on the way."""
    step = Trainer.step

    def watched(trainer, batch, lr):
        before_step(trainer, batch.step + 1)
        return step(trainer, batch, lr)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", watched)
        pretrain(job, device, threads=1)


def interrupt(job, monkeypatch, at, device=CPU):
    def press_ctrl_c(_, step):
        if step == at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_with(job, monkeypatch, press_ctrl_c, device)
