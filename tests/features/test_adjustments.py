from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from neuroHarmonize import harmonizationApply, harmonizationLearn
from sklearn.linear_model import LinearRegression

from neuromtl.errors import InputError
from neuromtl.features.gbfs import GBFS
from neuromtl.features.pearson import Pearson
from neuromtl.features.pipeline import get_prediction_warnings
from neuromtl.tasks import Task
from tests.studies import create_small_cohort

COHORT = create_small_cohort(dead_fraction=0, site_effect=0.8)
EDGES, SUBJECTS = torch.tensor(COHORT.edges).double(), COHORT.subjects
TRAIN_MASK = torch.arange(120) % 5 > 0


def test_combat_matches_neuroharmonize_on_training_and_test_subjects():
    covariates = pd.DataFrame({"SITE": SUBJECTS["site"].astype(object), "age": SUBJECTS["age"], "sex": SUBJECTS["sex"]})
    train = TRAIN_MASK.numpy()
    model, expected = harmonizationLearn(EDGES[TRAIN_MASK].numpy(), covariates[train].reset_index(drop=True))
    actual = Pearson(combat=True).learn(EDGES, SUBJECTS, TRAIN_MASK)[1]
    assert (actual - EDGES).abs().mean() > 0.03
    np.testing.assert_allclose(actual[TRAIN_MASK], expected, atol=1e-5)
    expected = harmonizationApply(EDGES[~TRAIN_MASK].numpy(), covariates[~train].reset_index(drop=True), model)
    np.testing.assert_allclose(actual[~TRAIN_MASK], expected, atol=1e-5)


def test_combat_skips_an_unknown_or_small_site_and_warns():
    subjects = SUBJECTS.copy()
    subjects.loc[[0, 5], "site"], subjects.loc[[1, 2, 10], "site"] = "unseen", "tiny"
    edges = EDGES.clone()
    edges[:, 7] = 0.25
    features = Pearson(combat=True)
    state, x = features.learn(edges, subjects, TRAIN_MASK)
    assert (x == edges).all(1).nonzero()[:, 0].tolist() == [0, 1, 2, 5, 10]
    torch.testing.assert_close(x[:, 7], edges[:, 7])
    assert "5 subjects come from a site" in get_prediction_warnings(features, state, subjects)[0]


def test_confound_regression_matches_scikit_learn():
    confounds = SUBJECTS[["age", "motion"]].to_numpy()
    reference = LinearRegression().fit(confounds[TRAIN_MASK], EDGES[TRAIN_MASK])
    x = Pearson(confounds=("age", "motion")).learn(EDGES, SUBJECTS, TRAIN_MASK)[1]
    np.testing.assert_allclose(
        x, EDGES.numpy() - reference.predict(confounds) + EDGES[TRAIN_MASK].mean(0).numpy(), atol=1e-12
    )


def test_covariates_are_appended_to_the_selected_edges_and_omitted_from_edge_maps():
    subjects = SUBJECTS.assign(age=SUBJECTS["age"].where(SUBJECTS.index != 5))
    features = GBFS(alpha=1.5, neighbours=0, covariates=("age", "site"))
    state, x = features.learn(EDGES, subjects, TRAIN_MASK)
    columns = features.select_columns(state, x, torch.tensor(COHORT.targets), COHORT.regions).columns
    assert columns[-5:].tolist() == [91, 92, 93, 94, 95]
    assert x[5, 91] == 0
    assert np.corrcoef(x[6:, 91], subjects["age"][6:])[0, 1] == pytest.approx(1)
    mapped = features.to_edges({**state, "columns": columns}, torch.ones(1, len(columns)), 91)
    assert mapped[0].nonzero()[:, 0].tolist() == columns[:-5].tolist()
    assert "age, which is unknown for 1 subjects" in get_prediction_warnings(features, state, subjects)[0]


@pytest.mark.parametrize("settings", [{"combat": True}, {"confounds": ("age",)}, {"covariates": ("sex", "age")}])
@pytest.mark.parametrize("transform", [lambda age: 12 * age, np.log, lambda age: 1.0 * (age < 18)])
def test_the_target_cannot_be_a_covariate_under_any_transform(settings, transform):
    cohort = replace(COHORT, tasks=(Task("years", "continuous"),), targets=transform(SUBJECTS[["age"]].to_numpy()))
    Pearson(**settings).check(COHORT)
    with pytest.raises(InputError, match="age, which determines the target of task years"):
        Pearson(**settings).check(cohort)


@pytest.mark.parametrize("settings", [{"combat": True}, {"covariates": ("site",)}, {"confounds": ("site",)}])
def test_site_cannot_be_read_where_it_is_the_target(settings):
    cases = (SUBJECTS[["site"]] == "site1").to_numpy(float)
    with pytest.raises(InputError, match="site, which determines the target"):
        Pearson(**settings).check(replace(COHORT, tasks=COHORT.tasks[:1], targets=cases))
