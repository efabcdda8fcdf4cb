"""The exceptions that are reported to users."""


class InputError(ValueError):
    """A file, table or setting cannot be used. The message names the cause and the remedy.

    The commands print it without a traceback; any other exception is a bug.
    """


class UnusableScanError(InputError):
    """A scan was parsed but has too little usable data. The cohort excludes it and records ``reason``."""

    def __init__(self, name: object, reason: str) -> None:
        super().__init__(f"{name}: {reason}.")
        self.name = name
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[object, str]]:
        return type(self), (self.name, self.reason)


class InapplicableMethodError(InputError):
    """The features or model do not suit this cohort. With ``compare_jobs``, a sweep skips such jobs but the first."""
