"""Time each feature on two simulated cohorts, as a command and from Python, in CPU time of one thread."""

import os
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from hydra.core.override_parser.overrides_parser import OverridesParser
from threadpoolctl import threadpool_limits

from benchmarks.commands import ROOT, time_command
from benchmarks.measure import Row
from neuromtl import Cohort, Design, evaluate_model, load_model, run_study
from neuromtl.data.regions.reference_atlases import load_networks
from neuromtl.data.simulated import Simulated

#: Subject and region counts.
SIZES = (70, 90), (450, 160)
SCORE_COUNT = 20
GROUPS = ("features", "model", "cv")
SHORT_TRAINING = "trainer.max_epochs=1 cv.folds=2 stability=false"
USER_NETWORK = "features=pearson model=torch model.network=my_network.py:MyNetwork model.input=matrix"
#: The overrides of the runs that are trained on another cohort, by directory.
SOURCES = {
    "source_case": "",
    "source_age": "data.target=age",
    "source_network": f"features=log_span model=ple {SHORT_TRAINING}",
}
#: The overrides that each option adds to the defaults of ``data=table``.
OPTIONS = {
    "the defaults": "",
    "age by sex": "data.target=age data.split_by=sex",
    "three classes": "data.target=kind",
    "brain-age gap": "data.target=age subgroups=[sex,case]",
    "20 targets": "data.targets=score*",
    "20 auxiliary targets": "data.auxiliary=score*",
    "single-task comparison": "data.targets=[score0,score1] features=pearson model=ridge compare_single_task=true",
    "covariates": "data.covariates=[score0,score1] features.confounds=[score0,score1]",
    "visits": "data.target=score0 data.person=pair",
    "change": "data.target=null data.person=pair data.tasks=[{column:score0,change:true,visit_column:order}]",
    "a second input": "data.files=null data.inputs=[{files:first/*.npy},{files:second/*.npy}]",
    "borrowing": "pretrained=source_case",
    "borrowing from two runs": "pretrained=[source_case,source_age]",
    "left-out sites": "cv=site",
    "a locked test set": "cv=holdout cv.column=fold cv.test=0",
    "a learning curve": "cv.train_sizes=[30,50]",
    "networks, 1,000 permutations": "data.labels=labels.csv permutations=1000",
    "lesions of inferred networks": "data.atlas=centres.csv lesions=true",
    "a CSV log": "logger=csv",
    "the iterative solver": "model.solver=iterative",
    "partial correlations": "features=partial",
    "tangent views, ridge": "features=tangent_views model=ridge",
    "centralized on log edges": "features=log_edges model=centralized data.target=age data.split_by=sex",
    **{name: f"features=pearson model={name}" for name in ("cpm", "logistic", "svm", "kernel_ridge")},
    "scikit-learn's ridge": "features=pearson model=sklearn model.estimator=RidgeClassifier",
    "a user's network": f"{USER_NETWORK} {SHORT_TRAINING}",
    **{
        name: f"features=pearson model={name} {SHORT_TRAINING}"
        for name in ("brainnetcnn", "brain_transformer", "gcn", "mean_mlp")
    },
    **{name: f"features=log_span model={name} {SHORT_TRAINING}" for name in ("ple", "mmoe")},
    "ple with controls": f"features=log_span model=ple {SHORT_TRAINING} data.targets=age model.optimizer=adamw "
    "model.scheduler=cosine model.mixup=0.2 model.task_weighting=upgrad",
    "fine-tuning": f"features=pretrained model=finetune pretrained=source_network {SHORT_TRAINING}",
}
ADJUSTMENTS = {"Three confounds": "features.confounds=[age,sex,motion]", "ComBat": "features.combat=true"}


