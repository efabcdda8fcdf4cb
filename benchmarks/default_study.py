"""Time the defaults of ``data=table`` at the size of ABIDE, from text files to the report."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml
from threadpoolctl import threadpool_limits

from benchmarks.commands import time_command
from benchmarks.connectomes import create_source, write_series
from benchmarks.measure import Row, time_call

TARGET_COUNT = 50


def default(quick: bool) -> Iterator[Row]:
    simulated = create_source(quick)
    repeat_count = 1 if quick else 10
    table = simulated.table()
    # Unequal amplitudes make every view available.
    series = simulated.series()
    series *= np.linspace(1, 4, simulated.regions, dtype=np.float32)
    targets = np.random.default_rng(0).normal(size=(TARGET_COUNT, len(table)))
    scores = {f"score{index}": column for index, column in enumerate(targets)}
    data = {
        "name": "table",
        "table": "table.csv",
        "files": "*.1D",
        "id": "subject",
        "site": "site",
        "orientation": "time_by_region",
    }
    studies = {"one": {"target": "case"}, "fifty": {"tasks": [{"column": name} for name in scores]}}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_series(directory, table.assign(**scores), series)
        for study, overrides in studies.items():
            config = {"data": data | overrides, "cv": {"repeats": repeat_count}}
            (directory / f"{study}.yaml").write_text(yaml.safe_dump(config))

        def time_cold_run(work: str, overrides: str) -> Row:
            with tempfile.TemporaryDirectory() as root:
                row = time_command(work, f"{overrides} cache_dir={root}/cache out={root}/run", directory=directory)
            return replace(row, notes=overrides)

        size = f"{len(table):,} x {simulated.regions} regions, {repeat_count} x 10 folds"
        default_row = time_cold_run(f"The defaults, {size}", "experiment=one.yaml")
        yield time_cold_run("With 1,000 permutations", "experiment=one.yaml permutations=1000")
        yield time_cold_run("Without the report", "experiment=one.yaml report=false")
        yield time_cold_run(f"{TARGET_COUNT} targets, without the report", "experiment=fifty.yaml report=false")
    peer_seconds = 10 * repeat_count * _time_peer_fold(series.astype(float), table["case"].to_numpy())
    notes = "the peer's time is scaled up from one fold"
    yield replace(default_row, peer="nilearn's tangent, RidgeCV", peer_seconds=peer_seconds, notes=notes)


def _time_peer_fold(series: np.ndarray, target: np.ndarray) -> float:
    from nilearn.connectome import ConnectivityMeasure
    from sklearn.linear_model import RidgeClassifierCV
    from sklearn.pipeline import make_pipeline

    is_train = np.arange(len(series)) % 10 > 0
    pipeline = make_pipeline(ConnectivityMeasure(kind="tangent", vectorize=True), RidgeClassifierCV())
    # nilearn is slower with more threads.
    with threadpool_limits(1):
        return time_call(
            lambda: pipeline.fit(list(series[is_train]), target[is_train]).predict(list(series[~is_train]))
        )[0]
