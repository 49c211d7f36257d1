"""The three losses. Each is a sum over tiles, the same however workers and micro-batches divide a batch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.pretraining.architecture import Architecture
from wisemae_ray.pretraining.loader import Batch
from wisemae_ray.pretraining.model import MaskedAutoencoder, initialise
from wisemae_ray.pretraining.randomness import Purpose, draws
from wisemae_ray.pretraining.team import Team

PROJECTION_WIDTH = 128
BANK_NEGATIVES = 8192


class Objective(nn.Module):
    """Reconstruction alone, and the frame for the others.

    A step calls `begin` with all of this worker's micro-batches, `forward` on each, and then `finish`.
    """

    def __init__(self, autoencoder: MaskedAutoencoder) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def begin(self, parts: Sequence[Batch], team: Team) -> None:
        pass

    def forward(self, part: Batch) -> Tensor:
        """Return the loss and its reconstruction term, each summed over the tiles: (2,)."""
        result = self.autoencoder(part.pixels.flatten(0, 1), part.shuffles.flatten(0, 1))
        error = result.error / part.pixels.shape[1]
        with torch.autocast(error.device.type, enabled=False):
            return torch.stack([error + self.contrast(result.encoded, part), error.detach()])

    def contrast(self, encoded: Tensor, part: Batch) -> Tensor | float:
        """Return the weighted term beside reconstruction, summed over the tiles."""
        return 0.0

    def finish(self, team: Team) -> None:
        pass

    def _encode(self, part: Batch) -> Tensor:
        return self.autoencoder.encode(part.pixels.flatten(0, 1), part.shuffles.flatten(0, 1))


class Contrastive(Objective):
    """InfoNCE between two views of a tile. Its negatives are the other views of a fixed group of places."""

    def __init__(self, autoencoder: MaskedAutoencoder, settings: PretrainSettings, generator: torch.Generator) -> None:
        super().__init__(autoencoder)
        width = autoencoder.shape.encoder.width
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, PROJECTION_WIDTH))
        initialise(self.head, generator)
        self._weight = settings.contrastive_weight
        self._temperature = settings.temperature or 0.2
        self.group = settings.contrastive_group
        self.splits_groups = False  # Whether any worker's micro-batch holds a part of a group.
        self._all_projections: Tensor | None = None

    def begin(self, parts: Sequence[Batch], team: Team) -> None:
        """Where groups are split, first project the whole batch without gradients."""
        if self.splits_groups:
            table = torch.zeros(len(parts[0].tiles), 2, PROJECTION_WIDTH, device=parts[0].pixels.device)
            for part in parts:
                table[part.places.start : part.places.stop] = self._project(self._encode(part))
            self._all_projections = team.add_up(table)

    def contrast(self, encoded: Tensor, part: Batch) -> Tensor:
        projections = self._project(encoded)
        start, stop = part.places.start, part.places.stop
        first = start - start % self.group
        if (others := self._all_projections) is not None:
            projections = torch.cat([others[first:start], projections, others[stop : stop + -stop % self.group]])
        losses = torch.cat([self._info_nce(groups) for groups in _in_groups(projections, self.group)])
        # These tiles are also negatives of the rest of their groups. That counts in their gradient, but not their loss.
        total = losses.sum()
        return self._weight * (total - total.detach() + losses[start - first : stop - first].sum().detach())

    def _project(self, encoded: Tensor) -> Tensor:
        """Return unit vectors, (tiles, 2, 128)."""
        with torch.autocast(encoded.device.type, enabled=False):
            pooled = encoded[:, 1:].mean(dim=1, dtype=torch.float32)
            return F.normalize(self.head(pooled), dim=1).unflatten(0, (-1, 2))

    def _info_nce(self, groups: Tensor) -> Tensor:
        """Map (groups, tiles, 2, 128) to each tile's loss, the mean of its two views'."""
        views = groups.flatten(1, 2)
        itself = torch.eye(views.shape[1], dtype=torch.bool, device=views.device)
        logits = (views @ views.mT / self._temperature).masked_fill(itself, -math.inf)
        positives = (groups[:, :, 0] * groups[:, :, 1]).sum(dim=2) / self._temperature
        return (logits.logsumexp(dim=2).unflatten(1, (-1, 2)).mean(dim=2) - positives).flatten()


def _in_groups(projections: Tensor, size: int) -> list[Tensor]:
    """Stack the whole groups, and then the shorter one that may end a batch."""
    whole, rest = projections.tensor_split([len(projections) // size * size])
    return [groups for groups in (whole.unflatten(0, (len(whole) // size, size)), rest[None]) if groups.numel()]


class MemoryBank(Objective):
    """GCMAE (Quan et al. 2024): noise-contrastive estimation against a bank with a row for every tile.

    The tiles of a step share one draw of negatives. The expected loss is that of a draw for each, and a matrix
    product replaces gigabytes of gathered rows.
    """

    bank: Tensor
    log_partition: Tensor

    def __init__(
        self,
        autoencoder: MaskedAutoencoder,
        settings: PretrainSettings,
        generator: torch.Generator,
        tiles: int,
        seed: int,
    ) -> None:
        super().__init__(autoencoder)
        width = autoencoder.shape.encoder.width
        bound = math.sqrt(3 / width)  # Rows of about unit length: 1/16 for ViT-B.
        self.register_buffer("bank", torch.empty(tiles, width).uniform_(-bound, bound, generator=generator))
        self.register_buffer("log_partition", torch.zeros(()))
        self._weight = settings.contrastive_weight
        self._temperature = settings.temperature or 0.07
        self._seed = seed

    def begin(self, parts: Sequence[Batch], team: Team) -> None:
        step, tiles = parts[0].step, parts[0].tiles
        self._rows = self._to_device(tiles)
        drawn = draws(self._seed, Purpose.NEGATIVES, step).integers(len(self.bank), size=BANK_NEGATIVES)
        self._negatives = self.bank[self._to_device(drawn)]
        self._features = self.bank.new_zeros(len(tiles), self.bank.shape[1])
        if step == 0:
            logits = torch.cat([self._logits(self._pool(self._encode(part)), part) for part in parts])
            mean = team.add_up(logits.double().exp().sum()) / (len(tiles) * (1 + BANK_NEGATIVES))
            self.log_partition.copy_((len(self.bank) * mean).log())

    def contrast(self, encoded: Tensor, part: Batch) -> Tensor:
        features = self._pool(encoded)
        self._features[part.places.start : part.places.stop] = features.detach()
        odds = self._logits(features, part) - (self.log_partition + math.log(BANK_NEGATIVES / len(self.bank)))
        return self._weight * (F.softplus(-odds[:, 0]).sum() + F.softplus(odds[:, 1:]).sum())

    def finish(self, team: Team) -> None:
        """Every worker applies the whole batch's update, so the banks stay equal. No tile is in a batch twice."""
        self.bank[self._rows] = F.normalize(self.bank[self._rows] + team.add_up(self._features), dim=1)

    def _pool(self, encoded: Tensor) -> Tensor:
        return F.normalize(encoded.mean(dim=1, dtype=torch.float32), dim=1)

    def _logits(self, features: Tensor, part: Batch) -> Tensor:
        """Return (tiles, 1 + negatives): each tile against its own row, then against the negatives."""
        own = self.bank[self._rows[part.places.start : part.places.stop]]
        with torch.autocast(features.device.type, enabled=False):
            similarities = [(features * own).sum(dim=1, keepdim=True), features @ self._negatives.T]
        return torch.cat(similarities, dim=1) / self._temperature

    def _to_device(self, numbers: np.ndarray) -> Tensor:
        on_host = torch.from_numpy(numbers)
        return on_host.pin_memory().to(self.bank.device, non_blocking=True) if self.bank.is_cuda else on_host


def build_objective(settings: PretrainSettings, tile_px: int, tiles: int, seed: int) -> Objective:
    """Return the model and its loss on the CPU, with the same weights on every worker."""
    generator = torch.Generator().manual_seed(int(draws(seed, Purpose.WEIGHTS).integers(2**63)))
    autoencoder = MaskedAutoencoder(Architecture.of(settings, tile_px), settings.norm_pix, generator)
    if settings.objective == "contrastive":
        return Contrastive(autoencoder, settings, generator)
    if settings.objective == "gcmae":
        return MemoryBank(autoencoder, settings, generator, tiles, seed)
    return Objective(autoencoder)
