"""Measure prediction intervals and recalibration: ``python -m benchmarks.intervals DATA_ROOT``.

The first table has the coverage of 90% intervals and sets in ABIDE: cross-validated, and for models trained on draws
of 40 subjects and tested on the others. The second recalibrates a model of the other sites on draws of 30 local
subjects, and tests it on that site's remaining subjects. Its last row goes from all of ABIDE to ADHD-200's Peking.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import ShuffleSplit

from benchmarks import cohorts
from benchmarks.borrowing import SITES, select_task, train_model
from neuromtl import Cohort, Design, run_study
from neuromtl.study.fitting.recalibration import LocalSample
from neuromtl.study.outputs.saved_model import SavedModel

#: The saved model's margins come from these folds' residuals.
SOURCE_DESIGN = Design(cv={"name": "kfold", "folds": 5, "repeats": 1}, stability=False)


def compute_coverage_rows(abide: Cohort, draw_count: int) -> Iterator[dict[str, object]]:
    designs = {
        "10 folds": Design(cv={"name": "kfold", "folds": 10, "repeats": 1}, stability=False),
        "40 subjects": Design(
            cv=ShuffleSplit(draw_count, train_size=40, test_size=300, random_state=0), stability=False
        ),
    }
    for name, design in designs.items():
        with tempfile.TemporaryDirectory() as directory:
            coverage = run_study(abide, design, directory, report=False).read_results().coverage
        for task, item in coverage.items():
            yield {"design": name, "task": task, "coverage": item.overall.coverage.value, "width": item.overall.width}


def score_recalibration(model: SavedModel, cohort: Cohort, size: int, draw_count: int) -> dict[str, float]:
    """Return the errors and coverage of age in ``cohort``, before recalibration and averaged over draws after it."""
    cohort, overlap_mask = model.prepare_cohort(select_task(cohort, "age"), by_position=True)
    cohort = cohort.take(~overlap_mask)
    column = [task.name for task in model.tasks].index("age")
    groups = cohort.subjects["group"].factorize()[0]
    sample = LocalSample(cohort.tasks, model.predict_cohort(cohort)[:, [column]], cohort.targets, groups)
    errors = sample.scores - sample.targets
    before = {
        "error before": errors.mean(),
        "MAE before": np.abs(errors).mean(),
        "coverage before": (np.abs(errors) <= model.get_margins(cohort)[:, [column]]).mean(),
    }
    draws = []
    for seed in range(draw_count):
        rows = np.random.default_rng(seed).choice(len(cohort), size, replace=False)
        local = sample.take(rows)
        test = sample.take(~np.isin(groups, local.groups))
        errors = test.predict_targets(local.fit_coefficients()) - test.targets
        margin = local.fit_margin(model.coverage, seed)
        draws.append([errors.mean(), np.abs(errors).mean(), (np.abs(errors) <= margin).mean(), 2 * margin])
    return before | dict(zip(["error", "MAE", "coverage", "width"], np.mean(draws, 0), strict=True))


def compute_recalibration_rows(abide: Cohort, root: Path, size: int, draw_count: int) -> Iterator[dict[str, object]]:
    abide = select_task(abide, "age")
    for site in SITES:
        site_mask = abide.subjects["site"].str.fullmatch(f"{site}(_.)?").to_numpy()
        model = train_model(abide.leave_out(site_mask, "held out"), SOURCE_DESIGN)
        yield {
            "site": site,
            **score_recalibration(model, abide.leave_out(~site_mask, "another site"), size, draw_count),
        }
    peking = cohorts.load_cohort("ADHD-200", root, query="Site == 1")
    yield {"site": "Peking", **score_recalibration(train_model(abide, SOURCE_DESIGN), peking, size, draw_count)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.intervals", description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("--size", type=int, default=30, help="recalibration subjects in a draw")
    parser.add_argument("--draws", type=int, default=50)
    options = parser.parse_args()
    abide = cohorts.load_cohort("ABIDE", options.data_root)
    for rows in (
        compute_coverage_rows(abide, options.draws),
        compute_recalibration_rows(abide, options.data_root, options.size, options.draws),
    ):
        print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3f}".format), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
