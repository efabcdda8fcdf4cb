"""What a methods paragraph needs and the config lacks: the kind of each input, and the features computed from it."""

from dataclasses import replace

from neuromtl.data.cohort import Cohort, Input
from neuromtl.data.views.series import SCALED_VOLUMES
from neuromtl.features.log_views import LogViews
from neuromtl.statistics.metrics import count_people
from neuromtl.statistics.run_metrics import InputSummary, MethodsSummary
from neuromtl.study.design import Design
from neuromtl.study.fitting.selection import needs_calibration


def describe_methods(cohort: Cohort, design: Design) -> MethodsSummary:
    layout = design.features.layout if isinstance(design.features, LogViews) else ()
    inputs = []
    for index, cohort_input in enumerate(cohort.inputs.values()):
        views = list(dict.fromkeys(view.name for view in layout if view.input == index))
        inputs.append(replace(describe_input(cohort_input), views=views))
    is_calibrated = any(needs_calibration(design, task) for task in cohort.tasks if not task.auxiliary)
    auxiliary = list(dict.fromkeys(task.name for task in cohort.tasks if task.auxiliary))
    return MethodsSummary(inputs, count_people(cohort.subjects), is_calibrated, auxiliary or None)


def describe_input(cohort_input: Input) -> InputSummary:
    regions = cohort_input.regions
    if regions is None:
        return InputSummary("plain", None, cohort_input.edges.shape[1])
    has_series = cohort_input.has_view(SCALED_VOLUMES)
    if cohort_input.weights:
        measure = "weights"
    elif has_series.all():
        measure = "series"
    else:
        measure = "both" if has_series.any() else "matrices"
    return InputSummary(measure, None if regions.is_anonymous else regions.atlas or None, len(regions))
