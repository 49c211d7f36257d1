"""Pretrain with each recipe on a folder of tiles, and probe on tiles that no encoder has seen.

Colour alone is always among the rows. On a CPU the recipes are combined with `--config cpu`. No Ray is needed. With
--keep, a recipe and seed that are finished are not run again.
"""

import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from joblib import cpu_count
from upath import UPath

from benchmarks.figures import options
from wisemae_ray import load_config
from wisemae_ray.cohort.outcomes import strata_of, targets_of
from wisemae_ray.cohort.splits import assign_splits
from wisemae_ray.cohort.tile_folders import load_tile_folder
from wisemae_ray.config.split import SplitSettings
from wisemae_ray.encoders.loading import load_encoder
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.evaluation.comparison import compare
from wisemae_ray.evaluation.metrics import score
from wisemae_ray.evaluation.probe import probe
from wisemae_ray.evaluation.tile_images import read_tile
from wisemae_ray.evaluation.vectors import embed_images
from wisemae_ray.pretraining.job import PretrainJob
from wisemae_ray.pretraining.loop import pretrain
from wisemae_ray.pretraining.method import build_method
from wisemae_ray.selection.energy import wavelet_energy
from wisemae_ray.targets.kinds.classes import Classes
from wisemae_ray.workspace.files import as_path
from wisemae_ray.workspace.shards import write_image_shard

METRIC = "balanced_accuracy"
DINOV2 = {"init": "vit_small_patch14_reg4_dinov2.lvd142m"}
ON_A_GPU = {"pretrain": {"batch_size": 256, "lr": 3e-4, "epochs": 10_000, "max_steps": 3000}}


@dataclass(frozen=True)
class Recipe:
    preset: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    trains: bool = True
    fifth: str | None = None  # Pretrain on the tiles of most "energy", or on "random" ones.


RECIPES = {
    "untrained": Recipe(trains=False),
    "paper": Recipe(),
    "contrastive": Recipe(settings={"objective": "contrastive"}),
    "gcmae": Recipe(settings={"objective": "gcmae"}),
    "robust": Recipe(["robust"]),
    "start": Recipe(["adapt"], DINOV2, trains=False),
    "adapt": Recipe(["adapt"], DINOV2),
    "energy-fifth": Recipe(fifth="energy"),
    "random-fifth": Recipe(fifth="random"),
}


