import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from nilearn.image import resample_to_img
from scipy import ndimage

from neuromtl import Design, InputError, load_model
from neuromtl.data.assembly.alignment import join_cohorts, match_regions
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.regions.atlas_files import create_regions
from neuromtl.data.regions.mapping import compute_mapping_weights
from neuromtl.data.regions.parcellation import Parcellation
from neuromtl.data.sources.abide import Abide
from neuromtl.data.sources.arrays import from_scans
from neuromtl.study.outputs.storage import flatten_state, unflatten_state
from neuromtl.study.predict import evaluate_model
from neuromtl.study.run_folder import compute_cohort_digest
from neuromtl.tasks import Task
from tests.cohorts import compute_edges, write_abide
from tests.people import People
from tests.studies import run_study

PEOPLE = People(60, regions=40)


def create_atlas_image(region_count, seed, shape, sizes, origin):
    """Label each voxel by the nearest of ``region_count`` random seeds. Labels are not consecutive."""
    voxels = np.indices(shape).reshape(3, -1).T
    seeds = np.random.default_rng(seed).choice(voxels, region_count, replace=False)
    labels = 3 * np.linalg.norm(voxels[:, None] - seeds, axis=-1).argmin(1) + 2
    affine = nibabel.affines.from_matvec(np.diag(sizes), origin)
    return nibabel.Nifti1Image(labels.reshape(shape).astype(np.int16), affine)


FINE = create_atlas_image(40, 0, (30, 30, 30), [2.0, 2.0, 2.0], [-29.7, -29.7, -29.7])
COARSE = create_atlas_image(30, 1, (20, 20, 20), [-3.0, 3.0, 3.0], [28.5, -28.5, -28.5])


def load_regions(atlas, name, directory):
    atlas.to_filename(path := directory / f"{name}.nii.gz")
    return create_regions([str(int(label)) for label in np.unique(atlas.get_fdata())], path, name)


@pytest.fixture
def atlases(tmp_path):
    return load_regions(FINE, "fine", tmp_path), load_regions(COARSE, "coarse", tmp_path)


def create_cohort(regions, people=range(5), prefix="sub"):
    return PEOPLE.create_cohort(people, prefix, slice(len(regions))).replace_input(regions=regions)


def compute_gaussian_weights(source_regions, target_regions):
    return np.exp(-np.square(target_regions.centres[:, None] - source_regions.centres).sum(-1) / (2 * 6**2))


def compute_mapped_edges(weights, people=range(5)):
    scans = (PEOPLE.simulate_scan(person) for person in people)
    return [compute_edges((scan / scan.std(0)) @ weights.T) for scan in scans]


def test_centres_and_overlaps_agree_with_scipy_and_nilearn(atlases):
    coarse, volume = atlases[1], COARSE.get_fdata()
    centres = ndimage.center_of_mass(volume, volume, np.unique(volume))
    np.testing.assert_allclose(coarse.centres, nibabel.affines.apply_affine(COARSE.affine, centres))
    # nilearn gives no label beyond the outermost voxels' centres, so the fine atlas excludes that border.
    inner = np.pad(FINE.get_fdata()[1:-1, 1:-1, 1:-1], 1).astype(int)
    resampled = resample_to_img(COARSE, FINE, "nearest").get_fdata()
    rows, columns = np.unique(volume), np.unique(inner)[1:]
    expected = np.array([[((resampled == a) & (inner == b)).sum() for b in columns] for a in rows])
    fine = Parcellation.from_volume(inner, FINE.affine)
    np.testing.assert_array_equal(coarse.parcellation.count_overlaps(fine), expected)
    np.testing.assert_array_equal(fine.count_overlaps(coarse.parcellation), expected.T)


def test_selected_regions_keep_their_voxels(atlases):
    fine, coarse = atlases
    rows, columns = np.array([7, 0, 21]), np.arange(39, 5, -1)
    np.testing.assert_array_equal(
        coarse.take(rows).parcellation.count_overlaps(fine.take(columns).parcellation),
        coarse.parcellation.count_overlaps(fine.parcellation)[np.ix_(rows, columns)],
    )


@pytest.mark.parametrize("method", ["voxel overlap", "distance"])
def test_mapping_equals_correlating_mapped_series(atlases, method):
    fine, coarse = atlases
    weights = coarse.parcellation.count_overlaps(fine.parcellation)
    if method == "distance":
        fine, weights = replace(fine, parcellation=None), compute_gaussian_weights(fine, coarse)
    matched = match_regions(create_cohort(fine), coarse, by_position=True)
    np.testing.assert_allclose(matched.edges, compute_mapped_edges(weights), atol=1e-4)
    assert matched.notes[-1].startswith(f"Mapped by {method}")
    assert not matched.primary_input.views


def test_a_region_without_overlap_falls_back_on_distance(atlases):
    fine, coarse = atlases
    fine = fine.take(np.flatnonzero(coarse.parcellation.count_overlaps(fine.parcellation)[0] == 0))
    weights, note = compute_mapping_weights(fine, coarse)
    expected = compute_gaussian_weights(fine, coarse)[0]
    np.testing.assert_allclose(weights[0], expected / expected.sum(), atol=1e-6)
    assert "overlap none" in note


