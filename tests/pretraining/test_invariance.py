import json
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from upath import UPath

from tests.pretraining.helpers import (
    CPU,
    LIKE_DINOV2,
    PX,
    ROBUST,
    assert_same_run,
    interrupt,
    job_in,
    losses_of,
    random_batch,
    saved_vit,
    tiny,
    weights_of,
)
from wisemae_ray import load_config
from wisemae_ray.encoders.backbone import load_backbone
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.checkpoints import load_latest
from wisemae_ray.pretraining.distributed import DistributedContext
from wisemae_ray.pretraining.job import check_job, effective_settings
from wisemae_ray.pretraining.loop import pretrain
from wisemae_ray.pretraining.method import build_method, method_class
from wisemae_ray.pretraining.optimiser import Optimiser
from wisemae_ray.pretraining.trainer import Trainer

ADAPT = ROBUST | {"optimiser": "adamw", "adapt_lr": 3e-3}
STARTS = {
    "registers, layer scales, SwiGLU and 14 px": LIKE_DINOV2,
    "a classifier": {"classes": 10},
    "two classifiers": {"architecture": "deit_tiny_distilled_patch16_224", "classes": 10},
    "no pooling": {"global_pool": ""},
    "rotary positions": {"architecture": "vit_small_patch16_dinov3_qkvb"},
}


def trainer_for(settings, tiles=10):
    return Trainer(build_method(settings, PX, 2 * tiles, seed=0), range(tiles), DistributedContext.current(), CPU)