class Trials:
    def __init__(self, arguments: Any, folder: Path) -> None:
        self.arguments, self.folder = arguments, folder
        cohort = load_tile_folder(arguments.tiles, arguments.test)
        strata = strata_of(cohort, targets_of(cohort))
        rows = assign_splits(cohort, strata, SplitSettings(), as_path(folder), is_pinned=False).table
        self.rows = rows.drop_duplicates("patient").groupby(["label", "split"]).head(10) if arguments.quick else rows
        self.paths = cohort.slides.set_index("slide_id").path[self.rows.slide_id].to_dict()

    def predictions(self, name: str, seed: int) -> pd.DataFrame:
        """`name` is a recipe's, with @STEPS for a schedule of another length."""
        kept = self.folder / f"{name}-{seed}.parquet"
        if not kept.exists():
            folder = kept.with_suffix("")
            shutil.rmtree(folder, ignore_errors=True)  # A resumed run would be timed short.
            seconds = self._train(name, seed, as_path(folder))
            encoder = load_encoder(str(folder), seed, self.arguments.device)
            features, colours = embed_images(self.paths, encoder, self.arguments.threads)
            target = Classes.of(self.rows)
            if not (colour := self.folder / "colour.parquet").exists():
                probe("colour", colours, self.rows, target, 0).assign(seconds=0.0).to_parquet(colour)
            probe(name, features, self.rows, target, seed).assign(seconds=seconds).to_parquet(kept)
        return pd.read_parquet(kept)

    def _train(self, name: str, seed: int, folder: UPath) -> float:
        """Return the seconds that it took: of the processor, over all threads, or of the clock on a GPU."""
        arguments, (called, _, steps) = self.arguments, name.partition("@")
        recipe, on_gpu = RECIPES[called], arguments.device == "cuda"
        length = (
            {"max_steps": 4 if arguments.quick else int(steps), "epochs": 10_000} if steps or arguments.quick else {}
        )
        sources = [ON_A_GPU, {"pretrain.model": arguments.model}] if on_gpu else ["cpu"]
        given = {**recipe.settings, **length, **({"epochs": 10_000} if recipe.fifth else {})}
        settings = load_config(*sources, *recipe.preset, pretrain=given).pretrain
        # Building comes before the clock, so that no recipe pays for imports.
        start = build_method(settings, arguments.size, len(self.rows), seed)
        if not recipe.trains:
            start.export(folder, TileLook())
            return 0.0
        shard, clock = folder / "tiles.parquet", time.perf_counter if on_gpu else time.process_time
        tiles = self._pretraining_tiles(recipe.fifth, seed)
        write_image_shard(shard, list(tiles), tiles.values())
        started = clock()
        job = PretrainJob(settings, seed, (shard,), (), folder, arguments.size, None)
        pretrain(job, torch.device(arguments.device), arguments.threads)
        return clock() - started

    def _pretraining_tiles(self, fifth: str | None, seed: int) -> dict[str, np.ndarray]:
        names = self.rows.slide_id[self.rows.split != "test"].to_numpy()
        tiles = np.stack([read_tile(self.paths[name], self.arguments.size) for name in names])
        if fifth:
            merit = wavelet_energy(tiles) if fifth == "energy" else np.random.default_rng(seed).random(len(tiles))
            chosen = np.sort(np.argsort(-merit)[: len(tiles) // 5])
            names, tiles = names[chosen], tiles[chosen]
        return dict(zip(names, tiles, strict=True))


def as_table(predictions: pd.DataFrame, against: Sequence[str]) -> str:
    test = predictions[predictions.split == "test"]
    target = Classes.of(test)
    metrics = score(test, target, seed=0).query("metric == @METRIC").set_index("model")
    gains = [compare(test, against=other).query("metric == @METRIC").set_index("model") for other in against]
    header = ["Encoder", "Seconds", "Balanced accuracy", "Each seed", *(f"Gain over {other}" for other in against)]
    lines = [header, ["---"] * len(header)]
    for model, own in test.groupby("model", sort=False):
        by_seed = (
            score(rows, target, seed=0).query("metric == @METRIC").value.item() for _, rows in own.groupby("seed")
        )
        differences = (
            "{difference:+.3f} [{low:+.3f}, {high:+.3f}]".format_map(gain.loc[model]) if model in gain.index else ""
            for gain in gains
        )
        value = "{value:.3f} [{low:.3f}, {high:.3f}]".format_map(metrics.loc[model])
        lines.append(
            [model, f"{own.seconds.mean():.0f}", value, ", ".join(map("{:.3f}".format, by_seed)), *differences]
        )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("tiles", help="a folder of tiles, as for --tile_folder")
    parser.add_argument("--test", help="the test tiles, if they have a folder of their own")
    parser.add_argument("--size", type=int, default=224, help="the side of a tile in pixels")
    parser.add_argument("--recipes", nargs="+", default=["paper", "robust"], help=f"NAME[@STEPS] of {list(RECIPES)}")
    parser.add_argument("--against", nargs="*", help="the rows to compare with; by default the first, and colour")
    parser.add_argument("--model", default="small", help="the size of a new ViT on a GPU")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=cpu_count())
    parser.add_argument("--keep", type=Path, help="a folder for the encoders and predictions of these tiles")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        trials = Trials(arguments, folder)
        tables = [
            trials.predictions(name, seed)
            for name in arguments.recipes
            for seed in ([0] if name == "start" else arguments.seeds)
        ]
        predictions = pd.concat([*tables, pd.read_parquet(folder / "colour.parquet")], ignore_index=True)
    print(trials.rows.split.value_counts().to_string(), end="\n\n")
    print(as_table(predictions, arguments.against or [arguments.recipes[0], "colour"]))


if __name__ == "__main__":
    main()
