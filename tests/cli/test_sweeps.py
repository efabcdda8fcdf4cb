import json
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from rich.console import Console
from sklearn.metrics import roc_auc_score
from submitit import SlurmJob

from neuromtl.cli import sweeping
from neuromtl.cli.slurm import select_job_watcher
from neuromtl.configs import read_option
from neuromtl.report.sweep import report_sweep
from neuromtl.study.run_folder import RunFolder
from neuromtl.study.sweep import Job, SweepDirectory
from tests.studies import QUICK_OVERRIDES

FAST_OVERRIDES = ("report=false", "stability=false", "cv.inner_folds=2")
RIDGE = (*QUICK_OVERRIDES[:4], "model=ridge", *FAST_OVERRIDES)
SEARCH = ("-m", "hydra/sweeper=bayesian", *RIDGE, "model.alpha=tag(log,interval(0.01,10.0))")
STUDY = """
data: {subjects: 80, regions: 14}
features: pearson
model: {name: ridge, standardize: true}
cv: {folds: 3, inner_folds: 2}
trainer: {precision: 64-true}
stability: false
report: false
"""


def read_table(directory, name):
    return RunFolder(Path(directory)).table(name)


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).glob("*/metrics.json")}


def test_a_failed_job_does_not_affect_other_jobs_and_the_same_command_resumes(command, refusal):
    sweep = ("train", "-m", *RIDGE, "model.alpha=0.01,-1,30", "hydra.sweeper.max_batch_size=1", "out=sweep")
    assert "1 of 3 jobs failed" in refusal(*sweep)
    rows = read_table("sweep", "sweep.tsv")
    assert rows["rank"].tolist()[:2] == [1, 2]
    assert rows["inner_score"][0] > rows["inner_score"][1]
    assert (rows["job"][2], rows["error"].notna().tolist()) == (1, [False, False, True])
    assert Path("sweep/sweep.png").read_bytes().startswith(b"\x89PNG")
    before = get_modification_times("sweep")
    printed = command(*(argument.replace("-1", "1") for argument in sweep))
    assert "Exploratory" in printed
    assert "Headline" in printed
    assert before.items() < get_modification_times("sweep").items()


