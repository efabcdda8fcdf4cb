"""Studies of people with several scans: scores within people, and change from baseline as a target."""

import numpy as np
import pandas as pd
import pytest

from neuromtl import Cohort, Design
from neuromtl.errors import InputError
from neuromtl.report.reading import Run
from neuromtl.report.sections.methods import build_study_methods
from neuromtl.report.sections.visits import build_visits_section
from neuromtl.tracking.privacy import Disclosure
from neuromtl.tracking.scores import get_final_scores
from tests.studies import run_study

DESIGN = Design("pearson", {"name": "ridge", "alpha": 1.0}, {"name": "kfold", "folds": 3}, stability=False)


def create_visit_cohort(change, seed=0, **keys):
    """Return 30 people with 3 visits. Features follow a person's mean score, and with ``change`` its deviations."""
    generator = np.random.default_rng(seed)
    persons = np.repeat(np.arange(30), 3)
    level = generator.normal(size=30)[persons]
    state = generator.normal(size=90) / 2
    x = (level + change * state)[:, None] + generator.normal(size=(30, 8))[persons] + generator.normal(size=(90, 8)) / 2
    table = pd.DataFrame({"participant_id": persons, "session": [1, 2, 3] * 30, "score": level + state})
    return Cohort.from_arrays(x, table, **keys or {"target": "score"})


@pytest.mark.parametrize(("change", "expected_kind"), [(1, "within_people"), (0, "not_within_people")])
def test_change_within_people_is_reported_only_where_it_is_planted(change, expected_kind, tmp_path):
    run = run_study(create_visit_cohort(change), DESIGN, tmp_path)
    results = run.read_results()
    assessment = results.assessment["score"]
    assert assessment.visits.between.exceeds(0)
    assert expected_kind in [finding.kind for finding in assessment.findings]
    assert [row[3:] for row in next(build_visits_section(Run(run))).rows] == [["30", "90"]] * 3
    methods = next(build_study_methods(Run(run))).text
    assert "ICC(1,1)" in methods and "brain-age gap" not in methods
    logged = get_final_scores(results, Disclosure.from_run(run, 10))
    assert logged["visits/score/within_low"] == assessment.visits.within.low


def test_a_baseline_scan_and_its_later_visits_are_in_one_fold(tmp_path):
    cohort = create_visit_cohort(1, tasks=[{"column": "score"}, {"column": "score", "change": True}])
    predictions = run_study(cohort, DESIGN, tmp_path).predictions
    assert predictions["task"].value_counts().to_dict() == {"score": 90, "score_change": 30}
    assert (predictions.groupby(predictions["subject"].str.partition("_")[0])["fold"].nunique() == 1).all()


def read_changes(labels, column="session", **keys):
    """Return the change by subject ID, for four people whose rows have the three ``labels``."""
    scores = [[1.5, 3, 7], [2, 5.5, np.nan], [np.nan, 4, 6], [8, np.nan, 4.5]]
    table = pd.DataFrame(
        {
            "participant_id": np.repeat(list("abcd"), 3),
            "session": ["x", "y", "z"] * 4,
            column: labels * 4,
            "score": np.ravel(scores),
        }
    )
    features = np.random.default_rng(0).normal(size=(12, 4))
    cohort = Cohort.from_arrays(features, table, tasks=[{"column": "score", "change": True, **keys}])
    np.testing.assert_allclose(cohort.edges, features[cohort.subjects["row"]], rtol=1e-6)
    return dict(zip(cohort.subjects["row"], cohort.targets[:, 0], strict=True))


@pytest.mark.parametrize(
    ("labels", "keys", "expected"),
    [
        (["ses-1", "ses-2", "ses-10"], {}, {0: 5.5, 3: 3.5, 9: -3.5}),
        ([3, 2, 1], {}, {2: -5.5, 8: -2, 11: 3.5}),
        (["pre", "post", "late"], {"visits": ["pre", "post"]}, {0: 1.5, 3: 3.5}),
        ([1, 2, 3], {"filter": "session > 1"}, {1: 4, 7: 2}),
        (["2019-12-31", "2020-02-01", "2020-11-01"], {"visit_column": "date"}, {0: 5.5, 3: 3.5, 9: -3.5}),
    ],
)
def test_the_first_scan_has_the_last_value_minus_the_first(labels, keys, expected):
    assert read_changes(labels, keys.get("visit_column", "session"), **keys) == expected


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        (["pre", "post", "late"], {}, "no certain order"),
        (["baseline", 1, 2], {}, "no certain order"),
        ([31012020, 15022020, 20032020], {}, "no certain order"),
        (["01/02/2020", "02/01/2020", "03/03/2020"], {"visit_column": "date"}, "no certain order"),
        ([10, 10, 11], {"visit_column": "years"}, "twice in one person"),
        (["pre", "post", "late"], {"visits": ["pre", "after"]}, "Choose from late, post, pre"),
        ([1, 2, 3], {"filter": "session == 1"}, "no person has a value"),
        ([1, 2, 3], {"cases": 1}, "so it is continuous"),
    ],
)
def test_an_ambiguous_change_is_refused(labels, keys, message):
    with pytest.raises(InputError, match=message):
        read_changes(labels, keys.get("visit_column", "session"), **keys)
