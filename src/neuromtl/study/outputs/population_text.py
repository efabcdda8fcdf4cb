"""The wording of cohort summaries, which the model card and the report share."""

from neuromtl.statistics.findings import format_subject_count, join_names
from neuromtl.statistics.run_metrics import CohortSummary, Distribution, TaskPopulation
from neuromtl.study.outputs.populations import COHORT_TITLES, count_decimals

#: More tasks than this are counted instead of named.
MAX_NAMED_TASKS = 6


def format_cohort(summary: CohortSummary) -> str:
    """Return a phrase such as "120 subjects from 3 sites of ABIDE I", with the parts that ``summary`` has."""
    title = COHORT_TITLES.get(summary.source or "")
    if summary.subjects is None:
        return title or "a cohort of unrecorded size"
    sites = f" from {summary.sites} sites" if (summary.sites or 0) > 1 else ""
    return format_subject_count(summary.subjects, summary.people) + sites + (f" of {title}" if title else "")


def format_task_names(names: list[str]) -> str:
    return f"{len(names)} targets" if len(names) > MAX_NAMED_TASKS else join_names(names)


def format_distribution(distribution: Distribution | None, subject_count: int | None) -> str:
    """Return "mean (SD)", with the number of values unless that is ``subject_count``; "-" for None."""
    if distribution is None:
        return "-"
    suffix = "" if distribution.count == subject_count else f", n = {distribution.count:,}"
    format_spec = f"z,.{count_decimals(distribution.sd or distribution.mean)}f"
    return f"{distribution.mean:{format_spec}} ({distribution.sd:{format_spec}}){suffix}"


def format_counts(counts: dict[str, int] | None) -> str:
    """Return each count with its name and percentage, as in "30 cases (75%), 10 controls (25%)"; "-" for None."""
    if counts is None:
        return "-"
    return ", ".join(f"{count:,} {name} ({count / sum(counts.values()):.0%})" for name, count in counts.items())


def format_target(task: TaskPopulation, subject_count: int | None) -> str:
    return format_counts(task.classes) if task.classes else format_distribution(task.target, subject_count)
