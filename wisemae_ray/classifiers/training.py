"""The training loop of every model: Adam, one bag a step, early stopping on the validation loss."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from wisemae_ray.classifiers.bags import BagReader, moments
from wisemae_ray.classifiers.classifier import BagClassifier
from wisemae_ray.classifiers.job import Fold, Slide
from wisemae_ray.classifiers.model import cross_entropy
from wisemae_ray.config.mil import MilSettings
from wisemae_ray.precision import autocast, compute_dtype

_LEAST_TILES_FOR_BFLOAT16 = 512  # Below this, casting the weights costs more than it saves.


@dataclass(frozen=True, kw_only=True)
class Epoch:
    epoch: int  # From 1.
    train_loss: float
    val_loss: float  # Cross-entropy of the predicted probabilities, whatever the model's own loss is.


def new_classifier(name: str, fold: Fold, seed: int, device: str) -> BagClassifier:
    """Return an untrained classifier, scaled to the training slides. Seeds torch for what follows."""
    torch.manual_seed(seed)
    classifier = BagClassifier(name, fold.dim, fold.classes)
    for level, scaler in enumerate(classifier.scalers):
        if bags := [moments(file) for slide in fold.train if (file := slide.files[level])]:
            scaler.fit(bags)
    return classifier.to(device)


def train(classifier: BagClassifier, fold: Fold, settings: MilSettings) -> Iterator[Epoch]:
    """Yield each epoch as it ends. Afterwards the classifier holds the weights of the best one."""
    model, device = classifier.model, classifier.device
    model.subtyping = fold.classes > 2 if settings.subtyping is None else settings.subtyping
    usual_tiles = min(np.mean([slide.tiles for slide in fold.train]), settings.max_bag or math.inf)
    dtype = compute_dtype(device) if usual_tiles >= _LEAST_TILES_FOR_BFLOAT16 else torch.float32
    in_dtype = autocast(device, dtype)
    reader = BagReader(classifier, dtype)
    optimiser = torch.optim.Adam(
        model.parameters(), settings.lr * model.lr_scale, weight_decay=settings.weight_decay, fused=True
    )
    train_weights, val_weights = (_class_weights(part, settings.balance_classes) for part in (fold.train, fold.val))

    best_loss, best_epoch, best_weights = math.inf, 0, {}
    for epoch in range(1, settings.epochs + 1):
        model.train()
        train_losses = []
        shuffled = [fold.train[index] for index in torch.randperm(len(fold.train)).tolist()]
        for slide, bag in reader.read(shuffled, settings.max_bag):
            with in_dtype:
                loss = model.loss(bag, slide.label) * train_weights[slide.label]
            loss.backward()
            model.clip_gradients()
            optimiser.step()
            optimiser.zero_grad()
            train_losses.append(loss.detach())

        model.eval()
        with torch.no_grad(), in_dtype:
            val_losses = [
                cross_entropy(model(bag).logits, slide.label) * val_weights[slide.label]
                for slide, bag in reader.read(fold.val)
            ]
        train_loss, val_loss = (float(torch.stack(losses).mean()) for losses in (train_losses, val_losses))
        if val_loss < best_loss:
            best_loss, best_epoch = val_loss, epoch
            best_weights = {name: value.clone() for name, value in model.state_dict().items()}
        yield Epoch(epoch=epoch, train_loss=train_loss, val_loss=val_loss)
        if math.isnan(val_loss) or (epoch >= settings.min_epochs and epoch - best_epoch >= settings.patience):
            break
    if best_weights:
        model.load_state_dict(best_weights)


def _class_weights(slides: Sequence[Slide], balance: bool) -> dict[int, float]:
    counts = Counter(slide.label for slide in slides)
    return {label: len(slides) / (len(counts) * count) if balance else 1.0 for label, count in counts.items()}