def test_only_jobs_on_the_same_folds_are_compared(command):
    command("train", "-m", *RIDGE, "seed=0,1", "model.alpha=0.01,30", "out=sweep")
    assert read_table("sweep", "sweep.tsv").groupby("group")["job"].agg(set).tolist() == [{0, 1}, {2, 3}]
    headline = read_table("sweep", "headline.tsv")
    assert headline.groupby("group").size().tolist() == [80, 80]
    assert (headline["job"] // 2 + 1 == headline["group"]).all()


def test_a_fixed_comparison_is_unranked_and_runs_no_inner_folds(command):
    printed = command(
        "train", "-m", *QUICK_OVERRIDES, *FAST_OVERRIDES, "inner_score=false", "model.dropout=0,0.5", "out=sweep"
    )
    assert "Headline" not in printed
    assert read_table("sweep", "sweep.tsv")["rank"].isna().all()
    assert "inner_score" not in RunFolder(Path("sweep/0")).metrics()


def create_noise_sweep(path, random, task="case", setting="pipeline"):
    """Write a sweep of 20 jobs whose predictions are random."""
    sweep, row_indices = SweepDirectory(path), np.arange(100)
    target, fold = row_indices % 2, row_indices // 20
    sweep.initialize()
    for number in range(20):
        score = random.random(len(row_indices))
        inner = [np.corrcoef(target[fold != k], score[fold != k])[0, 1] for k in range(5)]
        run = sweep.get_run(number)
        rows = {
            "subject": row_indices,
            "task": task,
            "repeat": 0,
            "fold": fold,
            "target": target,
            "prediction": score,
            "threshold": 0.5,
            "site": "one",
        }
        run.write_table("predictions.tsv", pd.DataFrame(rows))
        if not number:
            run.write_table("subjects.tsv", pd.DataFrame({"subject": row_indices, "used": True, "group": row_indices}))
        (run.path / "config.yaml").write_text("{always_inner: true, provenance: {format: 1}}")
        folds = [{"repeat": 0, "fold": str(k), "score": value} for k, value in enumerate(inner)]
        metrics = {
            "tasks": {task: {"auroc": {"mean": roc_auc_score(target, score), "std": 0}}},
            "targets": {task: {"kind": "binary", "subjects": 100}},
            "mean_over_sites": False,
            "inner_score": {"mean": np.mean(inner), "folds": folds},
        }
        run.write_json("metrics.json", metrics)
        sweep.record_job(Job(number, {"name": f"{setting}{number}"}, None))
    sweep.write_summaries()
    return sweep


def test_a_sweep_over_noise_scores_at_chance_though_its_best_job_does_not(tmp_path):
    random = np.random.default_rng(0)
    groups = [create_noise_sweep(tmp_path / str(n), random).read_summary()["groups"][0] for n in range(12)]
    assert np.mean([group["jobs"][0]["test"]["case"]["auroc"]["mean"] for group in groups]) > 0.58
    headline = np.mean([group["headline"]["tasks"]["case"]["auroc"]["mean"] for group in groups])
    assert headline == pytest.approx(0.5, abs=0.04)
    intervals = [group["headline"]["intervals"]["case"]["auroc"] for group in groups]
    assert np.mean([interval["value"] for interval in intervals]) == pytest.approx(headline)
    # Hanley and McNeil's variance at chance, for 50 cases and 50 controls, times Nadeau and Bengio's factor.
    expected_length = 2 * 1.96 * np.sqrt(101 / (12 * 50 * 50) * (1 + 5 / 4))
    assert np.mean([interval["high"] - interval["low"] for interval in intervals]) == pytest.approx(
        expected_length, rel=0.1
    )


def test_task_and_setting_names_are_not_parsed_as_markup(tmp_path):
    sweep = create_noise_sweep(tmp_path, np.random.default_rng(0), task="[/b]$\\x$", setting="=[/i]$\\y$")
    console = Console(record=True, width=200)
    report_sweep(sweep, console)
    printed = console.export_text()
    assert "[/b]$\\x$ AUROC" in printed
    assert "=[/i]$\\y$7" in printed
    assert "\t'=[/i]" in (tmp_path / "sweep.tsv").read_text()


def test_a_search_receives_the_inner_score_and_is_replayed_from_its_directories(command):
    command("train", *SEARCH, "hydra.sweeper.n_trials=2")
    (directory,) = Path("runs").iterdir()
    before = get_modification_times(directory)
    command("train", *SEARCH, "hydra.sweeper.n_trials=3")
    assert before.items() < get_modification_times(directory).items()
    best = max(json.loads(path.read_text())["inner_score"]["mean"] for path in get_modification_times(directory))
    assert yaml.safe_load((directory / "optimization_results.yaml").read_text())["best_value"] == best


def test_a_headline_excludes_the_trials_that_a_search_proposed_from_scores(command):
    sampler = "hydra.sweeper.sampler.n_startup_trials=2"
    assert "first 2 trials only" in command("train", *SEARCH, sampler, "hydra.sweeper.n_trials=4", "out=sweep")
    assert set(read_table("sweep", "headline.tsv")["job"]) <= {0, 1}
    assert len(read_table("sweep", "sweep.tsv")) == 4


@pytest.mark.parametrize("moved_count", [0, 1, 2])
def test_a_sweep_killed_between_its_summaries_accepts_them_again(tmp_path, monkeypatch, moved_count):
    sweep = create_noise_sweep(tmp_path, np.random.default_rng(0))
    sweep.remove_job_record(sweep.read_jobs()[-1])
    replace, moved = Path.replace, []

    def replace_until_killed(source, target):
        if Path(target).parent == tmp_path:
            if len(moved) == moved_count:
                raise KeyboardInterrupt
            moved.append(target)
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_until_killed)
        sweep.write_summaries()
    assert sweep.initialize(keep_jobs=True) == 19
    assert sweep.write_summaries()
    assert len(read_table(tmp_path, "sweep.tsv")) == 19


def test_a_stored_search_gains_trials_and_continues_after_a_failed_trial(command, refusal):
    storage_overrides = ("hydra.sweeper.storage=sqlite:///search.db", "hydra.sweeper.study_name=s", "out=sweep")
    search = ("train", *SEARCH, *storage_overrides, "hydra.sweeper.n_trials=1")
    command(*search)
    assert "1 of 1 jobs failed" in refusal(*search, "threshold=7")
    command(*search, "hydra.sweeper.sampler.seed=1")
    trials = optuna.load_study(study_name="s", storage="sqlite:///search.db").trials
    assert [trial.state.name for trial in trials] == ["COMPLETE", "FAIL", "COMPLETE"]
    assert sorted(read_table("sweep", "sweep.tsv").dropna(subset="rank")["job"]) == [0, 2]


