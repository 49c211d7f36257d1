"""The fixed sample of labelled tiles on which the linear probe judges an encoder during its pretraining."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import simplejpeg

from wisemae_ray.evaluation.bootstrap import DRAWS_OF_A_PART, estimate
from wisemae_ray.evaluation.cases import with_cutoffs
from wisemae_ray.evaluation.colour import colour_histogram
from wisemae_ray.evaluation.stored import PROBE, are_tiles
from wisemae_ray.pretraining.job import ProbeSample
from wisemae_ray.pretraining.shard_reader import ShardReader
from wisemae_ray.targets.target import Target
from wisemae_ray.workspace.keys import digest

_FEWEST_OF_A_SLIDE, _MOST_OF_A_SLIDE = 4, 32


def draw_sample(rows: pd.DataFrame, target: Target, seed: int, most: int) -> ProbeSample:
    """Read about `most` tiles.

    Args:
        rows: The labelled train and validation rows of one fold, each with its `shard`, the row there of its
            `first_tile`, and its number of `tiles`.
    """
    random = np.random.default_rng(seed % 2**64)
    each = min(max(most // len(rows), _FEWEST_OF_A_SLIDE), _MOST_OF_A_SLIDE, rows.tiles.max())
    rows = _choose(rows.iloc[random.permutation(len(rows))], target, most // each)
    places = [row.first_tile + random.choice(row.tiles, min(each, row.tiles), False) for row in rows.itertuples()]
    pixels = _read(rows, places)
    target = target.fitted_to(rows[rows.split == "train"])
    counts, unit = rows.split.value_counts(), "tiles" if are_tiles(rows.slide_id) else "slides"
    return ProbeSample(
        key=digest([rows[["slide_id", "label", "split"]].to_numpy().tolist(), len(pixels), target.description()]),
        about=f"A linear probe for {target.name} is fitted on {counts['train']:,} training {unit} and scored on "
        f"{counts['val']:,} validation {unit}" + f", with up to {each} tiles of each" * (unit == "slides") + ".",
        pixels=pixels,
        colours=np.stack([colour_histogram(tile) for tile in pixels]),
        metrics=target.headline,
        score=partial(_score, rows, target, seed, np.cumsum([len(own) for own in places])),
    )


def _choose(rows: pd.DataFrame, target: Target, count: int) -> pd.DataFrame:
    """Take from each stratum in turn, so that a rare class is there. A third are for validation, if so many exist."""
    turns = rows.groupby([rows.split.to_numpy(), np.array(target.strata(rows))]).cumcount()
    rows = rows.assign(turn=turns).sort_values("turn", kind="stable")
    train, val = rows[rows.split == "train"], rows[rows.split == "val"]
    val = val.head(max(count // 3, count - len(train), (val.turn < 2).sum()))
    return pd.concat([train.head(max(count - len(val), (train.turn < 2).sum())), val], ignore_index=True)


def _read(rows: pd.DataFrame, places: list[np.ndarray]) -> np.ndarray:
    """Return the tiles at each row's places in its shard, reading a row group once."""
    reader = ShardReader(shards := list(dict.fromkeys(rows.shard)))
    starts = dict(
        zip(shards, reader.first_tiles[np.searchsorted(reader.shard_of_group, range(len(shards)))], strict=True)
    )
    groups, within = reader.locate(
        np.concatenate([starts[at] + own for at, own in zip(rows.shard, places, strict=True)])
    )

    def decode(group: int) -> dict[int, np.ndarray]:
        jpegs = reader.read(group)
        return {at: simplejpeg.decode_jpeg(jpegs[within[at]]) for at in np.flatnonzero(groups == group).tolist()}

    with ThreadPoolExecutor(reader.reads_at_once) as pool:
        tiles = {at: tile for decoded in pool.map(decode, np.unique(groups)) for at, tile in decoded.items()}
    return np.stack([tiles.pop(at) for at in range(len(groups))])


def _score(rows: pd.DataFrame, target: Target, seed: int, ends: np.ndarray, of_tiles: np.ndarray) -> pd.DataFrame:
    from wisemae_ray.evaluation.probe import probe

    means = {name: own.mean(axis=0) for name, own in zip(rows.slide_id, np.split(of_tiles, ends[:-1]), strict=True)}
    cases = with_cutoffs(probe(PROBE, means, rows, target, seed), target)
    found = estimate(cases, target, seed, DRAWS_OF_A_PART)[PROBE, "val"]
    scores = [(metric.name, found[metric.name].value, *found[metric.name].interval()) for metric in target.headline]
    return pd.DataFrame(scores, columns=["metric", "value", "low", "high"])
