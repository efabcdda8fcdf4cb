"""The content of ``metrics.json``: ``RunMetrics`` for a study or an evaluation, ``ComparisonMetrics`` otherwise.

Read it with ``RunFolder.read_results``. A number is None where it is undefined.
"""

from dataclasses import dataclass, field, replace

from neuromtl.statistics.multiplicity import correct_permutation_tests
from neuromtl.statistics.results import (
    GapDifference,
    Interval,
    MetricSummary,
    PermutationTest,
    SubgroupScores,
    TargetSummary,
    TaskAssessment,
)
from neuromtl.statistics.serialization import Result, always_write
from neuromtl.tasks import Task


@dataclass(frozen=True)
class OverallScores(Result):
    """The pooled scores of tasks that are one continuous target in disjoint sets of subjects, such as age by sex."""

    metrics: dict[str, MetricSummary]
    target: TargetSummary
    brain_age: list[GapDifference] = field(default_factory=list)


@dataclass(frozen=True)
class LearningCurvePoint(Result):
    """The primary metric at one training set size, and without the pretrained model if the study used one."""

    train_size: int
    score: float | None
    without_borrowing: float | None = None


@dataclass(frozen=True, kw_only=True)
class EdgeSummary(Result):
    """The reliability of a task's edge weights and Haufe patterns. ``caveats`` are sentences on how they can mislead.

    ``stability`` correlates the patterns of models trained on disjoint halves of the cohort; its p is ``stability_p``.
    """

    stability: float | None
    stability_p: float | None = None
    caveats: list[str]
    explicit_keys: tuple[str, ...] = always_write("stability_p")


@dataclass(frozen=True)
class InputSummary(Result):
    """One input of a cohort, such as one atlas.

    Attributes:
        measure: ``series``, ``matrices``, ``both``, ``weights``, or ``plain`` for tabular features.
        size: the number of regions, or of tabular features.
        views: the feature types that ``features=log_views`` computes from it. None in an evaluation of a saved model.
    """

    measure: str
    atlas: str | None
    size: int
    views: list[str] | None = None


@dataclass(frozen=True)
class MethodsSummary(Result):
    """The facts that the report's methods paragraph needs and ``config.yaml`` lacks.

    ``people`` counts the cohort's distinct people, and is None in runs of earlier releases. ``calibrated`` is whether
    the probabilities of any task were calibrated in inner folds. ``auxiliary`` names the tasks that are not scored.
    An evaluation has only ``inputs`` and ``people``.
    """

    inputs: list[InputSummary]
    people: int | None = None
    calibrated: bool | None = None
    auxiliary: list[str] | None = None


@dataclass(frozen=True)
class Distribution(Result):
    """The mean and SD of ``count`` observed values."""

    count: int
    mean: float
    sd: float


@dataclass(frozen=True)
class TaskPopulation(Result):
    """A task's subjects in a cohort, with its continuous ``target`` or the size of each of its ``classes``."""

    name: str
    subjects: int | None = None
    target: Distribution | None = None
    classes: dict[str, int] | None = None


@dataclass(frozen=True, kw_only=True)
class CohortSummary(Result):
    """Aggregates of a set of subjects. A field is None if it is unrecorded, or would describe too few people.

    ``source`` is the cohort's ``data.name``, ``sites`` a count, and ``tasks`` omits the auxiliary ones.
    """

    source: str | None = None
    inputs: list[InputSummary]
    tasks: list[TaskPopulation]
    subjects: int | None = None
    people: int | None = None
    sites: int | None = None
    age: Distribution | None = None
    motion: Distribution | None = None
    sexes: dict[str, int] | None = None


@dataclass(frozen=True)
class Populations(Result):
    """The subjects of a final model. ``test`` is None under cross-validation, and in a saved model.

    ``pretraining`` has the training cohort of each pretrained run, followed by those runs' own pretraining cohorts.
    """

    training: CohortSummary
    pretraining: list[CohortSummary] = field(default_factory=list)
    test: CohortSummary | None = None


@dataclass(frozen=True)
class FoldInnerScore(Result):
    """The inner cross-validation score of the candidates selected in one outer fold, averaged over tasks."""

    repeat: int
    fold: str
    score: float | None


@dataclass(frozen=True, kw_only=True)
class InnerScore(Result):
    """The inner cross-validation score in each outer fold, and the mean. ``leaves_out``: it is leave-one-group-out."""

    mean: float | None
    folds: list[FoldInnerScore]
    leaves_out: bool = False
    #: Whether only the first inner fold of each training set was held out.
    has_one_fold: bool = False
    explicit_keys: tuple[str, ...] = always_write("leaves_out")


