"""The results for one task. A number is None where it is undefined. "Format N" is a run directory's version."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from neuromtl.statistics.serialization import Result, always_write

#: ``beats`` or ``chance`` if the interval and any permutation test agree, ``mixed`` if they disagree, and
#: ``undefined`` if there is no interval.
Verdict = Literal["beats", "chance", "mixed", "undefined"]


def nan_to_none(value: float) -> float | None:
    """Return ``value`` as a ``float``, or None if it is not finite, which JSON cannot represent."""
    return float(value) if np.isfinite(value) else None


@dataclass(frozen=True)
class Interval(Result):
    """An estimate and the limits of its 95% confidence interval."""

    value: float | None
    low: float | None
    high: float | None

    def exceeds(self, level: float) -> bool:
        """Return whether the whole interval lies above ``level``."""
        return self.low is not None and self.low > level

    def is_below(self, level: float) -> bool:
        """Return whether the whole interval lies below ``level``."""
        return self.high is not None and self.high < level

    def flatten(self, key: str) -> dict[str, float | None]:
        return {key: self.value, f"{key}_low": self.low, f"{key}_high": self.high}


@dataclass(frozen=True)
class MetricSummary(Result):
    """A metric's mean and SD over repeats, or over sites if those were held out in turn."""

    mean: float | None
    std: float | None


@dataclass(frozen=True)
class TargetSummary(Result):
    """The targets of a task's tested subjects. ``subjects`` counts scans, and ``people`` individuals, if recorded.

    ``cases`` counts a binary task's positive class. ``majority_rate`` is the accuracy of always predicting the largest
    class, and ``mae_of_mean`` the MAE of always predicting the mean. A field that does not apply to ``kind`` is None.
    """

    kind: str
    subjects: int
    cases: int | None = None
    majority_rate: float | None = None
    mae_of_mean: float | None = None
    people: int | None = None


@dataclass(frozen=True)
class ConstantBaseline(Result):
    """The ``score`` in ``metric`` of always predicting the majority class or the mean.

    ``gain`` is the model's paired improvement on it, and ``beaten`` is whether that interval lies above 0.
    """

    metric: str
    score: float | None
    gain: Interval
    beaten: bool


@dataclass(frozen=True)
class BaselineScore(Result):
    """The primary metric of a ridge regression on covariates (``score``), and with the imaging model's output added.

    ``gain`` is ``with_imaging`` minus the larger of ``score`` and chance. ``imaging_adds`` is whether the interval of
    ``gain`` lies above 0 and that of ``with_imaging`` above chance.
    """

    score: Interval
    with_imaging: Interval
    gain: Interval
    imaging_adds: bool


@dataclass(frozen=True)
class CovariateBaselines(Result):
    """How well covariates such as site, age and motion predict the target.

    Attributes:
        used: the covariates in the baseline. The next three lists name those that are missing, constant or the target.
        stand_in: whether ridge replaced the study's model as the imaging predictor, as only earlier releases did.
        score, with_imaging, gain: AUROC or r of ridge on ``used``, with imaging added, and its gain. None if empty.
        imaging_adds: whether the 95% interval of ``gain`` lies above 0, and that of ``with_imaging`` above chance.
        metrics, alone: every metric of ridge on ``used`` without imaging; and by covariate, the scores of it alone.
        determines_target: those of ``is_target`` that are another column than the target's, but determine it.
    """

    used: list[str]
    unavailable: list[str]
    constant: list[str]
    is_target: list[str]
    stand_in: bool
    score: Interval | None
    with_imaging: Interval | None
    gain: Interval | None
    imaging_adds: bool | None
    metrics: dict[str, float | None] | None
    alone: dict[str, BaselineScore]
    determines_target: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ConfoundingTest(Result):
    """Whether the predictions of unrelated ``subjects`` depend on a covariate, given the target.

    ``partial_r2`` is the fraction of their variance, given the target, that the covariate explains, and ``null_r2``
    its mean over permutations. ``p_holm`` is ``p`` after Holm's correction for the task's covariates.
    """

    subjects: int
    partial_r2: float
    null_r2: float
    p: float
    p_holm: float | None


