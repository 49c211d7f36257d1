"""ViT-B's steps in float32 beside ViTMAE's, as a processor without bfloat16 takes them. To mimic one with AVX2:

ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 python -m benchmarks.without_bfloat16
"""

import os
import tempfile
from collections.abc import Callable
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.figures import Figure, main
from benchmarks.training_steps import SMALL, seconds_a_step, trainer_and_batch
from benchmarks.usual_mae import layers_of, usual_loss, usual_model, usual_optimiser
from wisemae_ray.allocator import keep_freed_memory
from wisemae_ray.config.pretrain import PretrainSettings


def measure(device: str, quick: bool) -> list[Figure]:
    """Time steps in float32 on the CPU. All sides have the same weights, batch, masks and allocator."""
    settings = SMALL if quick else PretrainSettings(batch_size=32)
    keep_freed_memory()
    with patch("wisemae_ray.pretraining.trainer.compute_dtype", return_value=torch.float32):
        trainer, batch = trainer_and_batch(settings, torch.device("cpu"))

    def usual_step(compiled: bool) -> Callable[[], Tensor]:
        model = usual_model(trainer.method.model.autoencoder)
        optimiser = usual_optimiser(model, settings.weight_decay)
        for layer in layers_of(model) if compiled else []:
            layer.compile(dynamic=False)

        def step() -> Tensor:
            loss = usual_loss(model, batch.views[0][:, 0], batch.masks[:, 0])
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss.detach()

        return step

    peers = {"ViTMAE": usual_step(False)} | ({} if quick else {"ViTMAE, compiled": usual_step(True)})
    ours, *theirs = seconds_a_step(lambda: trainer.step(batch, settings.lr)[0], *peers.values(), warmup=2, rounds=5)
    return [
        Figure(
            name=f"Steps of {'a small ViT' if quick else 'ViT-B'} in float32, batch {settings.batch_size}",
            unit="tiles/s",
            ours=settings.batch_size / ours,
            peer=settings.batch_size / seconds,
            peer_name=name,
            goal=1,
            note=f"{torch.cpu.get_capabilities()['cpu_name']} with {torch.backends.cpu.get_cpu_capability()}",
        )
        for name, seconds in zip(peers, theirs, strict=True)
    ]


if __name__ == "__main__":
    # Code that was compiled for AVX2 corrupts memory if a run with AVX-512 finds it in the cache.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        main(measure)