@dataclass(frozen=True)
class CoverageScore(Result):
    """The fraction of targets within their prediction intervals or sets, and the mean width or number of classes."""

    subjects: int
    coverage: Interval
    width: float


@dataclass(frozen=True)
class TaskCoverage(Result):
    """A task's observed coverage at the ``nominal`` level. ``subgroups`` is by column, and then by subgroup."""

    nominal: float
    overall: CoverageScore
    sites: dict[str, CoverageScore]
    subgroups: dict[str, dict[str, CoverageScore]]


@dataclass(frozen=True)
class Recalibration(Result):
    """The linear map of a prediction or its log odds, and the mean of prediction minus target without that map."""

    subjects: int
    slope: float
    intercept: float
    error_before: float


@dataclass(frozen=True, kw_only=True)
class RunMetrics(Result):
    """The results of a study, or of a saved model's evaluation. Dictionaries up to ``permutations`` are by task name.

    Attributes:
        tasks: every metric of each task. Empty for an evaluation of subjects without targets.
        mean_over_sites: whether scores are means over held-out sites. None if nothing was scored.
        subgroups: by task, and then by the column that defines the subgroups.
        coverage: omits a task without prediction intervals.
        recalibration: by target column, in an evaluation with ``recalibrate=true``.
        learning_curve: in order of increasing training set size.
        edges: the reliability of the edge patterns. A multiclass task has an item ``TASK: CLASS`` for each class.
        methods: facts for the report's methods paragraph. None in a run directory of format 1.
        populations: the training, pretraining and test cohorts. None in a run of an earlier release.
        fits: the number of fits trained. None in an evaluation.
        storage: a sentence on how the estimator was stored, which ``warnings`` or ``notes`` repeats.
        inner_score: None if no inner cross-validation ran.
        permutations: omits a task whose observed score is undefined.
        seconds: the duration of ``load`` and ``total``, and for a study of ``features``, ``train`` and ``lesions``.
        checksums: by table file name. None in a run directory of format 1.
    """

    tasks: dict[str, dict[str, MetricSummary]]
    targets: dict[str, TargetSummary]
    assessment: dict[str, TaskAssessment] = field(default_factory=dict)
    mean_over_sites: bool | None = None
    subgroups: dict[str, dict[str, SubgroupScores]] = field(default_factory=dict)
    coverage: dict[str, TaskCoverage] = field(default_factory=dict)
    recalibration: dict[str, Recalibration] = field(default_factory=dict)
    overall: OverallScores | None = None
    learning_curve: dict[str, list[LearningCurvePoint]] = field(default_factory=dict)
    edges: dict[str, EdgeSummary] = field(default_factory=dict)
    methods: MethodsSummary | None = None
    populations: Populations | None = None
    fits: int | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    storage: str | None = None
    inner_score: InnerScore | None = None
    permutations: dict[str, PermutationTest] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    checksums: dict[str, str] | None = None
    explicit_keys: tuple[str, ...] = always_write("warnings", "notes")

    def list_tasks(self) -> list[Task]:
        return [Task(name, target.kind) for name, target in self.targets.items()]

    def add_permutations(self, tests: dict[str, PermutationTest]) -> "RunMetrics":
        """Return a copy with the corrected ``tests`` as ``permutations``, which ``to_json`` includes even if empty."""
        tests = correct_permutation_tests(tests, list(self.assessment))
        return replace(self, permutations=tests, explicit_keys=(*self.explicit_keys, "permutations"))


@dataclass(frozen=True)
class Comparison(Result):
    """The paired test of two runs on one task: a row of ``comparison.tsv``.

    Attributes:
        folds: the number of folds in which both runs have a score.
        difference, low, high: ``mean_a`` minus ``mean_b``, and the limits of its 95% interval.
        t, p: the t-test of ``difference``. ``wilcoxon_p`` is the signed-rank test of the folds' differences.
        p_holm, wilcoxon_p_holm: ``p`` and ``wilcoxon_p`` after Holm's correction over all rows.
    """

    task: str
    metric: str
    run_a: str
    run_b: str
    folds: int
    mean_a: float | None
    mean_b: float | None
    difference: float | None
    low: float | None
    high: float | None
    t: float | None
    p: float | None
    wilcoxon_p: float | None
    p_holm: float | None
    wilcoxon_p_holm: float | None


@dataclass(frozen=True)
class ComparisonMetrics(Result):
    """The results of ``evaluate.py compare=[...]``."""

    comparisons: list[Comparison]
    warnings: list[str]
    checksums: dict[str, str] | None = None
