import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from neuromtl.cli import CONFIG_DIRECTORY
from neuromtl.cli.training import TrainKeys
from neuromtl.components import resolve_component
from neuromtl.configs import list_option_names
from neuromtl.data.cohort import Source
from neuromtl.models.callbacks import parse_callbacks
from neuromtl.study.design import Design

GROUPS = ("data", "features", "model", "cv", "trainer", "callbacks", "logger", "experiment", "sweep", "baseline")
OPTIONS = [f"{group}={name}" for group in GROUPS for name in list_option_names(group)]
EXPERIMENTS = [option for option in OPTIONS if option.startswith("experiment=")]
SKLEARN_KEYS = {"features": {"estimator": "PCA"}, "model": {"estimator": "SVR"}, "cv": {"splitter": "KFold"}}


def compose_config(*overrides):
    with initialize_config_dir(str(CONFIG_DIRECTORY)):
        config = compose("train", list(overrides))
    for key in OmegaConf.missing_keys(config):
        OmegaConf.update(config, key, "given")
    return OmegaConf.to_container(config, resolve=True)


def build_study(*overrides):
    return parse_config(compose_config(*overrides))


def parse_config(config):
    keys = TrainKeys.parse({key: value for key, value in config.items() if key in TrainKeys.model_fields})
    study = {key: value for key, value in config.items() if key not in TrainKeys.model_fields}
    return keys, Source.build(keys.data), Design(**{**study, "pretrained": None})


@pytest.mark.parametrize("option", OPTIONS)
def test_every_config_composes_and_declares_every_key(option):
    config = compose_config(option)
    group, _, name = option.partition("=")
    if name == "sklearn":
        config[group] |= SKLEARN_KEYS[group]
    keys, source, design = parse_config(config)
    assert [instance.name for instance in parse_callbacks(keys.callbacks)] == list(keys.callbacks)
    built = {"data": source, "features": design.features, "model": design.model, "cv": design.cv}
    for group, instance in {**built, "logger": resolve_component("logger", keys.logger)}.items():
        assert config[group].keys() == instance.describe().keys()
        if option == f"{group}={instance.name}":
            fields = type(instance).model_fields
            required = {key: config[group][key] for key, field in fields.items() if field.is_required()}
            assert instance == type(instance)(**required), "the file and the class disagree on a default"


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_an_experiment_accepts_other_options(experiment):
    _, source, design = build_study(experiment, "model=shared_bottom", "features=pearson", "data=simulated")
    assert (source.name, design.features.name, design.model.name) == ("simulated", "pearson", "shared_bottom")


def test_a_table_cohort_gets_the_recommended_pipeline_unless_overridden():
    def get_pipeline_names(*overrides):
        design = build_study("data=table", *overrides)[2]
        return design.features.name, design.model.name

    assert get_pipeline_names() == ("log_views", "centralized_ridge")
    assert get_pipeline_names("model=lasso") == ("log_views", "lasso")
    assert get_pipeline_names("experiment=mmoe") == ("gbfs", "mmoe")


def test_the_mmoe_experiment_is_the_papers_protocol():
    _, source, design = build_study("experiment=mmoe")
    assert (source.name, design.cv.folds, design.cv.repeats, design.trainer.max_epochs) == ("abide_adhd200", 10, 10, 20)


@pytest.mark.parametrize(
    "launcher", [path.stem for path in sorted((CONFIG_DIRECTORY / "hydra/launcher").glob("*.yaml"))]
)
def test_every_launcher_composes(launcher):
    with initialize_config_dir(str(CONFIG_DIRECTORY)):
        config = compose("train", [f"hydra/launcher={launcher}"], return_hydra_config=True)
    assert ("SlurmLauncher" if "slurm" in launcher else "JoblibLauncher") in config.hydra.launcher._target_


def test_logging_and_launching_do_not_change_a_runs_identity():
    default, source, _ = build_study()
    other = build_study(
        "logger=wandb", "callbacks=device_stats", "report=false", "shards=3", "shard=1", "chunk_folds=2"
    )[0]
    assert other.describe_config(source) == default.describe_config(source)


def test_help_describes_each_experiment_and_imports_no_slow_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", CONFIG_DIRECTORY.parent / "train.py", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    described = {tokens[0] for line in process.stdout.splitlines() if len(tokens := line.split()) > 4}
    assert {option.removeprefix("experiment=") for option in EXPERIMENTS} <= described
    assert "early_stopping" in process.stdout
    assert "tensorboard" in process.stdout
    assert "brainnetcnn" in process.stdout
    assert "_network" not in process.stdout
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "hydra" in imported
    assert not imported & {"torch", "pandas", "wandb", "optuna"}


def test_a_closed_form_study_and_its_model_need_neither_lightning_nor_triton(tmp_path):
    keys = ["data.subjects=60", "data.regions=8", "features=pearson", "model=ridge", "cv.folds=2", "report=false"]
    script = (
        "import sys; sys.modules.update(lightning=None, triton=None, wandb=None);"
        "from neuromtl import cli, load_model; cli.train(); print(load_model('run').feature_count)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, *keys, "out=run"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert process.stdout.split()[-1] == "28"
