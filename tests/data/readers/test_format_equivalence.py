"""A cohort saved in each supported format loads the same as its reference copy."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from neuromtl.data.cohort import Cohort, Locations
from neuromtl.data.simulated import Simulated
from neuromtl.data.sources.table import TableCohort
from tests.cohorts import write_table_cohort
from tests.paths import SHARED_DATA

# Every sixth subject of ds000228, which keeps children and adults of both sexes.
STEP = 6


@dataclass(frozen=True)
class Original:
    table: pd.DataFrame
    series: dict[str, np.ndarray]
    directory: Path
    cohort: Cohort
    is_published: bool


def create_keys(table, files, **keys):
    return {"table": str(table), "files": str(files), "target": "Age", "split_by": "Gender", **keys}


def load_cohort(keys, directory):
    return TableCohort.parse(keys).load(Locations(directory, directory / "cache"))


@pytest.fixture(scope="module", params=["simulated", "ds000228"])
def original(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    if request.param == "simulated":
        dataset = write_table_cohort(
            directory / "drawn", Simulated(subjects=48, regions=16, volumes=60, dead_fraction=0.1)
        )
        table, scans = pd.read_csv(dataset.table, sep="\t"), list(dataset.series)
    else:
        if not SHARED_DATA.exists():
            pytest.skip("ds000228 is not on this machine")
        with np.load(SHARED_DATA / "ds000228_basc064.npz") as archive:
            by_id = dict(zip(archive["names"], archive["series"].reshape(155, -1, 64) / 16, strict=True))
        table = pd.read_csv(SHARED_DATA / "phenotypes" / "ds000228_participants.tsv", sep="\t")[::STEP]
        scans = [by_id[subject] for subject in table["participant_id"]]
    table = table.assign(participant_id=[f"sub-{row + 1:03d}" for row in range(len(table))]).reset_index(drop=True)
    series = dict(zip(table["participant_id"], scans, strict=True))
    table.to_csv(directory / "participants.tsv", sep="\t", index=False, na_rep="n/a")
    write_scans(directory, series, ".tsv", lambda path, scan: np.savetxt(path, scan, "%.6f", "\t"))
    cohort = load_cohort(create_keys(directory / "participants.tsv", directory / "scans/*"), directory)
    return Original(table, series, directory, cohort, request.param != "simulated")


def write_scans(directory, series, suffix, write):
    (directory / "scans").mkdir()
    for subject, scan in series.items():
        write(directory / "scans" / f"{subject}_cc20{suffix}", scan)
    return directory / "scans/*"


def assert_same_cohort(cohort, original):
    assert cohort.inclusion_table["used"].all()
    assert [task.name.upper() for task in cohort.tasks] == ["F", "M"]
    np.testing.assert_allclose(cohort.edges, original.cohort.edges, atol=1e-6)
    np.testing.assert_allclose(cohort.targets, original.cohort.targets, rtol=1e-12)


def create_text_writer(edit, **options):
    return lambda path, table: path.write_bytes(edit(table.to_csv(index=False, **options)).encode())


def create_id_writer(format_id):
    return lambda path, table: table.assign(participant_id=[format_id(n + 1) for n in table.index]).to_csv(
        path, index=False
    )


def write_titled_sheet(path, table):
    with pd.ExcelWriter(path) as workbook:
        table.to_excel(workbook, index=False, startrow=2)
        workbook.sheets["Sheet1"]["A1"] = "Participants, wave 1"


def write_irregular_text(path, table):
    table = table.assign(Gender=[f" {sex.lower()} " if row % 2 else sex for row, sex in enumerate(table["Gender"])])
    table.rename(columns=lambda name: f" {name.upper()} ").to_csv(path, index=False)


TABLES = {
    "commas": (".csv", create_text_writer(str)),
    "tabs in a csv file": (".csv", create_text_writer(str, sep="\t")),
    "semicolons and decimal commas": (".csv", create_text_writer(str, sep=";", decimal=",")),
    "tabs and decimal commas": (".txt", create_text_writer(str, sep="\t", decimal=",")),
    "byte-order mark and CRLF": (".csv", create_text_writer(lambda body: "\ufeff" + body, lineterminator="\r\n")),
    "all quoted": (".csv", create_text_writer(str, quoting=1)),
    "empty rows": (".csv", create_text_writer(lambda body: "\n" + body.replace("\n", "\n,,\n\n"))),
    "empty columns": (".csv", create_text_writer(lambda body: body.replace("\n", ",,\n"))),
    "title": (".csv", create_text_writer(lambda body: "Participants, wave 1\n\n" + body)),
    "padded title": (".csv", create_text_writer(lambda body: "Participants;;;;;;\n" + body, sep=";")),
    "index column": (".csv", lambda path, table: table.to_csv(path)),
    "spaces and case": (".csv", write_irregular_text),
    "shuffled": (".csv", lambda path, table: table.sample(frac=1, random_state=0).to_csv(path, index=False)),
    "007": (".csv", create_id_writer("{:03d}".format)),
    "7": (".csv", create_id_writer(int)),
    "7.0": (".csv", create_id_writer(float)),
    "xlsx": (".xlsx", lambda path, table: table.to_excel(path, index=False)),
    "xlsx with a title": (".xlsx", write_titled_sheet),
}


def create_named_frame(scan):
    return pd.DataFrame(scan, columns=[f"Region {n} L" for n in range(scan.shape[1])])


def compute_matrix(scan, diagonal=1.0, scale=np.asarray):
    with np.errstate(invalid="ignore", divide="ignore"):
        values = scale(np.corrcoef(scan.T))
    np.fill_diagonal(values, diagonal)
    return values


def write_reordered_regions(path, scan):
    is_first = "sub-001" in path.name
    create_named_frame(scan).iloc[:, :: 1 if is_first else -1].to_csv(path, index=False)


def write_r_table(path, scan):
    frame = pd.DataFrame(scan, [str(n + 1) for n in range(len(scan))], [f"V{n + 1}" for n in range(scan.shape[1])])
    frame.to_csv(path, sep=" ", quoting=2, index_label=False)


def write_with_time_column(path, scan):
    create_named_frame(scan).set_axis(pd.Index(0.72 * np.arange(len(scan)), name="Time (s)")).to_csv(path)


# Keys in a form are needed for the simulated cohort only: its noise has no direction of time, and its
# correlations are too weak to distinguish r from z.
TRANSPOSED, Z, R = {"orientation": "region_by_time"}, {"fisher_z": True}, {"fisher_z": False}
SCANS = {
    "spaces": (".txt", np.savetxt, {}),
    "aligned spaces": (".1D", lambda path, scan: np.savetxt(path, scan, "%12.6f"), {}),
    "commas": (".csv", lambda path, scan: np.savetxt(path, scan, "%.6f", ","), {}),
    "comment lines": (".txt", lambda path, scan: np.savetxt(path, scan, header="Mean signals\nTR = 2"), {}),
    "trailing tabs and CRLF": (".tsv", lambda path, scan: np.savetxt(path, scan, "%.6f", "\t", "\t\r\n"), {}),
    "no last line break": (
        ".txt",
        lambda path, scan: path.write_text("\n".join(" ".join(map("{:.6f}".format, row)) for row in scan)),
        {},
    ),
    "semicolons and decimal commas": (
        ".csv",
        lambda path, scan: create_named_frame(scan).to_csv(
            path, sep=";", decimal=",", index=False, encoding="utf-8-sig"
        ),
        {},
    ),
    "typographic minus": (
        ".csv",
        lambda path, scan: path.write_bytes(
            create_named_frame(scan).to_csv(index=False).replace("-", "\u2212").encode()
        ),
        {},
    ),
    "header": (".tsv", lambda path, scan: create_named_frame(scan).to_csv(path, sep="\t", index=False), {}),
    "numbered header and index": (".csv", lambda path, scan: pd.DataFrame(scan).to_csv(path), {}),
    "index without a header": (".csv", lambda path, scan: pd.DataFrame(scan).to_csv(path, header=False), {}),
    "time column": (".csv", write_with_time_column, {}),
    "R's write.table": (".txt", write_r_table, {}),
    "regions in another order": (".csv", write_reordered_regions, {}),
    "npy": (".npy", np.save, {}),
    "npz": (".npz", lambda path, scan: np.savez(path, series=scan, tr=2.0), {}),
    "mat": (".mat", lambda path, scan: savemat(path, {"ROISignals": scan, "TR": 2.0}), {}),
    "transposed text": (".txt", lambda path, scan: np.savetxt(path, scan.T), TRANSPOSED),
    "transposed mat": (".mat", lambda path, scan: savemat(path, {"tc": scan.T}), TRANSPOSED),
    "transposed with names": (".csv", lambda path, scan: create_named_frame(scan).T.to_csv(path), {}),
    "r": (".txt", lambda path, scan: np.savetxt(path, compute_matrix(scan)), {}),
    "r with names and blanks": (".csv", lambda path, scan: create_named_frame(scan).corr().to_csv(path), {}),
    "r, diagonal 0": (".npy", lambda path, scan: np.save(path, compute_matrix(scan, 0)), R),
    "z, diagonal 0": (".npy", lambda path, scan: np.save(path, compute_matrix(scan, 0, np.arctanh)), Z),
    "z, diagonal 1": (".mat", lambda path, scan: savemat(path, {"Z": compute_matrix(scan, 1, np.arctanh)}), Z),
    "z, diagonal infinite": (".txt", lambda path, scan: np.savetxt(path, compute_matrix(scan, np.inf, np.arctanh)), {}),
}


def stack_in_table_order(directory, series):
    np.save(directory / "all.npy", np.stack(list(series.values())))
    return {"files": str(directory / "all.npy"), "stack_ids": "table"}


def stack_with_id_file(directory, series):
    np.save(directory / "all.npy", np.stack([compute_matrix(scan) for scan in series.values()])[::-1])
    (directory / "ids.txt").write_text("\n".join(reversed(series)))
    return {"files": str(directory / "all.npy"), "stack_ids": str(directory / "ids.txt")}


def stack_with_subjects_last(directory, series):
    savemat(
        directory / "all.mat",
        {"fc": np.dstack([compute_matrix(scan) for scan in series.values()]), "ids": list(series)},
    )
    return {"files": str(directory / "all.mat"), "stack_ids": "ids"}


def write_cell_array(directory, series):
    cells = np.empty(len(series), object)
    cells[:] = list(series.values())
    savemat(directory / "all.mat", {"tc": cells, "ids": np.arange(len(series)) + 1.0})
    return {"files": str(directory / "all.mat"), "stack_ids": "ids"}


def write_table_form(original, directory, form):
    suffix, write = TABLES[form]
    write(directory / f"table{suffix}", original.table)
    return directory / f"table{suffix}"


@pytest.mark.parametrize("form", TABLES)
def test_a_table_in_another_form(original, tmp_path, form):
    keys = create_keys(write_table_form(original, tmp_path, form), original.directory / "scans/*")
    assert_same_cohort(load_cohort(keys, original.directory), original)


@pytest.mark.parametrize("form", SCANS)
def test_scans_in_another_form(original, tmp_path, form):
    suffix, write, keys = SCANS[form]
    files = write_scans(tmp_path, original.series, suffix, write)
    keys = create_keys(original.directory / "participants.tsv", files, **({} if original.is_published else keys))
    assert_same_cohort(load_cohort(keys, tmp_path), original)


@pytest.mark.parametrize(
    "write", [stack_in_table_order, stack_with_id_file, stack_with_subjects_last, write_cell_array]
)
def test_one_array_for_all_subjects(original, tmp_path, write):
    keys = create_keys(original.directory / "participants.tsv", "") | write(tmp_path, original.series)
    assert_same_cohort(load_cohort(keys, tmp_path), original)


def test_other_forms_give_the_same_predictions(original, command, tmp_path):
    def train_and_predict(name, table, files):
        data = [f"data.{key}={value}" for key, value in create_keys(table, files).items()]
        study = ["model=ridge", "features=pearson", "cv.folds=2", "stability=false", "report=false"]
        command("train", "data=table", *data, *study, f"out={name}")
        return pd.read_csv(tmp_path / name / "predictions.tsv", sep="\t")["prediction"]

    expected = train_and_predict("clean", original.directory / "participants.tsv", original.directory / "scans/*")
    for index, (table, scans) in enumerate(
        [("xlsx with a title", "transposed with names"), ("7.0", "z, diagonal infinite"), ("shuffled", "mat")]
    ):
        (directory := tmp_path / f"form{index}").mkdir()
        files = write_scans(directory, original.series, *SCANS[scans][:2])
        actual = train_and_predict(f"out{index}", write_table_form(original, directory, table), files)
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
