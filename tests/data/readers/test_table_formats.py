"""Tables from Excel, SPSS, Stata, Arrow and NDA, and the names that HCP and XCP-D give their files."""

import contextlib
import zipfile

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from neuromtl.data.discovery.filenames import create_scan_files, match_subjects, parse_path_labels
from neuromtl.data.participants.tables import Table
from neuromtl.data.readers import cells, workbooks
from neuromtl.data.sources.table import TableCohort
from neuromtl.errors import InputError
from tests.cohorts import compute_edges
from tests.people import People

PEOPLE = People(8, 6, volumes=40)
PERSON_INDICES = range(8)
EDGES = np.array([compute_edges(PEOPLE.simulate_scan(person)) for person in PERSON_INDICES])
NAMES = [f"area{region}" for region in range(6)]
FRAME = pd.DataFrame({"id": ["007", "b", "c"], "site": ["Zürich", "St John\u2019s", "±°"], "age": [4.1, np.nan, 30]})
CELLS = [["007", "Zürich", "4.1"], ["b", "St John\u2019s", ""], ["c", "±°", "30"]]


@pytest.fixture
def load(locations):
    return lambda keys, **overrides: TableCohort.parse({**keys, **overrides}).load(locations)


@pytest.fixture
def keys(tmp_path):
    return PEOPLE.write_files(tmp_path, PERSON_INDICES)


def write_ods(path):
    def format_cell(value):
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        number = "" if np.isnan(value) else f'office:value-type="float" office:value="{value}"'
        return f"<table:table-cell {number}/>"

    rows = "".join(
        f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in [FRAME.columns, *FRAME.values]
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="A">{rows}</table:table>')


def create_text_writer(encoding, separator):
    return lambda path: FRAME.to_csv(path, sep=separator, encoding=encoding, index=False, float_format="%g")


WRITERS = {
    "windows.csv": create_text_writer("cp1252", ","),
    "unicode.txt": create_text_writer("utf-16", "\t"),
    "a.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "a.ods": write_ods,
    "a.sav": lambda path: pyreadstat.write_sav(FRAME, path),
    "a.zsav": lambda path: pyreadstat.write_sav(FRAME, path, compress=True),
    "a.dta": lambda path: FRAME.astype({"age": "f4"}).to_stata(path, write_index=False, version=118),
    "a.parquet": lambda path: FRAME.astype({"age": "f4"}).set_index("id").to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_cells(tmp_path, name):
    WRITERS[name](tmp_path / name)
    frame = Table.read(tmp_path / name).frame
    assert (list(frame), frame.to_numpy().tolist()) == (list(FRAME), CELLS)


@pytest.mark.parametrize("name", ["a.xlsx", "a.ods", "a.sav", "a.dta", "a.parquet"])
def test_a_truncated_or_oversized_table_is_refused(tmp_path, monkeypatch, name):
    WRITERS[name](path := tmp_path / name)
    with monkeypatch.context() as patch:
        for module in (cells, workbooks):
            patch.setattr(module, "MAX_TEXT_BYTES", 50)
        with pytest.raises(InputError, match="above the limit"):
            Table.read(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="Cannot read"):
        Table.read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,site\n1,\x81\n", "is not text"),
        ("id,site\n1,a\n".encode("utf-16-le"), "NUL byte at offset 1"),
        (b"\x1f\x8b\x08\x00\x00\x00", "NUL byte"),
    ],
)
def test_text_with_an_ambiguous_encoding_is_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        Table.read(tmp_path / "a.csv")


def test_any_bytes_give_a_table_or_an_input_error(tmp_path):
    rng, path, success_count = np.random.default_rng(0), tmp_path / "a.csv", 0
    tokens = [*(bytes([byte]) for byte in b',,;\t|  "\n\n\n\r11.a\xe9\x81\0'), b"\xff\xfe", b"subjectkey", b"\xc2\xa0"]
    for _ in range(400):
        path.write_bytes(b"".join(tokens[n] for n in rng.integers(len(tokens), size=rng.integers(16))))
        with contextlib.suppress(InputError):
            table = Table.read(path)
            assert len(table.locations) == len(table.frame) > 0
            assert table.frame.columns.is_unique
            success_count += 1
    assert success_count > 10


def test_any_names_give_owners_or_an_input_error(tmp_path):
    rng, success_count = np.random.default_rng(0), 0
    tokens = ["sub-", "1", "2", "_", "_", "rfMRI_", "tfMRI_", "REST1", "_LR", "_7T", "hash-a+", "run", "é", "ses-"]
    for _ in range(300):
        paths = [tmp_path / ("".join(rng.choice(tokens, 5)) + ".txt") for _ in range(3)]
        with contextlib.suppress(InputError):
            assert [file.path for file in create_scan_files(paths, match_subjects(paths, ["1", "2"]))] == paths
            success_count += 1
    assert success_count > 20


