"""Whether a task is predicted above chance (its verdict), and sentences that qualify that. None names a subject."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from neuromtl.statistics.multiplicity import SIGNIFICANCE_LEVEL
from neuromtl.statistics.results import Calibration, Finding, Interval, PermutationTest, TaskAssessment, Verdict
from neuromtl.statistics.run_metrics import RunMetrics

METRIC_NAMES = {"auroc": "AUROC", "pearson_r": "r"}
#: For the metric of a constant baseline: its display name, and what the baseline predicts.
CONSTANT_NAMES = {"accuracy": ("accuracy", "larger class"), "mae": ("MAE", "mean")}
#: The suffix of the keys of ``TaskAssessment.views`` that measure connectivity.
CONNECTIVITY_SUFFIX = "connectivity"
CLAIMS = {
    "beats": "Imaging predicts this better than chance",
    "chance": "Imaging is not shown to predict this better than chance",
    "mixed": "The evidence that imaging predicts this is mixed",
    "undefined": "There is too little to tell imaging from chance",
}


def determine_verdict(assessment: TaskAssessment, test: PermutationTest | None = None) -> Verdict:
    """Return ``beats`` if the primary metric is above chance, corrected for the number of tasks, else ``chance``.

    Return ``mixed`` if a conclusive permutation ``test`` disagrees, and ``undefined`` if there is no interval.
    """
    if assessment.primary_interval.low is None:
        return "undefined"
    if is_significant(test) not in (None, assessment.above_chance):
        return "mixed"
    return "beats" if assessment.above_chance else "chance"


def is_significant(test: PermutationTest | None) -> bool | None:
    """Return whether ``test`` has p <= 0.05, corrected for the number of tasks, or None if it cannot tell.

    It cannot without a p, with too few permutations to reach that level, or if a larger p lacks power.
    """
    if not test or test.p is None or 1 / (test.count + 1) > SIGNIFICANCE_LEVEL:
        return None
    if (test.p_holm or test.p) <= SIGNIFICANCE_LEVEL:
        return True
    if test.p <= SIGNIFICANCE_LEVEL < test.task_count / (test.count + 1):
        return None
    return False if test.informative else None


def add_verdicts(metrics: RunMetrics) -> RunMetrics:
    """Return a copy in which each task's ``verdict`` (on beating chance) and ``findings`` use its permutation test."""
    assessments = {}
    for task, assessment in metrics.assessment.items():
        test = metrics.permutations.get(task)
        findings = list_findings(assessment, test)
        replaced_kinds = {"chance", *(finding.kind for finding in findings)}
        findings += [finding for finding in assessment.findings if finding.kind not in replaced_kinds]
        assessments[task] = replace(assessment, verdict=determine_verdict(assessment, test), findings=findings)
    return replace(metrics, assessment=assessments)


def format_verdict(metrics: RunMetrics, task: str) -> str:
    """Return one sentence on whether ``task`` is predicted above chance, with its metric, interval and sample size."""
    assessment = metrics.assessment[task]
    test = metrics.permutations.get(task)
    outcome = determine_verdict(assessment, test)
    claim = CLAIMS[outcome]
    views = _find_views_beyond_connectivity(assessment)
    if outcome == "beats" and views:
        verb = "does" if len(views) == 1 else "do"
        claim = f"Connectivity is not shown to predict this, but {join_names(views)} {verb} better than chance"
    elif outcome == "beats" and any(finding.kind == "covariates" for finding in assessment.findings):
        claim += ", but adds nothing clear to the covariates"
    elif outcome == "chance" and assessment.primary_interval.exceeds(assessment.chance):
        claim += f", after correction for {len(metrics.assessment)} tasks"
    metric = ("mean " if assessment.classes else "") + METRIC_NAMES[assessment.metric]
    evidence = _format_interval(assessment.primary_interval, level=assessment.chance)
    if test and test.p is not None and is_significant(test) is not None:
        evidence += f", {'corrected ' if test.p_holm else ''}{format_p_value(test.p_holm or test.p)}"
    count = format_subject_count(metrics.targets[task].subjects, metrics.targets[task].people, "held-out ")
    return f"{claim}: {metric} {evidence}, in {count}."


def list_findings(assessment: TaskAssessment, test: PermutationTest | None = None) -> list[Finding]:
    """Return those caveats and remarks that apply, on chance, views, confounds, covariates and transfer, in order."""
    return [
        *_describe_chance(assessment, test),
        *_describe_disguised_target(assessment),
        *_describe_views(assessment),
        *(_describe_confounds(assessment, test) if assessment.above_chance else ()),
        *_describe_covariates(assessment, test),
        *(_describe_confounding(assessment) if assessment.above_chance else ()),
        *_describe_visits(assessment),
        *_describe_borrowing(assessment),
        *_describe_multi_task(assessment),
    ]


