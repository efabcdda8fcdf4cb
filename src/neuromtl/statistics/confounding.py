"""The partial confounding test (Spisak, 2022): do predictions depend on a covariate, given the target?

It is a conditional permutation test. Spisak samples the permutations from a fitted model of the covariate given the
target. Here they stay within blocks of subjects with equal or adjacent targets, which needs no such model and is exact
for classes. A spline removes a continuous target's trend within the blocks, as in Freedman and Lane (1983), and
its p-value is the larger of those of partial R² and of a studentised statistic.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from neuromtl.statistics.multiplicity import correct_p_values
from neuromtl.statistics.results import ConfoundingTest
from neuromtl.statistics.scoring import TaskScorer

#: With more than ten covariates there are more permutations, so that a corrected p-value can still reach 0.01.
MIN_PERMUTATION_COUNT = 1000
PERMUTATIONS_PER_COVARIATE = 100
#: The number of subjects with adjacent values of a continuous target who are permuted with each other.
BLOCK_SIZE = 5
MIN_DEGREES_OF_FREEDOM = 5
#: A relative difference below this is rounding error.
TOLERANCE = 1e-9


def assess_confounding(scorer: TaskScorer, covariates: Mapping[str, np.ndarray]) -> dict[str, ConfoundingTest]:
    """Test the held-out scores of ``scorer``, averaged over repeats, against ``[subject, column]`` ``covariates``."""
    sample = scorer.sample
    valid_mask = (sample.is_tested & sample.is_finite)[..., None]
    with np.errstate(invalid="ignore"):
        scores = np.where(valid_mask, sample.score.reshape(*sample.shape, -1), 0).sum(0) / valid_mask.sum(0)
    strata = np.zeros(len(scores), int)
    if scorer.by_site:
        # Each site has its own model, so scores are comparable only within a site.
        for index, rows in enumerate(scorer.sites.values()):
            strata[rows] = index
    is_categorical = scorer.task.kind.is_classification
    return compute_confounding_tests(
        scores, sample.target, is_categorical, covariates, scorer.uncertainty.families, strata
    )


def compute_confounding_tests(
    scores: np.ndarray,
    target: np.ndarray,
    is_categorical: bool,
    covariates: Mapping[str, np.ndarray],
    families: np.ndarray,
    strata: np.ndarray,
    seed: int = 0,
) -> dict[str, ConfoundingTest]:
    """Return the test of each covariate that varies given ``target`` in enough subjects, with Holm's correction.

    Args:
        scores: ``[subject, column]`` model outputs, NaN for an untested subject.
        target: ``[subject]`` class codes if ``is_categorical``, or else values.
        covariates: by name, ``[subject, column]`` values or indicators. A subject without any value is omitted.
        families: ``[subject]`` codes. Relatives are not exchangeable, so one random member of each family is used.
        strata: ``[subject]`` codes that the test is also conditioned on.
    """
    order = np.random.default_rng(seed).permutation(len(target))
    order = order[np.isfinite(scores[order]).all(1)]
    permutation_count = max(MIN_PERMUTATION_COUNT, PERMUTATIONS_PER_COVARIATE * len(covariates))
    names_by_mask = defaultdict(list)
    for name, values in covariates.items():
        names_by_mask[np.isfinite(values[order]).any(1).tobytes()].append(name)
    tests: dict[str, ConfoundingTest] = {}
    for mask, names in names_by_mask.items():
        rows = order[np.frombuffer(mask, bool)]
        rows = rows[np.sort(np.unique(families[rows], return_index=True)[1])]
        if len(rows) <= MIN_DEGREES_OF_FREEDOM:
            continue
        rows = rows[np.lexsort([target[rows], strata[rows]])]
        sizes = _compute_block_sizes(target[rows], strata[rows], is_categorical)
        trend = np.empty((len(rows), 0)) if is_categorical else _create_spline_basis(target[rows])
        selected = {name: covariates[name][rows] for name in names}
        tests.update(_test_covariates(scores[rows], trend, selected, sizes, permutation_count, seed))
    p_holm = correct_p_values({name: test.p for name, test in tests.items()})
    return {name: replace(tests[name], p_holm=p_holm[name]) for name in covariates if name in tests}


def _compute_block_sizes(target: np.ndarray, strata: np.ndarray, is_categorical: bool) -> tuple[int, ...]:
    """Return the sizes of the consecutive blocks of subjects, who are sorted by ``strata`` and then ``target``."""
    if is_categorical:
        return tuple(np.unique(np.column_stack([strata, target]), axis=0, return_counts=True)[1].tolist())
    sizes: list[int] = []
    for count in np.unique(strata, return_counts=True)[1]:
        sizes += np.diff(np.linspace(0, count, max(1, count // BLOCK_SIZE) + 1).round().astype(int)).tolist()
    return tuple(sizes)


def _create_spline_basis(target: np.ndarray) -> np.ndarray:
    """Return a ``[subject, 5]`` basis of the quadratic splines of ``target`` with knots at its quartiles."""
    z = (target - target.mean()) / (target.std() or 1)
    return np.column_stack([z, z**2, (z[:, None] - np.quantile(z, [0.25, 0.5, 0.75])).clip(0) ** 2])


def _test_covariates(
    scores: np.ndarray,
    trend: np.ndarray,
    covariates: Mapping[str, np.ndarray],
    sizes: tuple[int, ...],
    permutation_count: int,
    seed: int,
) -> Iterator[tuple[str, ConfoundingTest]]:
    """Yield each covariate's test of its partial R² for ``scores``, given the blocks ``sizes`` and ``trend``."""
    trend = _orthonormalise(_centre_blocks(trend, sizes), np.linalg.norm(trend))

    def compute_residuals(values: np.ndarray) -> np.ndarray:
        centred = _centre_blocks(values, sizes)
        return centred - trend @ (trend.T @ centred)

    residuals = compute_residuals(scores)
    if np.linalg.norm(residuals) <= TOLERANCE * np.linalg.norm(scores):
        return
    permuted = residuals.T.take(_draw_permutations(sizes, permutation_count, seed), axis=1)
    total = np.square(residuals).sum() - np.square(permuted @ trend).sum((0, 2))
    squares = np.square(permuted).sum(0) if trend.size else None
    for name, values in covariates.items():
        observed_mask = np.isfinite(values)
        means = np.where(observed_mask, values, 0).sum(0) / observed_mask.sum(0).clip(1)
        values = np.where(observed_mask, values, means)
        basis = _orthonormalise(compute_residuals(values), np.linalg.norm(values))
        degrees_of_freedom = len(scores) - len(sizes) - trend.shape[1] - basis.shape[1]
        if basis.shape[1] and degrees_of_freedom >= MIN_DEGREES_OF_FREEDOM:
            explained = np.square(permuted @ basis).sum((0, 2))
            r2 = explained / total
            p = _compute_p_value(r2)
            if squares is not None:
                # If variances change with the target, R² alone rejects 6% of true nulls at 30 subjects.
                p = max(p, _compute_p_value(explained / (squares @ np.square(basis).sum(1))))
            yield name, ConfoundingTest(len(scores), float(r2[0]), float(r2[1:].mean()), p, p)