@pytest.fixture(params=["sav", "dta"])
def labelled_keys(request, tmp_path, keys):
    """The last diagnosis is declared missing, and the first rating has a label."""
    is_spss = request.param == "sav"
    table = pd.read_csv(keys["table"]).assign(
        dx=pd.Series([1, 2] * 3 + [1, 9 if is_spss else "a"], dtype=float if is_spss else object),
        sex=[2, 1] * 4,
        rating=[-1, 1, 2, 3, 4, 5, 6, 7],
    )
    labels = {"dx": {1: "control", 2: "patient"}, "sex": {1: "Female", 2: "Male"}, "rating": {-1: "refused"}}
    path = tmp_path / f"table.{request.param}"
    if is_spss:
        pyreadstat.write_sav(table, path, variable_value_labels=labels, missing_ranges={"dx": [9]})
    else:
        pyreadstat.write_dta(table, path, variable_value_labels=labels, missing_user_values={"dx": ["a"]})
    return {**keys, "table": str(path)}


@pytest.mark.parametrize(("target", "positive"), [("dx", "patient"), ("dx_code", 2)])
def test_labels_and_codes_name_the_same_cases(labelled_keys, load, target, positive):
    cohort = load(labelled_keys, target=target, positive=positive)
    assert cohort.targets[:, 0].tolist() == [0, 1, 0, 1, 0, 1, 0]
    assert cohort.subjects["sex"].tolist() == [1, 0, 1, 0, 1, 0, 1]


def test_a_labelled_number_among_measurements_must_be_declared(labelled_keys, load):
    with pytest.raises(InputError, match=r"labelled 'refused'.*data.missing=-1"):
        load(labelled_keys, target="rating")
    assert load(labelled_keys, target="rating", missing=-1).targets[:, 0].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert len(load(labelled_keys, target="rating", extremes=-1)) == 8


def test_a_query_does_not_compare_labels_with_codes(labelled_keys, load):
    with pytest.raises(InputError, match="dx_code"):
        load(labelled_keys, query="dx != 1")
    assert len(load(labelled_keys, query="dx_code == 2")) == 3


def test_several_sheets_are_one_table(tmp_path, keys, load):
    table = pd.read_csv(keys["table"])
    with pd.ExcelWriter(tmp_path / "book.xlsx") as workbook:
        table[::2].to_excel(workbook, sheet_name="MDD", index=False)
        table.iloc[1::2, ::-1].to_excel(workbook, sheet_name="Controls", index=False, startrow=2)
        table.to_excel(workbook, sheet_name="Old")
    keys = {**keys, "table": str(tmp_path / "book.xlsx"), "target": "sheet", "positive": "MDD"}
    cohort = load(keys, sheet=["MDD", "Controls"])
    assert cohort.targets[:, 0].tolist() == [1, 0] * 4
    np.testing.assert_allclose(cohort.edges, EDGES, atol=1e-5)
    with pytest.raises(InputError, match="several sheets"):
        load(keys, sheet=["MDD", "Control"])
    with pytest.raises(InputError, match=r"sheet Old, line 2: .* also the ID at .*sheet MDD"):
        load(keys, sheet=["MDD", "Old"])


@pytest.mark.parametrize(
    ("values", "positive", "message"),
    [
        ([f"1,23{n}.5" for n in PERSON_INDICES], None, "not a number"),
        (["case", "control"] * 3 + ["case.", "control"], "case", "line 8.*Use one spelling"),
        (["a", "b", "c"] * 2 + ["\uff41", "b"], None, "Use one spelling"),
    ],
)
def test_a_spelling_variant_is_not_a_class(tmp_path, load, values, positive, message):
    with pytest.raises(InputError, match=message):
        load(PEOPLE.write_files(tmp_path, PERSON_INDICES, value=values), target="value", positive=positive)


