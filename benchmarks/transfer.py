"""Gains and costs of transfer between targets on real cohorts: ``python -m benchmarks.transfer DATA_ROOT``."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import cohorts
from benchmarks.studies import cross_validate
from neuromtl import Design
from neuromtl.statistics.estimates import Estimate, estimate_within_strata
from neuromtl.statistics.scoring import TaskScorer
from neuromtl.study.folds import KFold
from neuromtl.tasks import Task

RARE_COLUMNS = ["SRS_RAW_TOTAL", "SCQ_TOTAL", "VINELAND_ABC_STANDARD"]
NOISE_TARGET_COUNT = 50


def describe_gain(scorer: TaskScorer, shared: Estimate, alone: Estimate) -> dict[str, float | None]:
    gain = scorer.uncertainty.compute_interval(shared - alone)
    return {"alone": alone.value, "shared": shared.value, "gain": gain.value, "low": gain.low, "high": gain.high}


def measure_gains(data_root: Path) -> pd.DataFrame:
    """Return the gains of ABIDE's rare scores beside diagnosis, age and IQ, overall and within diagnostic groups."""
    tasks = [task for task in cohorts.ABIDE_TASKS if task["name"] != "sex"]
    cohort = cohorts.load_cohort("ABIDE", data_root, tasks=tasks + cohorts.create_continuous_tasks(RARE_COLUMNS))
    outcome = cross_validate(cohort, Design(cv=KFold(folds=10, repeats=5), stability=False))
    rows = {}
    for name, (shared, alone) in outcome.scorers.items():
        assert alone is not None
        rows[name, "all", len(shared.targets)] = describe_gain(shared, shared.primary_estimate, alone.primary_estimate)
        if name == cohort.tasks[0].name:
            continue
        cases, controls = (np.flatnonzero(cohort.targets[outcome.rows[name], 0] == value) for value in (1, 0))
        for label, strata in {"within groups": [cases, controls], "autism": [cases], "controls": [controls]}.items():
            estimates = (estimate_within_strata("pearson_r", scorer.sample, strata) for scorer in (shared, alone))
            rows[name, label, sum(map(len, strata))] = describe_gain(shared, *estimates)
    return pd.DataFrame.from_dict(rows, orient="index")


def measure_noise_cost(data_root: Path, repeat_count: int = 3) -> pd.DataFrame:
    """Return each real target's mean score without and with targets of Gaussian noise, on the same 10 folds.

    Each repeat has new folds and new noise. Half of the noise targets lack a random half of the subjects.
    """
    design = Design(cv={"name": "column", "column": "fixed_fold"}, stability=False)
    noise_tasks = tuple(Task(f"noise_{index}", "continuous", f"noise_{index}") for index in range(NOISE_TARGET_COUNT))
    rows = []
    for name in ("ds000228", "ADHD-200"):
        cohort = cohorts.load_cohort(name, data_root, tasks=cohorts.list_all_tasks(name))
        for repeat, folds in enumerate(KFold(folds=10, repeats=repeat_count).assign(cohort, 0)):
            rng = np.random.default_rng(repeat)
            noise = rng.standard_normal((len(cohort), NOISE_TARGET_COUNT))
            noise[:, ::2][rng.random(noise[:, ::2].shape) < 0.5] = np.nan
            real = replace(cohort, columns=cohort.columns.assign(fixed_fold=folds.astype(str)))
            targets = np.hstack([real.targets, noise])
            extended = replace(real, tasks=real.tasks + noise_tasks, targets=targets, eligible=None)
            before, after = (cross_validate(variant, design).scorers for variant in (real, extended))
            for task, (scorer, _) in before.items():
                rows.append((name, task, scorer.primary_estimate.value, after[task][0].primary_estimate.value))
    table = pd.DataFrame(rows, columns=["cohort", "task", "without", "with noise"])
    table["change"] = table["with noise"] - table["without"]
    return table.groupby(["cohort", "task"], sort=False).mean()


def main() -> None:
    measurements = {"gains": measure_gains, "noise": measure_noise_cost}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transfer", description=__doc__)
    parser.add_argument("data_root", type=Path, help="holds ABIDE_pcp/, ADHD200/ and ds000228/")
    parser.add_argument("--only", action="append", choices=measurements)
    options = parser.parse_args()
    for name in options.only or measurements:
        print(measurements[name](options.data_root).to_string(float_format="{:.4f}".format), flush=True)


if __name__ == "__main__":
    main()
