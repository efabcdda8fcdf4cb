import json

import numpy as np
import pytest
import yaml
from sklearn.metrics import roc_auc_score

from neuromtl.data.cohort import Source
from neuromtl.data.modules import CohortDataModule
from neuromtl.data.regions.atlas import Regions
from neuromtl.data.simulated import Simulated
from tests.paths import REPOSITORY

CONFIG_DIRECTORY = REPOSITORY / "conf" / "data"


@pytest.mark.parametrize("name", ["simulated", "abide", "adhd200", "abide_adhd200"])
def test_a_config_lists_every_key_with_its_default(name):
    config = yaml.safe_load((CONFIG_DIRECTORY / f"{name}.yaml").read_text())
    assert config == Source.get_options()[name]().describe() == Source.build(config, "data").describe()


def test_planted_edges_are_extreme_in_their_tasks_cases_only():
    source = Simulated()
    cohort, planted = source.load(), source.planted_edges()

    def find_extreme_edges(rows):
        mean = np.nanmean(cohort.edges[rows], axis=0)
        return np.flatnonzero(np.abs(mean - mean.mean()) > 4 * mean.std()).tolist()

    assert find_extreme_edges((cohort.targets == 0).any(axis=1)) == []
    for column, task in enumerate(cohort.tasks):
        assert find_extreme_edges(cohort.targets[:, column] == 1) == planted[task.name].tolist()
    assert 0 < len(np.intersect1d(*planted.values())) < len(planted["asd"])


@pytest.mark.parametrize(("effect", "low", "high"), [(2.0, 0.85, 0.97), (0, 0.38, 0.62)])
def test_effect_sets_the_signal(effect, low, high):
    source = Simulated(effect=effect)
    cohort = source.load()
    for target, edges in zip(cohort.targets.T, source.planted_edges().values(), strict=True):
        rows = ~np.isnan(target)
        assert low < roc_auc_score(target[rows], cohort.edges[rows][:, edges].mean(axis=1)) < high


def test_the_seed_determines_the_subjects():
    first, repeated, other = (Simulated(subjects=8, seed=seed).load().edges for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_regions_round_trip_through_json():
    regions = Simulated().atlas()
    restored = Regions.restore(json.loads(json.dumps(regions.describe())))
    np.testing.assert_array_equal(restored.centres, regions.centres)
    assert (restored.names, restored.networks, restored.atlas) == (regions.names, regions.networks, regions.atlas)


@pytest.mark.parametrize(("batch_size", "sizes"), [(None, [10]), (4, [4, 4, 2])])
def test_the_data_module_yields_every_subject(locations, batch_size, sizes):
    module = CohortDataModule(Simulated(subjects=10), locations, batch_size, fold=None, validation=0)
    module.prepare_data()
    module.setup()
    assert [len(edges) for edges, _ in module.train_dataloader()] == sizes
    edges, targets = map(np.concatenate, zip(*module.predict_dataloader(), strict=True))
    np.testing.assert_array_equal(edges, module.cohort.edges)
    np.testing.assert_array_equal(targets, module.cohort.targets)
