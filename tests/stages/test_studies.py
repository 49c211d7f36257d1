"""Whole studies from a clinical table: several kinds of target, controls, patients and an external cohort."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import wisemae_ray
from wisemae_ray import InputError

QUESTIONS = {
    "label_column": ["marker", "purity"],
    "time_column": "days",
    "event_column": "event",
    "targets": {"grade": {"label_kind": "ordinal"}},
}


def hospital(folder, prefix, patients, seed, dim=64, vectors=False):
    """Each target follows some features, and survival age too. Every third patient has two slides."""
    rng, rows = np.random.default_rng(seed), []
    (folder / prefix).mkdir()
    for number in range(patients):
        truth, age = rng.normal(size=4), rng.normal()
        time, end = 100 * rng.exponential() / np.exp(1.5 * truth[0] + 1.5 * age), 300 * rng.exponential()
        facts = {
            "patient": f"{prefix}-{number:03d}",
            "site": f"site{number % 3}",
            "age": round(60 + 10 * age),
            "sex": "FM"[number % 2],
            "days": round(min(time, end), 2),
            "event": int(time < end),
            "marker": None if number % 7 == 0 else "mutant" if truth[1] > 0.3 else "wild",
            "purity": round(0.5 + truth[2] / 10, 4),
            "grade": f"G{1 + np.digitize(truth[3], [-0.5, 0.5])}",
        }
        for block in "AB"[: 1 + (number % 3 == 0)]:
            rows.append({"slide_id": f"{prefix}{number:03d}{block}", **facts})
            bag = (np.resize(truth, dim) + rng.normal(size=(5, dim)) / 3).astype(np.float32)
            with h5py.File(folder / prefix / f"{rows[-1]['slide_id']}.h5", "w") as file:
                file["features"], file["coords"] = bag.mean(0) if vectors else bag, rng.integers(9, size=(5, 2))
    pd.DataFrame(rows).to_csv(folder / f"{prefix}.csv", index=False)
    return {"features": folder / prefix, "labels": folder / f"{prefix}.csv"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    settings = hospital(folder, "home", 150, 0) | {"external": hospital(folder, "away", 60, 1), "out": folder / "runs"}
    settings |= {"split": {"folds": 2, "ratios": "6:2:2"}, "mil": {"seeds": 1}, "device": "cpu"}
    return settings, wisemae_ray.run(settings, QUESTIONS, covariates=["age", "sex"], subgroups=["sex"])


def table(result, name):
    return pd.read_csv(result / f"{name}.csv")


def test_every_kind_of_target_is_learnt_and_holds_in_another_hospital(study):
    value = table(study[1], "metrics").set_index(["target", "model", "split", "metric"]).value

    for target, metric in [("marker", "auc"), ("purity", "pearson"), ("grade", "spearman"), ("survival", "c_index")]:
        for model in ("wise", "probe"):
            assert min(value[target, model, split, metric] for split in ("test", "external")) > 0.62, (target, model)
        assert value[target, "site", "test", metric] < 0.62


def test_the_controls_show_what_slides_add_to_clinical_data(study):
    value = table(study[1], "metrics").query("split == 'test'").set_index(["target", "model", "metric"]).value

    slides, clinical, both = (value["survival", model, "c_index"] for model in ("wise", "clinical", "wise+clinical"))

    assert both > max(slides, clinical) + 0.03 and clinical > 0.66
    assert value["marker", "clinical", "auc"] < 0.62


def test_targets_share_one_split_and_survival_is_by_patient(study):
    settings, result = study
    splits, tested = table(result, "splits"), table(result, "predictions").query("model == 'wise' and split == 'test'")
    labels = pd.read_csv(settings["labels"])

    assert splits.groupby(["fold", "patient"]).split.nunique().max() == 1
    assert sorted(tested.query("target == 'survival'").patient) == sorted(set(labels.patient))
    assert sorted(tested.query("target == 'marker'").slide_id) == sorted(labels.dropna().slide_id)
    outcomes = tested.query("target == 'survival'").merge(labels, on="patient", suffixes=("", "_given"))
    assert (outcomes.time == outcomes.days).all() and (outcomes.event == outcomes.event_given).all()
    by_fold = tested.query("target == 'marker'").drop_duplicates("patient").groupby(["label", "fold"]).size().unstack()
    assert (by_fold[0] - by_fold[1]).abs().max() <= 3


@pytest.mark.parametrize(
    ("target", "column"), [("survival", "risk"), ("marker", "prob_mutant"), ("purity", "estimate")]
)
def test_predict_gives_the_external_cohorts_estimates(study, target, column, no_ray):
    settings, result = study
    external = table(result, "predictions").query("model == 'wise' and split == 'external' and target == @target")

    found = wisemae_ray.predict(
        settings["external"], QUESTIONS, model=result / f"models/wise-{target}", out=settings["out"]
    )

    expected = external.groupby("slide_id")[column].mean()
    predicted = table(found, "predictions").set_index("slide_id")[column]
    np.testing.assert_allclose(predicted[expected.index], expected, atol=1e-4)
    ours, theirs = (
        table(folder, "metrics").query(f"model == 'wise' and target == {target!r}") for folder in (found, result)
    )
    theirs = theirs.query("split == 'external'").set_index("metric").value
    np.testing.assert_allclose(ours.set_index("metric").value, theirs[ours.metric], atol=2e-3)


def test_an_external_cohort_changes_no_model(study, tmp_path):
    settings, result = study

    alone = wisemae_ray.probe(settings, QUESTIONS, external={"features": None, "labels": None}, out=tmp_path)

    ours, theirs = (
        table(folder, "predictions").query("model == 'probe' and split == 'test'") for folder in (alone, result)
    )
    np.testing.assert_allclose(ours[["risk", "estimate"]], theirs[["risk", "estimate"]], atol=1e-5)


def test_an_external_cohort_must_be_new_and_of_the_same_encoder(study, tmp_path):
    settings = study[0] | {"label_column": "marker", "out": tmp_path / "runs"}
    copied = hospital(tmp_path, "copied", 12, 2)
    shutil.copy(settings["features"] / "home001A.h5", copied["features"] / "copied002A.h5")

    with pytest.raises(InputError, match="files are in the external cohort too: home001A"):
        wisemae_ray.inspect(settings, external=copied, allow_seen_patients=True)
    with pytest.raises(InputError, match=r"64 features a tile.*7 features a tile"):
        wisemae_ray.inspect(settings, external=hospital(tmp_path, "wide", 12, 2, dim=7))
    with pytest.raises(InputError, match="map of marker names 'mutated'"):
        wisemae_ray.inspect(settings, label_column=None, targets={"marker": {"map": {"mutated": "wild"}}})


def test_an_external_covariate_is_read_as_the_studys_or_refused(study, tmp_path):
    settings, result = study
    rows, external = pd.read_csv(settings["external"]["labels"]), {"labels": tmp_path / "away.csv"}
    asked = settings, QUESTIONS, {"covariates": ["age", "sex"], "subgroups": ["sex"], "external": external}

    rows.assign(sex=rows.sex.str.lower()).to_csv(external["labels"], index=False)
    assert f"done    mil/{result.name}" in wisemae_ray.inspect(*asked)
    plan = wisemae_ray.inspect(settings, QUESTIONS)
    assert "tissue" not in plan and "The positive class is wild. To choose the other" in plan
    rows.assign(age=rows.age.max() + rows.patient.factorize()[0] % 12).to_csv(external["labels"], index=False)
    assert "to do   mil/" in wisemae_ray.inspect(*asked)  # These patients are only older.
    for changed in ({"sex": rows.sex.map({"F": "female", "M": "male"})}, {"age": rows.age * 365}):
        rows.assign(**changed).to_csv(external["labels"], index=False)
        with pytest.raises(InputError, match=f"covariate '{next(iter(changed))}' is .* in the external cohort"):
            wisemae_ray.inspect(*asked)
    with pytest.raises(InputError, match="'days' is a column that is to be predicted"):
        wisemae_ray.inspect(settings, QUESTIONS, covariates=["days"])


def test_normal_tissue_stays_out_of_a_new_patients_bag(study, tmp_path):
    (tmp_path / "new").mkdir()
    asked = {"features": tmp_path / "new", "model": study[1] / "models/wise-survival", "out": tmp_path / "runs"}
    shutil.copy(study[0]["external"]["features"] / "away001A.h5", tmp_path / "new/TCGA-AA-0001-01Z-00-DX1.h5")
    alone = table(wisemae_ray.predict(asked), "predictions")

    shutil.copy(study[0]["external"]["features"] / "away002A.h5", tmp_path / "new/TCGA-AA-0001-11A-01-TS1.h5")
    found = wisemae_ray.predict(asked)

    pd.testing.assert_frame_equal(table(found, "predictions"), alone)
    assert table(found, "manifest").reason.dropna().tolist() == ["left out of its patient's bag"]


def test_no_test_label_reaches_a_model_of_numbers(study, tmp_path):
    asked = {"features": study[0]["features"], "label_column": "purity", "mil": {"seeds": 1, "epochs": 2}}
    rows = pd.read_csv(study[0]["labels"]).assign(split=lambda rows: np.where(rows.site == "site0", "test", "train"))
    rows.loc[rows.site == "site1", "split"] = "val"
    estimates = []
    for factor in (1, 50):
        rows.assign(purity=rows.purity.mask(rows.split == "test", rows.purity * factor)).to_csv(tmp_path / "t.csv")
        result = wisemae_ray.mil(asked, labels=tmp_path / "t.csv", out=tmp_path / "runs", device="cpu")
        estimates.append(table(result, "predictions").estimate)

    pd.testing.assert_series_equal(*estimates, check_exact=True)


def test_sites_that_were_held_out_get_no_site_control(study, tmp_path):
    result = wisemae_ray.probe(study[0], label_column="marker", split={"by": "site", "folds": 1}, out=tmp_path)

    assert set(table(result, "metrics").model) == {"probe"}


def test_a_final_model_of_slide_vectors_is_tested_on_other_people_with_the_same_ids(tmp_path, no_ray):
    (tmp_path / "other").mkdir()
    settings = hospital(tmp_path, "p", 60, 0, vectors=True) | {"label_column": "marker", "out": tmp_path / "runs"}
    settings |= {"external": hospital(tmp_path / "other", "p", 40, 1, vectors=True), "split": {"ratios": "1:0:0"}}
    with pytest.raises(InputError, match="allow_seen_patients"):
        wisemae_ray.inspect(settings)

    result = wisemae_ray.run(settings, allow_seen_patients=True, mil={"seeds": 1}, device="cpu")

    assert set(table(result, "splits").split) == {"train", "external"}
    truth = pd.read_csv(settings["external"]["labels"]).dropna().set_index("slide_id").marker == "mutant"
    for model in ("wise", "probe"):
        predicted = table(result, "predictions").query(f"model == {model!r}").set_index("slide_id").prob_mutant
        assert roc_auc_score(truth, predicted["external-" + truth.index]) > 0.85


def test_external_slides_are_embedded_with_the_studys_and_never_pretrained_on(finished, no_ray, tmp_path):
    rows, splits = pd.read_csv(finished.labels), table(finished.mil, "splits").set_index("slide_id").split

    def with_external(names):
        is_external = rows.slide_id.isin(names)
        rows[~is_external].to_csv(tmp_path / "home.csv", index=False)
        rows[is_external].to_csv(tmp_path / "away.csv", index=False)
        external = {"slides": finished.slides, "labels": tmp_path / "away.csv"}
        settings = {"labels": tmp_path / "home.csv", "external": external, "pretrain.keep": True}
        return wisemae_ray.mil(finished.config, settings)

    moved = splits.index[splits == "test"][:2]
    found, before = (
        table(result, "predictions").query("model == 'wise'").set_index(["slide_id", "seed"])
        for result in (with_external(moved), finished.mil)
    )

    assert set(found.split[moved]) == {"external"}
    np.testing.assert_allclose(found.prob_tumour[moved], before.prob_tumour[moved], atol=1e-5)
    with pytest.raises(InputError, match="was pretrained on 1 of the test patients"):
        with_external(splits.index[splits == "train"][:1])