def _warn(kind: str, text: str) -> Finding:
    return Finding(kind, True, text)


def _describe_chance(assessment: TaskAssessment, test: PermutationTest | None) -> Iterator[Finding]:
    metric = METRIC_NAMES[assessment.metric]
    kind = determine_verdict(assessment, test)
    correction = " after correction for the number of tasks" if assessment.p_holm is not None else ""
    if kind == "undefined":
        yield _warn(kind, f"There is too little to tell imaging from chance: its {metric} has no interval.")
    elif kind == "chance":
        score = _format_interval(assessment.primary_interval, level=assessment.chance)
        yield _warn(kind, f"Imaging is not shown to beat chance{correction}: {metric} {score}.")
    elif kind == "mixed" and assessment.above_chance:
        yield _warn(
            kind,
            f"The interval lies above chance, but labels shuffled within sites often score as well{correction}. "
            "The score may come from differences between sites, or from luck.",
        )
    elif kind == "mixed":
        yield _warn(
            kind,
            "Shuffled labels seldom score as well, which points to a link in these subjects. But the interval "
            f"does not lie above chance{correction}, so the model may be of no use in new ones.",
        )


def _find_views_beyond_connectivity(assessment: TaskAssessment) -> list[str]:
    """Return the feature types that beat chance, if no connectivity type does or reaches the full model's score."""
    chance = assessment.chance
    overall = assessment.primary_interval.value
    connectivity = [score for name, score in assessment.views.items() if name.endswith(CONNECTIVITY_SUFFIX)]
    if not assessment.above_chance or not connectivity or overall is None:
        return []
    if any(score.exceeds(chance) or (score.high or chance) >= overall for score in connectivity):
        return []
    return [name for name, score in assessment.views.items() if score.exceeds(chance)]


def _describe_views(assessment: TaskAssessment) -> Iterator[Finding]:
    if views := _find_views_beyond_connectivity(assessment):
        yield _warn(
            "not_connectivity",
            f"The score comes from {join_names(views)}. The model's connectivity features are not shown to beat "
            "chance, so its edge map may be noise.",
        )


def _describe_confounds(assessment: TaskAssessment, test: PermutationTest | None) -> Iterator[Finding]:
    metric = METRIC_NAMES[assessment.metric]
    chance = assessment.chance
    imaging_adds = bool(assessment.covariates.imaging_adds)
    site = assessment.covariates.alone.get("site")
    within_site = assessment.within_site or Interval(None, None, None)
    if site and site.score.exceeds(chance) and not within_site.exceeds(chance):
        within_text = "no site allows a score of its own"
        if within_site.value is not None:
            within_text = f"within sites imaging gives {_format_interval(within_site, level=chance)}"
        # Permutations stay within sites, so a small p-value rules out site as the whole cause.
        claim = _format_attribution("site", imaging_adds or bool(is_significant(test)))
        yield _warn("only_site", f"{claim}: site alone gives {metric} {site.score.value:.2f}, and {within_text}.")
    for name, baseline in assessment.covariates.alone.items():
        is_measured = baseline.gain.low is not None
        if name != "site" and is_measured and baseline.score.exceeds(chance) and not baseline.imaging_adds:
            yield _warn(
                f"only_{name.replace(' ', '_')}",
                f"{_format_attribution(name, imaging_adds)}: that alone gives {metric} {baseline.score.value:.2f}, "
                f"and imaging changes that by {_format_interval(baseline.gain, '+', 0)}.",
            )
    for scores in assessment.within_groups:
        if not scores.together.exceeds(chance):
            yield _warn(
                "only_diagnosis",
                f"The result may be only diagnosis: within groups ({', '.join(scores.groups)}) imaging "
                f"gives {metric} {_format_interval(scores.together, level=chance)}.",
            )
    constant = assessment.constant
    if constant.gain.low is not None and not constant.beaten:
        name, prediction = CONSTANT_NAMES[constant.metric]
        verb = "clearly beat" if (constant.gain.value or 0) > 0 else "beat"
        yield _warn(
            "constant",
            f"In {name}, imaging does not {verb} always guessing the {prediction}: "
            f"{assessment.intervals[constant.metric].value:.3g} against {constant.score:.3g}.",
        )


