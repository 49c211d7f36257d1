"""Cohorts of empty files: nothing in the cohort package opens a slide."""

from wisemae_ray.cohort.assembly import load_cohort
from wisemae_ray.config.root import Config


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return str(folder)


def cohort_from(folder, slides, *tables, **settings):
    labels = []
    for number, text in enumerate(tables):
        labels.append(str(folder / f"table{number}.csv"))
        (folder / f"table{number}.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_cohort(Config(slides=touch(folder / "slides", *slides), **{"labels": labels} | settings))


def column(cohort, name):
    return dict(zip(cohort.slides["slide_id"], cohort.slides[name], strict=True))
