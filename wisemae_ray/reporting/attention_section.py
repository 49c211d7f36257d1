"""The page's pictures of where a classifier looked, on test slides that it got right and wrong."""

import pandas as pd

from wisemae_ray.evaluation.bootstrap import PROBABILITY_PREFIX, classes_of
from wisemae_ray.reporting.blocks import Block, Card, Gallery, Heading, Text, colour_scale, jpeg_uri
from wisemae_ray.reporting.heatmaps import ATTENTION_COLOURS, draw_heatmap, palette
from wisemae_ray.reporting.scores_section import ranked_models
from wisemae_ray.reporting.slide_sets import SlideSet
from wisemae_ray.workspace.files import read_json, read_table
from wisemae_ray.workspace.inventory import Entry, Inventory
from wisemae_ray.workspace.parquet import read_parquet

_SLIDES_OF_EACH_KIND = 3
_TOP_TILES = 4
_LONGEST_PX = 640


def attention_blocks(inventory: Inventory) -> list[Block]:
    entry = next((entry for entry in inventory.of("mil") if entry.is_finished), None)
    if entry is None:
        return []
    models = ranked_models(read_table(entry.folder / "metrics.csv"))
    model = next((model for model in models if (entry.folder / "attention" / f"{model}.parquet").exists()), None)
    folders = {
        int(fold): inventory.out / "features" / key for fold, key in read_json(entry.folder / "features.json").items()
    }
    sets = {fold: SlideSet.of(folder) for fold, folder in folders.items() if folder.exists()}
    if model is None or not sets:  # Feature files that the user brought have no pictures.
        return []
    calls = _calls(read_table(entry.folder / "predictions.csv"), model)
    fingerprints = read_json(entry.folder / "fingerprints.json")["slides"]
    blocks: list[Block] = [
        Text(
            f"Where {model} looked, on its surest test slides ({entry.key}). Colours rank the tiles within a slide, "
            "so every slide has red ones. Attention shows what weighed in a prediction; it does not outline a lesion."
        ),
        colour_scale("least attention", "most", palette(ATTENTION_COLOURS)),
    ]
    for title, rows in (("Right", calls[calls["is_right"]]), ("Wrong", calls[~calls["is_right"]])):
        by_turn = rows.iloc[rows.groupby("label").cumcount().argsort(kind="stable")].head(_SLIDES_OF_EACH_KIND)
        cards = [_card(entry, model, sets.get(call["fold"]), call, fingerprints) for _, call in by_turn.iterrows()]
        blocks += [Heading(f"{title}: {len(rows):,} of {len(calls):,} test slides"), Gallery(cards)]
    return blocks


def _calls(predictions: pd.DataFrame, model: str) -> pd.DataFrame:
    """Return each test slide's prediction from the mean over seeds, the surest first."""
    rows = predictions[(predictions["model"] == model) & (predictions["split"] == "test")]
    classes = classes_of(rows)
    means = rows.groupby(["slide_id", "fold", "label"])[[PROBABILITY_PREFIX + name for name in classes]].mean()
    calls = pd.DataFrame(
        {"prediction": means.set_axis(classes, axis=1).idxmax(axis=1), "probability": means.max(axis=1)}
    )
    calls = calls.reset_index().drop_duplicates("slide_id").sort_values("probability", ascending=False, kind="stable")
    return calls.assign(is_right=calls["label"] == calls["prediction"])


def _card(entry: Entry, model: str, slide_set: SlideSet | None, call: pd.Series, fingerprints: dict[str, str]) -> Card:
    slide_id = call["slide_id"]
    caption = f"{call['label']}, called {call['prediction']} with probability {call['probability']:.2f}"
    # Attention must not be drawn over a slide that has replaced the one that the classifier saw.
    if slide_set is None or not slide_set.holds(slide_id, fingerprints[slide_id]):
        return Card(slide_id, caption, is_wrong=not call["is_right"])
    tiles = read_parquet(entry.folder / "attention" / f"{model}.parquet", filters=[("slide_id", "==", slide_id)])
    coords, size_px = tiles[["x", "y"]], int(tiles["size"].iloc[0])
    thumbnail = slide_set.thumbnail(slide_id, _LONGEST_PX)
    heatmap = draw_heatmap(thumbnail, slide_set.extent_px(slide_id), coords, size_px, tiles["attention"])
    top = coords.loc[tiles["attention"].nlargest(_TOP_TILES).index].to_numpy().tolist()
    sources = [jpeg_uri(picture) for picture in slide_set.close_ups(slide_id, top, size_px)]
    return Card(
        slide_id,
        caption,
        jpeg_uri(heatmap),
        [("Most attended tiles", sources)] if sources else [],
        not call["is_right"],
    )
