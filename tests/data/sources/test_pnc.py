import numpy as np
import pandas as pd
import pytest

from neuromtl.data.simulated import Simulated
from neuromtl.data.sources.pnc import Pnc
from neuromtl.errors import InputError
from neuromtl.tasks import Task
from tests.cohorts import compute_edges, write_pnc, write_pnc_run

REST = "task-rest_acq-singleband"


@pytest.fixture
def dataset(locations):
    return write_pnc(locations.data_root, "xcpd")


@pytest.mark.parametrize("layout", ["series", "matrices"])
@pytest.mark.parametrize(("pipeline", "atlas_key"), [("xcpd", "seg"), ("xcpd", "atlas"), ("cpac", "atlas")])
def test_each_layout_gives_the_written_values(locations, pipeline, atlas_key, layout):
    dataset = write_pnc(locations.data_root, pipeline, atlas_key=atlas_key)
    cohort, table = Pnc(layout=layout).load(locations), pd.read_csv(dataset.table, sep="\t")
    np.testing.assert_allclose(cohort.edges, [compute_edges(scan) for scan in dataset.series], atol=1e-6)
    assert cohort.subjects["dead_regions"].any()
    assert cohort.tasks == (Task("Female", "continuous"), Task("Male", "continuous"))
    np.testing.assert_allclose(cohort.targets[:, 0], table["age"].where(table["sex"] == "Female"))
    assert cohort.regions.names[0] == {"xcpd": "LH_Vis_1", "cpac": "region 1"}[pipeline]


def test_choices_are_listed_and_made_by_name(dataset, locations):
    root, subject, scan = locations.data_root, dataset.ids[0], dataset.series[1, :, :8]
    write_pnc_run(root, "xcpd", subject, scan, "task-rest_acq-100", atlas="Gordon")
    write_pnc_run(root, "cpac", subject, scan)
    for keys, message in [
        ({}, "data.pipeline to one of cpac, xcpd"),
        ({"pipeline": "xcpd"}, "data.acq to one of 100, singleband; data.atlas to one of 4S156Parcels, Gordon"),
        ({"task": "nback"}, "data.task=nback. Choose from: frac2back, rest"),
    ]:
        with pytest.raises(InputError, match=message):
            Pnc(**keys).load(locations)
    cohort = Pnc(atlas="gordon").load(locations)
    np.testing.assert_allclose(cohort.edges, [compute_edges(scan)], atol=1e-6)
    assert len(cohort.tasks) == 1


def test_a_concatenated_file_is_not_read_with_its_runs(dataset, locations):
    runs = np.random.default_rng(1).standard_normal((2, 30, 16))
    for number, run in enumerate(runs, 1):
        write_pnc_run(locations.data_root, "xcpd", dataset.ids[0], run, f"{REST}_run-0{number}")
    cohort = Pnc().load(locations)
    np.testing.assert_allclose(cohort.edges[0], np.mean([compute_edges(run) for run in runs], 0), atol=1e-6)
    assert f"{dataset.files[0].name} (concatenates" in cohort.inclusion_table["unused_files"][0]
    np.testing.assert_allclose(Pnc(run="2").load(locations).edges, [compute_edges(runs[1])], atol=1e-6)


def test_censored_volumes_are_dropped_once(dataset, locations):
    scan, outliers = dataset.series[0], np.arange(60) % 4 == 0
    path = write_pnc_run(locations.data_root, "xcpd", dataset.ids[0], scan, outliers=outliers)
    header, *volumes = path.read_text().splitlines(keepends=True)
    for lines in (volumes, np.array(volumes)[~outliers]):
        path.write_text("".join([header, *lines]))
        cohort = Pnc().load(locations)
        np.testing.assert_allclose(cohort.edges[0], compute_edges(scan[~outliers]), atol=1e-6)
        assert cohort.subjects["volumes"][0] == 45
    path.write_text("".join([header, *volumes[:50]]))
    with pytest.raises(InputError, match=r"has 50 volumes.*lists 60 and keeps 45"):
        Pnc().load(locations)


def test_a_fully_censored_subject_is_excluded(dataset, locations):
    write_pnc_run(locations.data_root, "xcpd", dataset.ids[0], dataset.series[0], outliers=np.arange(60) > 1)
    assert Pnc().load(locations).inclusion_table["reason"][:2].tolist() == [
        "too few volumes are left after censoring",
        "used",
    ]


def test_changed_outliers_are_not_served_from_the_cache(dataset, locations):
    assert Pnc().load(locations).subjects["volumes"][0] == 60
    outliers = next(dataset.files[0].parent.glob(f"*{REST}_outliers.tsv"))
    outliers.write_text("framewise_displacement\n" + "1\n" * 10 + "0\n" * 50)
    assert Pnc().load(locations).subjects["volumes"][0] == 50


@pytest.mark.parametrize("pattern", [f"*{REST}*timeseries.tsv", f"*{REST}_outliers.tsv", "study-PNC*"])
def test_content_that_datalad_has_not_fetched_is_explained(dataset, locations, pattern):
    path = next(locations.data_root.rglob(pattern))
    path.unlink()
    path.symlink_to(".git/annex/objects/absent")
    with pytest.raises(InputError, match=f"{path.name} is a link.*datalad get"):
        Pnc().load(locations)


def test_an_empty_directory_error_names_the_expected_outputs(locations):
    with pytest.raises(InputError, match="No XCP-D or C-PAC outputs below"):
        Pnc().load(locations)


@pytest.mark.parametrize("pipeline", ["xcpd", "cpac"])
def test_a_study_runs_end_to_end(command, tmp_path, pipeline):
    dataset = write_pnc(tmp_path / "data", pipeline, Simulated(subjects=120, regions=10, volumes=60))
    command(
        "train",
        "data=pnc",
        "data_root=data",
        "features=pearson",
        "model=centralized",
        "cv.folds=3",
        "cv.repeats=1",
        "model.gamma=[0.6,0.3]",
        "model.coupling=[0,1]",
        "report=false",
        "out=run",
    )
    predictions = pd.read_csv(tmp_path / "run" / "predictions.tsv", sep="\t").sort_values("subject")
    table = pd.read_csv(dataset.table, sep="\t")
    assert predictions["task"].tolist() == table["sex"].tolist()
    np.testing.assert_allclose(predictions["target"], table["age"])
    assert np.isfinite(predictions["prediction"]).all()


def test_a_query_selects_rows(dataset, locations):
    expected = pd.read_csv(dataset.table, sep="\t").query("age < 18 and sex == 'Male'")
    assert Pnc(query="age < 18 and sex == Male").load(locations).subjects["age"].tolist() == expected["age"].tolist()