@pytest.mark.parametrize("micro_batch", [None, 3])
def test_the_loss_is_info_nce_within_fixed_groups(micro_batch):
    trainer = trainer_for(tiny(**ROBUST, batch_size=10, micro_batch=micro_batch))
    batch, model = random_batch(10, views=2, px=32), trainer.method.model

    loss = trainer.accumulate(batch)[0]

    views, terms = model.head(model.encoder(batch.views[0].flatten(0, 1))), []
    for view in range(20):
        others = [other for other in range(20) if other // 8 == view // 8 and other != view]
        logits = F.cosine_similarity(views[view][None], views[others]) / 0.2
        terms.append(-logits.log_softmax(dim=0)[others.index(view ^ 1)])
    expected, parameters = torch.stack(terms).mean(), list(model.parameters())
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for parameter, gradient in zip(parameters, torch.autograd.grad(expected, parameters), strict=True):
        assert (parameter.grad - gradient).norm() < 1e-3 * gradient.norm() + 1e-7


def test_muon_takes_the_steps_of_torchs():
    generator = torch.Generator().manual_seed(0)
    ours = [torch.randn(shape, generator=generator).requires_grad_() for shape in [(24, 8), (24, 8), (8, 3, 2, 2)]]
    starts = [weight.detach().flatten(1).clone() for weight in ours]
    theirs = [start.clone().requires_grad_() for start in starts]
    named = {"bias": torch.zeros(3, requires_grad=True)} | {str(at): weight for at, weight in enumerate(ours)}
    optimiser = Optimiser(named, {}, tiny(optimiser="muon"), torch.float32)
    oracle = torch.optim.Muon(theirs, lr=0.01, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw")

    for _ in range(3):
        for weight, other in zip(ours, theirs, strict=True):
            weight.grad = torch.randn(weight.shape, generator=generator)
            other.grad = weight.grad.flatten(1).clone()
        optimiser.step(0.01)
        oracle.step()

    for weight, other, start in zip(ours, theirs, starts, strict=True):
        assert (weight.flatten(1) - other).norm() < 0.05 * (other - start).norm()  # torch's rounds to bfloat16.


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("start", STARTS)
def test_any_vit_starts_as_it_is_learns_in_every_layer_and_leaves_a_timm_folder(tmp_path, start, lora_rank):
    init = saved_vit(tmp_path / "start", **STARTS[start] | {"img_size": 56 if "14" in start else 64})
    trainer = trainer_for(tiny(**ADAPT, init=init, lora_rank=lora_rank))
    method, original = trainer.method, load_backbone(init, 0)
    pixels = random_batch(3, px=original.tile_px).views[0][:, 0]
    torch.testing.assert_close(method.features(pixels), original(pixels))

    for step in range(2):
        trainer.step(random_batch(10, views=2, px=method.views()[0].px, step=step), lr=3e-3)
    method.export(UPath(tmp_path / "model"), TileLook(0.5, PX))

    assert all(p.grad is not None for p in method.model.parameters() if p.requires_grad)  # Or DDP would wait for it.
    adapted = load_backbone(str(tmp_path / "model"), 0)
    torch.testing.assert_close(adapted(pixels), method.features(pixels), atol=1e-4, rtol=1e-4)
    before, after = original.model.state_dict(), adapted.model.state_dict()
    ranks = [
        torch.linalg.matrix_rank(after[name] - weight, rtol=1e-3)
        for name, weight in before.items()
        if name.startswith("blocks.") and weight.ndim == 2
    ]
    assert len(ranks) >= 8 and all(rank == 2 if lora_rank else rank > 2 for rank in ranks)


def test_a_run_learns_and_timm_alone_loads_its_encoder(tmp_path, shards):
    job = job_in(
        tmp_path, shards, **ROBUST | {"colour_jitter": 0.05}, max_steps=60, contrastive_group=12, checkpoint_every=100
    )

    pretrain(job, CPU, threads=1)

    assert losses_of(job)[-15:].mean() < 0.9 * np.log(23)  # A guess among the other views.
    model = timm.create_model(f"local-dir:{tmp_path}/model", pretrained=True)
    torch.testing.assert_close(model.state_dict(), weights_of(job))
    assert model(torch.zeros(1, 3, PX, PX)).shape == (1, 32)


@pytest.mark.parametrize("lora_rank", [None, 0, 2])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, shards, monkeypatch, lora_rank):
    adapting = ADAPT | {"init": saved_vit(tmp_path / "start", **LIKE_DINOV2), "lora_rank": lora_rank}
    settings = (ROBUST if lora_rank is None else adapting) | {"precision": "auto", "max_steps": 7}
    unbroken, broken = (job_in(tmp_path / name, shards, **settings) for name in "ab")
    interrupt(broken, monkeypatch, at=6)

    pretrain(broken, CPU, threads=1)

    pretrain(unbroken, CPU, threads=1)
    assert_same_run(broken, unbroken)
    if lora_rank:  # The frozen weights are not stored again.
        assert not [name for name in load_latest(broken.folder) if name.endswith(("qkv.weight", "original"))]


def test_lower_blocks_learn_more_slowly(tmp_path):
    init = saved_vit(tmp_path)
    trainer = trainer_for(tiny(**ADAPT | {"adapt_lr": 1e-3}, init=init, layer_decay=0.5, weight_decay=0, lr=4e-3))
    before = {name: value.clone() for name, value in trainer.method.model.state_dict().items()}

    trainer.step(random_batch(10, views=2, px=32), lr=4e-3)

    # Adam's first step moves a weight by the whole rate.
    moved = {
        name: (value - before[name]).abs().max().item() for name, value in trainer.method.model.state_dict().items()
    }
    names = [
        "pos_embed",
        "patch_embed.proj.weight",
        "blocks.0.mlp.fc1.weight",
        "blocks.1.mlp.fc1.weight",
        "norm.weight",
    ]
    rates = [moved[f"encoder.model.{name}"] for name in names] + [moved["head.0.weight"]]
    np.testing.assert_allclose(rates, [0, 2.5e-4, 5e-4, 1e-3, 1e-3, 4e-3], rtol=0.01)


@pytest.mark.parametrize(("own_px", "input_px"), [(112, 56), (42, 42)])
def test_the_adapted_encoder_enlarges_no_tile(tmp_path, own_px, input_px):
    init = saved_vit(tmp_path / "start", **LIKE_DINOV2, img_size=own_px)
    method = build_method(tiny(**ADAPT, init=init), PX, 20, seed=0)

    method.export(UPath(tmp_path / "model"), TileLook(0.5, PX))

    assert method.features(random_batch(2).views[0][:, 0]).shape == (2, 32)
    assert json.loads((tmp_path / "model/config.json").read_text())["wisemae"] == {"mpp": 0.5, "tile_px": PX}
    assert load_backbone(str(tmp_path / "model"), 0).tile_px == input_px
    assert (
        safetensors.torch.load_file(tmp_path / "model/model.safetensors")["pos_embed"].shape[1] == (input_px // 14) ** 2
    )


@pytest.mark.parametrize(("depth", "width", "rank"), [(24, 1024, 0), (32, 1280, 16)])
def test_encoders_larger_than_vit_l_get_lora(tmp_path, monkeypatch, depth, width, rank):
    from wisemae_ray.pretraining import whole_vit
    from wisemae_ray.pretraining.architecture import Stack

    sizes = Stack(depth=depth, width=width, heads=16, tokens=1), 14, 224
    monkeypatch.setattr(whole_vit, "measure_vit", lambda *_: sizes)
    settings = tiny(**ADAPT, init=saved_vit(tmp_path))

    assert method_class(settings)(settings, 224, 100).lora_rank == rank


@pytest.mark.parametrize("recipe", ["robust", "adapt"])
def test_a_recipe_combines_with_cpu_in_either_order(recipe):
    assert load_config("cpu", recipe) == load_config(recipe, "cpu")


def test_the_size_of_a_new_model_is_no_part_of_an_adaptation():
    sizes = [load_config("adapt", pretrain={"init": "uni", "model": model}).pretrain for model in ("tiny", "base")]

    assert effective_settings(sizes[0]) == effective_settings(sizes[1])


@pytest.mark.parametrize(("init", "said"), [(None, "--pretrain.init dinov2-small"), ("random:resnet10t", "is no ViT")])
def test_adapting_nothing_or_no_vit_is_refused(init, said):
    with pytest.raises(InputError, match=said):
        check_job(load_config("adapt", pretrain={"init": init}).pretrain, 224, 100, None)


def test_a_start_that_does_not_fit_the_memory_is_told_of_lora(tmp_path):
    with pytest.raises(InputError, match="lora_rank"):
        check_job(tiny(**ADAPT, init=saved_vit(tmp_path)), PX, 100, memory_bytes=1000)


def test_parallel_blocks_are_refused(tmp_path):
    with pytest.raises(InputError, match="usual patches and blocks"):
        check_job(tiny(**ADAPT, init=saved_vit(tmp_path, "vit_base_patch16_xp_224")), PX, 100, None)


def test_timm_alone_loads_an_adapted_swiglu_vit_when_given_that_layer(tmp_path):
    method = build_method(tiny(**ADAPT, init=saved_vit(tmp_path / "start", **LIKE_DINOV2)), 56, 20, seed=0)
    method.export(UPath(tmp_path / "model"), TileLook(0.5, PX))

    model = timm.create_model(f"local-dir:{tmp_path}/model", pretrained=True, mlp_layer=timm.layers.SwiGLUPacked)

    pixels, encoder = random_batch(2, px=56).views[0][:, 0], method.model.encoder
    torch.testing.assert_close(model(((pixels - encoder.mean) / encoder.std).movedim(3, 1)), method.features(pixels))


def test_the_probes_features_compile_nothing(monkeypatch):
    graphs, method = [], build_method(tiny(**ROBUST), PX, 20, seed=0)
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    method.fuse(10, torch.float32)

    with torch.no_grad():
        method.features(random_batch(3).views[0][:, 0])

    assert len(graphs) == 1


@pytest.mark.slow
def test_compiled_blocks_give_the_plain_ones_gradients():
    plain, compiled = (trainer_for(tiny(**ROBUST)) for _ in range(2))
    batch = random_batch(10, views=2, px=32)

    compiled.method.fuse(10, torch.float32)

    torch.testing.assert_close(compiled.accumulate(batch), plain.accumulate(batch))
    for ours, expected in zip(compiled.method.model.parameters(), plain.method.model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad, atol=1e-5, rtol=1e-3)
