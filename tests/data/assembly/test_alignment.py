import json
from dataclasses import replace

import numpy as np
import pytest

from neuromtl.data.assembly.alignment import match_regions
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.sources.abide import Abide
from neuromtl.data.sources.abide_adhd200 import AbideAdhd200
from neuromtl.data.sources.adhd200 import Adhd200
from neuromtl.errors import InputError
from tests.cohorts import SMALL_SOURCE, compute_edges, create_athena_labels, edit_table, write_abide, write_athena


@pytest.fixture
def datasets(locations):
    return write_abide(locations.data_root), write_athena(locations.data_root)


@pytest.mark.parametrize("align", ["position", "label"])
def test_cohorts_are_joined_in_the_smaller_atlas(locations, datasets, align):
    abide, adhd = datasets
    cohort = AbideAdhd200(align=align).load(locations)
    order = adhd.regions if align == "position" else np.array(create_athena_labels(14)) - 1
    expected = [compute_edges(scan) for scan in (*abide.series[..., order], *adhd.series)]
    np.testing.assert_allclose(cohort.edges, expected, atol=1e-6)
    unknown = np.full(24, np.nan)
    np.testing.assert_array_equal(cohort.targets.T, [[*abide.cases, *unknown], [*unknown, *adhd.cases]])
    assert f"Aligned by {align}: 14 regions" in cohort.notes[-1]
    assert "mm apart" in cohort.notes[-1]


@pytest.mark.parametrize("align", ["position", "label"])
def test_a_single_cohort_matches_a_model_of_both(locations, datasets, align):
    joined = AbideAdhd200(align=align).load(locations)
    saved = Regions.restore(json.loads(json.dumps(joined.regions.describe())))
    np.testing.assert_array_equal(match_regions(Abide().load(locations), saved).edges, joined.edges[:24])
    np.testing.assert_array_equal(match_regions(Adhd200().load(locations), saved).edges, joined.edges[24:])
    np.testing.assert_array_equal(match_regions(joined, saved).edges, joined.edges)


def test_cohorts_aligned_by_another_method_are_refused(locations, datasets):
    with pytest.raises(InputError, match=r"data\.align"):
        match_regions(AbideAdhd200(align="label").load(locations), AbideAdhd200().load(locations).regions)


def test_equal_labels_do_not_make_two_atlases_equal(locations, datasets):
    abide, adhd = Abide().load(locations), Adhd200().load(locations)
    with pytest.raises(InputError, match="align=position"):
        match_regions(abide, adhd.regions)
    expected = [compute_edges(scan[:, datasets[1].regions]) for scan in datasets[0].series]
    np.testing.assert_allclose(match_regions(abide, adhd.regions, by_position=True).edges, expected, atol=1e-6)


def test_unpaired_regions_are_dead(locations, datasets):
    matched = match_regions(Adhd200().load(locations), Abide().load(locations).regions, by_position=True)
    series = np.zeros((60, 16))
    series[:, datasets[1].regions] = datasets[1].series[0]
    np.testing.assert_allclose(matched.edges[0], compute_edges(series), atol=1e-6)
    assert matched.subjects["dead_regions"][0] == 2


@pytest.mark.parametrize("atlas", [SMALL_SOURCE.atlas().atlas, ""])
def test_regions_match_by_name_in_any_order(atlas):
    order = np.array([9, 2, 14, 0])
    target_regions = replace(SMALL_SOURCE.atlas().take(order), atlas=atlas)
    matched = match_regions(SMALL_SOURCE.load(), target_regions)
    np.testing.assert_allclose(
        matched.edges, [compute_edges(scan[:, order]) for scan in SMALL_SOURCE.series()], atol=1e-5
    )
    with pytest.raises(InputError, match="lacks 12 of the model's regions"):
        match_regions(matched, SMALL_SOURCE.atlas())


def test_position_needs_centres(locations, datasets):
    next(locations.data_root.rglob("*.nii.gz")).unlink()
    with pytest.raises(InputError, match=r"centres .* athena-cc200"):
        AbideAdhd200().load(locations)


def test_an_id_in_both_cohorts_stays_two_people(locations, datasets):
    abide, adhd = datasets
    edit_table(abide.table, 0, {"SUB_ID": adhd.ids[0]})
    abide.files[0].rename(abide.files[0].with_name(f"Site_{adhd.ids[0]}_rois_cc200.1D"))
    subjects = AbideAdhd200().load(locations).subjects
    assert subjects["subject"][[0, 24]].tolist() == ["abide:10001", "adhd200:10001"]
    assert subjects["group"].is_unique
