"""Columns of the participants table as covariates, from parsing to prediction."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from neuromtl import Cohort, Design, load_model
from neuromtl.data.simulated import Simulated
from neuromtl.errors import InputError
from neuromtl.features.covariates import Confounds
from neuromtl.features.pearson import Pearson
from neuromtl.study.outputs.value_ranges import summarize_metadata
from neuromtl.study.predict import evaluate_model
from neuromtl.study.preparation import compute_study_digest, prepare_study
from tests.studies import compute_predictions, run_study

COUNT = 90
CV = {"name": "column", "column": "fold", "inner_folds": 2}
ADJUSTED = Pearson(combat=True, keep=("drug",), confounds=("iq", "drug"), covariates=("scanner",))


def create_data(seed=0):
    """Return 8 tabular features, of which the first measures IQ, and a table whose ``score`` is IQ plus noise."""
    rng = np.random.default_rng(seed)
    iq = rng.normal(100, 15, COUNT).round()
    table = pd.DataFrame(
        {
            "participant_id": [f"s{seed}-{index}" for index in range(COUNT)],
            "IQ": iq,
            "score": iq + rng.normal(0, 8, COUNT),
            "drug": rng.choice(["none", "SSRI", "lithium"], COUNT),
            "scanner": rng.choice([1, 2, 7], COUNT),
            "site": rng.choice(["a", "b"], COUNT),
            "fold": np.arange(COUNT) % 3,
        }
    )
    x = rng.normal(size=(COUNT, 8))
    x[:, 0] += (iq - 100) / 4
    return x, table


def create_cohort(x, table, **keys):
    return Cohort.from_arrays(x, table, **{"target": "score", "site": "site", **keys})


def test_kinds_and_missing_codes_are_inferred_and_printed():
    x, table = create_data()
    table.loc[:2, "IQ"] = -9999, -999, -1
    table["row"] = table["scanner"]
    cohort = create_cohort(x, table, covariates=["iq", "drug", "scanner", "row:numeric"], missing=[-1])
    np.testing.assert_array_equal(cohort.subjects["covariate:iq"], [np.nan] * 3 + table["IQ"][3:].tolist())
    assert cohort.subjects["row"].tolist() == list(range(COUNT))
    notes = " ".join(cohort.notes)
    assert "IQ is numeric, and unknown in 3 of 90" in notes
    assert "scanner is categorical (1, 2, 7). To change its kind, list it as scanner:numeric." in notes
    assert "row is numeric" in notes
    assert "covariate:fold" in Simulated(subjects=40, regions=8, volumes=20, covariates=("fold",)).load().subjects


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("absent", None, "or a column of the table"),
        ("dose", [999, *range(COUNT - 1)], "data.missing=999"),
        ("dose", ["high", *range(COUNT - 1)], "not a number"),
        ("dose", [""] * COUNT, "no subject has a value"),
        ("note", [f"n{index}" for index in range(COUNT)], "90 categories"),
        ("volumes", range(COUNT), "Rename the column"),
        ("imaging", range(COUNT), "Rename the column"),
    ],
)
def test_invalid_columns_are_refused(name, values, message):
    x, table = create_data()
    with pytest.raises(InputError, match=message):
        create_cohort(x, table if values is None else table.assign(**{name: values}), covariates=[name])


@pytest.mark.parametrize("key", ["confounds", "covariates", "keep"])
@pytest.mark.parametrize(
    ("target", "name"),
    [("score", "score"), ("score", "cube"), ("score", "band"), ("dx", "subtype"), ("dx", "severity")],
)
def test_features_refuse_a_column_that_reveals_the_target(key, target, name):
    x, table = create_data()
    is_case = np.arange(COUNT) % 2
    table = table.assign(
        dx=is_case,
        cube=table["score"] ** 3,
        band=pd.qcut(table["score"], 3, labels=["middle", "high", "low"]),
        subtype=np.where(is_case | (table.index == 0), table["drug"], "control"),
        severity=table["IQ"].where(is_case == 1),
    )
    design = Design(Pearson(combat=key == "keep", **{key: (name,)}), "ridge", CV)
    with pytest.raises(InputError, match="would leak test labels"):
        prepare_study(create_cohort(x, table, target=target, positive=1 if target == "dx" else None), design)


@pytest.fixture(scope="module")
def source_runs(tmp_path_factory):
    """Return a run whose features read IQ, and a run that reads IQ only through borrowing from it."""
    design = Design(Pearson(covariates=("iq",)), "centralized_ridge", CV, stability=False)
    direct = run_study(create_cohort(*create_data(1)), design, tmp_path_factory.mktemp("direct")).path
    design = replace(design, features=Pearson(), pretrained=direct)
    return direct, run_study(create_cohort(*create_data(2)), design, tmp_path_factory.mktemp("indirect")).path


def test_borrowing_refuses_a_source_model_that_reads_the_target(source_runs):
    for path in source_runs:
        design = Design(Pearson(), "centralized_ridge", CV, pretrained=path)
        with pytest.raises(InputError, match="read each subject's iq, which determines a target"):
            prepare_study(create_cohort(*create_data(3), target="IQ"), design)


def test_a_source_models_covariate_is_in_the_card_and_is_imputed_with_a_warning(source_runs):
    assert "read each subject's iq" in (source_runs[1] / "model/model_card.md").read_text("utf-8")
    with pytest.warns(UserWarning, match="uses iq, which is unknown for 90 subjects"):
        load_model(source_runs[1]).predict(create_data(3)[0])


def test_a_model_stores_no_range_of_a_covariate_that_few_subjects_have():
    x, table = create_data()
    cohort = create_cohort(x, table.assign(dose=pd.Series([2.5, 7.5])), covariates=["iq", "dose"])
    assert list(summarize_metadata(cohort)) == ["covariate:iq"]


def test_confound_regression_equals_least_squares_and_ignores_new_categories():
    x, table = create_data()
    subjects = create_cohort(x, table, covariates=["iq", "drug"]).subjects
    step = Confounds(("iq", "drug"))
    state = step.learn(torch.tensor(x[:60]), subjects[:60])
    design = np.column_stack([table["IQ"], pd.get_dummies(table["drug"])]).astype(float)
    expected = x - design @ np.linalg.lstsq(design[:60], x[:60])[0] + x[:60].mean(0)
    np.testing.assert_allclose(step.apply(state, torch.tensor(x), subjects), expected, atol=1e-9)
    unseen = subjects.assign(**{"covariate:iq": np.nan, "covariate:drug": "other"})
    np.testing.assert_allclose(step.apply(state, torch.tensor(x), unseen), x)


def test_a_test_subjects_covariates_change_the_digest_but_no_other_prediction_in_its_fold():
    x, table = create_data()
    changed = table.copy()
    changed.loc[[0, 3, 6], ["IQ", "drug", "scanner"]] = 150, "new", 9
    design = Design(ADJUSTED, "ridge", CV, stability=False)
    cohorts = [create_cohort(x, item) for item in (table, changed)]
    assert len({compute_study_digest(*prepare_study(cohort, design)) for cohort in cohorts}) == 2
    before, after = (compute_predictions(cohort, design).set_index("subject")["prediction"] for cohort in cohorts)
    others = table["participant_id"][9::3]
    np.testing.assert_allclose(before[others], after[others], atol=1e-9)
    assert before["s0-0"] != after["s0-0"]


def test_a_target_that_is_a_covariate_in_disguise_is_named(tmp_path):
    x, table = create_data()
    table["copy"] = np.exp(table["score"] / 100)
    edges = np.tanh(np.hstack([x, np.random.default_rng(1).normal(size=(COUNT, 7))]) / 10)
    cohort = create_cohort(edges, table, covariates=["iq", "drug", "copy", "score"])
    run = run_study(cohort, Design("pearson", "ridge", CV, stability=False), tmp_path)
    assessment = run.read_results().assessment["score"]
    findings = {finding.kind: finding.text for finding in assessment.findings}
    assert assessment.covariates.used == ["site", "IQ", "drug"]
    assert assessment.covariates.is_target == ["copy", "score"]
    assert "is copy in disguise" in findings["disguised_target"]
    assert "only IQ" in findings["only_IQ"]
    assert "depend on IQ (" in findings["confounded"]
    summary = run.table("covariates.tsv")
    assert summary["mean"][0] == pytest.approx(table["IQ"].mean())
    assert summary.set_index("level")["count"]["ssri"] == (table["drug"] == "SSRI").sum()


def test_a_saved_model_reads_covariates_as_in_training(tmp_path):
    run_study(create_cohort(*create_data()), Design(ADJUSTED, "ridge", CV, stability=False), tmp_path / "run")
    model = load_model(tmp_path / "run")
    x, table = create_data(1)
    facts = table[["IQ", "drug", "scanner", "site"]]
    predicted = model.predict(x, facts=facts)["score"].to_numpy()
    evaluation = evaluate_model(model, create_cohort(x, table), tmp_path / "evaluation", permutations=0)
    np.testing.assert_allclose(evaluation.table("predictions.tsv")["prediction"], predicted, rtol=1e-5)
    assert "covariate scanner" in set(model.explain(x, facts=facts).terms["term"])
    assert not np.allclose(model.predict(x, facts=facts.assign(IQ=100))["score"], predicted)
    with pytest.warns(UserWarning, match="drug, which is unknown for 90 subjects.*lithium, none, ssri"):
        model.predict(x, facts=facts.assign(drug="other"))
    with pytest.raises(InputError, match="far outside"):
        model.predict(x, facts=facts.assign(IQ=1000))
