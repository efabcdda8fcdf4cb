"""Numbers that are codes: for sex, for classes, and for unknown values among tabular features."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import neuromtl
from neuromtl.data.checks.feature_outliers import check_limits, clean_features, compute_limits
from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.features.pearson import Pearson
from neuromtl.features.pipeline import get_prediction_warnings
from neuromtl.report.sentences import describe_covariates
from neuromtl.statistics.covariates import collect_covariates, find_diagnostic_groups
from neuromtl.statistics.subgroups import assign_subgroups

ROW_COUNT = 60
INDEX = np.arange(ROW_COUNT)
IS_MALE = np.random.default_rng(1).integers(0, 2, ROW_COUNT)


def create_features(feature_count=7):
    return 2.5 + 0.1 * np.random.default_rng(2).normal(size=(ROW_COUNT, feature_count))


def create_cohort(columns=(), scans=None, **keys):
    table = pd.DataFrame(
        {"participant_id": INDEX, "y": np.random.default_rng(0).normal(size=ROW_COUNT), **dict(columns)}
    )
    keys = keys if "tasks" in keys else {"target": "y", **keys}
    return Cohort.from_arrays(create_features() if scans is None else scans, table, **keys)


def learn_features(features, cohort):
    features.check(cohort)
    return features.learn(torch.from_numpy(cohort.edges).double(), cohort.subjects, torch.from_numpy(INDEX < 50))


@pytest.mark.parametrize("codes", [(1, 2), (1, 0), ("w", "m")])
def test_undecoded_sex_is_a_covariate_and_a_subgroup(codes):
    cohort = create_cohort({"Gender": np.array(codes)[IS_MALE]})
    assert cohort.subjects["sex"].isna().all()
    values = collect_covariates(cohort, cohort.tasks[0], INDEX, cohort.targets[:, 0]).values["sex"]
    assert abs(np.corrcoef(values[:, 0], IS_MALE)[0, 1]) == pytest.approx(1)
    assert assign_subgroups(cohort, ("sex",))["sex"].tolist() == [str(codes[index]) for index in IS_MALE]


def test_other_sex_leaves_male_and_female_decoded():
    np.testing.assert_array_equal(create_cohort({"sex": list("MFO" * 20)}).subjects["sex"][:3], [1, 0, np.nan])


@pytest.mark.parametrize("keys", [{"confounds": ("sex",)}, {"combat": True, "keep": ("sex",)}])
def test_undecoded_sex_gives_the_features_of_decoded_sex(keys):
    columns = {"sex": 2 - IS_MALE, "site": INDEX % 2}
    expected = learn_features(Pearson(**keys), create_cohort(columns, male=1))[1]
    torch.testing.assert_close(learn_features(Pearson(**keys), create_cohort(columns))[1], expected)


def test_sex_codes_do_not_apply_to_another_table():
    features = Pearson(confounds=("sex",))
    cohort = create_cohort({"sex": 2 - IS_MALE})
    state = learn_features(features, cohort)[0]
    assert not get_prediction_warnings(features, state, cohort.subjects)
    for sex in (1 + IS_MALE, np.array(["F", "M"])[IS_MALE]):
        other = create_cohort({"sex": sex})
        x = torch.from_numpy(other.edges).double()
        torch.testing.assert_close(features.apply(state, x, other.subjects), x)
        assert "trained without data.male" in get_prediction_warnings(features, state, other.subjects)[0]


def test_undecoded_sex_that_is_the_target_is_refused_as_a_confound():
    with pytest.raises(InputError, match="determines"):
        Pearson(confounds=("sex",)).check(create_cohort({"sex": 2 - IS_MALE}, target="sex", positive=2))


@pytest.mark.parametrize(("name", "class_count"), [("diagnosis", 3), ("outcome", 4), ("DX", 12), ("AgeGroup", 3)])
def test_possible_class_codes_need_a_kind(name, class_count):
    columns = {name: 1 + INDEX % class_count}
    with pytest.raises(InputError, match=r"data\.kind=multiclass or data\.kind=continuous"):
        create_cohort(columns, target=name)
    with pytest.raises(InputError, match="kind: multiclass"):
        create_cohort(columns, tasks=[{"column": name}])
    assert len(create_cohort(columns, target=name, kind="multiclass").tasks) == class_count
    assert create_cohort(columns, target=name, kind="continuous").tasks[0].kind == "continuous"


@pytest.mark.parametrize(("name", "value_count"), [("age", 3), ("ados_score", 4), ("age_at_diagnosis", 5), ("bdi", 15)])
def test_integer_measurements_are_continuous(name, value_count):
    assert create_cohort({name: 8 + INDEX % value_count}, target=name).tasks[0].kind == "continuous"


def test_multiclass_task_is_one_division_named_by_class():
    cohort = create_cohort({"dx": ["ADHD", "ASD", "Control"] * 20}, tasks=[{"column": "y"}, {"column": "dx"}])
    (division,) = find_diagnostic_groups(cohort, cohort.tasks[0], INDEX)
    assert {name: rows[0] for name, rows in division.items()} == {"ADHD": 0, "ASD": 1, "Control": 2}


def test_covariate_of_one_task_is_not_listed_as_unavailable():
    def describe_task(used, unavailable):
        return SimpleNamespace(used=used, unavailable=unavailable, is_target=[], stand_in=False)

    assessment = {"asd": describe_task(["motion"], ["sex"]), "adhd": describe_task([], ["motion", "sex"])}
    lines = describe_covariates(assessment)
    assert next(lines) == "Covariates: motion (only for asd). Unavailable: sex."


@pytest.mark.parametrize(("code", "cell_count"), [(999, 1), (9999, 20), (99, 4), (-9, 4), (-1, 1), (2500, 4)])
@pytest.mark.parametrize("form", ["first", "triangle", "array", "table"])
def test_implausible_feature_is_refused_until_declared(form, code, cell_count):
    values = create_features(10 if form == "triangle" else 7)
    values[3 : 3 + cell_count, 2] = code

    def read_values(**keys):
        if form in ("first", "triangle"):
            return create_cohort(scans=values, weights=True, **keys).edges
        frame = pd.DataFrame(values).add_prefix("feature ").assign(participant_id=INDEX)
        inputs = [{"features": frame if form == "table" else values}]
        return create_cohort(inputs=inputs, **keys).inputs["input 2"].edges

    with pytest.raises(InputError, match=rf"(Subject 3|row 4): feature \d is {code},.*data\.missing=\[{code}\]"):
        read_values()
    assert np.isnan(read_values(missing=code)).sum() == cell_count
    assert (read_values(extremes=code) == code).sum() == cell_count


def test_standard_code_in_an_array_is_unknown():
    values = create_features()
    values[3, 2] = -999
    assert np.argwhere(np.isnan(create_cohort(scans=values).edges)).tolist() == [[3, 2]]


@pytest.mark.parametrize("row_count", [30, 300])
def test_skewed_features_are_accepted(row_count):
    rng = np.random.default_rng(0)
    size = (2 * row_count, 100)
    values = np.hstack(
        [
            rng.lognormal(0, 2, size),
            rng.lognormal(2, 1, size).round(),
            rng.exponential(500, size) * (rng.random(size) < 0.2),
            rng.standard_t(3, size),
            rng.poisson(0.1, size),
            rng.choice([-1, 1], size, p=[0.1, 0.9]),
            rng.integers(85, 101, size),
        ]
    )
    locations = [""] * row_count
    training = clean_features(values[:row_count], (), locations, None, None)
    check_limits(values[row_count:].astype(np.float32), compute_limits(training), (), locations, None, "")


def test_saved_model_refuses_a_code_in_one_new_subject(tmp_path):
    design = neuromtl.Design("pearson", "ridge", {"name": "kfold", "folds": 2}, stability=False)
    model = neuromtl.load_model(neuromtl.run_study(create_cohort(), design, tmp_path, report=False).path)
    row = create_features()[0]
    row[2] = 999
    with pytest.raises(InputError, match="feature 3 is 999, far from the model's training values"):
        model.predict(row)
    row[2] = np.nan
    assert np.isfinite(model.predict(row)).all(axis=None)
