"""A saved model refuses incompatible data, damaged run files are detected, and a user's files are preserved."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neuromtl
from neuromtl.errors import InputError
from neuromtl.models.networks.lightning_module import NetworkModule
from neuromtl.models.networks.mmoe import MMoE
from neuromtl.report.page import write_report
from neuromtl.study.run_folder import RunFolder
from tests.paths import FORMATS
from tests.people import People, format_overrides
from tests.studies import QUICK_OVERRIDES, TINY_NETWORK, create_engine, create_random_problem

pytestmark = pytest.mark.usefixtures("no_figure_rendering")

PEOPLE = People(60, 20, 0)
TRAINING_IDS, NEW_IDS = range(40), range(40, 60)
RIDGE = ("features=pearson", "model=ridge", "cv.folds=2", "stability=false", "report=false")


def compute_correlations(x):
    return np.corrcoef(x.T)


def compute_fisher_z(x):
    return np.arctanh(compute_correlations(x) * (1 - np.eye(20)))


def read_predictions(run_directory):
    return pd.read_csv(f"{run_directory}/predictions.tsv", sep="\t")["prediction"]


@pytest.fixture
def train(command):
    return lambda keys, *overrides: command("train", *format_overrides(keys), *RIDGE, *overrides, "out=run")


def create_evaluation_command(keys, *overrides):
    return ("evaluate", "run=run", *format_overrides({key: keys[key] for key in ("table", "files")}), *overrides)


@pytest.mark.parametrize(
    ("training_form", "override", "new_form"),
    [
        (compute_fisher_z, "data.fisher_z=true", compute_correlations),
        (np.transpose, "data.orientation=region_by_time", np.asarray),
        (compute_correlations, "data.layout=matrices", np.asarray),
    ],
)
def test_the_format_inferred_from_new_files_overrides_the_training_format(
    train, command, training_form, override, new_form
):
    train(PEOPLE.write_files("old", TRAINING_IDS, form=training_form), override)
    command(*create_evaluation_command(PEOPLE.write_files("new", NEW_IDS, form=new_form)), "out=applied")
    expected = neuromtl.load_model("run").predict([PEOPLE.simulate_scan(person) for person in NEW_IDS])
    np.testing.assert_allclose(read_predictions("applied"), expected["score"], atol=1e-4)


@pytest.mark.parametrize("name", ["ROI_{}", "7Networks_LH_Vis_{}"])
def test_a_finer_atlas_with_the_same_names_is_refused_and_added_structures_are_not(train, refusal, name):
    names = [name.format(n + 1) for n in range(20)]
    train(PEOPLE.write_files("old", TRAINING_IDS, form=lambda x: x[:, :18], header=names[:18]))
    assert "Use the model's atlas" in refusal(
        *create_evaluation_command(PEOPLE.write_files("new", NEW_IDS, header=names))
    )
    model, scan = neuromtl.load_model("run"), PEOPLE.simulate_scan(50)
    extended = model.predict(scan, region_names=[*names[:18], "Thalamus", "Putamen"])
    assert extended.equals(model.predict(scan[:, :18], region_names=names[:18]))


def test_scans_unlike_the_training_scans_are_refused_or_excluded(train, command, refusal):
    train(PEOPLE.write_files("old", TRAINING_IDS))
    keys = PEOPLE.write_files("new", NEW_IDS, form=np.fliplr)
    assert "look nothing like" in refusal(*create_evaluation_command(keys))
    with pytest.raises(InputError, match="another order"):
        neuromtl.load_model("run").predict(np.fliplr(PEOPLE.simulate_scan(50)))
    assert len(neuromtl.load_model("run").predict(np.fliplr(PEOPLE.simulate_scan(50)), check_resemblance=False)) == 1
    assert "takes correlations" in refusal(
        *create_evaluation_command(PEOPLE.write_files("new", NEW_IDS, form=lambda x: 10 * compute_fisher_z(x)))
    )
    PEOPLE.write_files("new", NEW_IDS)
    np.savetxt("new/scans/sub-045.tsv", np.fliplr(PEOPLE.simulate_scan(45)))
    assert "1 subjects are left out" in command(*create_evaluation_command(keys), "out=applied")
    assert len(read_predictions("applied")) == 19


def test_class_labels_must_match_those_of_training(train, command, refusal):
    keys = PEOPLE.write_files("old", TRAINING_IDS, group=np.resize(["patient", "control"], 40))
    train(keys | {"target": "group", "positive": "patient"})
    renamed = create_evaluation_command(PEOPLE.write_files("new", NEW_IDS, group=np.resize(["ASD", "control"], 20)))
    assert "group holds ASD" in refusal(*renamed)
    assert "swaps case and control for control" in refusal(*renamed, "data.target=group", "data.positive=control")
    command(*renamed, "data.target=group", "data.positive=ASD", "out=applied")
    assert RunFolder(Path("applied")).metrics()["targets"]["group"]["cases"] == 10


@pytest.mark.parametrize("origin", ["new", "format 1"])
def test_a_damaged_file_in_a_run_is_named(train, origin):
    if origin == "new":
        train(PEOPLE.write_files("old", TRAINING_IDS))
    else:
        shutil.copytree(FORMATS / "1/ridge", "run")
    for name in (
        "config.yaml",
        "metrics.json",
        "predictions.tsv",
        "edges.tsv",
        "subjects.tsv",
        *(f"model/{path.name}" for path in Path("run/model").iterdir() if path.suffix != ".md"),
    ):
        content = (path := Path("run", name)).read_bytes()
        damaged_contents = [content[: len(content) // 2 + 1], b""]
        if name == "predictions.tsv":
            damaged_contents.append(b"".join(content.splitlines(keepends=True)[:21]))
        if name == "model/weights.safetensors":
            header_size = 8 + int.from_bytes(content[:8], "little")
            damaged_contents.append(content[:header_size] + bytes(len(content) - header_size))
        for damaged_content in damaged_contents:
            path.write_bytes(damaged_content)
            with pytest.raises(InputError, match=f"{name} is missing or damaged"):
                neuromtl.load_model("run") if "model" in name else write_report(RunFolder(Path("run")))
        path.write_bytes(content)


def test_a_users_files_are_preserved_by_a_rerun_and_a_sweep(command, refusal):
    study = ("train", *QUICK_OVERRIDES[:3], *RIDGE[:2], "report=false")
    command(*study, "out=run")
    Path("run/progress").mkdir()
    Path("mine").mkdir()
    user_paths = [
        Path(name)
        for name in ("run/progress/notes.txt", "run/model/.gitkeep", "run/.partial-mine.tsv", "mine/sweep.tsv")
    ]
    for path in user_paths:
        path.write_text("mine")
    command(*study, "out=run")
    assert "sweep.tsv, which it did not write" in refusal(*study, "-m", "seed=0,1", "out=mine")
    assert [path.read_text() for path in user_paths] == ["mine"] * 4
    assert list(Path("mine").iterdir()) == user_paths[-1:]


def test_training_preserves_signal_handlers(monkeypatch):
    model, received, step = MMoE(experts=2, **TINY_NETWORK), [], NetworkModule.training_step
    problem = create_random_problem(model)
    expected = model.train(problem, create_engine()).scores

    def raise_signal_in_training(number):
        monkeypatch.setattr(
            NetworkModule, "training_step", lambda *arguments: signal.raise_signal(number) or step(*arguments)
        )

    # Like submitit's handler, this handler does not stop the job.
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: received.append(signal.getsignal(signal.SIGTERM)))
    try:
        raise_signal_in_training(signal.SIGTERM)
        np.testing.assert_array_equal(model.train(problem, create_engine()).scores, expected)
        assert set(received) == {signal.getsignal(signal.SIGTERM)}
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        raise_signal_in_training(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            model.train(problem, create_engine())
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_names_that_resemble_spreadsheet_formulas_appear_in_the_report(command):
    names = ["-x", *(f"area{n}" for n in range(19))]
    keys = PEOPLE.write_files("old", TRAINING_IDS, header=names, genotype=np.resize(["+/+", "-/-"], 40))
    command("train", *format_overrides(keys), *RIDGE[:-1], "data.split_by=genotype", "out=run")
    assert RunFolder(Path("run")).table("edges.tsv").iloc[0][["task", "region_1"]].tolist() == ["+/+", "-x"]
    assert list(json.loads(Path("run/metrics.json").read_text())["tasks"]) == ["+/+", "-/-"]
    assert "-/-" in Path("run/report.html").read_text()
