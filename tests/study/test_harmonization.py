"""ComBat's bias on noise where the target differs between sites, its warning, and its removal."""

from dataclasses import replace

import numpy as np
import pytest

from neuromtl.features.pearson import Pearson
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.study.assessment.harmonization import list_combat_warnings
from neuromtl.study.design import Design
from neuromtl.study.folds import KFold, Site
from neuromtl.tasks import Task
from tests.studies import create_small_cohort, run_study


def test_combat_warns_of_its_bias_unless_site_is_a_confound(tmp_path):
    cohort = create_small_cohort(regions=30, dead_fraction=0)
    generator = np.random.default_rng(0)
    site = np.arange(120) % 10
    cohort = replace(
        cohort.replace_input(edges=generator.normal(0, 0.1, cohort.edges.shape).astype(np.float32)),
        subjects=cohort.subjects.assign(site=site.astype(str)),
        tasks=(Task("by_site", "continuous"), Task("unrelated", "continuous")),
        targets=generator.normal(size=(120, 2)) + np.outer(site, [1, 0]),
    )
    features = Pearson(combat=True, keep=())
    design = Design(features, CentralizedRidge(alpha=1, sharing=0), KFold(folds=5, inner_folds=2), stability=False)
    biased = run_study(cohort, design, tmp_path / "biased").read_results()
    assert biased.assessment["by_site"].primary_interval.value < -0.3
    (warning,) = biased.warnings
    assert warning.startswith("Site alone predicts by_site, and ComBat") and "'features.confounds=[site]'" in warning
    assert not list_combat_warnings(replace(design, features=Pearson()), biased)
    assert not list_combat_warnings(replace(design, cv=Site()), biased)

    design = replace(design, features=Pearson(combat=True, keep=(), confounds=("site",)))
    corrected = run_study(cohort, design, tmp_path / "corrected").read_results()
    assert corrected.assessment["by_site"].primary_interval.value == pytest.approx(0, abs=0.2)
    assert not corrected.warnings
