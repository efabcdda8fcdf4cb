"""Properties of the readers and the folds, on seeded random inputs."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

from neuromtl.configs import CONFIG_DIRECTORY
from neuromtl.data.cohort import Cohort, Locations, Source
from neuromtl.data.sources.arrays import from_scans
from neuromtl.errors import InputError
from neuromtl.study.folds import CrossValidation

SEEDS = st.integers(0, 2**16)
ARRAY_SUFFIXES = (".npy", ".npz", ".mat")
VOLUME_COUNT = 30


def configure_examples(count):
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
    )


@st.composite
def draw_text_format(draw):
    separator = draw(st.sampled_from("\t,;| "))
    return {
        "sep": separator,
        "decimal": draw(st.sampled_from(".," if separator in "\t;" else ".")),
        "lineterminator": draw(st.sampled_from(["\n", "\r\n"])),
        "encoding": draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])),
        "float_format": draw(st.sampled_from(["%.7f", "%.7e"])),
        "header": draw(st.booleans()),
        "index": draw(st.booleans()),
    }


def create_series(seed, region_count):
    """Return ``[volume, region]`` values with correlations of both signs."""
    generator = np.random.default_rng(seed)
    common_signal = generator.standard_normal((VOLUME_COUNT, 1)) * (-1) ** np.arange(region_count)
    return common_signal + generator.standard_normal((VOLUME_COUNT, region_count))


def convert_scan(series, form):
    """Return the series in ``form`` as a frame, and the keys that the manual requires for it."""
    names = [f"région_{letter}" for letter in "abcdefghijkl"[: series.shape[1]]]
    matrix = np.corrcoef(series.T)
    if form == "series":
        return pd.DataFrame(series, columns=names), {}
    if form == "transposed":
        return pd.DataFrame(series.T, index=names), {"expected_regions": len(names)}
    if form in ("upper edges", "lower edges"):
        indices = np.triu_indices(len(names), 1) if form == "upper edges" else np.tril_indices(len(names), -1)
        return pd.DataFrame([matrix[indices]]), {"triangle": form.split()[0], "fisher_z": False}
    if form == "fisher z":
        np.fill_diagonal(matrix, 1)
        with np.errstate(divide="ignore"):
            matrix = np.arctanh(matrix)
    triangles = {"upper triangle": np.triu(matrix), "lower triangle": np.tril(matrix)}
    return pd.DataFrame(triangles.get(form, matrix), names, names), {}


@pytest.mark.parametrize(
    "form",
    ["series", "transposed", "matrix", "fisher z", "upper triangle", "lower triangle", "upper edges", "lower edges"],
)
@configure_examples(30)
@given(seed=SEEDS, region_count=st.integers(4, 12), file_format=draw_text_format() | st.sampled_from(ARRAY_SUFFIXES))
def test_a_scan_in_any_form_gives_numpys_correlations(form, seed, region_count, file_format):
    series = create_series(seed, region_count)
    frame, keys = convert_scan(series, form)
    with TemporaryDirectory() as directory:
        path = Path(directory, f"scan{file_format if file_format in ARRAY_SUFFIXES else '.txt'}")
        if file_format == ".npy":
            np.save(path, frame.to_numpy())
        elif file_format == ".npz":
            np.savez(path, scan=frame.to_numpy())
        elif file_format == ".mat":
            scipy.io.savemat(path, {"scan": frame.to_numpy()})
        else:
            no_labels = {"header": False, "index": False} if form.endswith("edges") else {}
            frame.to_csv(path, **file_format | no_labels)
        edges = from_scans(path, **keys).edges
    np.testing.assert_allclose(edges, [np.corrcoef(series.T)[np.triu_indices(region_count, 1)]], atol=1e-5)


INSERTIONS = st.binary(min_size=1, max_size=3) | st.sampled_from(
    [text.encode() for text in (*"\t\n\r,;| \"'#.-e0\0²٣\u2028", "\n\n", "nan", "inf", "1e999", "9" * 30)]
)
#: The relative position, how many bytes are deleted there (the largest count truncates), and those inserted.
EDITS = st.lists(
    st.tuples(
        st.integers(0, 1000).map(lambda permille: permille / 1000),
        st.sampled_from([0, 0, 1, 2, 7, 40, 10**6]),
        st.just(b"") | INSERTIONS,
    ),
    min_size=1,
    max_size=4,
)
REGION_FILES = {
    "table": "index,name,x,y,z,network\n1,a,-1.5,2,3,Vis\n2,b,4,5,6,Vis\n3,c,7,8,9,Cont\n4,d,1,-2,3,Cont\n",
    "look-up table": "0 Unknown 0 0 0 0\n1 a 1 2 3 0\n2 b 1 2 3 0\n3 c 1 2 3 0\n4 d 1 2 3 0\n",
    "coordinates": "a\t-1.5\t2\t3\nb\t4\t5\t6\nc\t7\t8\t9\nd\t1\t-2\t3\n",
    "workbench": "a\n1 1 2 3 255\nb\n2 1 2 3 255\nc\n3 1 2 3 255\nd\n4 1 2 3 255\n",
}


def corrupt_file(path, edits):
    content = path.read_bytes()
    for position, deleted_count, inserted in edits:
        offset = round(position * len(content))
        content = content[:offset] + inserted + content[offset + deleted_count :]
    path.write_bytes(content)


@configure_examples(200)
@given(form=st.sampled_from(["series", "matrix", "upper edges"]), file_format=draw_text_format(), edits=EDITS)
def test_a_corrupt_scan_raises_only_input_errors(form, file_format, edits):
    frame, keys = convert_scan(create_series(0, 4), form)
    with TemporaryDirectory() as directory, suppress(InputError):
        path = Path(directory, "scan.txt")
        frame.to_csv(path, **file_format)
        corrupt_file(path, edits)
        from_scans(path, **keys)


@configure_examples(80)
@given(file_format=draw_text_format(), edits=EDITS)
def test_a_corrupt_participants_table_raises_only_input_errors(file_format, edits):
    table = pd.DataFrame(
        {
            "participant_id": [f"sub-{index}" for index in range(1, 7)],
            "score": np.arange(6) / 4,
            "age": np.arange(20, 26),
            "sex": list("MF" * 3),
            "site": ["Liège", "Köln"] * 3,
            "family": list("aabcde"),
        }
    )
    with TemporaryDirectory() as directory, suppress(InputError):
        for seed, subject in enumerate(table["participant_id"]):
            np.save(Path(directory, f"{subject}.npy"), create_series(seed, 4))
        path = Path(directory, "participants.csv")
        table.to_csv(path, **file_format | {"header": True})
        corrupt_file(path, edits)
        keys = {"name": "table", "table": str(path), "files": f"{directory}/*.npy", "target": "score"}
        Source.build(keys, "data").load(Locations(Path(directory), Path(directory, "cache")))


@configure_examples(100)
@given(form=st.sampled_from(list(REGION_FILES)), key=st.sampled_from(["atlas", "labels"]), edits=EDITS)
def test_a_corrupt_region_file_raises_only_input_errors(form, key, edits):
    scans = [create_series(seed, 4) for seed in range(3)]
    with TemporaryDirectory() as directory, suppress(InputError):
        path = Path(directory, "regions.txt")
        path.write_text(REGION_FILES[form])
        corrupt_file(path, edits)
        cohort = Cohort.from_arrays(scans, pd.DataFrame({"y": [0.5, 1, 2]}), target="y", **{key: str(path)})
        assert len(set(cohort.regions.display_names)) == 4


CV_KEYS = {
    "kfold": {"folds": 3},
    "repeated10": {"name": "kfold", "folds": 2, "repeats": 10},
    "repeated20": {"name": "kfold", "folds": 2, "repeats": 20},
    "column": {"column": "fold"},
    "holdout": {"column": "fold", "test": "0"},
    "site": {},
    "sklearn": {"splitter": "ShuffleSplit", "parameters": {"n_splits": 3}},
}


@pytest.mark.parametrize("option", sorted(path.stem for path in (CONFIG_DIRECTORY / "cv").glob("*.yaml")))
@configure_examples(8)
@given(seed=SEEDS, family_sizes=st.lists(st.integers(1, 3), min_size=24, max_size=36), is_binary=st.booleans())
def test_no_split_trains_on_a_relative_of_a_held_out_subject(option, seed, family_sizes, is_binary):
    generator = np.random.default_rng(seed)
    families = generator.permutation(np.repeat(np.arange(1, len(family_sizes) + 1), family_sizes))
    count = len(families)
    # Sites and the user's folds are drawn per subject, so that they split families.
    table = pd.DataFrame(
        {
            "family": families,
            "site": generator.choice(list("abcd"), count),
            "fold": generator.permutation(count) % 4,
            "y": generator.permutation(count) % 2 if is_binary else generator.standard_normal(count),
        }
    )
    cohort = Cohort.from_arrays(generator.standard_normal((count, 4)), table, target="y")
    families = families[cohort.subjects["row"].to_numpy(int)]
    cv = CrossValidation.build({"name": option, "inner_folds": 2, **CV_KEYS[option]}, "cv")
    try:
        outer_splits = cv.split(cohort, seed)
        inner_splits = [(outer, inner) for outer in outer_splits[:4] for inner in cv.create_inner_splits(cohort, outer)]
        validated = cv.add_validation_mask(cohort, outer_splits[1], 0.25)
    except InputError:
        reject()
    for split in (*outer_splits, *(inner for _, inner in inner_splits)):
        assert set(families[split.train]).isdisjoint(families[split.test])
    for outer, inner in inner_splits:
        assert not ((inner.train | inner.test) & ~outer.train).any()
    assert set(families[validated.train_without_validation]).isdisjoint(families[validated.validation])
