import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from neuromtl.data.simulated import Simulated
from neuromtl.errors import InputError
from neuromtl.features.gbfs import GBFS
from neuromtl.features.imputation import Imputation
from neuromtl.tasks import Task

SOURCE = Simulated(dead_fraction=0)
COHORT = SOURCE.load()


def select_edges(**settings):
    return GBFS(**settings).select(torch.tensor(COHORT.edges), torch.tensor(COHORT.targets), COHORT.regions)


def select_reference_edges(alpha, neighbours):
    asd, adhd = COHORT.targets.T
    extreme_masks = []
    for group in (asd == 1, adhd == 1, (asd == 0) | (adhd == 0)):
        mean = COHORT.edges[group].mean(0)
        extreme_masks.append(np.abs(mean - mean.mean()) > alpha * mean.std())
    pairs = list(itertools.combinations(range(len(COHORT.regions)), 2))
    centres = COHORT.regions.centres
    selected = set()
    for seed in np.flatnonzero((extreme_masks[0] ^ extreme_masks[1]) & ~extreme_masks[2]):
        nearest = [np.argsort(np.linalg.norm(centres - centres[end], axis=1))[: neighbours + 1] for end in pairs[seed]]
        selected |= {pairs.index((min(a, b), max(a, b))) for a, b in itertools.product(*nearest) if a != b}
    return sorted(selected)


@pytest.mark.parametrize(("alpha", "neighbours"), [(4, 6), (4, 0), (2, 1), (1, 0)])
def test_selection_follows_the_papers_definition(alpha, neighbours):
    selection = select_edges(alpha=alpha, neighbours=neighbours)
    assert selection.columns.tolist() == select_reference_edges(alpha, neighbours)
    assert selection.fallback is None


def test_seeds_are_the_edges_planted_in_one_disorder_only():
    planted = [set(edges) for edges in SOURCE.planted_edges().values()]
    assert set(select_edges(neighbours=0).columns.tolist()) == planted[0] ^ planted[1]


def test_without_seeds_the_suggested_alpha_is_the_largest_that_selects_edges():
    fallback_selection = select_edges(alpha=50)
    alpha = float(re.findall(r"alpha=([\d.]*\d)", fallback_selection.fallback)[-1])
    assert select_edges(alpha=alpha).fallback is None
    assert set(fallback_selection.columns.tolist()) <= set(select_edges(alpha=alpha).columns.tolist())
    assert select_edges(alpha=alpha + 0.011).fallback is not None


def test_continuous_tasks_are_refused():
    with pytest.raises(InputError, match="task age is continuous"):
        GBFS().check(replace(COHORT, tasks=(COHORT.tasks[0], Task("age", "continuous"))))


def test_missing_edges_are_imputed_with_the_training_mean():
    x = torch.tensor([[1.0, torch.nan, torch.nan], [3.0, 4.0, torch.nan], [torch.nan, torch.nan, 9.0]])
    state = Imputation().learn(x[:2], None)
    assert Imputation().apply(state, x, None).tolist() == [[1, 4, 0], [3, 4, 0], [2, 4, 9]]
