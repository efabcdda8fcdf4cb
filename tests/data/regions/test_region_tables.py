"""Region files, with and without a header, as ``data.atlas`` and ``data.labels``."""

import numpy as np
import pandas as pd
import pytest

from neuromtl.data.assembly.region_naming import RegionKeys
from neuromtl.data.cohort import Cohort
from neuromtl.data.regions.atlas_files import count_regions, create_regions
from neuromtl.data.regions.pairing import plan_alignment
from neuromtl.errors import InputError

NAMES = ("Default network", "A", "Area 4", "7Networks_x")
CENTRES = [[-10.5, 20, 3], [11, -21.25, 4], [12, 22, -5], [0, 23, 6]]
NUMBERS = ("1", "2", "3", "4")
#: The first line, each region's line, and whether the file has names and centres.
FORMS = [
    ("ROI Label,ROI Name,R,A,S", "{label},{name},{x},{y},{z}", True, True),
    ("Title\nparcel\tMNI_X\tMNI_Y\tMNI_Z", "{name}\t{x}\t{y}\t{z}", True, True),
    ("x (mm);y (mm);z (mm)", "{x};{y};{z}", False, True),
    ("ROI number,center of mass", "{label},({x};{y};{z})", False, True),
    ("index,name,x,y,z\n0,Background,,,", "{label},{name},{x},{y},{z}", True, True),
    ("name", "{name}", True, False),
    ("", "{name}", True, False),
    ("Background", "{name}", True, False),
    ("# x y z", "{x:e} {y:e} {z:e}", False, True),
    ("", "{label} {x} {y} {z}", False, True),
    ("", "{label}\t{name}", True, False),
    ("", "{name},{label}", True, False),
    ("", "{label}\t{name}\t200{label}", True, False),
    ("0 Unknown 0 0 0 0", "{label} {name} 10 20 30 0", True, False),
    ("0,CSF", '{label},"{name}"', True, False),
    ("", "{label} {name} 10 20 30", True, False),
    ("", "{name} {x} {y} {z}", True, True),
    ("", "{label},{name},{x},{y},{z}", True, True),
    ("", "{x}\t{y}\t{z}\t{name}", True, True),
    ("???\n0 0 0 0 0", "{name}\n{label} 10 20 30 255", True, False),
]


def create_cohort(**keys):
    series = np.random.default_rng(0).standard_normal((6, 30, 4))
    return Cohort.from_arrays(list(series), pd.DataFrame({"y": np.arange(6) % 2}), target="y", **keys)


@pytest.fixture
def write_file(tmp_path):
    def write(text):
        (tmp_path / "regions.txt").write_text(text)
        return tmp_path / "regions.txt"

    return write


@pytest.mark.parametrize(("first_line", "template", "has_names", "has_centres"), FORMS)
def test_each_form_gives_every_region(write_file, first_line, template, has_names, has_centres):
    lines = [
        template.format(label=label, name=name, x=x, y=y, z=z)
        for label, name, (x, y, z) in zip(NUMBERS, NAMES, CENTRES, strict=True)
    ]
    path = write_file("\n".join([first_line, *lines]))
    regions = create_cohort(atlas=str(path)).regions
    assert regions.display_names == (NAMES if has_names else tuple(f"region {label}" for label in NUMBERS))
    np.testing.assert_array_equal(regions.centres, CENTRES if has_centres else None)
    if has_names:
        assert create_cohort(labels=path).regions.display_names == NAMES
    else:
        with pytest.raises(InputError, match="name or network"):
            create_cohort(labels=path)


def test_a_spreadsheet_without_a_header_keeps_its_first_row(tmp_path):
    pd.DataFrame(CENTRES, NAMES).to_excel(tmp_path / "regions.xlsx", header=False)
    regions = create_regions(NUMBERS, tmp_path / "regions.xlsx")
    assert (regions.names, regions.centres.tolist()) == (NAMES, CENTRES)


def test_some_names_may_contain_a_delimiter(write_file):
    names = ("Frontal Pole", "Frontal Gyrus, pars triangularis", "Occipital Cortex; inferior", "Insula")
    path = write_file("".join(f"{label} {name}\n" for label, name in enumerate(names, 1)))
    assert create_regions(NUMBERS, path).names == names


def test_label_0_is_a_region_where_labels_count_from_0(write_file):
    path = write_file("0 a\n1 b\n2 c\n3 d\n")
    assert (count_regions(path), create_regions(NUMBERS, path).names) == (4, tuple("abcd"))


def test_the_note_names_used_and_unused_columns(write_file):
    path = write_file("ROI Label,ROI Name,volume\n4,d,9\n1,a,9\n2,b,9\n3,c,9\n")
    for key in ("atlas", "labels"):
        cohort = create_cohort(**{key: str(path)})
        assert cohort.regions.display_names == tuple("abcd")
        assert cohort.notes[-1] == (
            f"data.{key}: regions.txt has a header, and is joined by ROI Label. "
            "Columns used: ROI Label, ROI Name. Not used: volume."
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("u,v,w\n1,2,3\n4,5,6\n7,8,9\n1,1,1\n", "no column called name.*u, v, w"),
        ("u,v\na,p\nb,p\nc,q\n", "no column called name"),
        ("a -1 2 3 5\nb 1 2 3 5\nc 1 2 3 5\nd 1 2 3 5\n", "no column called name"),
        ("a,about -1,2,3\nb,1,2,3\nc,1,2,3\nd,1,2,3\n", "Add a header"),
        ("index,volume\n1,9\n2,9\n3,9\n4,9\n", "no column called name"),
        ("a -1 2 3\nb 1 2\nc 1 2 3\nd 1 2 3\n", "line 2 is 'b 1 2'"),
        ("index,name\n2,b\n,a\n3,c\n4,d\n", "line 3: index is ''"),
        ("anatomy\na\nb\nc\nd\n", "5 regions and no recognised header"),
        ("rank,index,name\n1,2,a\n2,1,b\n3,3,c\n4,4,d\n", "rank and index both hold"),
    ],
)
def test_an_ambiguous_or_ineffective_file_is_rejected(write_file, text, message):
    with pytest.raises(InputError, match=message):
        create_regions(NUMBERS, write_file(text))


def test_repeated_names_join_in_order(write_file):
    path = write_file("name,network\nb,first\na,second\nc,third\na,fourth\n")
    labels, expected = ("a", "a (2)", "b", "c"), ("second", "fourth", "first", "third")
    regions = create_regions(labels, path)
    assert (regions.names, regions.networks) == (labels, expected)
    cohort = create_cohort().replace_input(regions=create_regions(labels))
    regions = RegionKeys(labels=path).apply_region_names(cohort).regions
    assert (regions.display_names, regions.networks) == (labels, expected)
    with pytest.raises(InputError, match="several rows for label a"):
        RegionKeys(labels=path).apply_region_names(cohort.replace_input(regions=create_regions("abc")))


@pytest.mark.parametrize("labels", [NUMBERS, ("3", "10", "11", "40"), tuple("pqrs")])
def test_a_model_saved_without_the_names_still_matches(write_file, labels):
    rows = [f"{label},{name}" for label, name in zip(labels, NAMES, strict=True)]
    regions = create_regions(labels, write_file("\n".join(["code,ROI Name", *rows[::-1]])))
    assert regions.display_names == NAMES
    route = plan_alignment(regions, create_regions(labels), by_position=False, one_to_one=False)
    assert route.order.tolist() == [0, 1, 2, 3]
