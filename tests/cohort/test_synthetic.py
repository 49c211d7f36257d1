import openslide
import pytest

from wisemae_ray.cohort.assembly import load_cohort
from wisemae_ray.cohort.synthetic import draw_cohort
from wisemae_ray.config.root import Config


def test_the_demo_cohort_opens_and_has_the_same_bytes_every_time(tmp_path):
    slides, labels = draw_cohort(tmp_path)
    first = {path: path.read_bytes() for path in [labels, *slides.iterdir()]}
    labels.unlink()
    draw_cohort(tmp_path)

    assert all(path.read_bytes() == content for path, content in first.items())
    cohort = load_cohort(Config(slides=str(slides), labels=str(labels)))
    assert cohort.slides["label"].value_counts().to_dict() == {"normal": 10, "tumour": 10}
    with openslide.OpenSlide(str(cohort.slides["path"][0])) as slide:
        assert slide.level_downsamples == (1, 4)
        assert float(slide.properties["openslide.mpp-x"]) == pytest.approx(0.25)
