import numpy as np
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from neuromtl import CentralizedRegressor, MMoEClassifier
from tests.models.regressions import create_regression

SMALL_NETWORK = {
    "experts": 2,
    "hidden": 16,
    "tower": (16, 8),
    "learning_rate": 0.02,
    "max_epochs": 10,
    "random_state": 0,
}


@pytest.mark.parametrize(
    "estimator", [CentralizedRegressor(gamma=0.1), MMoEClassifier(**SMALL_NETWORK)], ids=["centralized", "mmoe"]
)
def test_scikit_learns_estimator_checks_pass(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}


def test_a_search_routes_task_through_a_pipeline():
    x, y, task = create_regression((90, 70), 10)
    names = np.array(["male", "female"])[task]
    grid = {"centralizedregressor__gamma": [0.5, 100], "centralizedregressor__coupling": [0, 50]}
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(make_pipeline(StandardScaler(), CentralizedRegressor()), grid, cv=KFold(3))
        search.fit(x, y, task=names)
        assert search.score(x, y, task=names) > 0.8
    assert search.best_params_["centralizedregressor__gamma"] == 0.5
    assert search.best_estimator_[-1].tasks_.tolist() == ["female", "male"]


def test_the_classifier_learns_opposite_rules_for_two_tasks():
    x, _, task = create_regression((200, 200), 4)
    y = np.where((x[:, 0] > 3) == task, "case", "control")
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(
            make_pipeline(StandardScaler(), MMoEClassifier(**SMALL_NETWORK)), {"mmoeclassifier__dropout": [0.1]}, cv=2
        )
        assert search.fit(x, y, task=task).best_score_ > 0.85
        assert search.best_estimator_.predict_proba(x, task=task).shape == (400, 2)


def test_a_missing_or_unknown_task_is_refused():
    x, y, task = create_regression((20, 20), 4)
    model = CentralizedRegressor().fit(x, y, task)
    with pytest.raises(ValueError, match="needs task="):
        model.predict(x)
    with pytest.raises(ValueError, match="tasks are"):
        model.predict(x, task + 1)