def write_cohort(
    directory: Path, subject_count: int, region_count: int, seed: int
) -> tuple[np.ndarray, pd.DataFrame, str]:
    """Write a cohort to ``directory``. Return its series, its table and the overrides that read it."""
    source = Simulated(subjects=subject_count, regions=region_count, seed=seed, volumes=180)
    generator = np.random.default_rng(seed)
    series = source.series()
    rows = np.arange(subject_count)
    table = source.table().drop(columns="study").assign(pair=rows // 2, order=rows % 2)
    table["kind"] = np.where(table["case"], np.where(rows % 2, "one", "other"), "control")
    table["sex"] = table["sex"].map({0: "F", 1: "M"})
    for index in range(SCORE_COUNT):
        scores = table["age"] + generator.normal(0, 7, subject_count)
        table[f"score{index}"] = scores.where(generator.random(subject_count) >= index / SCORE_COUNT / 2)
    for name, part in {"first": series, "second": series[..., ::2]}.items():
        (directory / name).mkdir(parents=True)
        for subject, scan in zip(table["subject"], part, strict=True):
            np.save(directory / name / subject, scan)
    table.to_csv(directory / "table.csv", index=False)
    labels = {"index": 1 + np.arange(region_count), "name": source.atlas().labels, "network": source.atlas().networks}
    pd.DataFrame(labels).to_csv(directory / "labels.csv", index=False)
    centres = generator.permutation(load_networks().coordinates)[:region_count]
    pd.DataFrame(centres, columns=["x", "y", "z"]).to_csv(directory / "centres.csv", index=False)
    overrides = "data=table data.table=table.csv data.files=first/*.npy data.orientation=time_by_region"
    return series, table, f"{overrides} data.target=case data.site=site cache_dir=cache"


def prepare_call(series: np.ndarray, table: pd.DataFrame, overrides: str) -> partial[Any]:
    """Return ``run_study`` with the cohort, design and logger of the command-line ``overrides``, and no report."""
    keys: dict[str, Any] = {
        "data": {"target": "case", "site": "site", "orientation": "time_by_region"},
        "features": {"name": "log_views"},
        "model": {"name": "centralized_ridge"},
        "cv": {"name": "kfold"},
    }
    for override in OverridesParser.create().parse_overrides(overrides.split()):
        group, _, key = override.key_or_group.partition(".")
        if key or group in GROUPS:
            keys.setdefault(group, {})[key or "name"] = override.value()
        else:
            keys[group] = override.value()
    data = {key: value for key, value in keys.pop("data").items() if value is not None}
    inputs = [list(series[..., ::2])] if data.pop("inputs", None) else []
    logger = keys.pop("logger", "local")
    cohort = Cohort.from_arrays(list(series), table, inputs=inputs, **data)
    return partial(run_study, cohort, Design(**keys), logger=logger, report=False)


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def measure_command(work: str, overrides: str, script: str = "train.py") -> Row:
    """Return the row of a command in the working directory, with its CPU time on one thread."""
    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with patch.dict(os.environ, OMP_NUM_THREADS="1"):
        row = time_command(work, overrides, script, Path.cwd())
    return replace(row, seconds=sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds, notes="")


def features(quick: bool) -> Iterator[Row]:
    for subject_count, region_count in [(70, 40)] if quick else SIZES:
        with tempfile.TemporaryDirectory() as name, chdir(name), threadpool_limits(1):
            for row in measure_features(subject_count, region_count):
                yield replace(row, work=f"{row.work}, {subject_count:,} x {region_count} regions")


def measure_features(subject_count: int, region_count: int) -> Iterator[Row]:
    """Yield a row for each command, whose note is the time of the Python call without imports, reading or report."""
    shutil.copy(ROOT / "examples/my_network.py", ".")
    source_series, source_table, _ = write_cohort(Path("other"), subject_count, region_count, 1)
    for out, overrides in SOURCES.items():
        prepare_call(source_series, source_table, overrides)(out)
    series, table, cohort_overrides = write_cohort(Path(), subject_count, region_count, 0)
    row = measure_command("reading, uncached", f"{cohort_overrides} dry_run=true")
    yield add_python_time(row, partial(prepare_call, series, table, ""))
    for number, (work, overrides) in enumerate(OPTIONS.items()):
        row = measure_command(work, f"{cohort_overrides} {overrides} out=command{number}")
        yield add_python_time(row, partial(prepare_call(series, table, overrides), f"python{number}"))
    yield measure_command("debug", f"{cohort_overrides} {USER_NETWORK} debug=true")
    compared_number = list(OPTIONS).index("borrowing")
    yield measure_command("comparing two runs", f"compare=[command0,command{compared_number}]", "evaluate.py")
    yield from measure_saved_model(series, table, cohort_overrides)


def measure_saved_model(series: np.ndarray, table: pd.DataFrame, cohort_overrides: str) -> Iterator[Row]:
    yield Row("load_model", "", measure_cpu_seconds(partial(load_model, "source_case")), notes="Python only")
    model = load_model("source_case")
    cohort = prepare_call(series, table, "").args[0]
    for work, recalibrate in {"evaluation": False, "recalibration": True}.items():
        overrides = f"run=source_case {cohort_overrides} recalibrate={recalibrate} out={work}"
        function = partial(evaluate_model, model, cohort, f"python_{work}", recalibrate=recalibrate)
        yield add_python_time(measure_command(work, overrides, "evaluate.py"), function)
    for work, method in {
        "predict with intervals": partial(model.predict, intervals=True),
        "explain": model.explain,
        "explain a network": load_model("source_network").explain,
    }.items():
        seconds = measure_cpu_seconds(partial(method, list(series), orientation="time_by_region"))
        yield Row(work, "", seconds, notes="Python only")


def add_python_time(row: Row, function: Callable[[], object]) -> Row:
    return replace(row, notes=f"{measure_cpu_seconds(function):.2f} s from Python")


def adjustments(quick: bool) -> Iterator[Row]:
    """Time confound regression and ComBat as multiples of the defaults, with cached scans and the report."""
    subject_count, region_count = (90, 16) if quick else (1035, 200)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        cohort = write_cohort(directory, subject_count, region_count, 0)[2]
        time_command("Filling the cache", f"{cohort} dry_run=true", directory=directory)
        size = f"{subject_count:,} x {region_count} regions"
        defaults = time_command(f"The defaults, {size}", f"{cohort} out=defaults", directory=directory)
        yield replace(defaults, notes="")
        for number, (work, overrides) in enumerate(ADJUSTMENTS.items()):
            row = time_command(f"{work}, {size}", f"{cohort} {overrides} out=run{number}", directory=directory)
            yield replace(row, notes=f"{row.seconds / defaults.seconds:.2f} times the defaults")
