"""Load the public cohorts, with their main targets or all usable ones."""

import re
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from neuromtl.components import resolve_component
from neuromtl.configs import read_option
from neuromtl.data.cohort import Cohort, Locations

ABIDE_TASKS = read_option("data/abide_targets")["tasks"]
ADHD200_TASKS: list[dict[str, Any]] = [
    {"name": "adhd", "column": "DX", "cases": [1, 2, 3], "controls": [0]},
    {"name": "age", "column": "age"},
    {"name": "sex", "column": "sex", "cases": ["Male"]},
    {"name": "iq", "column": "Full4 IQ"},
]
#: The other usable targets: measurements of the person that at least 50 scanned subjects have, and categories with at
#: least 50 in each class. Scanner settings, image quality, test versions and recodings of another column are not
#: targets. Nor is ADHD-200's handedness, whose sites mix categories with scores. The readers drop -999 and -9999.
OTHER_COLUMNS = {
    "ABIDE": """VIQ PIQ HANDEDNESS_SCORES BMI AQ_TOTAL SCQ_TOTAL
        ADI_R_SOCIAL_TOTAL_A ADI_R_VERBAL_TOTAL_BV ADI_RRB_TOTAL_C ADI_R_ONSET_TOTAL_D
        ADOS_TOTAL ADOS_COMM ADOS_SOCIAL ADOS_STEREO_BEHAV
        ADOS_GOTHAM_SOCAFFECT ADOS_GOTHAM_RRB ADOS_GOTHAM_TOTAL ADOS_GOTHAM_SEVERITY
        SRS_RAW_TOTAL SRS_AWARENESS SRS_COGNITION SRS_COMMUNICATION SRS_MOTIVATION SRS_MANNERISMS
        VINELAND_RECEPTIVE_V_SCALED VINELAND_EXPRESSIVE_V_SCALED VINELAND_WRITTEN_V_SCALED
        VINELAND_PERSONAL_V_SCALED VINELAND_DOMESTIC_V_SCALED VINELAND_COMMUNITY_V_SCALED
        VINELAND_INTERPERSONAL_V_SCALED VINELAND_PLAY_V_SCALED VINELAND_COPING_V_SCALED
        VINELAND_COMMUNICATION_STANDARD VINELAND_DAILYLVNG_STANDARD VINELAND_SOCIAL_STANDARD
        VINELAND_ABC_STANDARD""".split(),  # noqa: SIM905
    "ADHD-200": ["Verbal IQ", "Performance IQ", "ADHD Index", "Inattentive", "Hyper/Impulsive"],
    "ds000228": [
        "ToM Booklet-Matched",
        "ToM Booklet-Matched-NOFB",
        "FB_Composite",
        "KBIT_raw",
        "KBIT_standard",
        "DCCS Summary",
    ],
}
OTHER_BINARY_TASKS: dict[str, list[dict[str, Any]]] = {
    "ABIDE": [
        {"name": "left_handed", "column": "HANDEDNESS_CATEGORY", "cases": ["L"], "controls": ["R"]},
        {"name": "medicated", "column": "CURRENT_MED_STATUS", "cases": [1], "controls": [0]},
    ],
    "ADHD-200": [{"name": "medicated", "column": "Med Status", "cases": [2], "controls": [1]}],
    "ds000228": [{"name": "sex", "column": "Gender", "cases": ["M"]}],
}
MAIN_TASKS: dict[str, list[dict[str, Any]]] = {
    "ABIDE": ABIDE_TASKS,
    "ADHD-200": ADHD200_TASKS,
    "ds000228": [{"name": "age", "column": "Age"}],
}
NAMES = ("ABIDE", "ADHD-200", "ds000228")


def create_continuous_tasks(columns: list[str]) -> list[dict[str, Any]]:
    return [{"name": re.sub(r"\W", "_", column).lower(), "column": column, "kind": "continuous"} for column in columns]


def list_all_tasks(name: str) -> list[dict[str, Any]]:
    return [*MAIN_TASKS[name], *OTHER_BINARY_TASKS[name], *create_continuous_tasks(OTHER_COLUMNS[name])]


def load_cohort(name: str, root: Path, **overrides: object) -> Cohort:
    configs = {
        "ABIDE": {"name": "abide", "download": "never"},
        "ADHD-200": {"name": "adhd200"},
        "ds000228": {
            "name": "table",
            "table": f"{root}/ds000228/participants.tsv",
            "files": f"{root}/ds000228/series/*.tsv",
        },
    }
    config = configs[name] | {"tasks": MAIN_TASKS[name]} | overrides
    return resolve_component("data", config).load(Locations(root, user_cache_path("neuromtl")))