def test_submitit_runs_a_study_file_in_the_sweeps_default_directory(command):
    Path("study.yaml").write_text(STUDY)
    command("train", "-m", "hydra/launcher=submitit_local", "experiment=study.yaml", "model.alpha=0.01,30")
    (directory,) = Path("runs").iterdir()
    assert read_table(directory, "sweep.tsv")["rank"].tolist() == [1, 2]
    assert RunFolder(directory / "1").config()["model"]["standardize"]


@pytest.mark.parametrize("launcher", ["submitit_local", "gpus"])
def test_merged_shards_equal_the_single_run(command, launcher):
    Path("study.yaml").write_text(STUDY)
    study = ("train", "experiment=study.yaml", "trainer.accelerator=cpu")
    command(*study, "out=single")
    command(*study, "-m", f"hydra/launcher={launcher}", "shards=2", "shard=range(2)", "out=merged")
    merged, single = (read_table(name, "predictions.tsv") for name in ("merged", "single"))
    pd.testing.assert_frame_equal(merged, single, rtol=1e-9)
    devices = RunFolder(Path("merged")).config()["trainer"]["devices"]
    assert devices in ([[0], [1]] if launcher == "gpus" else [1])


def test_a_sweep_keeps_its_default_directory_on_another_device():
    def get_default_directory(*overrides):
        with sweeping.manage_sweep(["-m", "seed=0,1", *overrides]):
            return OmegaConf.create({"out": "${sweep_folder:null,1}"}).out

    assert (
        get_default_directory()
        == get_default_directory("trainer.accelerator=cpu")
        == get_default_directory("trainer.accelerator=gpu", "trainer.devices=[1]")
    )
    assert (
        len(
            {
                get_default_directory(),
                get_default_directory("trainer.accelerator=cpu,gpu"),
                get_default_directory("trainer.precision=64"),
            }
        )
        == 3
    )


def test_a_shard_reports_that_other_shards_remain(command):
    assert "Shard 0 of 2 is done" in command("train", *RIDGE, "shards=2", "shard=0", "out=run")
    assert "Results are in" in command("train", *RIDGE, "shards=2", "shard=1", "out=run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-m shard=0,1", "shards=4"),
        ("-m shards=2 shard=0,1 seed=0,1", "seed varies too"),
        ("sweep=mmoe_search inner_score=false", "but inner_score=false"),
        ("-m model.expertz=1,2", "model.expertz"),
        ("-m seed=(", "Hydra"),
        ("seed=0,1", "--multirun"),
        ("logger=wandb +logger.projekt=x", "Unknown key logger.projekt"),
    ],
)
def test_a_bad_sweep_gives_one_error(refusal, arguments, message):
    assert message.lower() in refusal("train", *arguments.split()).lower()


def test_the_built_in_search_tries_two_to_eight_experts():
    space = read_option("sweep/mmoe_search")["hydra"]["sweeper"]["params"]["model.experts"]
    override = OverridesParser.create().parse_override(f"model.experts={space}")
    assert list(override.sweep_iterator()) == [2, 3, 4, 5, 6, 7, 8]


def test_without_accounting_a_job_has_ended_once_squeue_omits_it(tmp_path, monkeypatch):
    for program, script in {"sbatch": "", "sacct": "exit 1", "squeue": "echo 7_1; echo 70"}.items():
        (tmp_path / program).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(SlurmJob, "watcher", SlurmJob.watcher)
    select_job_watcher()
    jobs = [SlurmJob(tmp_path, job_id) for job_id in ("7_0", "7_1", "70")]
    assert [job.done(force_check=True) for job in jobs] == [True, False, False]


def test_the_slurm_launcher_names_a_missing_sbatch(refusal, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs sbatch" in refusal("train", "-m", "hydra/launcher=slurm")


def test_a_missing_extra_is_named(refusal, monkeypatch):
    def raise_not_found(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(sweeping, "version", raise_not_found)
    assert "[slurm]" in refusal("train", "-m", "hydra/launcher=slurm_gpu")


def test_another_sweep_in_the_same_directory_keeps_the_existing_summary(command, refusal):
    overrides = (
        "-m",
        "data.subjects=80",
        "data.regions=14",
        "cv.folds=3",
        "features=pearson",
        *FAST_OVERRIDES,
        "out=sweep",
    )
    command("train", *overrides, "model=ridge,regression")
    before = {path: path.read_bytes() for path in Path("sweep").glob("*.tsv")}
    assert "holds a different run" in refusal("train", *overrides, "model=ridge,con_ridge")
    assert len(before) == 2
    assert {path: path.read_bytes() for path in Path("sweep").glob("*.tsv")} == before