@dataclass(frozen=True)
class BorrowingGain(Result):
    """The primary metric without the pretrained source model (``alone``), and the paired ``gain`` from using it."""

    alone: Interval
    gain: Interval


@dataclass(frozen=True, kw_only=True)
class Calibration(Result):
    """The calibration of one model on a test set.

    Attributes:
        level, bias: the mean of prediction minus target, for probabilities and for a continuous target. One is None.
        slope: the regression slope of the target on the predictions, or on their log-odds if binary. Ideally 1.
        off: the names of the fields above that differ from their ideal both significantly and substantially.
    """

    level: Interval | None = None
    bias: Interval | None = None
    slope: Interval
    off: list[str]


@dataclass(frozen=True)
class SubjectGroup(Result):
    """The base class of a result for a subset of a task's subjects. ``subjects`` is the size of that subset."""

    subjects: int


@dataclass(frozen=True)
class ClassAssessment(SubjectGroup):
    """One class's one-versus-rest metrics in a multiclass task. ``calibration`` is None under cross-validation."""

    auroc: Interval
    sensitivity: Interval
    calibration: Calibration | None


@dataclass(frozen=True)
class ClassPairScore(SubjectGroup):
    """The one-versus-one AUROC of the classes ``first`` and ``second`` of a multiclass task."""

    first: str
    second: str
    auroc: Interval


@dataclass(frozen=True)
class GroupInterval(Interval, SubjectGroup):
    """The correlation of predictions with targets among subjects of one diagnosis, its 95% limits and their count."""


@dataclass(frozen=True)
class WithinGroupScores(Result):
    """Prediction-target correlations by diagnosis (``groups``), and ``together`` after centring each diagnosis."""

    together: Interval
    groups: dict[str, GroupInterval]


@dataclass(frozen=True, kw_only=True)
class MultiTaskGain(Result):
    """The primary metric of a task learned without the other targets (``single_task``), and the paired ``gain``.

    Attributes:
        within_groups: the gain within diagnoses, with an item for each of ``TaskAssessment.within_groups``.
        p, p_holm: the two-sided p-value of ``gain``, and that after Holm's correction for the number of tasks.
        effect: ``helps`` or ``harms`` if ``p_holm`` is at most 0.05, ``gain`` is at least 0.005 in magnitude, and the
            better score's interval lies above chance.
    """

    single_task: Interval
    gain: Interval
    within_groups: list[WithinGroupScores]
    p: float | None
    p_holm: float | None = None
    effect: Literal["helps", "harms", "unclear"] = "unclear"
    explicit_keys: tuple[str, ...] = always_write("p_holm", "effect")


@dataclass(frozen=True)
class VisitInterval(Interval):
    """An interval, and the numbers of people and scans that inform it."""

    people: int
    scans: int


@dataclass(frozen=True)
class VisitScores(Result):
    """The primary metric ``between`` people's means and ``within`` people, each None if too few people inform it.

    ``icc`` is the intraclass correlation of the decision scores of one person's scans.
    """

    between: VisitInterval | None
    within: VisitInterval | None
    icc: VisitInterval


@dataclass(frozen=True)
class GapDifference(Result):
    """The mean brain-age gap of ``group`` minus that of ``reference``, adjusted for the covariates ``adjusted_for``.

    ``p`` is two-sided, and ``p_holm`` is corrected for the number of the task's comparisons.
    """

    group: str
    reference: str
    subjects: int
    reference_subjects: int
    adjusted_for: list[str]
    difference: Interval
    p: float | None
    p_holm: float | None


@dataclass(frozen=True)
class LesionScore(Result):
    """The primary metric after retraining without a brain network (``lesion="without"``) or on it ``"alone"``.

    ``regions`` is the network's region count, and ``change`` is ``score`` minus the whole connectome's score.
    """

    network: str
    lesion: str
    regions: int
    score: Interval
    change: Interval


@dataclass(frozen=True)
class InputContribution(Result):
    """The part of the first repeat's held-out scores that comes from the input numbered ``input``, from 1.

    ``score`` is that part's primary metric, and ``gain`` that of all parts minus that of the others, without
    retraining. ``variance_fraction`` is its covariance with the sum of all parts, over that sum's variance.
    """

    input: int
    score: Interval
    gain: Interval
    variance_fraction: float | None


