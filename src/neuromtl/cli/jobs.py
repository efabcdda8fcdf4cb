"""Conversion of a job's config to built-in types, and of its exceptions to messages."""

from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from neuromtl.errors import InputError

#: Exceptions that a user can correct. They are printed without a traceback.
USER_ERRORS = (InputError, OSError, OmegaConfBaseException)


def convert_config(config: DictConfig) -> dict[str, Any]:
    if OmegaConf.select(config, "data.inputs") and OmegaConf.is_missing(config.data, "files"):
        config = cast(DictConfig, OmegaConf.merge(config, {"data": {"files": None}}))
    return cast(dict, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def format_error(error: Exception) -> str:
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {str(error).splitlines()[0]}"
    return str(error) if isinstance(error, USER_ERRORS) else f"{type(error).__name__}: {error}"
