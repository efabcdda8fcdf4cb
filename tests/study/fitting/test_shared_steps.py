"""Feature steps that inner folds share with their outer fold, and covariates that duplicate the target."""

from dataclasses import replace

import numpy as np
import pytest

from neuromtl.features import pipeline
from neuromtl.features.pearson import Pearson
from neuromtl.features.tangent import Tangent
from neuromtl.features.tangent_views import TangentViews
from neuromtl.models.linear.ridge import Ridge
from neuromtl.statistics.covariates import collect_covariates
from neuromtl.study.design import Design
from neuromtl.study.fitting import features as fold_features
from neuromtl.study.folds import KFold
from neuromtl.tasks import Task
from tests.people import People
from tests.studies import run_study

PEOPLE = People(120, 40, 0)
CASE = (PEOPLE.score > 0).astype(float)
ONE_TABLE = replace(PEOPLE.create_cohort(range(120)), tasks=(Task("dx", "binary", "dx"),), targets=CASE[:, None])
PART = np.where((CASE == 0) & (np.arange(120) % 3 > 0), "a", "b")
UNEVEN = replace(ONE_TABLE, subjects=ONE_TABLE.subjects.assign(cohort=PART, site=PART))


def compute_scores(cohort, features, directory):
    metrics = run_study(cohort, Design(features, Ridge(), KFold(folds=3), stability=False), directory).metrics()
    return metrics["tasks"]["dx"]["auroc"]["mean"], metrics["inner_score"]["mean"]


def test_tables_that_differ_in_their_fraction_of_cases_score_as_one_table_does(tmp_path):
    assert compute_scores(UNEVEN, TangentViews(), tmp_path / "a") == pytest.approx(
        compute_scores(ONE_TABLE, TangentViews(), tmp_path / "b"), abs=0.06
    )


@pytest.mark.parametrize("features", [Tangent(), TangentViews(), Pearson(confounds=("site",)), Pearson(combat=True)])
def test_sharing_a_step_does_not_change_the_inner_score(tmp_path, monkeypatch, features):
    cohort = replace(UNEVEN, subjects=UNEVEN.subjects.assign(site=np.where(np.arange(120) % 7, PART, "a")))
    shared = compute_scores(cohort, features, tmp_path / "shared")[1]
    for module in (pipeline, fold_features):
        monkeypatch.setattr(module, "count_shared_steps", lambda _: 0)
    assert shared == pytest.approx(compute_scores(cohort, features, tmp_path / "apart")[1], abs=0.02)
    assert shared > 0


def test_only_cohorts_without_a_common_target_are_centred_separately():
    assert not UNEVEN.get_feature_metadata()["apart"].any()
    targets = np.where(PART[:, None] == ["a", "b"], 1.0, np.nan)
    for quantities, is_separate in (("xy", True), ("xx", False)):
        tasks = tuple(Task(name, "binary", quantity) for name, quantity in zip("ab", quantities, strict=True))
        assert set(replace(UNEVEN, tasks=tasks, targets=targets).get_feature_metadata()["apart"]) == {is_separate}


@pytest.mark.parametrize(
    ("task", "target", "metadata", "excluded"),
    [
        (Task("dx", "binary", "dx"), CASE, {"volumes": 300 - 180 * CASE, "sex": CASE, "age": 9 + CASE}, []),
        (Task("group", "binary", "group", ("M",), ("F",)), CASE, {"sex": CASE}, ["sex"]),
        (Task("t", "continuous", "t"), PEOPLE.score, {"age": (200 + 40 * PEOPLE.score).round()}, ["age"]),
        (Task("own", "binary", "own"), CASE, {"age": PEOPLE.score, "motion": CASE}, ["motion"]),
    ],
)
def test_a_covariate_is_excluded_only_if_it_is_the_target(task, target, metadata, excluded):
    cohort = replace(ONE_TABLE, subjects=ONE_TABLE.subjects.assign(**metadata), metadata_columns={"motion": "own"})
    covariates = collect_covariates(cohort, task, np.arange(120), target)
    assert covariates.target == excluded
    assert len(covariates.values) == len(metadata) - len(excluded)
