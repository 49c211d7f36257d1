from collections import Counter

import numpy as np
import pandas as pd

from wisemae_ray.reporting.confounders import accuracy_of_guessing, confounding


def test_guessing_leaves_each_patient_out():
    counts = np.random.default_rng(0).integers(0, 4, (30, 3)) * (1, 1, 2)
    patients = [(site, label) for (site, label), count in np.ndenumerate(counts) for _ in range(count)]
    right = 0
    for at, (site, label) in enumerate(patients):
        others = patients[:at] + patients[at + 1 :]
        here, anywhere = Counter(c for s, c in others if s == site), Counter(c for _, c in others)
        right += max(range(3), key=lambda c: (here[c], anywhere[c])) == label

    assert accuracy_of_guessing(counts) == right / len(patients)


def test_even_or_tiny_sites_raise_no_warning():
    assert confounding(pd.DataFrame([[11, 9], [9, 11], [5, 5]]), "site") is None
    assert confounding(pd.DataFrame([[1, 0], [0, 1]] * 20), "site") is None


def test_the_site_gives_away_the_subtype_in_tcga_lung(real_data):
    table = pd.read_csv(real_data / "labels/tcga_lung_subset.csv").drop_duplicates("case_id")
    assert "site alone gives the class of 9" in confounding(pd.crosstab(table["site"], table["oncotree_code"]), "site")
