"""Compare the default study of many related, incomplete targets with scikit-learn and himalaya, in CPU time."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.measure import Row, is_installed
from neuromtl import Cohort, Design, run_study
from neuromtl.data.simulated import Simulated
from neuromtl.fits import Split
from neuromtl.models.engine import Engine, TrainerSettings
from neuromtl.study.fitting.chunks import read_inputs
from neuromtl.study.fitting.features import FoldFeatures
from neuromtl.study.preparation import prepare_study

FACTOR_COUNT = 5
#: The fractions of the subjects who have the first and the last target.
OBSERVED_FRACTIONS = (1.0, 0.15)

#: Returns test predictions from training features, standardised training targets with NaN, and test features.
Peer = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def targets(quick: bool) -> Iterator[Row]:
    peers = {"himalaya KernelRidgeCV": predict_with_himalaya} if is_installed("himalaya") else {}
    all_peers = peers | {"MultiTaskElasticNetCV": predict_with_elastic_net}
    with threadpool_limits(1):
        # The smallest study also completes the lazy imports.
        rows = list(compare_peers(create_cohort(100, 8, 2), all_peers, fold_count=2, peer_fold_count=1))
        if quick:
            yield from rows
            return
        # The elastic net is too slow for the larger sizes.
        yield from compare_peers(create_cohort(400, 30, 20), all_peers, fold_count=5, peer_fold_count=5)
        for subject_count in (200, 1000):
            cohort = create_cohort(subject_count, 200, 50)
            single_cohort = create_cohort(subject_count, 200, 1)
            single_seconds = time_study(single_cohort, Design())[0]
            yield Row(describe_size(single_cohort), "", single_seconds)
            for row in compare_peers(cohort, peers, fold_count=10, peer_fold_count=10 if subject_count < 500 else 2):
                yield replace(row, notes=row.notes or f"{row.seconds / single_seconds:.1f} times one target")


def create_cohort(subject_count: int, region_count: int, target_count: int) -> Cohort:
    """Return a cohort whose targets mix five factors with noise of equal variance. Each factor changes many edges."""
    generator = np.random.default_rng(0)
    simulated = Simulated(subjects=subject_count, regions=region_count, volumes=150)
    series = simulated.series()
    factors = generator.normal(size=(subject_count, FACTOR_COUNT))
    loadings = 0.5 + factors @ generator.normal(0, 0.05, (FACTOR_COUNT, region_count))
    signal = generator.normal(0, float(series[0].std()), (*series.shape[:2], 1))
    series += signal.astype(np.float32) * loadings[:, None].astype(np.float32)
    # Unequal amplitudes make every view available.
    series *= np.linspace(1, 4, region_count, dtype=np.float32)
    scores = {}
    for index, fraction in enumerate(np.linspace(*OBSERVED_FRACTIONS, target_count)):
        weights = generator.normal(size=FACTOR_COUNT)
        values = factors @ weights / np.linalg.norm(weights) + generator.normal(size=subject_count)
        scores[f"score{index}"] = np.where(generator.random(subject_count) < fraction, values, np.nan)
    table = simulated.table()[["subject", "site", "age", "sex"]].assign(**scores)
    tasks = [{"column": name} for name in scores]
    return Cohort.from_arrays(series, table, tasks=tasks, site="site", age="age", orientation="time_by_region")


def describe_size(cohort: Cohort) -> str:
    assert cohort.regions is not None
    return f"{len(cohort):,} x {len(cohort.regions.display_names)} regions, {len(cohort.tasks)} targets"


def time_study(cohort: Cohort, design: Design) -> tuple[float, pd.DataFrame]:
    """Return the CPU seconds of a whole study without its report, and its predictions."""
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        run = run_study(cohort, replace(design, trainer=TrainerSettings(accelerator="cpu")), directory, report=False)
        return time.process_time() - start_time, run.predictions


def compare_peers(cohort: Cohort, peers: dict[str, Peer], fold_count: int, peer_fold_count: int) -> Iterator[Row]:
    """Yield the study's row, then each peer's on the first ``peer_fold_count`` folds, with its time scaled up."""
    design = Design(cv={"name": "kfold", "folds": fold_count})
    seconds, table = time_study(cohort, design)
    cohort, design, splits = prepare_study(cohort, design, None)
    shared, alone = (
        table.pivot_table(column, "subject", "task")
        .reindex(index=cohort.subjects["subject"], columns=[task.name for task in cohort.tasks])
        .to_numpy()
        for column in ("decision_score", "decision_score_single_task")
    )
    work = f"{describe_size(cohort)}, {fold_count} folds"
    quality = f"mean r {compute_mean_r(shared, cohort.targets):.3f}; alone {compute_mean_r(alone, cohort.targets):.3f}"
    yield Row(work, "", seconds, quality=quality)
    folds = [split for split in splits if split.role == "score"][:peer_fold_count]
    test_mask = np.any([fold.test for fold in folds], 0)
    inputs = read_inputs(cohort, design, Engine.create(TrainerSettings(accelerator="cpu")))
    variant = design.features.get_variants()[0]
    matrices = [FoldFeatures(cohort, cohort.get_feature_metadata(), inputs, variant, fold).matrix for fold in folds]
    for name, peer in peers.items():
        predictions = np.full(cohort.targets.shape, np.nan)
        start_time = time.process_time()
        for fold, matrix in zip(folds, matrices, strict=True):
            predictions[fold.test] = predict_fold(peer, matrix.values().numpy(), cohort.targets, fold)
        peer_seconds = (time.process_time() - start_time) * fold_count / len(folds)
        r = [compute_mean_r(values[test_mask], cohort.targets[test_mask]) for values in (shared, predictions)]
        notes = f"the peer only fits and predicts, on {len(folds)} of {fold_count} folds; its time is scaled to all"
        yield Row(work, name, seconds, peer_seconds, f"mean r {r[0]:.3f}, {r[1]:.3f}", notes)


def compute_mean_r(predictions: np.ndarray, y: np.ndarray) -> float:
    return float(pd.DataFrame(predictions).corrwith(pd.DataFrame(y)).mean())


def predict_fold(peer: Peer, x: np.ndarray, y: np.ndarray, fold: Split) -> np.ndarray:
    """Return predictions in training SDs from the training mean, so that intercepts do not bias the pooled r."""
    y = y[fold.train]
    x = x - x[fold.train].mean(0)
    return peer(x[fold.train], (y - np.nanmean(y, 0)) / np.nanstd(y, 0), x[fold.test])


def predict_with_himalaya(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    """Fit each target on the subjects who have it, from one precomputed kernel and with the study's penalties."""
    from himalaya.kernel_ridge import KernelRidgeCV

    kernel = x @ x.T
    test_kernel = x_test @ x.T
    alphas = [point["alpha"] * kernel.diagonal().mean() for point in Design().model.grid() if not point["coupling"]]
    model = KernelRidgeCV(alphas, kernel="precomputed", fit_intercept=True, warn=False)
    columns = []
    for target in y.T:
        rows = np.flatnonzero(~np.isnan(target))
        columns.append(model.fit(kernel[np.ix_(rows, rows)], target[rows]).predict(test_kernel[:, rows]))
    return np.stack(columns, 1)


def predict_with_elastic_net(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    """Fit all targets together. A missing one gets the training mean, which shrinks predictions but not their r."""
    from sklearn.linear_model import MultiTaskElasticNetCV

    model = MultiTaskElasticNetCV(l1_ratio=[0.05, 0.5], alphas=7, eps=0.03, cv=3, tol=1e-3)
    return model.fit(x / x.std(), np.nan_to_num(y)).predict(x_test / x.std())
