import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from neuromtl import Cohort, Design, load_model, run_study
from neuromtl.data.checks.duplicates import find_duplicates
from neuromtl.data.checks.overlap import TrainingScans
from neuromtl.data.participants.classes import check_classes, check_sexes
from neuromtl.data.participants.query import evaluate_query
from neuromtl.data.participants.tables import Table
from neuromtl.errors import InputError
from neuromtl.study.run_folder import RunFolder
from neuromtl.tasks import Task
from neuromtl.tracking.public import filter_public_config

pytestmark = pytest.mark.usefixtures("no_figure_rendering")

QUICK_OVERRIDES = ("data.target=age", "cv.folds=3", "report=false")


def simulate_inputs(subject_count=48, seed=0):
    """Return a table, series that are independent of age, and counts and thicknesses that depend on age."""
    rng, population_rng = np.random.default_rng(seed), np.random.default_rng(99)
    age = rng.uniform(8, 40, subject_count).round(1)
    table = pd.DataFrame({"id": [f"s{seed}x{n:02d}" for n in range(subject_count)], "age": age})
    series = rng.standard_normal((subject_count, 60, 8))
    counts = np.exp(population_rng.normal(3, 1.5, (16, 16)) + rng.normal(0, 0.5, (subject_count, 16, 16)))
    counts[:, :3, 3:9] *= age[:, None, None]
    thickness = pd.DataFrame(rng.normal(3, 0.1, (subject_count, 3)) - 0.02 * age[:, None], columns=list("abc"))
    return table, series, counts + counts.transpose(0, 2, 1), thickness.assign(c=thickness["c"] * 1e6)


def write_inputs(directory, table, series, counts, thickness):
    for name, arrays in (("rest", series), ("dwi", counts)):
        Path(directory, name).mkdir(parents=True, exist_ok=True)
        for subject, array in zip(table["id"], arrays, strict=False):
            np.savetxt(f"{directory}/{name}/{subject}.csv", array, delimiter=",")
    table.to_csv(f"{directory}/table.csv", index=False)
    thickness.assign(id="sub-" + table["id"], scanner="A")[::-1].to_csv(f"{directory}/thickness.csv")
    return format_overrides(
        directory, f"{{files:{directory}/dwi/*.csv,weights:true}},{{features:{directory}/thickness.csv}}"
    )


def format_overrides(directory, secondary_inputs):
    return (
        "data=table",
        f"data.table={directory}/table.csv",
        f"data.inputs=[{{files:{directory}/rest/*.csv}},{secondary_inputs}]",
    )


def read_predictions(run):
    return RunFolder(Path(run)).predictions.set_index("subject")["prediction"]


def test_a_model_of_three_inputs_predicts_subjects_who_have_all_or_only_the_first(command, refusal):
    table, series, counts, thickness = simulate_inputs()
    counts[5] = counts[4]
    keys = write_inputs("private", table, series, counts[:-2], thickness)
    printed = command("train", *keys, *QUICK_OVERRIDES, "out=run")
    assert "46 subjects used" in printed
    assert "2 subjects lack input 2 (2 no scan file), and are excluded" in printed
    run = RunFolder(Path("run"))
    inclusion_table = run.table("subjects.tsv")
    assert inclusion_table["reason"].tolist()[-2:] == ["lacks input 2: no scan file"] * 2
    assert inclusion_table["duplicate_of"][4] == "s0x05"
    assert run.predictions.set_index("subject")["fold"][["s0x04", "s0x05"]].nunique() == 1
    assert run.predictions["prediction"].corr(run.predictions["target"]) > 0.8
    assert "private" not in Path("run/model/model.json").read_text() + json.dumps(filter_public_config(run.config()))
    assert [cohort_input.feature_count for cohort_input in load_model("run").secondary_inputs] == [120, 3]

    table, series, counts, thickness = simulate_inputs(14, seed=1)
    keys = write_inputs("new", table, series, counts[:-1], thickness[["c", "a", "b"]])
    assert "1 subjects lack input 2" in command("evaluate", "run=run", *keys, "out=all")
    command("evaluate", "run=run", *keys[:2], "data.files=new/rest/*.csv", "out=first")
    assert np.corrcoef(read_predictions("all")[:-1], table["age"][:-1])[0, 1] > 0.8
    assert np.abs(read_predictions("all") - table["age"].to_numpy())[:-1].mean() < 5
    assert read_predictions("all").iloc[-1] == pytest.approx(read_predictions("first").iloc[-1])

    write_inputs("new", table, series, counts, thickness.rename(columns={"b": "d"}))
    assert "tabular features that the data lacks: b" in refusal("evaluate", "run=run", *keys)
    order = np.random.default_rng(0).permutation(16)
    write_inputs("new", table, series, counts[:, order][:, :, order], thickness)
    assert "of input 2 look nothing like" in refusal("evaluate", "run=run", *keys)


@pytest.mark.parametrize(
    ("secondary_inputs", "message"),
    [
        ("{columns:[age]}", "determines the target"),
        ("{columns:[months]}", "determines the target"),
        ("{columns:[id]}", "holds IDs"),
        ("{columns:[icv,ICV]}", "listed twice"),
        ("{columns:[hand]}", "not a number"),
        ("{files:x/dwi/*.csv,target:icv}", "cannot set target"),
        ("{weights:true}", "data.files"),
    ],
)
def test_invalid_inputs_are_refused(refusal, secondary_inputs, message):
    table, *arrays = simulate_inputs(16)
    write_inputs("x", table.assign(months=table["age"] * 12, hand="left", icv=arrays[2]["c"]), *arrays)
    assert message in refusal("train", *format_overrides("x", secondary_inputs), *QUICK_OVERRIDES)


