"""Region names and networks that are inferred from positions in MNI space."""

from dataclasses import replace

import numpy as np
import pytest
from nilearn import datasets

from neuromtl import Cohort, Design, InputError, load_model
from neuromtl.data.regions import reference_atlases
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.regions.parcellation import Parcellation
from neuromtl.report.page import write_report
from neuromtl.study.fitting.lesions import apply_lesion, plan_lesions
from tests.studies import run_study

POWER_CENTRES = datasets.fetch_coords_power_2011().rois[["x", "y", "z"]].to_numpy(float)
#: Textbook MNI coordinates.
LANDMARKS = {
    (-40, 40, 25): "Left frontal",
    (42, -62, 44): "Right parietal",
    (-58, -20, -12): "Left temporal",
    (28, -90, 5): "Right occipital",
    (-38, -22, 58): "Left pericentral",
    (-7, 55, 5): "Left medial frontal",
    (11, -18, 7): "Right thalamus",
    (-13, 14, 8): "Left basal ganglia",
    (24, -6, -20): "Right medial temporal",
    (-30, -70, -40): "Left cerebellum",
    (0, -24, -34): "Midline region",
}


def create_regions(centres):
    labels = [str(index + 1) for index in range(len(centres))]
    return Regions.from_labels(f"numbered{len(labels)}", labels, ["region"] * len(labels), np.array(centres, float))


def test_landmarks_get_their_names_and_the_brainstem_gets_none():
    regions = create_regions([*LANDMARKS, *POWER_CENTRES])
    expected = tuple(f"{name} {index}" for index, name in enumerate(LANDMARKS.values(), 1))
    assert regions.display_names[: len(expected)] == expected
    assert len(set(regions.display_names)) == len(regions)
    networks = dict(zip(LANDMARKS.values(), regions.display_networks, strict=False))
    assert networks["Right occipital"] == "Visual"
    assert networks["Left pericentral"] == "SomatomotorDorsal"
    assert networks["Left medial frontal"] == "DefaultMode"
    assert networks["Midline region"] == "unassigned"


def test_reference_points_equal_those_of_the_public_fetcher():
    atlas = datasets.fetch_coords_seitzman_2018(ordered_regions=False)
    np.testing.assert_allclose(reference_atlases.load_networks().coordinates, atlas.rois.to_numpy(float))
    assert list(reference_atlases.load_networks().labels) == list(atlas.networks)
    for structure in ("thalamus", "cerebellum"):
        np.testing.assert_array_equal(
            reference_atlases.load_structures().labels == structure, atlas.regions == structure
        )


@pytest.mark.parametrize(
    "centres",
    [
        pytest.param(POWER_CENTRES / 2 + (45, 63, 36), id="voxel indices"),
        pytest.param(POWER_CENTRES * 0.42, id="macaque"),
        pytest.param(POWER_CENTRES * 0.72, id="neonate"),
        pytest.param(POWER_CENTRES * (-1, -1, 1), id="LPS"),
        pytest.param(POWER_CENTRES[:, [0, 2, 1]], id="swapped axes"),
        pytest.param(POWER_CENTRES - POWER_CENTRES.mean(0), id="centred"),
        pytest.param(POWER_CENTRES * (0.1, 1, 1), id="centres of bilateral regions"),
    ],
)
def test_other_spaces_get_no_names(centres):
    regions = create_regions(centres)
    assert regions.display_names == regions.names
    assert regions.display_networks is None


def test_names_and_networks_of_the_user_take_precedence():
    regions = create_regions(POWER_CENTRES)
    names = tuple(f"area {index}" for index in range(len(regions)))
    assert replace(regions, titles=names).display_names == names
    assert replace(regions, names=names).display_names == names
    assert replace(regions, networks=("a", "b") * 132).display_networks == ("a", "b") * 132


def test_an_image_is_named_by_its_voxels():
    centres = np.vstack([POWER_CENTRES, [(-28, -90, 5), (28, -90, 5)]])
    affine = np.array([[-2.0, 0, 0, 90], [0, 2, 0, -126], [0, 0, 2, -72], [0, 0, 0, 1]])
    volume = np.zeros((91, 109, 91), int)
    volume[tuple(np.rint((centres - affine[:3, 3]) / (-2, 2, 2)).astype(int).T)] = [*range(1, 266), 265]
    image = Parcellation.from_volume(volume, affine)
    names = replace(create_regions(image.compute_centres()), parcellation=image).display_names
    assert names[-1] == "Bilateral occipital 265"
    assert all(name.startswith("Left") for name, x in zip(names, POWER_CENTRES[:, 0], strict=False) if x < -5)


def test_a_study_shows_inferred_anatomy_and_significant_edges(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    centres = POWER_CENTRES[::4]
    target = random.normal(size=40)
    series = random.normal(size=(40, 200, len(centres)))
    series[:, :, 3] += 0.6 * target[:, None] * series[:, :, 20]
    cohort = Cohort.from_arrays(series, {"score": target}, target="score")
    cohort = cohort.replace_input(regions=create_regions(centres))
    design = Design("pearson", "ridge", {"name": "kfold", "folds": 2}, permutations=19, stability=False)
    run = run_study(cohort, design, tmp_path / "run")
    write_report(run)

    regions = run.table("regions.tsv")
    assert set(regions["network_source"]) == {"Seitzman et al., 2020"}
    assert set(run.table("networks.tsv")["network_1"]) == set(regions["network"])
    significant = run.table("edges.tsv").query("p_corrected < 0.051")
    assert significant[["region_1", "region_2"]].to_numpy().tolist() == [regions["region"][[3, 20]].tolist()]
    page = (run.path / "report.html").read_text()
    for text in ("NeuroImage 206", "Science 329", "Region names are approximate", "score: 1 of 2,145", "Solid edges"):
        assert text in page
    assert load_model(run.path).regions.describe() == create_regions(centres).describe()

    lesion = plan_lesions(cohort, replace(design, lesions=True))[0]
    assert len(apply_lesion(cohort, lesion).regions) == (regions["network"] != lesion.network).sum() < len(centres)
    # Without inference, the study is recognised as the same run.
    monkeypatch.setattr(Regions, "_anatomy", None)
    cohort = cohort.replace_input(regions=create_regions(centres))
    assert run_study(cohort, design, run.path).complete
    with pytest.raises(InputError, match="two or more networks"):
        plan_lesions(cohort, replace(design, lesions=True))
