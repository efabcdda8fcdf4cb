"""The settings that a logger receives. Paths and filters are withheld, since they can contain a subject's ID."""

import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neuromtl.configs import list_option_names
from neuromtl.study.result_settings import flatten_result_settings
from neuromtl.study.run_folder import RunFolder

#: All other text values under ``data`` are paths or filters.
PUBLIC_DATA_KEYS = ("data.name", "data.target", "data.split_by")
#: Outside ``data``, a plug-in or an estimator can have a path among its settings.
PATH_PATTERN = re.compile(r"[/\\]|^~|\.py:|\.[a-z][a-z0-9]+$")
#: These name a class as ``FILE.py:NAME``, of which only ``NAME`` is public.
CLASS_KEYS = ("model.network", "model.module")
#: A longer list may have an item for each subject, as a splitter's predefined folds do.
MAX_LIST_LENGTH = 20


@dataclass(frozen=True)
class SweepJob:
    """One run of a parameter sweep: the sweep's directory, the run's number, and its value of each varied key."""

    sweep: Path
    number: int
    swept: Mapping[str, str]


def filter_public_config(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = flatten_result_settings(config)
    for key in CLASS_KEYS:
        if isinstance(settings.get(key), str):
            settings[key] = settings[key].rpartition(":")[2]
    return {key: value for key, value in settings.items() if _is_public(key, value)}


def describe_sweep_job(job: SweepJob, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``{"job": number, "swept.KEY": value}`` to log, hashing any value that may hold a path or an ID."""
    public = filter_public_config(config)
    # The digests are keyed, since an unkeyed digest would confirm a guess at a path or an ID.
    secret = RunFolder(job.sweep).get_log_token("digests").encode()

    def redact_value(key: str, value: str) -> Any:
        if key in public:
            return public[key]
        names = {*list_option_names(key), public.get(f"{key}.name")}
        if names.issuperset(value.strip("[]").split(",")):
            return value
        return f"digest-{hmac.digest(secret, value.encode(), 'sha256').hex()[:8]}"

    return {"job": job.number, **{f"swept.{key}": redact_value(key, value) for key, value in job.swept.items()}}


def _is_public(key: str, value: Any) -> bool:
    if key.partition(".")[0] == "data":
        return key in PUBLIC_DATA_KEYS or isinstance(value, int | float)
    # A test set may be named by its subjects' IDs.
    return key != "cv.test" and _is_public_value(value)


def _is_public_value(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_public_value, value.values()))
    if isinstance(value, list | tuple):
        return len(value) <= MAX_LIST_LENGTH and all(map(_is_public_value, value))
    return not (isinstance(value, str) and PATH_PATTERN.search(value))
