"""One task's scores, compared with chance, with its baselines, and within sites and diagnostic groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd

from neuromtl.fits import Split
from neuromtl.statistics.baselines import IMAGING, predict_baselines
from neuromtl.statistics.calibration import measure_calibration
from neuromtl.statistics.covariates import Covariates
from neuromtl.statistics.estimates import Estimate, Strata, estimate_pooled, estimate_site_mean, estimate_within_strata
from neuromtl.statistics.intervals import Uncertainty
from neuromtl.statistics.results import (
    BaselineScore,
    BorrowingGain,
    Calibration,
    ClassAssessment,
    ConstantBaseline,
    CovariateBaselines,
    GroupInterval,
    Interval,
    MultiTaskGain,
    WithinGroupScores,
    nan_to_none,
)
from neuromtl.tasks import Task
from neuromtl.tasks.metrics import Sample

#: A smaller difference in AUROC or r is rounding error, whose variance is as small and must not make it significant.
MIN_GAIN = 1e-6


@dataclass(frozen=True)
class TaskScorer:
    """Computes one task's metrics and 95% intervals from the predictions in ``sample``. The default is AUROC or r.

    ``sites`` has the indices of each site's subjects. With ``by_site``, a metric is averaged over sites instead of
    pooled over subjects.
    """

    task: Task
    sample: Sample
    sites: dict[str, np.ndarray]
    uncertainty: Uncertainty
    by_site: bool

    @property
    def primary_metric(self) -> str:
        return self.task.kind.primary_metric

    @cached_property
    def primary_estimate(self) -> Estimate:
        return self.estimate(self.primary_metric, self.sample)

    @property
    def targets(self) -> np.ndarray:
        """The true targets as ``[subject, column]``, with one column, or one for each class of a multiclass task."""
        return np.stack([sample.target for sample in self.sample.split_classes() or [self.sample]], -1)

    @property
    def is_test_set(self) -> bool:
        """Whether one model made all the predictions."""
        return self.uncertainty.fold_count == 1 and len(self.sample.prediction) == 1

    def estimate(self, metric: str, sample: Sample) -> Estimate:
        return (
            estimate_site_mean(metric, sample, [*self.sites.values()])
            if self.by_site
            else estimate_pooled(metric, sample)
        )

    def compute_interval(self, estimate: Estimate) -> Interval:
        return self.uncertainty.compute_interval(estimate, self.primary_metric)

    def score_sample(self, metric: str, sample: Sample) -> Interval:
        return self.uncertainty.compute_interval(self.estimate(metric, sample), metric)

    def compute_intervals(self) -> dict[str, Interval]:
        return {metric: self.score_sample(metric, self.sample) for metric in self.task.kind.metrics}

    def split_whole_sites(self) -> Self:
        """Return a copy that treats a site's subjects as independent if they all belong to one group (family).

        The influence values of a within-site estimate sum to zero in each site, so that group would have no variance.
        """
        families = self.uncertainty.families.copy()
        for rows in self.sites.values():
            if (families[rows] == families[rows[0]]).all():
                families[rows] = len(families) + rows
        return replace(self, uncertainty=replace(self.uncertainty, families=families))

    def score_within_sites(self) -> Interval | None:
        if len(self.sites) < 2:
            return None
        return self.split_whole_sites().compute_interval(
            estimate_within_strata(self.primary_metric, self.sample, [*self.sites.values()])
        )

    def compare_with_constant(self) -> ConstantBaseline:
        """Return the accuracy or MAE of always predicting the majority class or mean, and the model's gain over it."""
        kind = self.task.kind
        targets = self.targets
        tested_mask = self.sample.tested_mask
        mean = targets.mean(0) if tested_mask is None else targets[tested_mask.any(0)].mean(0)
        predictions = np.broadcast_to(mean, (self.sample.shape[0], *targets.shape))
        model = self.estimate(kind.constant_metric, self.sample)
        constant_sample = replace(kind.create_sample(targets, predictions), tested_mask=tested_mask)
        baseline = self.estimate(kind.constant_metric, constant_sample)
        gain = self.uncertainty.compute_interval(
            model - baseline if kind.is_constant_metric_maximised else baseline - model
        )
        return ConstantBaseline(kind.constant_metric, nan_to_none(baseline.value), gain, beaten=gain.exceeds(0))

    def score_covariates(
        self, covariates: Covariates, folds: list[Split], imaging: list[np.ndarray | None]
    ) -> CovariateBaselines:
        """Return the cross-validated scores of ridge on all ``covariates`` and on each, with and without imaging.

        ``imaging`` has, for each of ``folds``, the imaging model's held-out output for each subject, or None.
        """
        all_names = tuple(covariates.values)
        # A held-out site is absent from the training set, so the site alone cannot predict anything for it.
        single_names = [name for name in all_names if not (self.by_site and name == "site")]
        models = [all_names, *((name,) for name in single_names)] if all_names else []
        models += [(*model, IMAGING) for model in models]
        targets = self.targets
        outputs = predict_baselines(covariates.values, targets, folds, imaging, models, covariates.categorical)
        samples = {}
        for model, (predictions, decisions) in outputs.items():
            sample = self.task.kind.create_sample(targets, predictions, decisions=decisions)
            samples[model] = replace(sample, tested_mask=self.sample.tested_mask)
        joint = metrics = None
        if all_names:
            joint = self._score_baseline(samples[all_names], samples[*all_names, IMAGING])
            estimates = {metric: self.estimate(metric, samples[all_names]) for metric in self.task.kind.metrics}
            metrics = {metric: nan_to_none(estimate.value) for metric, estimate in estimates.items()}
        return CovariateBaselines(
            used=list(all_names),
            unavailable=covariates.unavailable,
            constant=covariates.constant,
            is_target=covariates.target,
            determines_target=covariates.determining,
            stand_in=False,
            score=joint.score if joint else None,
            with_imaging=joint.with_imaging if joint else None,
            gain=joint.gain if joint else None,
            imaging_adds=joint.imaging_adds if joint else None,
            metrics=metrics,
            alone={name: self._score_baseline(samples[name,], samples[name, IMAGING]) for name in single_names},
        )

    def _score_baseline(self, sample: Sample, sample_with_imaging: Sample) -> BaselineScore:
        baseline = self.estimate(self.primary_metric, sample)
        combined = self.estimate(self.primary_metric, sample_with_imaging)
        # Uninformative covariates score below chance out of fold, which must not count as a gain from imaging.
        clipped_baseline = replace(baseline, value=float(np.maximum(baseline.value, self.task.kind.chance)))
        gain = self.uncertainty.compute_interval(combined - clipped_baseline)
        with_imaging = self.compute_interval(combined)
        imaging_adds = gain.exceeds(0) and with_imaging.exceeds(self.task.kind.chance)
        return BaselineScore(self.compute_interval(baseline), with_imaging, gain, imaging_adds)

    def score_borrowing(self, sample_without_borrowing: Sample) -> BorrowingGain:
        baseline = self.estimate(self.primary_metric, sample_without_borrowing)
        gain = self.uncertainty.compute_interval(self.primary_estimate - baseline)
        return BorrowingGain(self.compute_interval(baseline), gain)

    def score_multi_task(self, single_task: Sample, partitions: list[dict[str, np.ndarray]]) -> MultiTaskGain:
        """Return the score of the ``single_task`` predictions, and the gain on it overall and within ``partitions``."""

        def score_gain(strata: Strata) -> Interval:
            estimate = estimate_within_strata(self.primary_metric, self.sample, strata)
            baseline = estimate_within_strata(self.primary_metric, single_task, strata)
            return self.uncertainty.compute_interval(_subtract_estimates(estimate, baseline))

        baseline = self.estimate(self.primary_metric, single_task)
        gain = _subtract_estimates(self.primary_estimate, baseline)
        return MultiTaskGain(
            single_task=self.compute_interval(baseline),
            gain=self.uncertainty.compute_interval(gain),
            within_groups=[self._score_groups(groups, score_gain) for groups in partitions],
            p=self.uncertainty.compute_p_value(replace(gain, value=abs(gain.value))),
        )

    def score_change(self, sample: Sample) -> tuple[Interval, Interval]:
        """Return two intervals: AUROC or r of the predictions ``sample``, and that minus that of ``self.sample``."""
        estimate = self.estimate(self.primary_metric, sample)
        return self.compute_interval(estimate), self.uncertainty.compute_interval(estimate - self.primary_estimate)

    def assess_calibration(self, sample: Sample) -> Calibration | None:
        """Return the mean error and calibration slope of ``sample``, or None unless one model made all predictions."""
        return (
            measure_calibration(sample, self.task.kind.is_classification, self.uncertainty)
            if self.is_test_set
            else None
        )

    def assess_classes(self, labels: Sequence[str]) -> dict[str, ClassAssessment]:
        """Return each class's one-versus-rest AUROC, sensitivity and calibration, by its name in ``labels``."""
        return {
            label: ClassAssessment(
                subjects=int(sample.target[sample.is_tested.any(0)].sum()),
                auroc=self.score_sample("auroc", sample),
                sensitivity=self.score_sample("sensitivity", sample),
                calibration=self.assess_calibration(sample),
            )
            for label, sample in zip(labels, self.sample.split_classes(), strict=True)
        }

    def compute_confusion_matrix(self) -> list[list[float]]:
        """Return a multiclass task's ``[true class][predicted class]`` counts, averaged over repeats."""
        samples = self.sample.split_classes()
        true_masks = [self.sample.is_tested & (sample.target == 1) for sample in samples]
        return [[float((mask & sample.predicted_class).sum() / len(mask)) for sample in samples] for mask in true_masks]

    def score_within_groups(self, groups: dict[str, np.ndarray]) -> WithinGroupScores:
        """Return the primary metric within each of ``groups`` (subject indices by diagnosis), and pooled over them."""
        estimate = partial(estimate_within_strata, self.primary_metric, self.sample)
        return self._score_groups(groups, lambda strata: self.compute_interval(estimate(strata)))

    def _score_groups(self, groups: dict[str, np.ndarray], score: Callable[[Strata], Interval]) -> WithinGroupScores:
        strata = {name: [rows] for name, rows in groups.items()}
        if self.by_site:
            for name, rows in groups.items():
                intersections = (np.intersect1d(rows, site_rows) for site_rows in self.sites.values())
                strata[name] = [stratum for stratum in intersections if len(stratum)]
        intervals = {}
        for name, group_strata in strata.items():
            interval = score(group_strata)
            intervals[name] = GroupInterval(len(groups[name]), interval.value, interval.low, interval.high)
        all_strata = [stratum for group_strata in strata.values() for stratum in group_strata]
        return WithinGroupScores(score(all_strata), intervals)

    def create_sites_table(self) -> pd.DataFrame:
        """Return a row per tested site (``sites.tsv``): its size, target summary and metrics, NaN where undefined."""
        rows = []
        tested_mask = self.sample.is_tested.any(0)
        for site, site_subjects in self.sites.items():
            subjects = site_subjects[tested_mask[site_subjects]]
            if len(subjects):
                sample = self.sample.take(subjects)
                scores = {metric: estimate_pooled(metric, sample).value for metric in self.task.kind.metrics}
                summary = self.task.kind.describe_site(sample.target)
                rows.append({"task": self.task.name, "site": site, "subjects": len(subjects), **summary, **scores})
        table = pd.DataFrame(rows)
        return table.astype({"cases": "Int64"}) if "cases" in table else table


def _subtract_estimates(estimate: Estimate, baseline: Estimate) -> Estimate:
    gain = estimate - baseline
    return replace(gain, value=0.0) if abs(gain.value) < MIN_GAIN else gain
