"""Every file of configs/paper, shrunk: small random encoders stand in for the downloaded ones."""

import cv2
import pandas as pd
import pytest
import tifffile

import wisemae_ray
from tests.commands import BRIEF, DEMO_SETTINGS, ROOT
from wisemae_ray.api import execute
from wisemae_ray.config.variants import expand

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.fixture(scope="module")
def tile_folder(drawn, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiles")
    for row in pd.read_csv(drawn["labels"], dtype=str).itertuples():
        image = tifffile.imread(next(drawn["slides"].glob(f"{row.slide_id}.*")), key=0)
        top, left = (side // 2 for side in image.shape[:2])
        (folder / row.label).mkdir(exist_ok=True)
        cv2.imwrite(str(folder / row.label / f"{row.slide_id}.png"), image[top : top + 224, left : left + 224])
    return folder


@pytest.mark.parametrize("number", range(1, 9))
def test_a_table_runs(number, drawn, tile_folder, workspace):
    table = ROOT / f"configs/paper/table{number}.yaml"
    variants = {
        name: settings | ({"encoder": "random:test_resnet"} if "encoder" in settings else {})
        for name, settings in wisemae_ray.load_config(table).sweep.variants.items()
    }
    inputs = {"tile_folder": tile_folder} if number == 3 else drawn
    transfer = {"pretrain.slides": drawn["slides"]} if number in (2, 3, 4) else {}
    shrunk = BRIEF | {"finetune.epochs": 1, "sweep.variants": variants}
    config = wisemae_ray.load_config(DEMO_SETTINGS, table, inputs, transfer, shrunk, out=workspace)

    outcome = execute("sweep", config)

    ranking = pd.read_csv(outcome.path / "ranking.csv")
    assert not outcome.failed_variants
    assert not outcome.failed_slides
    assert set(ranking.variant) == {variant.name for variant in expand(config)}
    assert ranking.test_auc.between(0, 1).all()
