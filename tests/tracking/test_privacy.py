"""No logger receives a score of fewer than ten people."""

from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from neuromtl import Cohort, Design
from neuromtl.study.sweep import Job, SweepDirectory
from neuromtl.tracking.job import log_headline
from neuromtl.tracking.privacy import Disclosure
from neuromtl.tracking.wandb import Wandb
from tests.studies import EXACT_TRAINER, TINY_NETWORK, run_study

CV = {"name": "kfold", "folds": 2, "inner_folds": 2}
FIGURES = {"scores", "sites", "roc_calibration", "curves"}


def create_cohort(keys, **columns):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"large": random.normal(size=60), **columns})
    return Cohort.from_arrays(random.normal(size=(60, 30, 5)), table, **keys)


def create_ridge_design(alpha=1.0, cv=CV):
    return Design("pearson", {"name": "ridge", "alpha": alpha}, cv, stability=False, inner_score=True)


def read_csv_logs(directory):
    return pd.concat(map(pd.read_csv, Path(directory).glob("csv/*/metrics.csv")))


def get_logged_files(run, **keys):
    """Return the tables and the figure names that are passed to W&B."""
    (run.path / "figures").mkdir(exist_ok=True)
    for name in FIGURES:
        (run.path / "figures" / f"{name}.png").touch()
    logger, client = Wandb(**keys), mock.Mock()
    logger.log_files(client, run, Disclosure.from_run(run, logger.get_min_people_count()))
    tables = {call.args[0]: call.kwargs["dataframe"] for call in client.log_table.mock_calls}
    return tables, {call.args[0].removeprefix("figures/") for call in client.log_image.mock_calls}


def run_sweep(path, cohort, cv=CV):
    sweep = SweepDirectory(path)
    sweep.initialize()
    for number, alpha in enumerate((1.0, 10.0)):
        run_study(cohort, create_ridge_design(alpha, cv), sweep.get_run(number).path, logger="csv")
        sweep.record_job(Job(number, {"model.alpha": str(alpha)}, None))
    sweep.write_summaries()
    return sweep, log_headline(sweep, "csv")


def test_a_small_task_trained_with_a_large_task_is_in_no_job_headline_table_or_figure(tmp_path):
    part = ["tiny"] * 9 + ["large"] * 51
    sweep, _ = run_sweep(tmp_path, create_cohort({"target": "large", "split_by": "part"}, part=part))
    run = sweep.get_run(0)
    assert run.metrics()["tasks"]["tiny"]["pearson_r"]["mean"] is not None
    for rows, mean_key, task_key in (
        (read_csv_logs(run.path), "test_score", "test/large/pearson_r"),
        (read_csv_logs(tmp_path), "headline/test_score", "headline/large/pearson_r"),
    ):
        assert not [key for key in rows if "tiny" in key]
        assert rows[mean_key].max() == rows[task_key].max()
    tables, figures = get_logged_files(run)
    assert not figures and {task for table in tables.values() for task in table["task"]} == {"large"}
    tables, figures = get_logged_files(run, subjects=True)
    assert figures == FIGURES and set(tables["tables/scores"]["task"]) == {"large", "tiny"}


def test_a_sweep_that_tests_twelve_visits_of_six_people_has_no_headline_to_log(tmp_path):
    cohort = create_cohort(
        {"target": "large", "group": "who"}, who=np.arange(60) // 2, part=["new"] * 12 + ["old"] * 48
    )
    sweep, message = run_sweep(tmp_path, cohort, {"name": "holdout", "column": "part", "test": "new", "inner_folds": 2})
    assert sweep.read_summary()["groups"][0]["headline"]
    assert not message and not (tmp_path / "csv").exists()
    assert not [key for key in read_csv_logs(tmp_path / "0") if "large" in key or "score" in key]


@pytest.mark.parametrize("group_size", [9, 10])
def test_a_small_class_or_site_is_not_scored_separately(tmp_path, group_size):
    group_mask = np.arange(60) < group_size
    cohort = create_cohort(
        {"target": "case", "site": "site"}, case=group_mask.astype(int), site=np.where(group_mask[::-1], "a", "b")
    )
    run = run_study(cohort, create_ridge_design(), tmp_path, logger="csv")
    keys, (tables, figures) = set(read_csv_logs(tmp_path)), get_logged_files(run)
    assert "test/case/auroc" in keys
    assert {f"test/case/{key}" in keys for key in ("sensitivity", "sensitivity_low", "accuracy")} == {group_size == 10}
    assert (set(tables["tables/scores"]["metric"]) == {"auroc"}) == (group_size == 9)
    assert figures == (FIGURES if group_size == 10 else {"scores", "curves"})


def test_the_loss_of_a_few_validation_subjects_is_not_logged(tmp_path):
    model = {"name": "shared_bottom", **TINY_NETWORK, "patience": 1, "validation": 0.2}
    design = Design("pearson", model, CV, EXACT_TRAINER, stability=False)
    run = run_study(create_cohort({"target": "large"}), design, tmp_path, logger="csv")
    assert "validation_loss" in set(run.table("curves.tsv")["curve"])
    keys = set(read_csv_logs(tmp_path))
    assert {"train/loss", "curves/train_loss/mean"} <= keys and not [key for key in keys if "val" in key]
