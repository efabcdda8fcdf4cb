"""Each row is matched to the correct scan and values, or an error names the key to set."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

from neuromtl.data.participants.plausibility import find_implausible
from neuromtl.data.sources.table import TableCohort
from neuromtl.errors import InputError
from tests.cohorts import compute_edges
from tests.people import People

PEOPLE = People(30, 12)
PERSON_INDICES = range(30)
EDGES = np.array([compute_edges(PEOPLE.simulate_scan(person)) for person in PERSON_INDICES])


@pytest.fixture
def load(locations):
    return lambda keys, **overrides: TableCohort.parse({**keys, **overrides}).load(locations)


def test_a_file_matches_the_longest_id_in_its_name(tmp_path, load):
    keys = PEOPLE.write_files(tmp_path, PERSON_INDICES, [*map(str, range(101, 130)), "112-2"], "sub-{}.tsv")
    (tmp_path / "scans/sub-112.tsv").unlink()
    cohort = load(keys)
    assert "112" not in set(cohort.subjects["subject"])
    np.testing.assert_allclose(cohort.edges[cohort.subjects["subject"] == "112-2"][0], EDGES[29], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "unrelated_name"),
    [("subj{}.tsv", "phantom1.tsv"), ("{}.tsv", "1_motion.tsv"), ("sub-{}_ts.tsv", "sub-1_qc.tsv")],
)
def test_an_unrelated_file_matches_no_subject(tmp_path, load, name, unrelated_name):
    keys = PEOPLE.write_files(tmp_path, PERSON_INDICES, [str(n + 1) for n in PERSON_INDICES], name)
    (tmp_path / "scans" / name.format(1)).rename(tmp_path / "scans" / unrelated_name)
    inclusion_table = load(keys).inclusion_table
    assert inclusion_table["reason"][~inclusion_table["used"]].tolist() == [
        "no scan file",
        "file without a row in the table",
    ]


def test_a_rare_site_prefix_before_a_long_id_still_matches(tmp_path, load):
    keys = PEOPLE.write_files(tmp_path, PERSON_INDICES, [str(50001 + n) for n in PERSON_INDICES], "NYU_00{}.tsv")
    (tmp_path / "scans/NYU_0050001.tsv").rename(tmp_path / "scans/CMU_0050001.tsv")
    assert len(load(keys)) == 30


@pytest.mark.parametrize(
    ("selected_label", "other_labels", "message", "selection_keys"),
    [
        ("task-rest", ["task-movie_run-1", "task-movie_run-2"], "data.task to one of movie, rest", {"task": "rest"}),
        ("atlas-A", ["atlas-B"], "data.atlas to one of A, B", {"atlas": "A"}),
        ("ses-pre", ["ses-post"], "data.session to one of post, pre", {"session": "pre"}),
        ("ses-6mo", ["ses-1yr"], "data.session", {"session": "6mo"}),
        ("acq-mb_run-1", ["acq-sb_run-2"], "data.acq", {"acq": "mb"}),
        ("desc-clean", ["desc-raw_run-1"], r"desc-clean \(6 files\), desc-raw \(6 files\)", None),
        ("rest", ["movie_run1", "movie_run2"], "different kinds of scan", None),
    ],
)
def test_kinds_of_scan_are_never_mixed(tmp_path, load, selected_label, other_labels, message, selection_keys):
    for other_label in other_labels:
        PEOPLE.write_files(tmp_path, range(6), name=f"{{}}_{other_label}.tsv", form=np.fliplr)
    keys = PEOPLE.write_files(tmp_path, range(6), name=f"{{}}_{selected_label}.tsv")
    with pytest.raises(InputError, match=message):
        load(keys)
    cohort = load(keys, **selection_keys or {"files": f"{tmp_path}/scans/*{selected_label}.tsv"})
    np.testing.assert_allclose(cohort.edges, EDGES[:6], atol=1e-5)


@pytest.mark.parametrize("label", ["atlas", "task", "space"])
def test_subjects_with_different_labels_are_not_pooled(tmp_path, load, label):
    keys = PEOPLE.write_files(tmp_path, range(6), name=f"{{}}_{label}-A.tsv")
    (tmp_path / f"scans/sub-002_{label}-A.tsv").rename(tmp_path / f"scans/sub-002_{label}-B.tsv")
    with pytest.raises(InputError, match=f"data.{label} to one of A, B"):
        load(keys)


def test_the_scan_format_is_inferred_per_cohort(tmp_path, load):
    first, second = (
        PEOPLE.write_files(tmp_path / "a", range(15)),
        PEOPLE.write_files(tmp_path / "b", range(15, 30), form=np.transpose),
    )
    keys = {key: [first[key], second[key]] for key in ("table", "files")} | {"target": "score"}
    np.testing.assert_allclose(load(keys).edges, EDGES, atol=1e-5)
    explicit_source = TableCohort.parse({**keys, "orientation": ["time_by_region", "region_by_time"]})
    np.testing.assert_allclose(
        load({k: v for k, v in explicit_source.describe().items() if k != "name"}).edges, EDGES, atol=1e-5
    )
    with pytest.raises(InputError, match="one for each of: a, b"):
        load(keys, orientation=["time_by_region"])


LABELS = [2001, 2002, 1001, 1002, 1005, 7, 8, 9, 30, 31, 40, 41]
INDEXED = {
    "labels before each region": lambda x: np.c_[LABELS, x.T],
    "labels above each region": lambda x: np.r_[[LABELS], x],
    "volume numbers with gaps": lambda x: np.c_[np.delete(np.arange(len(x) + 3), [4, 9, 10]), x],
    "times with gaps": lambda x: np.c_[0.72 * np.delete(np.arange(len(x) + 3), [4, 9, 10]), x],
}


@pytest.mark.parametrize("form", INDEXED)
def test_labels_and_times_are_not_read_as_signal(tmp_path, load, form):
    cohort = load(PEOPLE.write_files(tmp_path, range(6), form=INDEXED[form]))
    np.testing.assert_allclose(cohort.edges, EDGES[:6], atol=1e-5)
    assert set(cohort.subjects["volumes"]) == {150}


def compute_fisher_z(x):
    return np.arctanh(np.corrcoef(x.T) * (1 - np.eye(12)))


WEIGHTS = {
    "sparse logarithms": lambda x: (4 + 6 * np.abs(compute_fisher_z(x))) * (np.abs(compute_fisher_z(x)) > 0.2),
    "counts": lambda x: np.rint(500 * np.abs(compute_fisher_z(x))) + np.diag(np.arange(12) * 3),
    "z statistics": lambda x: 10 * compute_fisher_z(x),
}


@pytest.mark.parametrize("form", WEIGHTS)
def test_weights_are_not_transformed(tmp_path, load, form):
    keys = PEOPLE.write_files(tmp_path, range(6), form=WEIGHTS[form])
    expected = [WEIGHTS[form](PEOPLE.simulate_scan(person))[np.triu_indices(12, 1)] for person in range(6)]
    np.testing.assert_allclose(load(keys).edges, expected, atol=1e-5)
    with pytest.raises(InputError, match="too large for Fisher z"):
        load(keys, fisher_z=True)


def test_small_weights_require_the_weights_key(tmp_path, load):
    keys = PEOPLE.write_files(tmp_path, range(6), form=lambda x: 2 * np.abs(compute_fisher_z(x)))
    with pytest.raises(InputError, match=r"data\.weights=true"):
        load(keys)
    assert load(keys, weights=True).edges.max() > 1


def test_a_scan_without_signal_is_excluded_with_the_reason(tmp_path, load):
    keys = PEOPLE.write_files(tmp_path, range(6))
    np.savetxt(tmp_path / "scans/sub-000.tsv", np.zeros((150, 12)))
    assert load(keys).inclusion_table["reason"].tolist() == ["no signal in its scan", *["used"] * 5]


AGES = np.linspace(18, 80, 40)


@pytest.mark.parametrize(
    ("column", "values", "outliers"),
    [
        ("score", AGES, [999, 999, 998]),
        ("score", AGES / 3, [99, -99]),
        ("score", AGES, [999] * 20),
        ("score", AGES, [2014]),
        ("Age", AGES, [150]),
        ("Age", AGES, [-1]),
        ("iq", np.arange(70, 140), []),
        ("age", 12 * AGES, []),
        ("age", np.r_[np.linspace(3, 5, 30), np.linspace(30, 40, 10)], []),
        ("crp", np.exp(np.random.default_rng(0).normal(size=300)), []),
        ("relapses", np.r_[np.zeros(50), 1, 1, 2, 30], []),
    ],
)
def test_only_codes_and_impossible_values_are_flagged(column, values, outliers):
    all_values = np.r_[outliers, values, np.nan]
    assert all_values[find_implausible(all_values, column)].tolist() == outliers


def test_an_outlier_must_be_declared_missing_or_extreme(tmp_path, load):
    keys = PEOPLE.write_files(tmp_path, PERSON_INDICES, age=[2014, *AGES[:29]]) | {"target": "age"}
    with pytest.raises(InputError, match="line 2: age is 2014"):
        load(keys)
    assert (len(load(keys, missing=2014)), load(keys, extremes=2014).targets.max()) == (29, 2014)
    # In an inferred covariate, only the outlier becomes missing; the other values remain in the baseline.
    assert load(keys, target="score").subjects["age"].isna().sum() == 1


def test_labels_are_compared_after_normalisation(tmp_path, load):
    words = ["dépression", "control", unicodedata.normalize("NFD", "Dépression"), "control", "control"]
    sites = ["1.1", "1.10", "2", "2.0", "New  York", "new york"]
    keys = PEOPLE.write_files(tmp_path, PERSON_INDICES, group=np.resize(words, 30), site=np.resize(sites, 30))
    cohort = load(keys, target="group", positive="dépression", site="site")
    assert cohort.targets.sum() == 12
    assert pd.factorize(cohort.subjects["site"])[0][:6].tolist() == [0, 1, 2, 2, 3, 3]
    assert len(load(keys, split_by="site").tasks) == cohort.column("site", "").nunique() == 4