def test_a_region_that_is_mapped_from_dead_regions_is_dead(atlases):
    fine, coarse = atlases
    weights, scan = coarse.parcellation.count_overlaps(fine.parcellation), PEOPLE.simulate_scan(0)
    scan = np.where(weights[0] > 0, 0, scan / scan.std(0))
    dead_mask = weights[:, weights[0] > 0].sum(1) >= weights.sum(1) / 2
    cohort = from_scans([scan], orientation="time_by_region").replace_input(regions=fine)
    matched = match_regions(cohort, coarse, by_position=True)
    np.testing.assert_allclose(matched.edges[0], compute_edges(scan @ weights.T * ~dead_mask), atol=1e-4)
    assert matched.subjects["dead_regions"][0] == dead_mask.sum()


@pytest.mark.parametrize("reason", ["one_to_one", "weights", "same centres"])
def test_regions_are_paired_where_mapping_is_not_applicable(atlases, reason):
    fine, coarse = atlases
    cohort = create_cohort(fine).replace_input(weights=reason == "weights")
    target_regions = replace(fine.take(np.arange(30, 0, -1)), atlas="twin") if reason == "same centres" else coarse
    matched = match_regions(cohort, target_regions, True, one_to_one=reason == "one_to_one")
    assert matched.notes[-1].startswith("Aligned by position")
    assert np.isin(matched.edges, cohort.edges).all()


def test_mapping_needs_centres(atlases):
    with pytest.raises(InputError, match=r"centres .* numbered40"):
        match_regions(
            PEOPLE.create_cohort([0]).replace_input(regions=create_regions(atlases[0].keys)), atlases[1], True
        )


def test_a_model_of_mapped_cohorts_maps_as_in_training(atlases):
    fine, coarse = atlases
    cohorts = [create_cohort(fine, prefix="a"), create_cohort(coarse, range(5, 10), "b")]
    joined = join_cohorts(cohorts, "map")
    expected = compute_mapped_edges(coarse.parcellation.count_overlaps(fine.parcellation))
    np.testing.assert_allclose(joined.edges, [*expected, *cohorts[1].edges], atol=1e-4)
    outline, tensors = flatten_state(joined.regions.get_state())
    saved = Regions.restore(unflatten_state(json.loads(json.dumps(outline)), tensors))

    reversed_regions = replace(fine, centres=None, parcellation=None).take(np.arange(39, -1, -1))
    single_cohort = PEOPLE.create_cohort(range(5), order=slice(None, None, -1)).replace_input(regions=reversed_regions)
    np.testing.assert_allclose(match_regions(single_cohort, saved, one_to_one=True).edges, expected, atol=1e-4)
    np.testing.assert_array_equal(match_regions(joined, saved).edges, joined.edges)

    paired = join_cohorts(cohorts, "position")
    np.testing.assert_array_equal(match_regions(cohorts[0], paired.regions, True).edges, paired.edges[:5])
    for cohort, regions in ((paired, saved), (joined, paired.regions)):
        with pytest.raises(InputError, match=r"data\.align"):
            match_regions(cohort, regions, by_position=True)


def test_voxels_are_excluded_from_a_digest(atlases):
    fine = atlases[0]
    assert compute_cohort_digest(create_cohort(fine)) == compute_cohort_digest(
        create_cohort(replace(fine, parcellation=None))
    )


def test_a_saved_model_maps_another_atlas_and_recognises_training_subjects(atlases, tmp_path):
    fine, coarse = atlases
    target = {"tasks": (Task("score", "continuous", "score"),)}
    new = replace(create_cohort(fine, range(60), "new"), targets=PEOPLE.score[:, None], **target)
    mapped = match_regions(new, coarse, by_position=True)
    training = replace(create_cohort(coarse, range(40)), targets=PEOPLE.score[:40, None], **target)
    training = training.replace_input(edges=mapped.edges[:40])
    design = Design(cv={"name": "kfold", "folds": 2}, stability=False)
    model = load_model(run_study(training, design, tmp_path / "run").path)

    run = evaluate_model(model, new, tmp_path / "new", by_position=True)
    np.testing.assert_allclose(run.predictions["prediction"], model.predict_cohort(mapped)[:, 0], atol=1e-4)
    assert run.predictions["in_training_set"].tolist() == [True] * 40 + [False] * 20
    assert any("voxel overlap" in note for note in run.metrics()["notes"])
    with pytest.raises(InputError):
        model.predict(PEOPLE.simulate_scan(0))


def test_abide_reads_another_atlas_with_or_without_its_image(locations):
    dataset = write_abide(locations.data_root)
    for path in dataset.files:
        path.rename(path.with_name(path.name.replace("cc200", "dosenbach160")))
    source, path = Abide(atlas="dosenbach160"), dataset.table.with_name("dos160_roi_atlas.nii.gz")
    assert source.load(locations).regions.centres is None

    path.touch()
    cohort = source.load(locations)
    assert cohort.regions.centres is None and "image is not used" in cohort.notes[-1]

    nibabel.Nifti1Image(np.arange(17, dtype=np.int16).reshape(-1, 1, 1), np.diag([2.0, 1, 1, 1])).to_filename(path)
    regions = source.load(locations).regions
    assert regions.centres[:, 0].tolist() == list(range(2, 34, 2)) and len(regions.parcellation) == 16
