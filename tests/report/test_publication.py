"""The checklist, the model card, and the descriptions of training, pretraining and test cohorts."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from neuromtl import Cohort, Design, load_model
from neuromtl.report import drawing
from neuromtl.report.checklist.section import create_checklist_rows
from neuromtl.report.page import write_report
from neuromtl.report.reading import Run
from neuromtl.report.sections.cohorts import describe_pipelines, list_inputs
from neuromtl.report.sections.methods import build_evaluation_methods, build_study_methods
from neuromtl.report.sections.populations import compare_training_and_test_sets
from neuromtl.study.folds import Holdout, KFold
from neuromtl.study.outputs.model_card import write_model_card
from neuromtl.study.outputs.populations import summarise_cohort
from neuromtl.study.predict import evaluate_model
from neuromtl.study.run_folder import RunFolder
from tests.paths import REPOSITORY
from tests.studies import run_study

TARGET = "<b>i|q"
CROSS_VALIDATION = Design(cv=KFold(folds=3), stability=False)


def create_cohort(seed, subject_count=40, test_age_shift=0, target=TARGET, **keys):
    """Return a table and its cohort. Four subjects are female, and the last five are in the test set."""
    generator = np.random.default_rng(seed)
    index = np.arange(subject_count)
    is_test = index >= subject_count - 5
    table = pd.DataFrame(
        {
            "subject": [f"secret{seed}x{number}" for number in index],
            "age": generator.uniform(8, 30, subject_count) + test_age_shift * is_test,
            "sex": np.where(index < 4, "F", "M"),
            "pair": index // 5,
            "locked": is_test.astype(int),
            "dx": index % 2,
            TARGET: generator.normal(100, 15, subject_count),
        }
    )
    return table, Cohort.from_arrays(generator.standard_normal((subject_count, 60, 8)), table, target=target, **keys)


def read_card(run):
    return (run.path / "model/model_card.md").read_text("utf-8")


def get_answers(run):
    return {row.number: row.answer for row in create_checklist_rows(Run(run), [])}


def get_set_rows(run):
    return {row[0]: row[1:] for row in next(compare_training_and_test_sets(run.read_results().populations)).rows}


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    return run_study(create_cohort(0)[1], CROSS_VALIDATION, tmp_path_factory.mktemp("private_directory"))


def test_the_card_has_the_scores_and_no_path_id_or_small_group(training_run):
    card = read_card(training_run)
    table = create_cohort(0)[0]
    score = training_run.metrics()["assessment"][TARGET]["intervals"]["pearson_r"]
    assert f"r {score['value']:.2f} ({score['low']:.2f} to {score['high']:.2f})" in card
    assert f"| Age | {table['age'].mean():.1f} ({table['age'].std():.1f}) |" in card
    assert "| Sex | - |" in card
    assert r"| \<b\>i\|q |" in card
    assert not re.search("secret|private_directory|<b>", card)
    assert "sexes" not in (training_run.path / "model/model.json").read_text()


@pytest.mark.parametrize(("name", "has_card"), [("1/ridge", False), ("2/borrowed", True), ("3/mmoe", True)])
def test_a_run_of_an_earlier_format_is_accepted(name, has_card, tmp_path):
    run = RunFolder(shutil.copytree(REPOSITORY / "tests/formats" / name, tmp_path / "run"))
    write_model_card(run)
    assert (run.path / "model/model_card.md").exists() == has_card
    assert bool(get_answers(run)["23a"])


def test_relatives_count_as_one_person_in_a_shared_summary():
    cohort = create_cohort(0, group="pair", target="dx")[1]
    shared, local = (summarise_cohort(cohort, None, is_shared) for is_shared in (True, False))
    assert shared.age is None and shared.tasks[0].classes is None
    assert local.age.count == 40 and local.tasks[0].classes == {"cases": 20, "controls": 20}


def test_a_locked_test_set_is_compared_and_does_not_reach_the_model(tmp_path):
    design = Design(cv=Holdout(column="locked", test=1), stability=False)
    table, cohort = create_cohort(0)
    run = run_study(cohort, design, tmp_path / "run")
    training, test = (ages for _, ages in table.groupby("locked")["age"])
    rows = get_set_rows(run)
    assert rows["Subjects"][:2] == ["35", "5"]
    assert rows["Age"][:2] == [f"{ages.mean():.1f} ({ages.std():.1f})" for ages in (training, test)]
    expected = (test.mean() - training.mean()) / np.sqrt((test.var() + training.var()) / 2)
    assert float(rows["Age"][2]) == pytest.approx(expected, abs=0.005)
    assert "Scores of fewer than 10 unrelated people are omitted" in read_card(run)
    assert "| Score |" not in read_card(run)
    shifted = run_study(create_cohort(0, test_age_shift=9)[1], design, tmp_path / "shifted")
    assert load_model(shifted.path).populations == load_model(run.path).populations
    assert get_set_rows(shifted)["Age"] != rows["Age"]


def test_an_evaluation_describes_the_training_cohort_from_the_model_alone(training_run, tmp_path):
    model = load_model(shutil.copytree(training_run.path / "model", tmp_path / "received"))
    cohort = create_cohort(1, 20)[1]
    run = evaluate_model(model, cohort, tmp_path / "new", permutations=0)
    assert get_set_rows(run)["Subjects"][:2] == ["40", "20"]
    text = next(build_evaluation_methods(Run(run))).text
    assert f"predict {TARGET} in 40 subjects" in text and "applied to 20 subjects" in text
    answers = get_answers(run)
    assert answers["16"] == "Training: 40 subjects. Test: 20 subjects."
    assert not any(answers[number] for number in ("12a", "12c", "22"))
    earlier = evaluate_model(replace(model, populations=None), cohort, tmp_path / "earlier", permutations=0)
    assert "20c" not in {number for number, answer in get_answers(earlier).items() if answer}


def test_the_methods_and_the_card_name_the_pretraining_cohort(training_run, tmp_path):
    source = load_model(training_run.path)
    populations = replace(source.populations, training=replace(source.populations.training, source="abide"))
    design = replace(CROSS_VALIDATION, pretrained=replace(source, populations=populations))
    run = run_study(create_cohort(2, 30)[1], design, tmp_path)
    text = next(build_study_methods(Run(run))).text
    assert "40 subjects of ABIDE I (Di Martino et al., 2014)" in text
    assert "other targets' models" not in text
    assert "40 subjects of ABIDE I" in read_card(run)


def test_each_input_has_its_atlas_and_pipeline(training_run):
    run = Run(training_run)
    run.config["data"] = {"atlas": "/private/schaefer.nii.gz"}
    assert list_inputs(run)[0].atlas == "schaefer.nii.gz"
    data = {"name": "abide", "band_pass": True, "global_signal_regression": False, "inputs": [{}, {"band_pass": False}]}
    assert re.search(r"with band-pass.*\(input 1\).*without band-pass.*\(input 2\)", next(describe_pipelines(data)))


def test_the_checklist_claims_only_what_the_run_did(training_run):
    answers = get_answers(training_run)
    assert len(answers) == 52
    assert {int(number.strip("abcdefg")) for number in answers} == set(range(1, 28))
    assert not any(answers[number] for number in ("5b", "6b", "8c", "12d", "17", "18d", "23b", "25"))
    assert "not compared" in answers["14"] and "no external test set" in answers["16"]
    assert "3-fold" in answers["12a"]


def test_the_checklist_links_to_sections_and_edited_files_are_kept(training_run, tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "save_figure", lambda figure, stem: b"")
    run = RunFolder(shutil.copytree(training_run.path, tmp_path / "copy"))
    write_report(run)
    page = (run.path / "report.html").read_text("utf-8")
    assert set(re.findall('href="#(.*?)"', page)) == set(re.findall('<section id="(.*?)"', page))
    assert "<b>" not in page
    assert len(pd.read_csv(run.path / "tripod_ai.tsv", sep="\t")) == 52
    assert "tripod_ai.tsv" not in json.loads((run.path / "metrics.json").read_text())["checksums"]
    edited_paths = [run.path / "tripod_ai.tsv", run.path / "model/model_card.md"]
    for path in edited_paths:
        path.write_text("edited")
    (run.path / "report.html").unlink()
    write_report(run)
    write_model_card(run)
    assert all(path.read_text() == "edited" for path in edited_paths)
