"""The result of inferring one property of a cohort's scans."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Inference[Value]:
    """An inferred ``value``. ``reason`` is a sentence for the user, and is empty if the files are unambiguous."""

    value: Value
    reason: str = ""