def test_a_test_subjects_tabular_features_change_no_other_prediction_in_its_fold(tmp_path):
    table, series, counts, thickness = simulate_inputs()

    def train(features, out):
        extra_inputs = [{"scans": counts, "weights": True}, {"features": features}]
        cohort = Cohort.from_arrays(series, table, target="age", inputs=extra_inputs)
        assert [cohort_input.basis for cohort_input in cohort.inputs.values()] == ["partial", "logarithm", "plain"]
        design = Design("log_views", "centralized_ridge", cv={"name": "kfold", "folds": 3})
        return run_study(cohort, design, tmp_path / out).predictions.set_index("subject")

    before = train(thickness, "before")
    changed, *others = before.index[before["fold"] == before["fold"].iloc[0]]
    thickness.loc[table["id"] == changed] *= 3
    after = train(thickness.assign(id=table["id"]), "after")
    assert after["prediction"][changed] != pytest.approx(before["prediction"][changed])
    np.testing.assert_allclose(after["prediction"][others], before["prediction"][others], rtol=1e-5)


def test_a_source_model_with_another_second_input_is_refused_by_that_inputs_number(tmp_path):
    def train(seed, secondary_inputs, **keys):
        table, series, counts, thickness = simulate_inputs(30, seed)
        input_options = {"counts": {"scans": counts, "weights": True}, "thickness": {"features": thickness}}
        input_options["areas"] = {"features": thickness.set_axis(list("xyz"), axis=1)}
        cohort = Cohort.from_arrays(
            series, table, target="age", inputs=[input_options[name] for name in secondary_inputs]
        )
        design = Design(cv={"name": "kfold", "folds": 2}, stability=False, **keys)
        return run_study(cohort, design, tmp_path / str(seed), report=False)

    source_run = train(0, ["thickness"]).path
    with pytest.raises(InputError, match="Input 2 holds connection weights, but the model expects tabular"):
        train(1, ["counts"], pretrained=source_run)
    with pytest.raises(InputError, match=r"Input 2 does not match the model's.*a, b.*or only the first"):
        train(1, ["areas"], pretrained=source_run)
    assert train(1, [], pretrained=source_run).complete


def test_new_series_are_read_with_the_training_settings_of_their_input(command):
    table, series, counts, thickness = simulate_inputs(24)
    write_inputs("x", table, series, counts, thickness)
    for path in Path("x/dwi").iterdir():
        np.savetxt(path, np.random.default_rng(int(path.stem[-2:])).normal(size=(30, 40)), delimiter=",")
    command(
        "train", *format_overrides("x", "{files:x/dwi/*.csv,orientation:region_by_time}"), *QUICK_OVERRIDES, "out=run"
    )
    command("evaluate", "run=run", *format_overrides("x", "{files:x/dwi/*.csv}"), "out=lent")
    command("evaluate", "run=run", "out=same")
    pd.testing.assert_series_equal(read_predictions("lent"), read_predictions("same"))


def test_thresholds_apply_to_secondary_series():
    table, series, counts, _ = simulate_inputs(16)
    secondary_series = [series[0, :30] + 1, *simulate_inputs(16, seed=1)[1][1:]]
    extra_inputs = [secondary_series, {"scans": counts, "weights": True}]
    cohort = Cohort.from_arrays(series, table, target="age", min_volumes=40, inputs=extra_inputs)
    assert (len(cohort), cohort.inclusion_table["reason"][0]) == (15, "lacks input 2: volumes below data.min_volumes")


@pytest.mark.parametrize("feature_count", [4, 8, 70])
def test_tabular_features_identify_duplicates_in_any_unit(feature_count):
    values = (np.random.default_rng(0).normal(3, 0.2, (120, feature_count))).astype(np.float32)
    values[:, 0] *= 1e6
    values[[9, 70]] = values[2]
    assert find_duplicates(values[:60], "plain")[:, :2].tolist() == [[2, 9]]
    old, new = (
        Cohort.from_arrays(values[rows], {"id": rows, "age": rows}, target="age")
        for rows in np.arange(120).reshape(2, 60)
    )
    assert np.flatnonzero(TrainingScans.from_cohort(old).find_overlap(new.edges, new)).tolist() == [10]


def test_unrelated_subjects_may_share_a_few_coarse_features():
    assert not len(find_duplicates(np.random.default_rng(0).integers(0, 3, (60, 4)).astype("f4"), "plain"))


def test_a_query_takes_a_columns_value_without_quotes():
    table = Table.from_frame(pd.DataFrame({"site": ["NYU", "UM_1", "KKI"]}))
    assert evaluate_query(table, "site != NYU").tolist() == [False, True, True]
    assert evaluate_query(table, "site not in [NYU, UM_1]").tolist() == [False, False, True]
    with pytest.raises(InputError, match="NUY"):
        evaluate_query(table, "site != NUY")


def test_a_model_of_males_refuses_female_cases_in_any_code():
    trained, male = Task("sex", "binary", "sex", ["Male"], ["Female"]), np.array([1.0, 0.0])
    check_classes(trained, Task("sex", "binary", "Gender", ["M"], ["F"]), declared=False)
    with pytest.raises(InputError, match="swaps case and control"):
        check_classes(trained, Task("sex", "binary", "Gender", ["F"], ["M"]), declared=True)
    coded = Task("sex", "binary", "sex", ["1"], ["0"])
    check_sexes(trained, coded, male, male)
    for observed_sex in (1 - male, male * np.nan):
        with pytest.raises(InputError, match=r"data\.male"):
            check_sexes(trained, coded, male, observed_sex)
