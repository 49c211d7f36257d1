"""What the console, a sweep and the page say of scores."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.reporting.test_report import words
from tests.targets.results import Amount, splits_of, write_result
from wisemae_ray import load_config
from wisemae_ray.config.variants import Variant
from wisemae_ray.evaluation.metrics import log_metrics
from wisemae_ray.reporting.sweep_tables import log_ranking, write_sweep_tables
from wisemae_ray.targets.kinds.classes import Classes
from wisemae_ray.workspace.files import as_path, read_table, write_json
from wisemae_ray.workspace.keys import Result

YES_NO = Classes(classes=("no", "yes"))


@pytest.fixture
def said(caplog):
    """Return a function that gives what was logged since it was last called."""

    def since():
        text = "\n".join(caplog.messages)
        caplog.clear()
        return text

    return since


def logits(splits, skill, seed=0):
    margin = skill * np.where(splits.label == "yes", 1, -1) + np.random.default_rng(seed).normal(size=len(splits))
    return np.column_stack([np.zeros(len(splits)), margin])


def sweep(out, results):
    result = Result(as_path(out), "sweeps", "all", {})
    result.begin()
    scored = [(Variant(name, {"variant": name}, load_config()), folder) for name, folder in results.items()]
    write_sweep_tables(result.folder, scored, seed=0)
    write_json(as_path(out) / "latest.json", {"sweeps": [result.key]})
    return result.folder


def test_a_model_that_never_calls_the_rare_class_is_not_flattered(tmp_path, said):
    splits = splits_of(["yes"] * 9 + ["no"] * 111)
    blind = logits(splits, 1) - (0, 20)
    folder = write_result(tmp_path, "a", splits, YES_NO, {"first": blind, "second": blind - (0, 1)})
    assert not said()

    log_metrics(folder)
    console, page = said(), words(as_path(tmp_path))
    log_ranking(sweep(tmp_path, {"only": folder}))

    for text in (console, page, said(), words(as_path(tmp_path))):
        assert text.count("never predicted on the test set by first, second: yes.") == 1
        assert text.count("Validation has fewer than 5 patients of yes (3),") == 1
        assert text.count("won a tie") == 1
        assert "on validation AUC, only because it is listed first." in text
        assert "0.925" not in text or text.index("0.500") < text.index("0.925")  # Balanced accuracy, then accuracy.


def test_a_sound_result_has_no_caution_and_a_tie_goes_to_balanced_accuracy(tmp_path, said):
    splits = splits_of(["yes"] * 30 + ["no"] * 90)
    outputs = {"poor": logits(splits, 0.3), "good": logits(splits, 2)}
    log_metrics(write_result(tmp_path, "a", splits, YES_NO, outputs))
    assert [line.split(":")[0] for line in said().splitlines()[1:]] == ["good, test", "poor, test"]

    outputs = {"shy": outputs["good"] - (0, 2), "good": outputs["good"]}
    log_metrics(write_result(tmp_path, "b", splits, YES_NO, outputs))
    assert "good won a tie with shy on validation AUC, only by its balanced accuracy." in said()


def test_with_no_test_patients_validation_is_shown_and_named(tmp_path, said):
    splits = splits_of(["yes", "no"] * 45, cycle=("train", "train", "val"))
    results = {
        name: write_result(tmp_path, name, splits, YES_NO, {"m": logits(splits, skill, seed)})
        for seed, (name, skill) in enumerate({"poor": 0.2, "good": 2}.items())
    }
    log_metrics(results["good"])
    console = said()
    log_ranking(folder := sweep(tmp_path, results))

    for text in (console, said(), words(as_path(tmp_path))):
        assert text.count("There are no test patients") == 1
        assert "validation" in text and "test auc" not in text.lower() and "cannot show" not in text
    assert read_table(folder / "ranking.csv").test_auc.isna().all()
    assert set(read_table(folder / "comparisons.csv").split) == {"val"}


def test_variants_that_answer_different_questions_are_ranked_apart(tmp_path, said):
    splits = splits_of(["yes", "no"] * 30)
    other_truths = splits.assign(label=["no", *splits.label[1:]])  # A training slide's is enough.
    three = Classes(classes=("no", "yes", "z"))
    questions = {
        "poor": (splits, YES_NO, logits(splits, 0.1)),
        "other truths": (other_truths, YES_NO, logits(splits, 3)),
        "other column": (splits, Classes(name="msi", classes=YES_NO.classes), logits(splits, 3)),
        "other classes": (splits, three, logits(splits, 3)[:, [0, 1, 0]]),
        "other slides": (splits.assign(slide_id="x" + splits.slide_id), YES_NO, logits(splits, 3)),
        "other split": (splits.assign(split=np.roll(splits.split, 1)), YES_NO, logits(splits, 3)),
        "good, less a slide": (splits[1:], YES_NO, logits(splits, 1)[1:]),
    }
    folder = sweep(tmp_path, {n: write_result(tmp_path, n, *q[:2], {"m": q[2]}) for n, q in questions.items()})
    log_ranking(folder)

    ranking = read_table(folder / "ranking.csv")
    assert list(ranking)[:16] == [
        *("variant", "model"),
        *(f"{s}_{m}{end}" for s in ("val", "test") for m in ("auc", "accuracy") for end in ("", "_low", "_high")),
        *("result", "rank"),
    ]
    assert ranking.variant.tolist() == ["good, less a slide", *list(questions)[:6]]
    assert ranking[["group", "rank"]].to_numpy().tolist() == [[1, 1], [1, 2], [2, 1], [3, 1], [4, 1], [5, 1], [6, 1]]
    pairs = read_table(folder / "comparisons.csv")[["model", "against"]].drop_duplicates()
    assert pairs.to_numpy().tolist() == [["poor / m", "good, less a slide / m"]]
    for text in (said(), words(as_path(tmp_path))):
        assert "ranked in 6 groups" in text and "Group 3: msi" in text


def test_a_new_kind_of_target_is_scored_ranked_and_reported(tmp_path, said):
    truth = np.arange(90.0)[:, None]
    splits = splits_of(truth[:, 0])
    results = {
        "far": write_result(tmp_path, "far", splits, Amount(), {"m": truth + 5}),
        "near": write_result(tmp_path, "near", splits, Amount(), {"control": truth - 3, "m": truth + 1}),
    }
    log_metrics(results["near"])
    assert said().endswith(":\nm, test: mae 1.000 [1.000, 1.000]\ncontrol, test: mae 3.000 [3.000, 3.000]")

    folder = sweep(tmp_path, results)

    assert read_table(folder / "ranking.csv").test_mae.tolist() == [1, 3, 5]
    assert read_table(folder / "comparisons.csv").query("metric == 'mae'").difference.tolist() == [4, 2]
    assert "Test mean error, near / m 1.000" in (page := words(as_path(tmp_path)))
    assert "cannot show" not in page and "AUC" not in page
    cases = pd.DataFrame({"label": ["7"], "estimate": [6.5]})
    assert Amount().review(cases).caption.item() == "7; estimate 6.5"


def test_what_reruns_import_loads_nothing_heavy():
    script = "import sys, wisemae_ray.evaluation.metrics, wisemae_ray.reporting.sweep_tables; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "sklearn", "scipy", "matplotlib"} & set(modules)