@dataclass(frozen=True)
class Finding(Result):
    """A sentence (``text``) that qualifies a task's result and names no subject. ``kind`` is its category key."""

    kind: str
    warning: bool
    text: str


@dataclass(frozen=True, kw_only=True)
class TaskAssessment(Result):
    """A task's scores, compared with chance and with the baselines.

    Attributes:
        metric: the name of the primary metric (AUROC or r), which every score below uses unless it names another.
        chance: its value under the null. ``above_chance`` is whether its interval lies above that, and any ``p_holm``
            is at most 0.05.
        p: twice the one-sided p-value against chance, so below 0.05 exactly if the interval lies above chance.
        p_holm: ``p`` after Holm's correction for the number of scored tasks. None with one task.
        intervals: every metric of the task's kind.
        within_site: the score from comparing only subjects of the same site. None if there is one site.
        confounding: by covariate, the test of whether the predictions depend on it beyond the target.
        borrowing: None unless the study used the scores of a pretrained run.
        multi_task: None unless the study also predicted each task without the other targets.
        views: by feature type, such as connectivity, the score of that type's term of the model's output alone.
        visits: None unless enough people have several scans.
        brain_age: for a task that is age, the differences in the brain-age gap between groups.
        inputs: each input's contribution, if the study has several.
        classes: by label, for a multiclass task.
        class_pairs: every pair of a multiclass task's classes.
        confusion: for a multiclass task, ``[true class][predicted class]`` counts, averaged over repeats.
        within_groups: for a continuous task, the scores by diagnosis, with one item per column of diagnoses.
        calibration: None under cross-validation, and for a multiclass task, whose ``classes`` have it.
        findings: the most serious first.
        verdict: whether chance was beaten. None in a format 1 run directory, and before ``add_verdicts`` is applied.
    """

    metric: str
    chance: float
    above_chance: bool
    p: float | None = None
    p_holm: float | None = None
    intervals: dict[str, Interval]
    within_site: Interval | None
    constant: ConstantBaseline
    covariates: CovariateBaselines
    confounding: dict[str, ConfoundingTest] = field(default_factory=dict)
    borrowing: BorrowingGain | None = None
    multi_task: MultiTaskGain | None = None
    views: dict[str, Interval] = field(default_factory=dict)
    visits: VisitScores | None = None
    brain_age: list[GapDifference] = field(default_factory=list)
    inputs: list[InputContribution] = field(default_factory=list)
    classes: dict[str, ClassAssessment] = field(default_factory=dict)
    class_pairs: list[ClassPairScore] = field(default_factory=list)
    confusion: list[list[float]] = field(default_factory=list)
    lesions: list[LesionScore] = field(default_factory=list)
    within_groups: list[WithinGroupScores]
    calibration: Calibration | None = None
    findings: list[Finding]
    verdict: Verdict | None = None
    explicit_keys: tuple[str, ...] = always_write("calibration")

    @property
    def primary_interval(self) -> Interval:
        return self.intervals[self.metric]


@dataclass(frozen=True, kw_only=True)
class PermutationTest(Result):
    """The test of the first repeat's ``observed`` score against ``count`` permutations of the targets.

    ``informative`` is False if the permuted targets are too similar to the true ones for the test to have power.
    ``p_holm`` is ``p`` after Holm's correction for ``task_count`` scored tasks, and None with one task.
    """

    metric: str
    observed: float | None
    null_mean: float | None
    p: float | None
    count: int
    informative: bool = True
    p_holm: float | None = None
    task_count: int = 1
    explicit_keys: tuple[str, ...] = always_write("informative")


@dataclass(frozen=True)
class SubgroupScore(SubjectGroup):
    """Every metric in a subgroup, and its ``differences`` from the largest subgroup's, None for that subgroup."""

    intervals: dict[str, Interval]
    differences: dict[str, Interval] | None


@dataclass(frozen=True)
class SubgroupScores(Result):
    """A task's scores in the subgroups that one column defines. ``reference`` names the largest of ``groups``.

    ``too_small`` has the size of each subgroup with too few subjects or cases to be scored. ``unknown`` counts the
    tested subjects without a value in the column.
    """

    reference: str | None
    groups: dict[str, SubgroupScore]
    too_small: dict[str, int]
    unknown: int
