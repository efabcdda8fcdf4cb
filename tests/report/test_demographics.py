"""The demographics table against pandas and scipy, and the methods paragraph against what a study used."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from neuromtl.data.cohort import Cohort
from neuromtl.report.reading import Run
from neuromtl.report.sections.demographics import build_demographics_section
from neuromtl.report.sections.methods import build_study_methods
from neuromtl.study.design import Design
from neuromtl.study.folds import KFold
from neuromtl.study.outputs.demographics import create_demographics_table
from tests.studies import create_small_cohort, run_study

CV = KFold(folds=3, inner_folds=2)


def test_the_table_agrees_with_pandas_and_scipy():
    cohort = create_small_cohort()
    cohort.subjects.loc[:3, "age"] = np.nan
    table = create_demographics_table(cohort).query("task == 'asd'").set_index(["site", "class"])
    subjects = cohort.subjects.assign(case=cohort.targets[:, 0]).dropna(subset="case")
    for site, site_rows in [("", subjects), *subjects.groupby("site")]:
        cases, controls = site_rows[site_rows["case"] == 1], site_rows[site_rows["case"] == 0]
        for name, group in (("", site_rows), ("cases", cases), ("controls", controls)):
            expected = [len(group), group["age"].count(), group["age"].mean(), group["age"].std(), group["sex"].sum()]
            actual = table.loc[(site, name), ["subjects", "age_known", "age_mean", "age_sd", "males"]]
            assert actual.tolist() == pytest.approx(expected)
        welch = stats.ttest_ind(cases["age"].dropna(), controls["age"].dropna(), equal_var=False)
        assert table.loc[(site, ""), "age_p"] == pytest.approx(welch.pvalue)
        if site_rows["sex"].nunique() == 2:
            fisher = stats.fisher_exact(pd.crosstab(site_rows["case"], site_rows["sex"]))
            assert table.loc[(site, ""), "sex_p"] == pytest.approx(fisher.pvalue)


def test_a_site_of_one_subject_discloses_only_its_count():
    cohort = create_small_cohort(target="age")
    cohort.subjects.loc[0, "site"] = "alone"
    (row,) = create_demographics_table(cohort).query("site == 'alone'").to_dict("records")
    assert {key for key, value in row.items() if pd.notna(value) and not key.endswith("_known")} == {
        "task",
        "site",
        "class",
        "subjects",
    }


def test_a_continuous_target_has_a_row_for_each_site_and_no_test(tmp_path):
    cohort = create_small_cohort(target="age")
    overall, sites, *_ = build_demographics_section(
        Run(run_study(cohort, Design("pearson", "ridge", CV, stability=False), tmp_path))
    )
    assert [row[0] for row in overall.rows] == ["Subjects", "Age", "Male", "Mean FD, mm"]
    assert {row[0]: int(row[1]) for row in sites.rows} == cohort.subjects["site"].value_counts().to_dict()
    assert "p" not in [*overall.headings, *sites.headings]


def run_array_study(scans, directory, **keys):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"subject": [f"s{n}" for n in range(60)], "dx": ["a", "b", "c"] * 20})
    table["age"] = random.uniform(8, 30, 60).round(1)
    cohort = Cohort.from_arrays(scans, table, **keys)
    return table, Run(run_study(cohort, Design(cv=CV, stability=False), directory))


@pytest.fixture(scope="module")
def series():
    random = np.random.default_rng(1)
    return random.standard_normal((60, 50, 8)) * np.geomspace(0.5, 3, 8)


def test_three_classes_have_a_column_each_and_the_methods_name_every_view(series, tmp_path):
    table, run = run_array_study(series, tmp_path, tasks=[{"name": "dx", "column": "dx", "kind": "multiclass"}])
    block, ages = next(build_demographics_section(run)), table.groupby("dx")["age"]
    assert block.headings == ["dx", "a", "b", "c", "All", "p"]
    assert block.rows[1][1] == f"{ages.mean()['a']:.1f} ({ages.std()['a']:.1f})"
    assert block.rows[1][-1] == f"{stats.f_oneway(*(class_ages for _, class_ages in ages)).pvalue:.3f}"
    text = next(build_study_methods(run)).text
    for phrase in ("time series of 8 regions", "5 views", "autocorrelation", "log standard", "Platt", "alpha was"):
        assert phrase in text
    assert not set("[]{}") & set(text)


def test_the_methods_name_no_view_that_requires_time_series_when_given_matrices(series, tmp_path):
    matrices = np.stack([np.corrcoef(scan.T) for scan in series])
    thickness = {"features": np.random.default_rng(2).standard_normal((60, 5))}
    text = next(build_study_methods(run_array_study(matrices, tmp_path, target="age", inputs=[thickness])[1])).text
    assert all(phrase in text for phrase in ("2 inputs", "supplied matrix", "3 views", "table of 5 features"))
    assert not any(phrase in text for phrase in ("autocorrelation", "every volume", "Platt", "coupling", "["))
