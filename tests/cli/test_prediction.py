import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neuromtl
from neuromtl.data.simulated import Simulated
from neuromtl.errors import InputError
from tests.studies import QUICK_OVERRIDES

pytestmark = pytest.mark.usefixtures("no_figure_rendering")

REGION_NAMES = [f"area_{letter}" for letter in "abcdefghijkl"]
TRAIN = ("train", "data=table", "data.table=old.csv", "data.files=old/*.tsv", "features=pearson", "cv.folds=3")
EVALUATE = ("evaluate", "run=run", "data=table", "data.table=new.csv", "data.files=new/*.tsv")
STUDY = """
data:
  name: table
  table: old.csv
  files: old/*.tsv
  tasks:
    - {name: asd, column: dx, cases: [asd, both], controls: none}
    - {name: adhd, column: dx, cases: [adhd, both], controls: none}
    - {name: score, column: score, filter: "dx != 'none'"}
features: pearson
cv: {folds: 3}
trainer: {max_epochs: 3}
"""


def write_cohort(name, subjects, seed, order=slice(None), names=REGION_NAMES):
    source = Simulated(subjects=subjects, regions=12, volumes=40, dead_fraction=0.2, seed=seed)
    table = source.table()[["subject", "age"]]
    table = table.assign(
        sex=np.array(["M", "F"])[table.index % 2], dx=np.resize(["asd", "adhd", "both", "none", "none"], subjects)
    )
    table.assign(score=table["age"] * 0.37).to_csv(f"{name}.csv", index=False)
    Path(name).mkdir(exist_ok=True)
    scans = [pd.DataFrame(series, columns=names).iloc[:, order] for series in source.series()]
    for subject, scan in zip(table["subject"], scans, strict=True):
        scan.to_csv(f"{name}/{subject}.tsv", sep="\t", index=False)
    return scans


def read_predictions(run_directory):
    return pd.read_csv(f"{run_directory}/predictions.tsv", sep="\t")


@pytest.mark.parametrize("model", ["mmoe", "ridge"])
def test_the_unit_of_a_score_changes_no_diagnosis(command, model):
    write_cohort("old", 60, 0)
    Path("study.yaml").write_text(STUDY)
    overrides = ["model.hidden=8"] if model == "mmoe" else []
    command("train", "experiment=study.yaml", f"model={model}", *overrides, "out=points")
    pd.read_csv("old.csv").eval("score = score * 100").to_csv("old.csv", index=False)
    command("train", "experiment=study.yaml", f"model={model}", *overrides, "out=hundreds")
    first, second = read_predictions("points"), read_predictions("hundreds")
    assert first["task"].value_counts().to_dict() == {"asd": 48, "adhd": 48, "score": 36}
    unit = np.where(first["task"] == "score", 100, 1)
    np.testing.assert_allclose(second["prediction"], first["prediction"] * unit, rtol=1e-9)


@pytest.mark.parametrize("model", [["model=centralized", "model.gamma=0.3"], ["model=mmoe", "model.hidden=8"]])
def test_a_single_subject_is_predicted_as_in_a_batch_for_any_region_order(command, model):
    write_cohort("old", 40, 0)
    command(*TRAIN, "data.target=age", "data.split_by=sex", *model, "out=run")
    scans = write_cohort("new", 10, 1)
    command(*EVALUATE, "out=batch")
    batch = read_predictions("batch").set_index("subject")
    assert len(batch) == 10
    assert json.loads(Path("batch/metrics.json").read_text())["targets"]["M"]["subjects"] == 5
    # Only the model directory is needed, and neither a target nor the training files.
    shutil.rmtree("old")
    shutil.move("run/model", "model")
    shutil.rmtree("run")
    Path("model").rename("run")
    write_cohort("new", 10, 1, order=slice(None, None, -1))
    pd.read_csv("new.csv").iloc[[4]][["subject"]].to_csv("new.csv", index=False)
    command(*EVALUATE, "out=alone")
    single = read_predictions("alone").set_index("task")["prediction"]
    assert single["M"] == pytest.approx(batch["prediction"]["sim1-0005"], rel=1e-6)
    loaded = neuromtl.load_model("run")
    batch_predictions = loaded.predict(scans)
    assert loaded.predict(scans[4]).iloc[0].to_dict() == pytest.approx(batch_predictions.iloc[4].to_dict(), rel=1e-9)
    for scan in (scans[4].to_numpy(), scans[4].iloc[:, ::-1], scans[4].corr(), "new/sim1-0005.tsv"):
        assert loaded.predict(scan).iloc[0].to_dict() == pytest.approx(single.to_dict(), rel=1e-5)


def test_another_atlas_is_refused(command, refusal):
    write_cohort("old", 40, 0)
    command(*TRAIN, "data.target=age", "model=ridge", "out=run")
    scans = write_cohort("new", 4, 1, names=[f"other_{name}" for name in REGION_NAMES])
    assert "atlas" in refusal(*EVALUATE)
    with pytest.raises(InputError, match="11"):
        neuromtl.load_model("run").predict(scans[0].to_numpy()[:, :11])


def test_a_model_cannot_name_code_to_run_and_a_newer_format_is_refused(command, refusal):
    write_cohort("old", 40, 0)
    command(*TRAIN, "data.target=age", "model=ridge", "out=run")
    path = Path("run/model/model.json")
    saved = json.loads(path.read_text())
    path.write_text(json.dumps({**saved, "model": {"name": "os.getcwd"}}))
    assert "Unknown model 'os.getcwd'" in refusal("evaluate", "run=run")
    path.write_text(json.dumps({**saved, "format": 99}))
    assert "Upgrade neuromtl" in refusal("evaluate", "run=run")


@pytest.mark.parametrize(
    ("text", "message"), [("model: [", "Cannot read"), ("- 1", "keys and values"), ("sed: 1", "Unknown key sed")]
)
def test_a_bad_study_file_is_refused(refusal, text, message):
    Path("study.yaml").write_text(text)
    assert message in refusal("train", "experiment=study.yaml")


def test_a_cohorts_key_without_its_cohort_gives_the_missing_override(command, refusal):
    assert "add data=table" in refusal("evaluate", "run=run", "data.table=new.tsv")
    command("train", *QUICK_OVERRIDES[:4], "model=ridge", "report=false", "out=run")
    assert "write +data.seed=" in refusal("evaluate", "run=run", "data.seed=1")
    command("evaluate", "run=run", "+data.seed=1", "report=false", "out=new")
    assert not read_predictions("new")["in_training_set"].any()


def test_a_study_file_also_configures_an_evaluation(command):
    Path("study.yaml").write_text(
        "{data: {name: simulated, subjects: 80, regions: 10}, features: pearson, model: ridge, report: false,\n"
        " cv: {name: holdout, column: site, test: site1}, subgroups: [study]}"
    )
    command("train", "experiment=study.yaml", "out=run")
    printed = command("evaluate", "experiment=study.yaml", "run=run", "data.seed=1", "out=new")
    assert "are not used: features, model, cv." in printed
    assert "adhd" in json.loads(Path("new/metrics.json").read_text())["subgroups"]["adhd"]["study"]["groups"]
    assert not Path("new/report.html").exists()
    Path("other.yaml").write_text("{run: run, data: {seed: 1, query: site != site1}, subgroups: sex}")
    command("evaluate", "experiment=other.yaml", "out=other")
    assert json.loads(Path("other/metrics.json").read_text())["targets"]["asd"]["subjects"] == 30
    assert "figures/subgroups.pdf" in Path("other/report.html").read_text()
