"""False claims for null targets under transfer, on simulated data: ``python -m benchmarks.transfer_nulls``.

Three real targets follow the features. The null targets are independent of the features, but correlate with each other
and with the part of the real targets that the features do not explain.
"""

import argparse
from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd

from benchmarks.studies import cross_validate
from neuromtl import Cohort, Design
from neuromtl.statistics.multiplicity import SIGNIFICANCE_LEVEL, correct_p_values

FEATURE_COUNT = 100
FACTOR_COUNT = 5
FAMILY_CORRELATION = 0.5


def create_cohort(subject_count: int, family_size: int, index: int) -> Cohort:
    """Return draw ``index``. Relatives correlate by ``FAMILY_CORRELATION`` in every feature and continuous target."""
    rng = np.random.default_rng([subject_count, family_size, index])
    families = np.arange(subject_count) // family_size

    def draw_columns(count: int) -> np.ndarray:
        common, individual = rng.standard_normal((2, subject_count, count))
        return FAMILY_CORRELATION**0.5 * common[families] + (1 - FAMILY_CORRELATION) ** 0.5 * individual

    factors = draw_columns(FACTOR_COUNT)
    x = 0.3 * factors @ rng.standard_normal((FACTOR_COUNT, FEATURE_COUNT)) + draw_columns(FEATURE_COUNT)
    errors = draw_columns(8)
    hidden = 0.8 * errors[:, :1] + 0.6 * errors[:, 1:5]
    columns = {
        "real_related": factors[:, 0] + 0.6 * hidden[:, 0],
        "real_similar": factors[:, 0] + 0.6 * errors[:, 5],
        "real_unrelated": factors[:, 1] + 0.6 * errors[:, 6],
        "null_related": hidden[:, 1],
        "null_binary": (hidden[:, 2] > np.median(hidden[:, 2])).astype(int),
        "null_incomplete": np.where(rng.permutation(subject_count) < 0.6 * subject_count, hidden[:, 3], np.nan),
        "null_unrelated": errors[:, 7],
    }
    tasks = [{"name": name, "column": name} | ({"cases": [1]} if "binary" in name else {}) for name in columns]
    table = pd.DataFrame({"subject": np.arange(subject_count), **columns})
    cohort = Cohort.from_arrays(x, table, tasks=tasks)
    cohort.subjects["group"] = families.astype(str)
    return cohort


def assess_null_targets(cohort: Cohort, design: Design) -> Iterator[dict[str, object]]:
    """Yield each null target's scores minus chance, and its claims without and with Holm's correction."""
    outcome = cross_validate(cohort, design)
    records = {}
    chance_p = {}
    gain_p = {}
    for name, (shared, alone) in outcome.scorers.items():
        assert alone is not None
        chance = shared.task.kind.chance
        multi_task = shared.score_multi_task(alone.sample, [])
        chance_p[name] = shared.uncertainty.compute_p_value(shared.primary_estimate, chance, shared.primary_metric)
        gain_p[name] = multi_task.p
        records[name] = {
            "target": name,
            "bias": shared.primary_estimate.value - chance,
            "bias_alone": alone.primary_estimate.value - chance,
            "beats_chance": shared.compute_interval(shared.primary_estimate).exceeds(chance),
            "gains": multi_task.gain.exceeds(0),
            "permutation": (outcome.permutation_tests[name].p or 1) <= SIGNIFICANCE_LEVEL,
        }
    for claim, p_values in {"beats_chance": chance_p, "gains": gain_p}.items():
        for name, p in correct_p_values(p_values).items():
            records[name][f"{claim}_holm"] = records[name][claim] and p is not None and p <= SIGNIFICANCE_LEVEL
    yield from (record for name, record in records.items() if name.startswith("null"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transfer_nulls", description=__doc__)
    parser.add_argument("--subjects", nargs="+", type=int, default=[40, 150])
    parser.add_argument("--family-sizes", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--draws", type=int, default=75)
    options = parser.parse_args()
    for subject_count, family_size in product(options.subjects, options.family_sizes):
        records = []
        for index in range(options.draws):
            design = Design("pearson", cv={"name": "kfold", "folds": 5}, permutations=19, stability=False, seed=index)
            cohort = create_cohort(subject_count, family_size, index)
            records += [record | {"draw": index} for record in assess_null_targets(cohort, design)]
        table = pd.DataFrame(records).set_index(["draw", "target"]).astype(float)
        summary = table.groupby("target").mean()
        by_draw = table.groupby("draw")
        summary.loc["mean"] = by_draw.mean().mean()
        summary.loc["standard error"] = by_draw.mean().sem()
        summary.loc["any in a study"] = by_draw.max().filter(regex="beats_chance|gains").mean()
        print(f"{subject_count} subjects in families of {family_size}")
        print(summary.to_string(float_format="{:.3f}".format, na_rep=""), flush=True)


if __name__ == "__main__":
    main()
