import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from neuromtl.data.sources.synthetic import Synthetic
from neuromtl.models.engine import TrainerSettings
from neuromtl.models.linear.ridge import Ridge
from neuromtl.models.linear.sparse import Centralized, Lasso
from neuromtl.models.networks.mmoe import SharedBottom
from neuromtl.study.fitting.calibration import fit_platt_scaling
from neuromtl.study.folds import KFold
from neuromtl.study.outputs.model_files import load_model
from tests.studies import TINY_NETWORK, compute_predictions, create_small_cohort, create_small_design, run_study


@pytest.mark.parametrize(("relatedness", "min_gain"), [(0.95, 0.05), (0.0, -0.01)])
def test_coupling_is_selected_only_when_it_helps(relatedness, min_gain):
    cohort = Synthetic(subjects=200, features=400, noise_variance=9, relatedness=relatedness).load(None)
    scores = []
    for model in (Centralized(), Lasso()):
        table = compute_predictions(
            cohort, create_small_design(model=model, cv=KFold(folds=5, inner_folds=3), trainer=TrainerSettings())
        )
        scores.append(np.mean([rows["target"].corr(rows["prediction"]) for _, rows in table.groupby("task")]))
    assert scores[0] - scores[1] >= min_gain


def test_a_networks_grid_is_selected_by_the_same_inner_folds(tmp_path):
    model = SharedBottom(learning_rate=(1e-7, 0.02), **TINY_NETWORK)
    design = create_small_design(model=model, cv=KFold(folds=2, inner_folds=2), trainer=TrainerSettings(max_epochs=8))
    selection = run_study(create_small_cohort(subjects=400, effect=4), design, tmp_path).table("selection.tsv")
    assert set(selection[selection["chosen"]]["learning_rate"]) == {0.02}


@pytest.mark.parametrize("model", [Ridge(), Lasso(), Centralized(gamma=(0.6, 0.3))], ids=lambda model: model.name)
def test_linear_models_give_calibrated_probabilities_and_reload(model, tmp_path):
    cohort, new = (create_small_cohort(subjects=400, seed=seed) for seed in (0, 1))
    table = run_study(cohort, create_small_design(model=model), tmp_path).table("predictions.tsv")
    observed_mask = ~np.isnan(new.targets)
    reloaded = load_model(tmp_path).predict_cohort(new)[observed_mask]
    for target, probability in ((table["target"], table["prediction"]), (new.targets[observed_mask], reloaded)):
        assert roc_auc_score(target, probability) > 0.75
        assert log_loss(target, probability) < 0.58


def test_platt_scaling_matches_logistic_regression_and_never_reverses_the_ranking():
    rng = np.random.default_rng(0)
    y = (rng.random(5000) < 0.3).astype(float)
    scores = 0.4 + 0.01 * (y + rng.normal(size=5000))
    reference = LogisticRegression(alpha=0, tol=1e-10).fit(100 * (scores[:, None] - 0.4), y)
    fitted = fit_platt_scaling(
        torch.tensor(np.stack([scores, -scores, 0 * scores])), torch.tensor(y).expand(3, -1)
    ).numpy()
    np.testing.assert_allclose(
        fitted[0, 0] * scores + fitted[0, 1], reference.decision_function(100 * (scores[:, None] - 0.4)), atol=0.01
    )
    assert fitted[1, 0] > 0
    assert fitted[2, 1] == pytest.approx(np.log(y.mean() / (1 - y.mean())), abs=0.01)
