"""Time the reading of time series and the computation of tangent features, at the size of ABIDE."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from benchmarks.measure import Row, time_call
from neuromtl.data.cohort import Locations
from neuromtl.data.simulated import Simulated
from neuromtl.data.sources.table import TableCohort
from neuromtl.data.views.connectivity import compute_pearson_edges
from neuromtl.features.tangent import Tangent, TangentMap
from neuromtl.models.engine import TrainerSettings


def create_source(quick: bool) -> Simulated:
    return Simulated(subjects=60 if quick else 1035, regions=30 if quick else 200, volumes=190, dead_fraction=0)


def write_series(directory: Path, table: pd.DataFrame, series: np.ndarray) -> list[Path]:
    table.to_csv(directory / "table.csv", index=False)
    paths = [directory / f"{subject}.1D" for subject in table["subject"]]
    for path, scan in zip(paths, series, strict=True):
        np.savetxt(path, scan, "%.6f", "\t")
    return paths


def reading(quick: bool) -> Iterator[Row]:
    simulated = create_source(quick)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        paths = write_series(directory, simulated.table(), simulated.series())
        cohort = TableCohort(
            table=f"{directory}/table.csv",
            files=f"{directory}/*.1D",
            id="subject",
            target="case",
            orientation="time_by_region",
        )
        peer_seconds, series = time_call(lambda: [np.loadtxt(path) for path in paths])
        expected = np.corrcoef(series[0].T)[np.triu_indices(simulated.regions, 1)]
        for state in ("cold", "cached"):
            seconds, loaded = time_call(lambda: cohort.load(Locations(directory, directory / "cache")))
            quality = f"edges differ by {np.abs(loaded.edges[0] - expected).max():.0e}"
            work = f"Reading {len(paths):,} series, {state}"
            yield Row(work, "numpy.loadtxt", seconds, peer_seconds, quality, "the peer only parses")


def tangent(quick: bool) -> Iterator[Row]:
    from nilearn.connectome import ConnectivityMeasure
    from sklearn.covariance import ShrunkCovariance

    series = create_source(quick).series().astype(float)
    series = (series - series.mean(1, keepdims=True)) / series.std(1, keepdims=True)
    edges = compute_pearson_edges(torch.from_numpy(series)).float().to(TrainerSettings().select_device())
    subjects = pd.DataFrame({"cohort": [""] * len(series)})
    train_mask = torch.arange(len(series)) % 10 > 0
    peer = ConnectivityMeasure(ShrunkCovariance(shrinkage=0.5, store_precision=False), kind="tangent")
    # nilearn is slower with more threads.
    with threadpool_limits(1):
        peer_seconds, (_, expected) = time_call(
            lambda: (peer.fit_transform(list(series[train_mask])), peer.transform(list(series[~train_mask])))
        )
    expected = expected[:, *np.triu_indices(series.shape[2], 1)]
    for reference in ("arithmetic", "geometric"):
        learn = partial(Tangent(reference=reference).learn, edges, subjects, train_mask)
        first_seconds = time_call(learn)[0]
        seconds, (state, _) = time_call(learn)
        actual = TangentMap(0.5, False).apply(state["tangent"], edges[~train_mask], subjects[~train_mask.numpy()])
        work = f"Tangent, {len(series):,} x {series.shape[2]} regions, one fold, {reference}"
        quality = f"features differ by {np.abs(actual.cpu().numpy() - expected).max():.0e}"
        yield Row(work, "nilearn", seconds, peer_seconds, quality, f"a study's first fold: {first_seconds:.3g} s")
