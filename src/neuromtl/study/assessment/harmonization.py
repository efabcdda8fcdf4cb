"""The warning that ComBat biases a pooled score where the target differs between sites.

ComBat leaves part of each site's training mean in the features, from which a model learns the site's mean target. The
part that is sampling noise has the opposite sign in the site's test subjects, which lowers the score. The part that is
a site effect has the same sign, which raises it. Regressing out site makes those training means equal.
"""

from neuromtl.data.covariates import get_metadata_key
from neuromtl.data.participants.task_keys import format_values
from neuromtl.statistics.run_metrics import RunMetrics
from neuromtl.study.design import Design


def list_combat_warnings(design: Design, metrics: RunMetrics) -> list[str]:
    """Return a warning that names the tasks that site alone predicts, if ComBat's residual site means bias them."""
    features = design.features
    if not features.combat or design.cv.by_site or "site" in map(get_metadata_key, features.confounds):
        return []
    tasks = []
    for name, assessment in metrics.assessment.items():
        baseline = assessment.covariates.alone.get("site")
        if baseline is not None and baseline.score.exceeds(assessment.chance):
            tasks.append(name)
    if not tasks:
        return []
    confounds = ",".join([*features.confounds, "site"])
    return [
        f"Site alone predicts {format_values(tasks)}, and ComBat leaves part of each site's mean in the features. "
        "That can bias the pooled AUROC or r in either direction. Use the score within sites, or set "
        f"'features.confounds=[{confounds}]'."
    ]
