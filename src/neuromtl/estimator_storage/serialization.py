"""Convert estimators to and from bytes. skops and scikit-learn are slow to import, so they are imported lazily."""

import warnings
from typing import Any

from neuromtl.errors import InputError
from neuromtl.estimator_storage.trusted_types import TRUSTED_TYPES


def dump_estimator(estimator: Any) -> bytes:
    """Return ``estimator`` as the bytes of a skops archive. Raise ``InputError`` if it could not be loaded again."""
    import skops.io

    try:
        data = skops.io.dumps(estimator)
        _read_archive(data)
    except InputError:
        raise
    except Exception as error:
        # A third-party object can raise any exception, and that must not discard a study's scores.
        raise InputError(f"skops cannot store it ({error})") from None
    return data


def load_estimator(data: bytes) -> Any:
    """Return the estimator in a skops archive, or raise ``InputError`` if it is untrusted or damaged."""
    try:
        return _read_archive(data)
    except InputError as error:
        raise InputError(f"Cannot load the saved estimator: {error}.") from None
    except Exception as error:
        # zipfile, skops and scikit-learn raise many exception types for a malformed archive.
        raise InputError(
            f"The saved estimator is damaged ({type(error).__name__}: {error}). "
            "Restore the run from a copy, or train the model again."
        ) from error


def _read_archive(data: bytes) -> Any:
    import skops.io
    from sklearn.exceptions import InconsistentVersionWarning

    from neuromtl.estimator_storage.migration import fill_missing_attributes, migrate_archive
    from neuromtl.estimator_storage.validation import iterate_objects, validate_archive, validate_object

    data = migrate_archive(data)
    validate_archive(data)
    type_names = skops.io.get_untrusted_types(data=data)
    if untrusted_names := [name for name in type_names if name not in TRUSTED_TYPES]:
        raise InputError(f"opening it would import {', '.join(untrusted_names)}, and a saved model never imports code")
    # migrate_archive has converted an earlier version's state and refused a later version's.
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        estimator = skops.io.loads(data, trusted=type_names)
    for value in iterate_objects(estimator, set()):
        fill_missing_attributes(value)
        validate_object(value)
    return estimator