def _describe_disguised_target(assessment: TaskAssessment) -> Iterator[Finding]:
    if names := assessment.covariates.determines_target:
        yield _warn(
            "disguised_target",
            f"The target is {join_names(names)} in disguise: one determines the other in these subjects, so the score "
            "cannot be attributed to either. The covariates baseline omits it.",
        )


def _describe_confounding(assessment: TaskAssessment) -> Iterator[Finding]:
    dependencies = [
        f"{name} ({test.partial_r2:.1%} of their variance, corrected {format_p_value(test.p_holm)})"
        for name, test in sorted(assessment.confounding.items(), key=lambda item: item[1].null_r2 - item[1].partial_r2)
        if test.p_holm is not None and test.p_holm <= SIGNIFICANCE_LEVEL
    ]
    if dependencies:
        yield _warn("confounded", f"Given the target, the predictions still depend on {join_names(dependencies)}.")


def _format_attribution(cause: str, is_partial: bool) -> str:
    return f"Much of the result may be {cause}" if is_partial else f"The result may be only {cause}"


def _describe_covariates(assessment: TaskAssessment, test: PermutationTest | None) -> Iterator[Finding]:
    covariates = assessment.covariates
    if not (covariates.score and covariates.with_imaging and covariates.gain) or covariates.gain.low is None:
        return
    baseline = covariates.score.value or 0.0
    combined = covariates.with_imaging.value or 0.0
    source = "ridge on the same features" if covariates.stand_in else "it"
    scores = f"{METRIC_NAMES[assessment.metric]} {baseline:.2f} without imaging and {combined:.2f} with {source}"
    if covariates.imaging_adds:
        qualifier = (
            "" if determine_verdict(assessment, test) == "beats" else ", though alone it is not shown to beat chance"
        )
        yield Finding("imaging_adds", False, f"Imaging adds to the covariates{qualifier}: {scores}.")
    elif assessment.above_chance or covariates.score.exceeds(assessment.chance):
        predictors = [name for name, single in covariates.alone.items() if single.score.exceeds(assessment.chance)]
        verb = "clearly beat" if combined > baseline else "beat"
        text = f"Imaging does not {verb} the covariates baseline: {scores}."
        if predictors:
            verb = "predicts" if len(predictors) == 1 else "each predict"
            text += f" Without imaging, {join_names(predictors)} {verb} the target."
        yield _warn("covariates", text)


def _describe_visits(assessment: TaskAssessment) -> Iterator[Finding]:
    visits = assessment.visits
    if visits is None:
        return
    chance = assessment.chance
    metric = METRIC_NAMES[assessment.metric]
    sentences = []
    kind = "visits"
    if visits.within:
        is_tracked = visits.within.exceeds(chance)
        kind = "within_people" if is_tracked else "not_within_people"
        sentences.append(
            f"Predictions {'follow' if is_tracked else 'are not shown to follow'} change within people: {metric} "
            f"{_format_interval(visits.within, level=chance)}, in {visits.within.people:,} people whose target changes."
        )
    if visits.between:
        sentences.append(f"Between people, {metric} is {_format_interval(visits.between, level=chance)}.")
    sentences.append(f"Across visits, the predictions' ICC is {_format_interval(visits.icc)}.")
    yield Finding(kind, kind == "not_within_people" and assessment.above_chance, " ".join(sentences))


def _describe_borrowing(assessment: TaskAssessment) -> Iterator[Finding]:
    borrowing = assessment.borrowing
    if borrowing is None or borrowing.alone.value is None:
        return
    verb = "made no clear difference,"
    if borrowing.gain.exceeds(0):
        verb = "added"
    elif borrowing.gain.is_below(0):
        verb = "cost"
    text = (
        f"Borrowing {verb} {_format_interval(borrowing.gain, '+', 0)} in {METRIC_NAMES[assessment.metric]}. "
        f"Without the earlier run, the same folds give {borrowing.alone.value:.2f}."
    )
    yield Finding("borrowing", False, text)


def _describe_multi_task(assessment: TaskAssessment) -> Iterator[Finding]:
    multi_task = assessment.multi_task
    if multi_task is None or multi_task.effect == "unclear":
        return
    is_harmful = multi_task.effect == "harms"
    text = (
        f"The other targets {'harm' if is_harmful else 'help'}: they change {METRIC_NAMES[assessment.metric]} by "
        f"{_format_interval(multi_task.gain, '+', 0)}. Learned alone, it scores {multi_task.single_task.value:.2f}."
    )
    for gains in multi_task.within_groups[:1]:
        text += f" Within groups ({', '.join(gains.groups)}), the change is {_format_interval(gains.together, '+', 0)}."
    yield Finding("multi_task", is_harmful, text)


