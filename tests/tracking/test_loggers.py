import signal
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from neuromtl import Cohort, Design, InputError
from neuromtl.cli.signals import exit_on_sigterm
from neuromtl.tasks import Task
from neuromtl.tracking import JobLog
from neuromtl.tracking.public import filter_public_config
from neuromtl.tracking.scores import compute_chunk_scores
from tests.studies import QUICK_OVERRIDES, create_small_cohort, create_small_design, run_study

TRAIN = ("train", *QUICK_OVERRIDES, "stability=false", "cv.inner_folds=2", "report=false", "out=run")
RIDGE = Design("pearson", "ridge", {"name": "kfold", "folds": 2, "inner_folds": 2}, stability=False)


def read_csv_log(run):
    (path,) = Path(run).glob("csv/*/metrics.csv")
    return pd.read_csv(path)


def test_callbacks_log_to_csv_and_only_a_changed_model_makes_another_run(command, refusal):
    train = (*TRAIN, "model.validation=0.5")
    command(*train, "logger=csv", "callbacks=[early_stopping,device_stats]", "callbacks.early_stopping.patience=1")
    Path("study.yaml").write_text("{logger: csv, callbacks: [early_stopping], model: {name: mmoe}}")
    command(*train, "experiment=study.yaml", "callbacks.early_stopping.patience=1")
    rows = read_csv_log("run")
    assert {"train/loss", "val/loss", "chunk/asd/auroc", "test/asd/auroc_high"} <= set(rows)
    assert any(name.startswith("DeviceStatsMonitor") for name in rows)
    assert rows["progress"].dropna().is_monotonic_increasing
    assert rows["progress"].max() == 1
    command(*train, "model.patience=1")
    assert "model.patience is 1 there" in refusal(*train)


def test_a_study_from_python_takes_tensorboard_and_lightnings_callbacks(tmp_path):
    epochs = []
    epoch_counter = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: epochs.append(1))
    run = run_study(
        create_small_cohort(), create_small_design(), tmp_path, logger="tensorboard", callbacks=[epoch_counter]
    )
    events = EventAccumulator(str(tmp_path / "tensorboard" / "version_0")).Reload()
    assert len(events.Scalars("train/loss")) == len(epochs) > 0
    (score,) = events.Scalars("test/asd/auroc")
    assert score.value == pytest.approx(run.metrics()["tasks"]["asd"]["auroc"]["mean"])


def test_a_failed_start_leaves_its_log_and_a_reusable_directory(tmp_path):
    with pytest.raises(InputError, match="has no epochs"):
        run_study(create_small_cohort(), RIDGE, tmp_path, logger="csv", callbacks="early_stopping")
    assert read_csv_log(tmp_path)["exit_code"].tolist() == [1]
    assert run_study(create_small_cohort(), RIDGE, tmp_path).complete


def test_a_users_csv_directory_is_not_treated_as_a_log(refusal):
    Path("run/csv").mkdir(parents=True)
    assert "already holds other files" in refusal(*TRAIN, "logger=csv")
    assert list(Path("run").rglob("*")) == [Path("run/csv")]


def test_only_one_of_two_shards_at_a_time_logs(tmp_path):
    with JobLog("csv", tmp_path, {}) as first, JobLog("csv", tmp_path, {}) as second:
        first.log_metrics({"shard": 0})
        second.log_metrics({"shard": 1})
    assert read_csv_log(tmp_path)["shard"].tolist() == [0]


def test_a_chunk_of_few_subjects_has_no_score():
    rows = pd.DataFrame(
        {"subject": range(10), "group": range(10), "task": "age", "repeat": 0, "target": np.arange(10.0)}
    )
    rows, tasks = rows.assign(prediction=rows["target"]), [Task("age", "continuous")]
    assert compute_chunk_scores(tasks, rows, 10) == {"chunk/age/pearson_r": pytest.approx(1)}
    assert not compute_chunk_scores(tasks, pd.concat([rows[1:], rows[1:].assign(repeat=1)]), 10)
    assert not compute_chunk_scores(tasks, rows.assign(group=rows["group"] // 2), 10)


def test_paths_and_filters_are_omitted_from_the_public_config():
    data = {"name": "table", "query": "id != 's7'", "files": "s7/*", "tasks": [{"filter": "id != 's7'"}]}
    others = {"out": "s7", "features": {"masks": ["s7.nii"], "folder": "/s7"}, "cv": {"folds": [0, 1] * 40}}
    assert filter_public_config({"data": data, "seed": 1, **others}) == {"data.name": "table", "seed": 1}


def test_a_launchers_handler_of_sigterm_is_not_replaced():
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        with exit_on_sigterm():
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def test_a_run_from_arrays_requires_data_to_evaluate(refusal):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"score": random.normal(size=40)})
    run_study(Cohort.from_arrays(random.normal(size=(40, 30, 5)), table, target="score"), RIDGE, "run")
    assert "Specify the data" in refusal("evaluate", "run=run")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("callbacks=device_stats", "needs a logger"),
        ("callbacks=[1]", "takes one or a list of"),
        ("callbacks=absent", "early_stopping"),
        ("+callbacks.patience=2", "Unknown key callbacks.patience"),
        ("+callbacks.early_stopping.patience=0", "callbacks.early_stopping.patience=0"),
        ("logger=[csv,wandb]", "takes one of"),
    ],
)
def test_a_bad_callback_or_logger_gives_one_error(refusal, argument, message):
    assert message in refusal(*TRAIN, argument)
