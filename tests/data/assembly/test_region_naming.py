"""Regions' names and networks, from tables, images and the names themselves."""

import nibabel
import numpy as np
import pandas as pd
import pytest

import neuromtl
from neuromtl.data.cohort import Cohort
from neuromtl.data.sources.pnc import Pnc
from neuromtl.errors import InputError
from tests.cohorts import write_pnc
from tests.studies import run_study

LABELS = (3, 10, 11, 40)
TABLES = {
    "dseg.tsv": "index\tname\tnetwork_label\n40\tD\tn/a\n3\tA\tVis\n10\tB\tVis\n11\tC\tCont\n",
    "regions.csv": "Label,Region,Network\n0,Background,\n3,A,Vis\n10,B,Vis\n11,C,Cont\n40,D,\n",
    "lut.txt": "# No. Name R G B A\n0 Unknown 0 0 0 0\n\n3  A 1 2 3 0\n10\tB\t1\t2\t3\t0\n11 C 1 2 3 0\n40 D 1 2 3 0\n",
}


def write_slab_image(path, along_x, size):
    """Write an image of slabs that are ``size`` mm thick, from x = 0."""
    affine = np.diag([size, size, size, 1.0])
    affine[:3, 3] = size / 2
    volume = np.tile(np.array(along_x, np.int16)[:, None, None], (1, 4, 4))
    nibabel.Nifti1Image(volume, affine).to_filename(path)
    return str(path)


def create_cohort(seed=0, region_count=4, **keys):
    series = np.random.default_rng(seed).standard_normal((24, 30, region_count))
    return Cohort.from_arrays(list(series), pd.DataFrame({"y": np.arange(24) % 2}), target="y", **keys)


@pytest.fixture
def atlas(tmp_path):
    return write_slab_image(tmp_path / "atlas.nii.gz", np.repeat(LABELS, 5), 4)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("with_image", [True, False])
def test_a_label_table_joins_by_the_atlass_numbers(tmp_path, atlas, name, with_image):
    (tmp_path / name).write_text(TABLES[name])
    regions = create_cohort(atlas=atlas if with_image else None, labels=tmp_path / name).regions
    assert regions.display_names == ("A", "B", "C", "D")
    assert regions.networks == (None if name == "lut.txt" else ("Vis", "Vis", "Cont", "unassigned"))


def test_networks_come_from_the_largest_overlap_or_from_the_centre(tmp_path, atlas):
    yeo = write_slab_image(tmp_path / "yeo.nii.gz", [1] * 14 + [7] * 6 + [1] * 4 + [0] * 3 + [7] * 3, 2)
    (tmp_path / "yeo.txt").write_text("0 NONE 0 0 0 0\n1 Visual 1 2 3 0\n7 Default mode 1 2 3 0\n")
    cohort = create_cohort(atlas=atlas, networks=yeo, network_labels=tmp_path / "yeo.txt")
    assert cohort.regions.networks == ("Visual", "Default mode", "Visual", "unassigned")
    assert "by voxel overlap with yeo.nii.gz" in cohort.notes[-1]
    pd.DataFrame({"name": list("abcd"), "x": [5, 31, 63, 80], "y": 3, "z": 3}).to_csv(tmp_path / "xyz.csv", index=False)
    networks = create_cohort(atlas=str(tmp_path / "xyz.csv"), networks=yeo).regions.networks
    assert networks == ("network 1", "network 7", "network 7", "unassigned")


def test_only_schaefers_names_state_a_network():
    names = ["7Networks_LH_Vis_1", "17Networks_RH_DefaultA_PFCm_2", "RH_SalVentAttn_Med_3", "LH_Thalamus_1"]
    assert create_cohort(region_names=names).regions.networks == ("Vis", "DefaultA", "SalVentAttn", "unassigned")
    assert create_cohort(region_names=[f"LH_Frontal_{n}" for n in range(4)]).regions.networks is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("index,name\n0,A\n1,B\n2,C\n3,D\n", "no rows for label 10"),
        ("index,name\n3,A\n3,B\n11,C\n40,D\n", "is also the ID"),
        ("name,x\nA,1\nB,1\nC,1\nD,1\n", "no column index"),
        ("index,colour\n3,red\n10,red\n", "no column called name or network"),
        ("3 A\n10\n", "line 2 is '10'; expected the fields"),
    ],
)
def test_a_mismatched_label_table_is_refused(tmp_path, atlas, text, message):
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        create_cohort(atlas=atlas, labels=tmp_path / "labels.txt")


def test_an_image_of_networks_is_refused_where_it_cannot_locate_the_regions(tmp_path, atlas):
    mask = write_slab_image(tmp_path / "mask.nii.gz", [1] * 40, 2)
    with pytest.raises(InputError, match="needs region coordinates"):
        create_cohort(networks=mask)
    with pytest.raises(InputError, match="fewer than two networks"):
        create_cohort(atlas=atlas, networks=mask)


def test_results_show_the_names_and_the_model_takes_the_atlas_without_them(tmp_path, atlas):
    (tmp_path / "dseg.tsv").write_text(TABLES["dseg.tsv"])
    design = neuromtl.Design("pearson", cv={"name": "kfold", "folds": 2}, stability=False)
    run = run_study(create_cohort(atlas=atlas, labels=tmp_path / "dseg.tsv"), design, tmp_path / "run")
    assert run.edges["region_2"].tolist() == list("BCDCDD")
    assert run.table("regions.tsv")["region"].tolist() == list("ABCD")
    model, unlabelled = neuromtl.load_model(run.path), create_cohort(1, atlas=atlas)
    matched = model.match_cohort(unlabelled)
    assert matched.regions.display_names == tuple("ABCD")
    np.testing.assert_array_equal(matched.edges, unlabelled.edges)


def test_a_pipelines_named_regions_join_a_label_table_by_name(locations, tmp_path):
    write_pnc(locations.data_root, "xcpd")
    names = Pnc().load(locations).regions.names
    table = pd.DataFrame({"index": range(len(names)), "label": names, "network_label": [f"of {n}" for n in names]})
    table[::-1].to_csv(tmp_path / "dseg.tsv", sep="\t", index=False)
    assert Pnc(labels=tmp_path / "dseg.tsv").load(locations).regions.networks == tuple(table["network_label"])