def describe_test_set(assessment: TaskAssessment, findings: Sequence[Finding]) -> Iterator[Finding]:
    """Yield any warnings that a constant beats the model (unless ``findings`` has one), and of miscalibration."""
    constant = assessment.constant
    is_worse = constant.gain.low is not None and (constant.gain.value or 0) < 0
    if is_worse and all(finding.kind != "constant" for finding in findings):
        name, prediction = CONSTANT_NAMES[constant.metric]
        yield _warn(
            "constant",
            f"{name[0].upper()}{name[1:]} is {assessment.intervals[constant.metric].value:.3g}, and always guessing "
            f"the {prediction} does better: {constant.score:.3g}.",
        )
    yield from _describe_calibration(assessment.calibration, "")
    for label, class_assessment in assessment.classes.items():
        yield from _describe_calibration(class_assessment.calibration, f" of {label}")


def _describe_calibration(calibration: Calibration | None, class_suffix: str) -> Iterator[Finding]:
    if calibration is None:
        return
    subject = f"Probabilities{class_suffix}" if calibration.level else "Predictions"
    for key in calibration.off:
        interval = getattr(calibration, key)
        if key == "slope":
            text = (
                f"{subject} are too {'cautious' if interval.value > 1 else 'extreme'} for these subjects: the "
                f"calibration slope is {interval.value:.2f} (95% interval {interval.low:.2f} to {interval.high:.2f}), "
                "and should be 1."
            )
        else:
            spec = ".2f" if key == "level" else ".3g"
            low, high = sorted((abs(interval.low), abs(interval.high)))
            text = (
                f"{subject} are too {'high' if interval.value > 0 else 'low'} for these subjects, by "
                f"{abs(interval.value):{spec}} on average (95% interval {low:{spec}} to {high:{spec}}). That harms "
                f"{'accuracy, and not AUROC' if key == 'level' else 'MAE, and not r'}."
            )
        yield _warn("calibration", text)


def describe_lesions(assessment: TaskAssessment) -> Iterator[Finding]:
    """Yield a finding on the brain networks whose removal lowers the score, and the best one alone, if tested."""
    metric = METRIC_NAMES[assessment.metric]
    lesions = [lesion for lesion in assessment.lesions if lesion.change.high is not None]
    removed = [lesion for lesion in lesions if lesion.lesion == "without"]
    isolated = [lesion for lesion in lesions if lesion.lesion == "alone"]
    losses = [f"{lesion.network} ({lesion.change.value:+.2f})" for lesion in removed if lesion.change.is_below(0)]
    sentences = []
    if losses:
        sentences.append(f"{metric} falls without {join_names(losses)}, by uncorrected 95% intervals.")
    elif removed:
        sentences.append(f"No one network's removal clearly lowers {metric}.")
    if isolated:
        best = max(isolated, key=lambda lesion: lesion.score.value or 0.0)
        sentences.append(f"Alone, {best.network} scores highest: {metric} {best.score.value:.2f}.")
    if sentences and not assessment.above_chance:
        sentences.append("These may be noise, as the whole is not shown to beat chance.")
    if sentences:
        yield Finding("lesions", False, f"Lesions: {' '.join(sentences)}")


def _format_interval(interval: Interval, sign: str = "", level: float | None = None) -> str:
    """Return ``value (95% interval low to high)`` to 2 decimals, or 3 if ``low`` would round down to ``level``."""
    if interval.value is None:
        return "undefined"
    if interval.low is None:
        return f"{interval.value:{sign}.2f}"
    spec = f"{sign}.{3 if level is not None and interval.low > level >= round(interval.low, 2) else 2}f"
    return f"{interval.value:{spec}} (95% interval {interval.low:{spec}} to {interval.high:{spec}})"


def format_subject_count(row_count: int, people_count: int | None, qualifier: str = "") -> str:
    """Return "N subjects", or "N scans of M people" if ``people_count`` is set and not N. ``qualifier`` follows N."""
    if people_count in (None, row_count):
        return f"{row_count:,} {qualifier}subjects"
    return f"{row_count:,} {qualifier}scans of {people_count:,} people"


def format_p_value(p: float) -> str:
    """Return "p = X" with 2 significant digits, or 4 if ``p`` exceeds 0.05 but would round to it."""
    return f"p = {p:.{4 if p > SIGNIFICANCE_LEVEL >= float(f'{p:.2g}') else 2}g}"


def join_names(names: Sequence[str], last: str = "and") -> str:
    """Return ``names`` as "a, b and c", with the conjunction ``last`` before the last name."""
    return f" {last} ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)
