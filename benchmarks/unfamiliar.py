"""How often `predict` calls a slide unfamiliar: of the organ that the model learnt from, and of another.

It needs WISEMAE_TEST_DATA with the TCGA bags. Each organ's model learns from four in five of its patients.
"""

import os
from pathlib import Path

import numpy as np

from wisemae_ray.classifiers.scaling import Scaler
from wisemae_ray.workspace.moments import Moments

ORGANS = ("lung", "kidney", "breast", "gut")


def read_bags(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as packed:
        bags = np.split(packed["features"].astype(np.float32), np.cumsum(packed["rows"])[:-1])
        return dict(zip(packed["slide_id"].tolist(), bags, strict=True))


def main() -> None:
    organs = {organ: read_bags(Path(os.environ["WISEMAE_TEST_DATA"], "tcga", f"{organ}.npz")) for organ in ORGANS}
    for organ, bags in organs.items():
        held_out = set(sorted({name[:12] for name in bags})[::5])
        training = [Moments.of(bag) for name, bag in bags.items() if name[:12] not in held_out]
        scaler = Scaler(len(training[0].mean))
        scaler.fit(training)
        own = [bag for name, bag in bags.items() if name[:12] in held_out]
        other = [bag for name in ORGANS if name != organ for bag in organs[name].values()]
        own_far, other_far = (sum(scaler.distance(bag) > 1 for bag in group) for group in (own, other))
        print(f"{organ}: {own_far} of {len(own):,} new slides of its own, {other_far} of {len(other):,} of others")


if __name__ == "__main__":
    main()
