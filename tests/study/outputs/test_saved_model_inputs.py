"""What a saved model accepts (units, metadata), what identifies its evaluation, and what it records."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from neuromtl import Cohort, Design, InputError, load_model
from neuromtl.study.outputs.path_removal import remove_data_paths, remove_estimator_paths
from neuromtl.study.outputs.value_ranges import ValueRange, check_unit
from neuromtl.study.predict import evaluate_model
from tests.paths import FORMATS
from tests.series import simulate_scans
from tests.studies import compute_predictions, create_small_design, run_study

pytestmark = pytest.mark.usefixtures("no_figure_rendering")

FOLDS = {"name": "kfold", "folds": 2}
DESIGN = Design("pearson", "centralized_ridge", FOLDS, stability=False)


def create_cohort(subject_count, seed, mean=600.0, std=100.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(subject_count, 20))
    y = (x[:, 0] + rng.normal(size=subject_count)) / np.sqrt(2)
    table = pd.DataFrame({"subject": [f"s{seed}x{index:04d}" for index in range(subject_count)], "y": mean + std * y})
    return Cohort.from_arrays(x, table, target="y")


@pytest.fixture(scope="module")
def source_run(tmp_path_factory):
    return run_study(create_cohort(200, 0), DESIGN, tmp_path_factory.mktemp("source")).path


@pytest.fixture(scope="module")
def covariate_model(tmp_path_factory):
    series, table = simulate_scans(40)
    table = table.assign(sex=table["sex"].map({1: "M", 0: "F"}), age=6 + table["age"] / 4)
    cohort = Cohort.from_arrays(series, table, target="case", site="site")
    features = {"name": "pearson", "confounds": ["age", "sex", "motion", "site"]}
    design = Design(features, "ridge", FOLDS, stability=False)
    return load_model(run_study(cohort, design, tmp_path_factory.mktemp("covariates")).path)


def predict_two_scans(model, check_ranges=True, **changes):
    metadata = {"site": "site1", "age": 10, "sex": [1, 0], "motion": 0.1, **changes}
    return model.predict(
        simulate_scans(4, 1)[0][:2], facts=metadata, check_resemblance=False, check_ranges=check_ranges
    )


@pytest.mark.parametrize("factor", [1 / 1000, 1 / 12, 12])
def test_a_target_in_another_unit_is_refused(source_run, factor, tmp_path):
    cohort = create_cohort(40, 1, 600 * factor, 100 * factor)
    with pytest.raises(InputError, match="task y appears to be in another unit"):
        run_study(cohort, replace(DESIGN, pretrained=source_run), tmp_path)
    with pytest.raises(InputError, match="another unit"):
        evaluate_model(load_model(source_run), cohort, tmp_path)


def test_borrowing_is_invariant_to_a_shift_of_level(source_run):
    design = replace(DESIGN, pretrained=source_run)
    original, centred = (compute_predictions(create_cohort(40, 1, mean), design) for mean in (600, 0))
    np.testing.assert_allclose(original["prediction"], centred["prediction"] + 600, rtol=1e-5)


@pytest.mark.parametrize(
    ("trained", "current", "is_refused"),
    [
        ((7, 30), (9, 11), False),
        ((6, 85), (7, 9), False),
        ((7, 30), (60, 90), False),
        ((-2, 2), (18, 22), False),
        ((-2, 2), (0.01, 0.02, 2), False),
        ((7, 30), (107, 132), True),
        ((0, 216), (0, 18), True),
        ((-200, 200), (-0.2, 0.2), True),
    ],
)
def test_a_narrower_range_or_a_shift_is_not_another_unit(trained, current, is_refused):
    arguments = "y", np.linspace(*current), ValueRange.from_values(np.linspace(*trained)), ""
    if is_refused:
        with pytest.raises(InputError, match="another unit"):
            check_unit(*arguments, fits_intercept=False)
    else:
        check_unit(*arguments, fits_intercept=False)


def test_a_model_without_target_ranges_still_refuses_transfer_from_a_larger_unit(source_run, tmp_path):
    design = replace(DESIGN, pretrained=replace(load_model(source_run), target_ranges={}))
    with pytest.raises(InputError, match="another unit"):
        run_study(create_cohort(40, 1, 0.6, 0.1), design, tmp_path)


def test_fine_tuning_is_invariant_to_the_unit(tmp_path):
    design = create_small_design(cv=FOLDS)
    source = run_study(create_cohort(60, 0), design, tmp_path).path
    design = replace(design, features="pretrained", model="finetune", pretrained=source)
    milliseconds, seconds = (compute_predictions(create_cohort(40, 1, 6 * std, std), design) for std in (100, 0.1))
    np.testing.assert_allclose(milliseconds["prediction"], 1000 * seconds["prediction"], rtol=1e-6)


def test_earlier_formats_get_their_ranges():
    assert 7 <= load_model(FORMATS / "2/series").target_ranges["age"].mean <= 30
    assert 7 <= load_model(FORMATS / "1/ridge").metadata_ranges["age"].mean <= 30


def test_metadata_values_are_decoded_as_table_cells(covariate_model):
    expected = predict_two_scans(covariate_model)
    for changes in (
        {"sex": ["M", "female"]},
        {"sex": np.array([True, False])},
        {"sex": pd.Series([1.0, 0.0], index=[7, 8])},
        {"site": " SITE1", "age": "10"},
    ):
        pd.testing.assert_frame_equal(predict_two_scans(covariate_model, **changes), expected)
    with pytest.warns(UserWarning, match="age"):
        predict_two_scans(covariate_model, age=[None, "n/a"])
    predict_two_scans(covariate_model, check_ranges=False, age=110)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sex": 2}, "sex is '2', which is not one of M, Male, F, Female"),
        ({"age": 110}, "age=110 is far outside .* expected"),
        ({"age": -5}, "age=-5"),
        ({"age": "old"}, "'old', which is not a number"),
        ({"motion": 15}, "motion=15"),
        ({"motion": -1}, "motion=-1"),
        ({"age": [9, 10, 11]}, "each of the 2 scans"),
        ({"age": [[9], [10, 11]]}, "nested"),
        ({"Age": 9}, "unknown key 'Age'; expected one of site, cohort, age"),
    ],
)
def test_invalid_metadata_is_refused(covariate_model, changes, message):
    with pytest.raises(InputError, match=message):
        predict_two_scans(covariate_model, **changes)


def test_a_sex_code_that_conflicts_with_the_training_table_is_refused(covariate_model):
    model = replace(covariate_model, data={**covariate_model.data, "male": "2"})
    pd.testing.assert_frame_equal(predict_two_scans(model, sex=[2, "F"]), predict_two_scans(covariate_model))
    with pytest.raises(InputError, match="sex is '1'"):
        predict_two_scans(model, sex=1)


def test_an_evaluation_refuses_a_covariate_in_another_unit(covariate_model, tmp_path):
    series, table = simulate_scans(20, 1)
    cohort = Cohort.from_arrays(series, table.assign(age=table["age"] * 12), target="case", site="site")
    with pytest.raises(InputError, match="far outside"):
        evaluate_model(covariate_model, cohort, tmp_path, check_resemblance=False)


def test_an_evaluation_directory_belongs_to_one_model(covariate_model, tmp_path):
    series, table = simulate_scans(20, 1)
    cohort = Cohort.from_arrays(series, table.assign(age=10), target="case", site="site")
    keys = {"check_resemblance": False, "permutations": 0}
    for _ in range(2):
        evaluate_model(covariate_model, cohort, tmp_path, **keys)
    for changes in ({"thresholds": covariate_model.thresholds / 2}, {"fingerprints": None}):
        with pytest.raises(InputError, match="different run"):
            evaluate_model(replace(covariate_model, **changes), cohort, tmp_path, **keys)


def test_paths_are_removed_under_any_key_and_labels_are_kept():
    data = {"atlas": "regions.tsv", "root": "/data/x", "home": "~/x", "drive": "C:\\x", "positive": ["ADHD/C"]}
    data["inputs"] = [{"atlas": "Gordon", "stack_ids": "ids.txt", "features": "thickness.tsv"}]
    expected = {**dict.fromkeys(data), "positive": ["ADHD/C"], "inputs": [{"atlas": "Gordon"}]}
    assert remove_data_paths(data) == expected
    description = {"lender": {"model": {"name": "sklearn", "parameters": {"memory": "/data/cache"}}}}
    assert "/data" not in json.dumps(remove_estimator_paths(description))


def test_a_model_holds_no_path_and_its_run_still_provides_the_atlas(command, tmp_path):
    for name, seed in (("old", 0), ("new", 1)):
        series, table = simulate_scans(24, seed)
        np.save(f"{name}.npy", series)
        table.to_csv(f"{name}.csv", index=False)
        table["subject"].to_csv(f"{name}.txt", index=False, header=False)
    pd.DataFrame({"name": [f"area_{letter}" for letter in "abcdefghijklmn"]}).to_csv("atlas.csv")

    def list_keys(name):
        paths = {"table": "csv", "files": "npy", "stack_ids": "txt"}
        return [
            "data=table",
            "report=false",
            *(f"data.{key}={tmp_path}/{name}.{suffix}" for key, suffix in paths.items()),
        ]

    study = ["data.target=case", f"data.atlas={tmp_path}/atlas.csv", "features=pearson", "model=ridge", "cv.folds=2"]
    command("train", *list_keys("old"), *study, "stability=false", "out=run")
    assert tmp_path.name not in Path("run/model/model.json").read_text()
    command("evaluate", "run=run", *list_keys("new"), "permutations=0", "out=first")
    shutil.copytree("run/model", "shared")
    command("evaluate", "run=shared", *list_keys("new"), "permutations=0", "out=second")
    assert Path("first/predictions.tsv").read_text() == Path("second/predictions.tsv").read_text()
