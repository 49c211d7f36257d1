"""The two numbers that a trained model takes from its validation cases.

Sampling, dropout and a short schedule make outputs timid, so they are scaled. Attention can learn a small cohort's
tiles by heart, so a model that has an `evenness` spreads as much of it evenly as predicts better.
"""

import math

import torch
from torch import Tensor

from wisemae_ray.classifiers.learner import Learner
from wisemae_ray.classifiers.model import Prediction
from wisemae_ray.classifiers.passes import Passes

_USUAL_LOG_SCALE = 1.0  # The spread of a prior, which keeps a few easy cases from making a model sure of all.
_MOST_EVENNESS = 0.9  # The rest keeps the order of a heatmap's tiles.
_COST_OF_EVENNESS = 0.5  # In the summed loss. Where the cases cannot tell, the attention stays as it is.


def calibrate(learner: Learner, passes: Passes, outputs: Tensor) -> Tensor:
    """Take the validation cases' outputs to what they are afterwards, before they are scaled."""
    val, evenness = learner.fold.val, getattr(learner.model, "evenness", None)
    outputs, shares = outputs[None], torch.zeros(1)
    if evenness is not None:
        evenness.fill_(1)
        shares = torch.linspace(0, _MOST_EVENNESS, 10)
        outputs = outputs.lerp(
            outputs_of(passes.outputs(learner, val.cases, torch.float32), passes), shares[:, None, None]
        )
    log_scales = torch.linspace(-2, 2, 81)[:, None]
    grid = len(log_scales), len(shares)
    truths, weights = (torch.from_numpy(own).expand(*grid, *own.shape) for own in (val.truths, val.weights))
    losses = passes.target.loss(log_scales.exp()[..., None, None] * outputs, truths, weights)
    losses += (log_scales / _USUAL_LOG_SCALE).square() / 2 + _COST_OF_EVENNESS * shares
    scale, share = divmod(int(losses.nan_to_num(math.inf).argmin()), len(shares))
    learner.classifier.output_scale.fill_(log_scales[scale].exp().item())
    if evenness is not None:
        evenness.fill_(shares[share].item())
    return outputs[share]


def outputs_of(found: list[Prediction], passes: Passes) -> Tensor:
    return torch.stack([own.logits for own in found]).cpu() if found else torch.empty(0, passes.target.width)
