"""Estimates and refusals of large studies, and progress lines."""

from itertools import count

import pytest
from sklearn.model_selection import LeavePOut

from neuromtl import progress
from neuromtl.errors import InputError
from neuromtl.study import workload
from neuromtl.study.design import Design
from neuromtl.study.preparation import prepare_study
from tests.studies import create_small_cohort, create_small_design, run_study

COHORT = create_small_cohort(subjects=60, regions=8)
VALUES = [index / 1000 for index in range(1, 1001)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cv": {"name": "kfold", "repeats": 10**9}}, "cv.repeats=1000000000: .* 1000"),
        ({"ensemble": 10**9}, "ensemble=1000000000: .* 1000"),
        ({"cv": LeavePOut(10)}, "75,394,027,566 splits"),
        ({"model": {"name": "centralized", "gamma": VALUES, "coupling": VALUES}}, "1,000 model.gamma x 1,000 model.c"),
        ({"model": {"name": "mmoe", "hidden": list(range(1, 1001)), "learning_rate": VALUES}}, "1,000,000 candidates"),
        ({"model": {"name": "ridge", "alpha": VALUES}, "permutations": 100_000}, "permutations=100000.* has 0.2 GiB"),
    ],
)
def test_an_infeasible_study_is_refused(keys, message, monkeypatch):
    monkeypatch.setattr(workload, "get_physical_memory", lambda: 2**28)
    with pytest.raises(InputError, match=message):
        prepare_study(COHORT, Design("pearson", **keys))


@pytest.mark.parametrize(("permutation_count", "is_large"), [(10, False), (100_000, True)])
def test_only_a_large_study_is_announced(permutation_count, is_large):
    notes = []
    prepare_study(COHORT, create_small_design(permutations=permutation_count), notes.append)
    assert any("This study is large" in note for note in notes) == is_large


def test_the_estimated_fit_count_and_the_progress_match_a_run(tmp_path, monkeypatch, capsys):
    clock = count(step=20)
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    design = create_small_design(model={"name": "ridge", "alpha": [1, 10]}, permutations=3)
    cohort = COHORT.select_tasks([True] + [False] * (len(COHORT.tasks) - 1))
    cohort, design, splits = prepare_study(cohort, design)
    run = run_study(cohort, design, tmp_path)
    assert workload.estimate_workload(cohort, design, splits, 0).fit_count == run.metrics()["fits"]
    assert capsys.readouterr().err.startswith("Training: ")


def test_progress_lines_are_occasional_and_exclude_resumed_work_from_the_rate(monkeypatch, capsys):
    seconds = 0
    monkeypatch.setattr(progress, "monotonic", lambda: seconds)
    print_progress = progress.ProgressPrinter("Training")
    # Half is restored at once, and the rest takes 500 seconds.
    for seconds in range(501):
        print_progress(0.5 + seconds / 1000)
    assert capsys.readouterr().err.splitlines() == [
        "Training: 53.0% after 30 s, about 8 minutes left.",
        "Training: 59.0% after 90 s, about 7 minutes left.",
        "Training: 71.0% after 4 minutes, about 5 minutes left.",
        "Training: 95.0% after 8 minutes, about 50 s left.",
    ]


def test_the_time_left_excludes_the_set_up_before_any_progress(monkeypatch, capsys):
    seconds = 0
    monkeypatch.setattr(progress, "monotonic", lambda: seconds)
    print_progress = progress.ProgressPrinter("Training")
    for seconds in range(60, 70):
        print_progress((seconds - 59) / 50)
    assert capsys.readouterr().err.splitlines() == ["Training: 6.0% after 62 s, about 47 s left."]


def test_slow_progress_gets_a_time_left_only_after_ten_minutes(monkeypatch, capsys):
    seconds = 0
    monkeypatch.setattr(progress, "monotonic", lambda: seconds)
    print_progress = progress.ProgressPrinter("Training")
    for seconds in range(1000):
        print_progress(seconds / 1e6)
    lines = capsys.readouterr().err.splitlines()
    assert lines[-2:] == ["Training: 0.0% after 8 minutes.", "Training: 0.1% after 16 minutes, about 12 days left."]
