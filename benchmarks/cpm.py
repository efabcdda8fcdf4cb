"""Compare a complete CPM study, including permutations, with cccpm."""

import contextlib
import io
import logging
import tempfile
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import PredefinedSplit
from threadpoolctl import threadpool_limits

from benchmarks.measure import Row, is_installed
from neuromtl import Cohort, Design, run_study

THRESHOLD = 0.01


def cpm(quick: bool) -> Iterator[Row]:
    """Measure single-thread CPU time, which is insensitive to other processes. Neither library writes a report."""
    subject_count, region_count, permutation_count = (60, 20, 10) if quick else (1000, 200, 1000)
    rng = np.random.default_rng(0)
    scans = [np.corrcoef(rng.standard_normal((region_count, 150))) for _ in range(subject_count)]
    signal = np.array([scan[0, 1:].sum() / region_count**0.5 for scan in scans])
    y = signal + 0.05 * rng.standard_normal(subject_count)
    folds = np.arange(subject_count) % 10
    cohort = Cohort.from_arrays(scans, pd.DataFrame({"score": y, "fold": folds}), target="score")
    design = Design(
        "pearson",
        {"name": "cpm", "threshold": THRESHOLD},
        {"name": "column", "column": "fold"},
        {"accelerator": "cpu"},
        permutations=permutation_count,
        stability=False,
    )
    thread_count = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        torch.set_num_threads(1)
        start_time = time.process_time()
        predictions = run_study(cohort, design, f"{directory}/ours", report=False).predictions["prediction"].to_numpy()
        seconds = time.process_time() - start_time
        quality = f"r {np.corrcoef(y, predictions)[0, 1]:.4f}"
        peer_seconds = None
        notes = "cccpm is not installed"
        if is_installed("cccpm"):
            peer_seconds, peer_predictions = _run_cccpm(cohort.edges, y, folds, permutation_count, f"{directory}/peer")
            quality += f", {np.corrcoef(y, peer_predictions)[0, 1]:.4f}"
            gap = np.abs(predictions - peer_predictions) / y.std()
            notes = f"CPU seconds at one thread; the gap in SDs: median {np.median(gap):.0e}, most {gap.max():.0e}"
    torch.set_num_threads(thread_count)
    size = f"{subject_count:,} simulated subjects, {region_count} regions, 10 folds"
    yield Row(f"CPM, {size}, {permutation_count:,} permutations", "cccpm", seconds, peer_seconds, quality, notes)


def _run_cccpm(
    x: np.ndarray, y: np.ndarray, folds: np.ndarray, permutation_count: int, directory: str
) -> tuple[float, np.ndarray]:
    """Return cccpm's CPU seconds and held-out predictions."""
    from unittest.mock import patch

    from cccpm import cpm_analysis
    from cccpm.edge_selection import PThreshold, UnivariateEdgeSelection

    with (
        patch.object(cpm_analysis, "HTMLReporter"),
        patch.object(cpm_analysis, "generate_data_insights"),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        logging.disable(logging.INFO)
        start_time = time.process_time()
        cpm_analysis.CPMAnalysis(
            directory,
            cv=PredefinedSplit(folds),
            edge_selection=UnivariateEdgeSelection("pearson", edge_selection=[PThreshold([THRESHOLD], [None])]),
            n_permutations=permutation_count,
        ).run(x, y)
        seconds = time.process_time() - start_time
        logging.disable(logging.NOTSET)
    rows = pd.read_csv(f"{directory}/cv_predictions.csv").query("model == 'connectome' and network == 'both'")
    return seconds, rows.sort_values("sample_index")["y_pred"].to_numpy()
