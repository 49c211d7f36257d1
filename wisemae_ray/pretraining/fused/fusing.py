"""Puts the fused layers in the place of the plain ones. The parameters stay as they are."""

from wisemae_ray.pretraining.fused.loss import squared_error
from wisemae_ray.pretraining.fused.recording import record
from wisemae_ray.pretraining.model import MaskedAutoencoder


def fuse(model: MaskedAutoencoder, micro_batch: int) -> None:
    """Prepare a model on a GPU for training passes of up to `micro_batch` tiles, in bfloat16."""
    model.squared_error = squared_error
    for transformer in (model.encoder, model.decoder):
        transformer.recorded = record(transformer, micro_batch * model.shape.views)
