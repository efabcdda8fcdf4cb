"""``SavedModel.explain``, ``predict`` with several inputs, and each input's contribution and edges in a study."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

from neuromtl import Cohort, Design, InputError, load_model
from neuromtl.report.blocks import Table
from neuromtl.report.reading import Run
from neuromtl.report.sections.input_contributions import build_inputs_section
from neuromtl.study.outputs import saved_model
from tests.paths import FORMATS
from tests.series import TASKS, compute_correlations, create_series_cohort, simulate_scans
from tests.studies import EXACT_TRAINER, TINY_NETWORK, run_study
from tests.study.fitting.test_transfer import create_related_cohort

FOLDS = {"name": "kfold", "folds": 2, "inner_folds": 2}
SERIES, TABLE = simulate_scans(48)
NEW_SERIES = simulate_scans(8, 1)[0][:5]
METADATA = {"site": ["site1", "site2", "site1", "site2", "site1"], "age": 14, "motion": 0.1}


@pytest.fixture(scope="module")
def train_model(tmp_path_factory):
    def train(features, model="centralized_ridge", cohort=None, **options):
        design = Design(features, model, FOLDS, EXACT_TRAINER, stability=False, **options)
        run = run_study(cohort or create_series_cohort(48), design, tmp_path_factory.mktemp("run"))
        return run, load_model(run.path)

    return train


def explain_and_check_sums(model, scans, tolerance=1e-9, **options):
    """Return the explanation, after checking that its tables add up to the output of ``predict``."""
    options["check_resemblance"] = False
    explanation = model.explain(scans, max_rows=None, **options)
    expected = model.predict(scans, **options)
    for task in (task for task in model.scored_tasks if not task.kind.is_multiclass):
        scores = explanation.scores[explanation.scores["task"] == task.title]
        terms = explanation.terms[explanation.terms["task"] == task.title]
        total = scores["baseline"].to_numpy() + terms.groupby("subject")["contribution"].sum().to_numpy()
        values = expected[task.title].to_numpy()
        np.testing.assert_allclose(scores["prediction"], values, rtol=tolerance)
        score = np.log(values / (1 - values)) if task.kind.is_classification else values
        np.testing.assert_allclose(total, score, atol=tolerance * (1 + np.abs(score).max()))
        np.testing.assert_allclose(total + scores["remainder"], score, atol=1e-6)
    keys = ["subject", "task", "input"]
    details = pd.concat([table for table in (explanation.edges, explanation.features) if len(table)])
    np.testing.assert_allclose(
        details.groupby(keys)["contribution"].sum(), explanation.terms.groupby(keys)["contribution"].sum(), atol=1e-9
    )
    return explanation


def test_the_default_model_adds_up_with_all_views_transfer_borrowing_and_its_fallback(train_model):
    source_run, source = train_model("log_views")
    explanation = explain_and_check_sums(source, NEW_SERIES)
    assert set(explanation.terms["term"]) == {"edges", "diagonal", "autocorrelation", "amplitude"}
    assert set(explanation.features["feature"]) == set(source.regions.display_names)
    with pytest.warns(UserWarning, match="edges alone"):
        mixed = explain_and_check_sums(source, [compute_correlations(NEW_SERIES[0]), NEW_SERIES[1]])
    assert list(mixed.terms.query("term == 'amplitude'")["subject"].unique()) == ["scan 2"]

    series = simulate_scans(48, 2)[0]
    cohort = create_series_cohort(48, 2)
    _, model = train_model("log_views", cohort=cohort, pretrained=source_run.path)
    terms = explain_and_check_sums(model, series).terms
    assert terms.query("term == 'pretrained 1: case'")["contribution"].abs().max() > 0.01
    # Relative to the mean training subject, each term averages to zero over the training subjects.
    np.testing.assert_allclose(terms.groupby(["task", "term"])["contribution"].mean(), 0, atol=1e-4)


@pytest.mark.parametrize(
    ("features", "model"),
    [
        ({"name": "pearson", "combat": True, "keep": ["age"], "confounds": ["motion"]}, "ridge"),
        ({"name": "sklearn", "estimator": "SelectKBest", "covariates": ["site", "motion"]}, "centralized_ridge"),
        ({"name": "tangent", "span": False, "shrinkage": [0.1, 0.5]}, "ridge"),
        ({"name": "tangent_views", "span": True}, "centralized_ridge"),
        ({"name": "log_views", "span": True, "covariates": ["age"]}, "centralized_ridge"),
        ("partial", {"name": "sklearn", "estimator": ["StandardScaler", "RidgeClassifier"]}),
    ],
    ids=str,
)
def test_linear_models_add_up_exactly(train_model, features, model):
    _, saved = train_model(features, model, create_series_cohort(48, target="case"))
    terms = explain_and_check_sums(saved, NEW_SERIES, facts=METADATA).terms
    assert {f"covariate {name}" for name in saved.features.covariates} == set(terms["term"][terms["input"].isna()])


def test_an_edge_contributes_its_weight_times_its_difference_from_the_training_mean(train_model, monkeypatch):
    cohort = create_series_cohort(48, target="age", simulated={"dead_fraction": 0})
    regions = replace(cohort.regions, networks=("a",) * 4 + ("b",) * 10)
    run, model = train_model("pearson", cohort=cohort.replace_input(regions=regions))
    upper = np.triu_indices(14, 1)
    scans = NEW_SERIES
    differences = compute_correlations(scans[3])[upper] - cohort.edges.mean(0)
    expected = run.edges.assign(expected=np.nan_to_num(differences) * run.edges["weight"])
    monkeypatch.setattr(saved_model, "MAX_BATCH_VALUE_COUNT", 8 * 91 * 2)
    explanation = model.explain(scans, max_rows=3, check_resemblance=False)

    edges = explanation.edges.query("subject == 'scan 4'")
    largest = expected.sort_values("expected", key=abs, ascending=False).head(3)
    assert edges[["region_1", "region_2"]].to_numpy().tolist() == largest[["region_1", "region_2"]].to_numpy().tolist()
    np.testing.assert_allclose(edges["contribution"], largest["expected"], atol=1e-5)
    between = explanation.networks.query("subject == 'scan 4' and network_1 == 'a' and network_2 == 'b'")
    np.testing.assert_allclose(
        between["contribution"], expected["expected"][(upper[0] < 4) & (upper[1] >= 4)].sum(), atol=1e-4
    )
    np.testing.assert_allclose(explanation.scores["baseline"], cohort.targets.mean(), rtol=1e-5)

    shifted = replace(model, calibration=torch.tensor([[0.5, 3.0]]).double())
    np.testing.assert_allclose(explain_and_check_sums(shifted, scans).scores["baseline"], cohort.targets.mean() / 2 + 3)
    for options, message in [({"tasks": ["iq"]}, "expected some of"), ({"max_rows": 0}, "positive integer")]:
        with pytest.raises(InputError, match=message):
            model.explain(scans, **options)


def test_tabular_features_add_up_and_the_mean_omits_a_locked_test_set(tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 7))
    x[3, 2] = np.nan
    table = pd.DataFrame({"subject": [f"s{index}" for index in range(60)], "y": 3 * x[:, 4] + x[:, 0]})
    train_mask = np.arange(60) < 45
    cohort = Cohort.from_arrays(x, table.assign(part=np.where(train_mask, "train", "test")), target="y")
    holdout = {"name": "holdout", "column": "part", "test": "test"}
    run_study(cohort, Design("log_views", "centralized_ridge", holdout, stability=False), tmp_path)
    features = explain_and_check_sums(load_model(tmp_path), x[train_mask]).features
    contributions = features.groupby("feature")["contribution"]
    assert contributions.std().idxmax() == 4
    np.testing.assert_allclose(contributions.mean(), 0, atol=1e-5)


def test_contributions_include_the_transfer_between_targets_and_each_class_has_its_own(train_model):
    cohort = create_related_cohort()
    run, model = train_model("log_views", cohort=cohort)
    assert run.table("transfer.tsv")["final_contribution"].abs().max() > 0.05
    scores = explain_and_check_sums(model, cohort.edges[:5]).scores
    assert scores["remainder"].abs().max() < 1e-9
    classes = [task.title for task in model.tasks if task.name == "stage"]
    probabilities = expit(model.explain(cohort.edges[:5], tasks=classes).scores["score"].to_numpy()).reshape(5, 3)
    expected = model.predict(cohort.edges[:5])[classes]
    np.testing.assert_allclose(probabilities / probabilities.sum(1, keepdims=True), expected)
    subset = model.explain(cohort.edges[:5], tasks=[classes[2], classes[0]]).scores
    np.testing.assert_allclose(subset["prediction"].to_numpy().reshape(5, 2), expected[[classes[2], classes[0]]])
    np.testing.assert_allclose(subset["remainder"], 0, atol=1e-9)


@pytest.mark.parametrize("model", [{"name": "mmoe", "experts": 2, **TINY_NETWORK}, "kernel_ridge"], ids=str)
def test_integrated_gradients_leave_a_small_remainder(train_model, model):
    scores = explain_and_check_sums(train_model("pearson", model)[1], NEW_SERIES, tolerance=1e-2).scores
    assert scores["remainder"].abs().max() < 0.05 * (scores["score"] - scores["baseline"]).abs().max()


@pytest.mark.parametrize(
    ("features", "model", "message"),
    [
        ({"name": "sklearn", "estimator": "PCA"}, "centralized_ridge", "transforms them into others"),
        ("pearson", {"name": "sklearn", "estimator": "DecisionTreeClassifier"}, "neither weights nor gradients"),
    ],
)
def test_a_model_without_contributions_by_edge_is_refused(train_model, features, model, message):
    _, saved = train_model(features, model, create_series_cohort(48, target="case"))
    with pytest.raises(InputError, match=message):
        saved.explain(NEW_SERIES, check_resemblance=False)


@pytest.mark.parametrize("run", sorted(FORMATS.glob("*/*/config.yaml")), ids=lambda path: "/".join(path.parts[-3:-1]))
def test_a_model_of_an_earlier_format_is_explained_or_gives_the_reason(run):
    model = load_model(run.parent)
    expected = json.loads((run.parents[1] / "expected.json").read_text())
    scans = np.array(expected.get("matrices") or expected["series"])
    needs_means = model.source_models or (model.features.name == "log_views" and not model.features.span)
    if model.model.reads_series or (needs_means and int(run.parents[1].name) < 4):
        with pytest.raises(InputError, match="earlier format does not store" if needs_means else "reads time series"):
            model.explain(scans, facts=expected["facts"])
    else:
        explain_and_check_sums(model, scans, tolerance=1e-2, facts=expected["facts"])


class TestSeveralInputs:
    """Only one edge of the second input carries the target."""

    rng = np.random.default_rng(0)
    second = rng.normal(size=(48, 80, 6))
    strength = rng.uniform(-1, 1, 48)
    second[..., 4] += strength[:, None] * second[..., 1]
    thickness = pd.DataFrame(rng.normal(size=(48, 2)), columns=["left", "right"])

    @pytest.fixture(scope="class")
    @classmethod
    def study(cls, tmp_path_factory):
        table = TABLE.assign(age=20 + 5 * cls.strength + cls.rng.normal(size=48) / 2)
        inputs = [cls.second, {"features": cls.thickness}]
        cohort = Cohort.from_arrays(SERIES, table, inputs=inputs, tasks=TASKS)
        run = run_study(cohort, Design("log_views", "centralized_ridge", FOLDS), tmp_path_factory.mktemp("inputs"))
        return cohort, run, load_model(run.path)

    def test_predict_and_explain_use_every_input(self, study):
        cohort, _, model = study
        inputs = [{"scans": self.second}, self.thickness[["right", "left"]]]
        np.testing.assert_allclose(model.predict(SERIES, inputs=inputs), model.predict_cohort(cohort), atol=1e-4)
        explanation = explain_and_check_sums(model, SERIES, inputs=inputs)
        assert set(explanation.features.query("input == 3")["feature"]) == {"left", "right"}
        edges = explanation.edges.query("task == 'age'").groupby(["input", "region_1", "region_2"])["contribution"]
        names = model.secondary_inputs[0].regions.display_names
        assert edges.std().idxmax() == (2, names[1], names[4])
        for incomplete in ([], inputs[:1]):
            with pytest.warns(UserWarning, match="48 subjects lack a view or an input"):
                model.predict(SERIES, inputs=incomplete)

    def test_invalid_inputs_are_refused(self, study):
        second, thickness = self.second, self.thickness
        for inputs, message in [
            (second, "expected a list"),
            ([second, thickness, second], "takes 2 besides"),
            ([second[:3], thickness], r"Input 2 \(inputs\[0\]\): it has 3 subjects"),
            ([SERIES, thickness], "Input 2"),
            ([{"features": thickness}, second], "expected 'scans'"),
            ([second, thickness[["left"]]], "lacks: .*right"),
            ([second, thickness.assign(participant_id=range(48))], "ID column"),
            ([second, thickness.assign(left="thin")], "table of numbers"),
            ([second, thickness.assign(left=9999.0)], "9999"),
        ]:
            with pytest.raises(InputError, match=message):
                study[2].predict(SERIES, inputs=inputs)

    def test_the_study_reports_each_inputs_contribution_and_edges(self, study):
        cohort, run, _ = study
        first, second, third = run.read_results().assessment["age"].inputs
        assert second.score.exceeds(0.5) and second.gain.exceeds(0)
        assert not first.gain.exceeds(0) and not third.gain.exceeds(0)
        assert sum(item.variance_fraction for item in (first, second, third)) == pytest.approx(1)

        table = run.table("input_edges.tsv").query("task == 'age'")
        assert list(table.query("input == 3")["feature"]) == ["left", "right"]
        names = list(cohort.inputs.values())[1].regions.display_names
        edges = table.query("input == 2")
        for column in ("weight", "pattern", "pattern_half_1", "pattern_half_2"):
            assert tuple(edges.loc[edges[column].idxmax(), ["region_1", "region_2"]]) == (names[1], names[4])
        assert len(run.edges) == 2 * 91

        contributions, *tables = (block for block in build_inputs_section(Run(run)) if isinstance(block, Table))
        assert len(contributions.rows) == 6
        assert tables[2].rows[0][:2] == [names[1], names[4]]
        assert tables[3].headings == ["Feature", "Pattern"]
