from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk

from neuromtl.errors import InputError
from neuromtl.features.gbfs import GBFS
from neuromtl.models.engine import TrainerSettings
from neuromtl.models.networks.mmoe import MMoE
from neuromtl.statistics.metrics import compute_metrics, summarise_metrics
from neuromtl.statistics.results import MetricSummary
from neuromtl.study.fitting import chunks
from neuromtl.study.folds import KFold
from neuromtl.study.outputs.model_files import load_model
from neuromtl.study.preparation import prepare_study
from neuromtl.tasks import Task
from tests.studies import TINY_NETWORK, compute_predictions, create_small_cohort, create_small_design, run_study

COHORT = create_small_cohort()
DESIGN = create_small_design(features=GBFS(alpha=1.5, neighbours=1), cv=KFold(folds=3, repeats=2))


def test_results_are_independent_of_the_chunk_size():
    unchunked, single = (compute_predictions(COHORT, DESIGN, memory_gb=memory) for memory in (1, 1e-9))
    pd.testing.assert_frame_equal(unchunked, single, rtol=0, atol=1e-12)


def test_results_depend_on_the_seed_and_are_reproducible():
    first, repeated, other = (
        compute_predictions(COHORT, create_small_design(seed=seed))["prediction"] for seed in (0, 0, 1)
    )
    assert first.equals(repeated)
    assert not np.allclose(first, other)


def test_shuffled_labels_score_at_chance_and_true_labels_do_not():
    cohort = create_small_cohort(subjects=600, regions=40)
    design = create_small_design(
        features=GBFS(alpha=3, neighbours=0),
        model=MMoE(experts=2, learning_rate=0.01, **{**TINY_NETWORK, "batch_size": 64}),
        cv=KFold(folds=5),
        trainer=TrainerSettings(max_epochs=15),
    )
    shuffled = cohort.targets.copy()
    for column in shuffled.T:
        column[~np.isnan(column)] = np.random.default_rng(0).permutation(column[~np.isnan(column)])
    true, null = (
        compute_predictions(replace(cohort, targets=targets), design) for targets in (cohort.targets, shuffled)
    )
    assert sk.roc_auc_score(true["target"], true["prediction"]) > 0.75
    assert sk.roc_auc_score(null["target"], null["prediction"]) == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("scale", [0.1, 3, 60])
def test_binary_metrics_equal_scikit_learns(scale):
    rng = np.random.default_rng(1)
    y = (rng.random(300) < 0.3).astype(float)
    p = torch.tensor(scale * (y - 0.5 + rng.normal(size=300).round(1))).sigmoid().numpy()
    expected = {
        "accuracy": sk.accuracy_score(y, p > 0.5),
        "balanced_accuracy": sk.balanced_accuracy_score(y, p > 0.5),
        "sensitivity": sk.recall_score(y, p > 0.5),
        "specificity": sk.recall_score(y, p > 0.5, pos_label=0),
        "auroc": sk.roc_auc_score(y, p),
    }
    assert compute_metrics(Task("t", "binary"), pd.DataFrame({"target": y, "prediction": p})) == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_continuous_metrics_equal_scikit_learns(unit):
    rng = np.random.default_rng(1)
    y = unit * rng.normal(20, 3, 200)
    p = y + unit * rng.normal(size=200)
    expected = {"pearson_r": np.corrcoef(y, p)[0, 1], "mae": sk.mean_absolute_error(y, p), "r2": sk.r2_score(y, p)}
    assert compute_metrics(Task("t", "continuous"), pd.DataFrame({"target": y, "prediction": p})) == pytest.approx(
        expected
    )


def test_a_repeat_with_a_diverged_fold_is_not_scored():
    rows = pd.DataFrame({"repeat": [0, 0, 1, 1], "target": [0.0, 1, 0, 1], "prediction": [0.6, 0.7, 0.1, np.nan]})
    assert summarise_metrics(Task("t", "binary"), rows)["accuracy"] == MetricSummary(0.5, 0.0)


def test_a_reloaded_model_predicts_as_the_fold_trained_on_the_same_subjects(tmp_path, monkeypatch):
    design = create_small_design(features=GBFS(alpha=1.5, neighbours=1))
    final, fold, *_ = design.cv.split(COHORT, 0)
    folds = [replace(final, train=fold.train, seed=fold.seed), fold]
    monkeypatch.setattr(type(design.cv), "split", lambda *_: folds)
    table = run_study(COHORT, design, tmp_path).table("predictions.tsv").set_index("subject")
    tested = COHORT.take(fold.test)
    reloaded = load_model(tmp_path).predict_cohort(tested)[~np.isnan(tested.targets)]
    np.testing.assert_allclose(reloaded, table["prediction"][tested.subjects["subject"]], rtol=0, atol=1e-12)


def test_an_interrupted_run_resumes_from_its_finished_chunks(tmp_path, monkeypatch):
    run_chunk, calls = chunks.run_chunk, []

    def interrupt_fourth_chunk(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return run_chunk(*arguments)

    expected = compute_predictions(COHORT, DESIGN, memory_gb=1e-9)
    split_count = len(prepare_study(COHORT, DESIGN)[2])
    monkeypatch.setattr(chunks, "run_chunk", interrupt_fourth_chunk)
    with pytest.raises(KeyboardInterrupt):
        run_study(COHORT, DESIGN, tmp_path, memory_gb=1e-9)
    assert run_study(COHORT, DESIGN, tmp_path).table("predictions.tsv").equals(expected)
    assert len(calls) == split_count + 1


def test_another_run_is_never_overwritten(tmp_path):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    run_study(COHORT, DESIGN, tmp_path / "run")
    before = read_files()
    run_study(COHORT, DESIGN, tmp_path / "run")
    with pytest.raises(InputError, match="seed is 0 there and 1 here"):
        run_study(COHORT, replace(DESIGN, seed=1), tmp_path / "run")
    with pytest.raises(InputError, match="its data differs"):
        run_study(COHORT.replace_input(edges=COHORT.edges / 2), DESIGN, tmp_path / "run")
    with pytest.raises(InputError, match="already holds other files"):
        run_study(COHORT, DESIGN, tmp_path)
    assert read_files() == before


def test_spreadsheet_formulas_are_escaped(tmp_path):
    sites = dict(zip(sorted(set(COHORT.subjects["site"])), ["=1+1", "'=x", "NA", "007"], strict=True))
    run = run_study(replace(COHORT, subjects=COHORT.subjects.replace({"site": sites})), create_small_design(), tmp_path)
    assert "\t'=1+1\t" in (tmp_path / "predictions.tsv").read_text()
    assert set(run.table("predictions.tsv")["site"]) == set(sites.values())
