import os
import subprocess
import sys
from types import ModuleType

import joblib
import numpy as np
import pytest
from sklearn.feature_selection import SelectKBest, f_classif
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from neuromtl import Design
from neuromtl.sklearn_objects import convert_to_json
from tests.studies import create_small_cohort, run_study

IMPORTS = """
import functools
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import make_scorer
from sklearn.pipeline import make_pipeline
"""
#: Each defines ``result``, whose behaviour depends on the number in place of N.
SOURCES = {
    "closure": "result = (lambda stop: lambda x: x[:, :stop])(N)",
    "default": "def result(x, stop=N): return x[:, :stop]",
    "keyword_default": "def result(x, *, stop=N): return x[:, :stop]",
    "nested_code": "def result(x): return (lambda: [v * N for v in x if v in {'a', 'b', 'c'}])()",
    "partial_argument": "result = functools.partial(lambda x, k: x * k, k=N)",
    "partial_function": "def scale(x, k): return x * k * N\nresult = functools.partial(scale, k=1)",
    "global": "MASK = {'a', 'b', 'c'}, np.arange(N)\ndef result(x): return x[MASK[1]]",
    "helper": "def helper(x): return helper(x - N) if x else 0\ndef result(x): return helper(x)",
    "cached_helper": "@functools.cache\ndef helper(): return N\ndef result(x): return helper()",
    "bound_method": "class A:\n def f(self, x): return x * self.k\na = A()\na.k = N\nresult = a.f",
    "callable_state": "class A:\n def __call__(self, x): return x * self.k\nresult = A()\nresult.k = N",
    "callable_code": "class A:\n def __call__(self, x): return x * N\nresult = A()",
    "estimator": "class A(BaseEstimator):\n def transform(self, x): return x * N\nresult = make_pipeline(A())",
    "base_class": "class A(BaseEstimator):\n @property\n def k(self): return N\nclass B(A): pass\nresult = B()",
    "scorer": "result = make_scorer(lambda y, p: N)",
    "distribution": "from scipy.stats import loguniform\nresult = loguniform(1, N)",
    "long_list": "result = [lambda x: N] * 20",
}


def describe_source(source):
    namespace = {"__name__": "__main__"}
    exec(IMPORTS + source, namespace)
    return convert_to_json(namespace["result"])


@pytest.mark.parametrize("name", SOURCES)
def test_identity_changes_with_behaviour_and_not_with_line_numbers(name):
    source = SOURCES[name].replace("N", "3")
    assert describe_source(source) == describe_source("\n\n" + source)
    assert describe_source(source) != describe_source(SOURCES[name].replace("N", "4"))


def test_identity_is_stable_across_processes():
    sources = [IMPORTS + source.replace("N", "3") for source in SOURCES.values()]
    script = (
        f"from neuromtl.sklearn_objects import convert_to_json\nfor source in {sources!r}:\n"
        " namespace = {'__name__': '__main__'}; exec(source, namespace); print(convert_to_json(namespace['result']))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": "7"}, text=True
    )
    assert output.splitlines() == [str(describe_source(source)) for source in sources]


def test_identity_covers_a_helper_module():
    module = ModuleType("user_helpers")
    identities = set()
    for stop in (3, 4):
        module.stop = stop
        identities.add(convert_to_json(lambda x: x[: module.stop]))
    assert len(identities) == 2


def test_identity_covers_a_frozen_estimators_state():
    first, second = (FrozenEstimator(Ridge().fit(np.eye(3), [0, 1, y])) for y in (2, 3))
    assert convert_to_json(first) != convert_to_json(second)


def test_library_objects_keep_their_recorded_identity():
    code = f_classif.__code__
    digest = joblib.hash((code.co_code, repr(code.co_consts), code.co_names))[:8]
    assert convert_to_json(SelectKBest()) == {"SelectKBest": {"k": 10, "score_func": f"f_classif {digest}"}}
    for value in (np.arange(30), np.log1p, np.float32, list(range(20))):
        assert convert_to_json(value) == f"{type(value).__name__} {joblib.hash(value)[:8]}"
    assert (
        Design(model=make_pipeline(Ridge())).model.parameters.keys() == make_pipeline(Ridge()).get_params(False).keys()
    )


def test_transformers_that_differ_in_a_closure_get_different_run_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cohort = create_small_cohort(subjects=40)

    def train(start):
        transformer = FunctionTransformer(lambda x: x[:, start : start + 5])
        return run_study(cohort, Design(transformer, "ridge", {"name": "kfold", "folds": 2}, stability=False)).path

    assert train(0) == train(0) != train(5)