def test_a_sheet_of_notes_is_skipped(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as workbook:
        pd.DataFrame({"Notes": ["Ages are in years"]}).to_excel(workbook, sheet_name="Notes", index=False)
        FRAME.to_excel(workbook, sheet_name="Data", index=False)
    assert Table.read(tmp_path / "book.xlsx").frame.to_numpy().tolist() == CELLS


def test_a_query_selects_a_visit_from_an_nda_table(tmp_path, load):
    ids = [f"NDARINVX{person}" for person in PERSON_INDICES]
    keys = PEOPLE.write_files(tmp_path, PERSON_INDICES, ids, "sub-{}_ses-2.tsv")
    rows = [("The subject's unique code", "A score", "The visit")]
    rows += [(f"NDAR_INVX{n}", n + 10 * visit, f"year{visit}") for visit in (1, 2) for n in range(9 - visit)]
    pd.DataFrame(rows, columns=["subjectkey", "score", "eventname"]).to_csv(
        keys["table"], sep="\t", index=False, quoting=1
    )
    with pytest.raises(InputError, match=r"select one with data\.query"):
        load(keys)
    keys["query"] = "eventname == year2"
    cohort = load(keys)
    assert cohort.targets[:, 0].tolist() == list(range(20, 27))
    assert cohort.inclusion_table["reason"].iloc[-1] == "not selected by data.query"
    np.savetxt(tmp_path / f"scans/sub-{ids[0]}_ses-1.tsv", PEOPLE.simulate_scan(0, visit=1))
    with pytest.raises(InputError, match=r"Set data\.session"):
        load(keys)
    np.testing.assert_allclose(load(keys, session=2).edges, EDGES[:7], atol=1e-5)
    np.save(tmp_path / "stack.npy", [PEOPLE.simulate_scan(person) for person in PERSON_INDICES])
    with pytest.raises(InputError, match="wrong subjects"):
        load(keys, files=str(tmp_path / "stack.npy"), stack_ids="table")


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("rfMRI_REST2_RL/rfMRI_REST2_RL_Atlas_MSMAll.txt", {"task": "REST", "ses": "2", "dir": "RL"}),
        ("a/rfMRI_REST3_7T_PA.txt", {"task": "REST", "ses": "3", "dir": "PA"}),
        ("a/100307_REST1_LR.txt", {"task": "REST", "ses": "1", "dir": "LR"}),
        ("a/rfMRI_REST1_Atlas.txt", {"task": "REST", "ses": "1"}),
        ("a/tfMRI_MOTOR_LR.txt", {"task": "MOTOR", "dir": "LR"}),
        ("a/rest1_32k_fs_LR.txt", {}),
    ],
)
def test_hcp_names(tmp_path, name, labels):
    assert parse_path_labels(tmp_path.parents[-1] / name) == labels


def test_hcp_runs_are_combined(tmp_path, load):
    ids = [str(person + 1) for person in PERSON_INDICES]
    for run in ("REST1_LR", "REST1_RL", "REST2_LR", "REST2_RL", "REST1"):
        keys = PEOPLE.write_files(tmp_path, PERSON_INDICES, ids, f"{{}}_rfMRI_{run}.txt")
    for overrides, volumes in (({}, 80), ({"combine_sessions": True}, 160)):
        cohort = load(keys, **overrides)
        assert set(cohort.subjects["volumes"]) == {volumes}
        np.testing.assert_allclose(cohort.edges, EDGES, atol=1e-5)


def write_xcpd(directory, run, suffix, hash_label=""):
    """Write XCP-D outputs whose first five volumes are corrupt and marked as outliers."""
    for person in PERSON_INDICES:
        (func := directory / f"xcpd/sub-{person:03d}/func").mkdir(parents=True, exist_ok=True)
        stem, frame = f"{func}/sub-{person:03d}{run}", pd.DataFrame(PEOPLE.simulate_scan(person), columns=NAMES)
        if "conmat" in suffix:
            frame.corr().to_csv(f"{stem}_{suffix}", sep="\t", index_label="Node")
        else:
            with_outliers = pd.concat([frame[:5].abs(), frame]).add_suffix(hash_label)
            with_outliers.to_csv(f"{stem}_{suffix}", sep="\t", index=False)
        for name, values in (("motion", [0.25] * 45), ("outliers", [1] * 5 + [0] * 40)):
            path = f"{stem}{'' if hash_label in run else hash_label}_{name}.tsv"
            pd.DataFrame({f"framewise_displacement{hash_label}": values}).to_csv(path, index=False)
    return str(directory / "xcpd")


@pytest.mark.parametrize(
    "form",
    [
        ("_task-rest", "space-fsLR_atlas-Toy_den-91k_timeseries.tsv"),
        ("_task-rest", "space-MNI_atlas-Toy_measure-pearsoncorrelation_conmat.tsv"),
        ("_hash-1a+2b_task-rest", "space-MNI_seg-Toy_stat-mean_timeseries.tsv", "_hash-1a+2b"),
        ("_task-rest", "space-MNI_seg-Toy_stat-mean_hash-1a_timeseries.tsv", "_hash-1a"),
    ],
)
def test_older_and_multiverse_xcpd(tmp_path, keys, load, form):
    cohort = load(keys, files=write_xcpd(tmp_path, *form))
    np.testing.assert_allclose(cohort.edges, EDGES, atol=1e-5)
    assert list(cohort.regions.names) == NAMES
    assert set(cohort.subjects["motion"]) == {0.25}


def test_two_multiverse_variants_are_not_mixed(tmp_path, keys, load):
    for hash_label in ("_hash-1a+2b", "_hash-1a+3c"):
        files = write_xcpd(
            tmp_path, f"{hash_label}_task-rest", "space-MNI_seg-Toy_stat-mean_timeseries.tsv", hash_label
        )
    with pytest.raises(InputError, match=r"hash-1a\+2b \(8 files\), hash-1a\+3c"):
        load(keys, files=files)


def test_character_width_and_final_punctuation_do_not_change_a_label_or_number():
    frame = pd.DataFrame(
        {"network": ["Vis", "Vis.", "\uff36\uff49\uff53"], "age": ["9.5", "\uff19\uff0e\uff15", "9.50"]}
    )
    assert Table.from_frame(frame).parse_labels("network") == ["Vis"] * 3
    assert Table.from_frame(frame).parse_numbers("age").tolist() == [9.5] * 3
