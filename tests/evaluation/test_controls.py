import numpy as np
import pandas as pd
import pytest

from wisemae_ray.errors import InputError
from wisemae_ray.evaluation.controls import typed_covariates


def with_external(ours, theirs):
    texts = pd.DataFrame({"value": np.concatenate([ours, theirs]).astype(str)}).rename(index=str)
    return typed_covariates(texts, texts.index[len(ours) :]).value


@pytest.mark.parametrize(("low", "high", "unit"), [(10, 95, 100), (14 * 365, 89 * 365, 365)], ids=["percent", "days"])
def test_an_external_covariate_in_larger_units_is_refused_however_wide_the_studys_range(low, high, unit):
    values = np.linspace(low, high, 20)
    with pytest.raises(InputError, match="units"):
        with_external(values, values / unit)


def test_an_external_cohort_may_be_a_little_younger():
    assert with_external(np.linspace(45, 85, 20), np.arange(36.0, 45)).min() == 36
