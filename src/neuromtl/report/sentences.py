"""Sentences that accompany the verdicts and tables. ``statistics.findings`` has those that a run stores."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from neuromtl.data.participants.task_keys import format_values
from neuromtl.report.blocks import Paragraph
from neuromtl.report.tables import format_interval
from neuromtl.statistics.findings import METRIC_NAMES, format_p_value, is_significant, join_names
from neuromtl.statistics.multiplicity import SIGNIFICANCE_LEVEL
from neuromtl.statistics.results import CovariateBaselines
from neuromtl.statistics.run_metrics import EdgeSummary, RunMetrics

#: With more tasks, a count precedes the verdicts, and the report collapses the verdicts beyond this number.
MAX_VERDICTS = 6
#: The kinds of finding that repeat a task's headline.
HEADLINE_FINDING_KINDS = ("chance", "undefined")


def describe_verdict_counts(metrics: RunMetrics) -> str:
    counts = Counter(assessment.verdict for assessment in metrics.assessment.values())
    mixed = f", and the evidence is mixed for {counts['mixed']}" if counts["mixed"] else ""
    text = f"Imaging predicts {counts['beats']} of {counts.total()} tasks better than chance{mixed}."
    if effects := Counter(item.multi_task.effect for item in metrics.assessment.values() if item.multi_task):
        text += f" The other targets clearly help {effects['helps']} and harm {effects['harms']}."
    return text


def describe_corrections(metrics: RunMetrics) -> Iterator[str]:
    """Yield the sentences, if they apply, that define the gain and state the correction for the number of tasks."""
    if any(assessment.multi_task for assessment in metrics.assessment.values()):
        yield "The gain is over learning the task without the other targets."
    if is_corrected(metrics):
        yield f"Verdicts are corrected for {len(metrics.assessment)} tasks (Holm); intervals are not."


def is_corrected(metrics: RunMetrics) -> bool:
    """Return whether the verdicts allow for several tasks, which those of earlier releases do not."""
    return any(assessment.p_holm is not None for assessment in metrics.assessment.values())


def describe_score(metrics: RunMetrics, task: str) -> Iterator[Paragraph]:
    """Yield paragraphs on any of ``task``'s caveats, scores by diagnosis or (if above chance) view, and p-value."""
    assessment = metrics.assessment[task]
    for finding in assessment.findings:
        if finding.kind not in HEADLINE_FINDING_KINDS:
            yield Paragraph(finding.text, finding.warning)
    for partition in assessment.within_groups:
        scores = [f"{format_interval(score, show_limits=False)} ({name})" for name, score in partition.groups.items()]
        yield Paragraph(f"Within groups, r is {join_names(scores)}.")
    if assessment.above_chance and assessment.views:
        scores = [f"{name} {format_interval(score)}" for name, score in assessment.views.items()]
        yield Paragraph(f"{METRIC_NAMES[assessment.metric]} of each view's contribution: {join_names(scores)}.")
    if task in metrics.permutations:
        yield Paragraph(_describe_permutation_test(metrics, task))


def _describe_permutation_test(metrics: RunMetrics, task: str) -> str:
    test = metrics.permutations[task]
    observed, null_mean = (
        "undefined" if value is None else f"{value:z.2f}" for value in (test.observed, test.null_mean)
    )
    is_repeated = metrics.tasks[task][test.metric].std and not metrics.mean_over_sites
    text = (
        f"{test.count:,} permutations{' of the first repeat' if is_repeated else ''}: "
        f"{METRIC_NAMES.get(test.metric, test.metric)} {observed} against a null mean of {null_mean}, "
        f"{'p is undefined' if test.p is None else format_p_value(test.p)}."
    )
    if test.p_holm is not None:
        text += f" Corrected for {test.task_count} tasks, {format_p_value(test.p_holm)}."
    if is_significant(test) is None:
        cause = "That is too few permutations" if test.informative else "Too few subjects can exchange labels"
        text += f" {cause} for a conclusive test."
    return text


def describe_subgroups(metrics: RunMetrics) -> Iterator[str]:
    """Yield any notes for the subgroup tables: which subgroup is the reference, and what was too small or unknown."""
    if any(len(scores.groups) > 1 for columns in metrics.subgroups.values() for scores in columns.values()):
        yield "Differences are from each column's largest group, and are not corrected for the number of groups."
    for task, columns in metrics.subgroups.items():
        for column, scores in columns.items():
            clauses = []
            if scores.too_small:
                clauses.append(f"too few subjects or cases to score {format_values(scores.too_small)}")
            if scores.unknown:
                clauses.append(f"unknown for {scores.unknown:,} subjects")
            if clauses:
                yield f"{task}, by {column}: {'; '.join(clauses)}."


def describe_covariates(baselines: Mapping[str, CovariateBaselines]) -> Iterator[str]:
    """Yield sentences that name the covariates which ``baselines``, keyed by task name, use and omit."""
    used = list(dict.fromkeys(name for baseline in baselines.values() for name in baseline.used))
    unavailable = list(dict.fromkeys(name for baseline in baselines.values() for name in baseline.unavailable))
    targets = list(dict.fromkeys(name for baseline in baselines.values() for name in baseline.is_target))
    # Tasks have different subjects, so a covariate of one task may be unavailable in another.
    for index, name in enumerate(used):
        if name in unavailable:
            unavailable.remove(name)
            tasks = [task for task, baseline in baselines.items() if name in baseline.used]
            used[index] = f"{name} (only for {format_values(tasks)})"
    groups = {"Covariates": used or ["none"], "Unavailable": unavailable, "Excluded where it is the target": targets}
    yield " ".join(f"{title}: {join_names(names)}." for title, names in groups.items() if names)
    if any(baseline.stand_in and baseline.used for baseline in baselines.values()):
        yield "What imaging adds is measured with ridge on the same features, as this model ran no inner folds."


def find_common_edge_warnings(metrics: RunMetrics) -> list[str]:
    """Return the caveats that the edge results of all tasks share, or an empty list if there is only one task."""
    first, *others = [summary.caveats for summary in metrics.edges.values()]
    return [warning for warning in first if others and all(warning in warnings for warnings in others)]


def describe_edge_map(summary: EdgeSummary, common_warnings: Sequence[str]) -> str:
    """Return a task's split-half edge pattern stability and caveats not in ``common_warnings`` as text, if any."""
    sentences = [warning for warning in summary.caveats if warning not in common_warnings]
    if summary.stability is not None:
        test = ""
        if summary.stability_p is not None:
            is_stable = summary.stability_p <= SIGNIFICANCE_LEVEL and summary.stability > 0
            test = f", {'' if is_stable else 'no '}better than chance ({format_p_value(summary.stability_p)})"
        sentences.insert(0, f"Edge stability between halves: {summary.stability:.2f}{test}.")
    return " ".join(sentences)