def _compute_p_value(statistics: np.ndarray) -> float:
    """Return the fraction of ``statistics`` that reach the first, which is the observed one."""
    return float(np.mean(~(statistics < statistics[0] - TOLERANCE)))


def _centre_blocks(values: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    means = np.add.reduceat(values, np.cumsum((0, *sizes[:-1]))) / np.array(sizes)[:, None]
    return values - means.repeat(sizes, 0)


def _orthonormalise(values: np.ndarray, scale: np.floating) -> np.ndarray:
    """Return an orthonormal basis of the columns of ``values``, without directions negligible beside ``scale``."""
    vectors, lengths, _ = np.linalg.svd(values, full_matrices=False)
    return vectors[:, lengths > TOLERANCE * scale]


@lru_cache(maxsize=2)
def _draw_permutations(sizes: tuple[int, ...], count: int, seed: int) -> np.ndarray:
    """Return ``[count, subject]`` indices: the identity, then permutations within consecutive blocks of ``sizes``."""
    rng = np.random.default_rng([seed, 1])
    permutations = np.tile(np.arange(sum(sizes)), (count, 1))
    for block in np.split(permutations[1:], np.cumsum(sizes[:-1], dtype=int), axis=1):
        rng.permuted(block, axis=1, out=block)
    return permutations
