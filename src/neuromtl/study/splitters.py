"""``cv=sklearn``: folds from any splitter of scikit-learn's."""

import copy
import warnings
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from pydantic import PrivateAttr

from neuromtl import sklearn_objects
from neuromtl.data.cohort import Cohort
from neuromtl.errors import InputError
from neuromtl.fits import Split, derive_seed
from neuromtl.study.folds import CrossValidation

MAX_SPLITS = 100_000


class SklearnSplitter(CrossValidation):
    """Folds from a scikit-learn splitter, given the subjects in table order, target strata as ``y``, and groups.

    A new repeat begins whenever a subject is tested again, and with each split of a ``ShuffleSplit``.
    """

    name: ClassVar[str] = "sklearn"

    splitter: str
    parameters: dict[str, Any] | None = None

    _splitter: Any = PrivateAttr(None)

    @classmethod
    def from_sklearn(cls, splitter: Any) -> Self:
        if not hasattr(splitter, "get_n_splits"):
            raise InputError(f"Design(cv={splitter!r}): expected a name, a CrossValidation or a scikit-learn splitter.")
        settings = {name: value for name, value in vars(splitter).items() if not isinstance(value, type)}
        cv = cls(splitter=type(splitter).__name__, parameters=sklearn_objects.describe_parameters(splitter, settings))
        cv._splitter = splitter
        return cv

    def create_scored_splits(self, cohort: Cohort, seed: int) -> list[Split]:
        from sklearn.model_selection import BaseShuffleSplit

        splitter = self._create_splitter() if self._splitter is None else copy.deepcopy(self._splitter)
        if getattr(splitter, "random_state", 0) is None:
            splitter.random_state = seed % 2**32
        # The indices of a splitter such as PredefinedSplit refer to the rows of the user's table.
        order = np.argsort(cohort.subjects["row"].to_numpy()) if "row" in cohort.subjects else np.arange(len(cohort))
        if len(getattr(splitter, "test_fold", order)) != len(order):
            raise InputError(
                f"cv={self.splitter}(test_fold=...) has {len(splitter.test_fold):,} rows; expected {len(order):,}, "
                "one for each subject that the cohort includes."
            )
        cohort = cohort.select_tasks(cohort.scored_mask)
        strata = pd.DataFrame(np.full(cohort.targets.shape, -1.0))
        for index, (task, target) in enumerate(zip(cohort.tasks, cohort.targets.T, strict=True)):
            strata.loc[~np.isnan(target), index] = task.kind.compute_strata(target[~np.isnan(target)])
        y = strata.groupby(list(strata)).ngroup().to_numpy()
        groups = cohort.subjects["group"].factorize()[0]
        with sklearn_objects.translate_errors("cv"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
            arrays = (np.zeros((len(order), 1)), y[order], groups[order])
            split_count = splitter.get_n_splits(*arrays)
            index_pairs = list(splitter.split(*arrays)) if split_count <= MAX_SPLITS else []
        if split_count > MAX_SPLITS:
            raise InputError(
                f"cv={self.splitter} has {split_count:,} splits; expected at most {MAX_SPLITS:,}. Use fewer repeats, "
                "or a k-fold splitter."
            )
        if not index_pairs:
            raise InputError(f"cv={self.splitter} produced no folds for {len(order):,} subjects. Check cv.parameters.")
        folds: list[Split] = []
        repeat = fold_index = 0
        tested_mask = np.zeros(len(order), bool)
        for index_pair in index_pairs:
            train, test = (np.isin(np.arange(len(order)), order[indices]) for indices in index_pair)
            if (tested_mask & test).any() or (folds and isinstance(splitter, BaseShuffleSplit)):
                repeat += 1
                fold_index = 0
                tested_mask[:] = False
            folds.append(Split(train, test, derive_seed(seed, repeat, fold_index), repeat=repeat, name=str(fold_index)))
            fold_index += 1
            tested_mask |= test
        return folds

    def _create_splitter(self) -> Any:
        from sklearn import model_selection

        splitter_class = vars(model_selection).get(self.splitter)
        if not hasattr(splitter_class, "get_n_splits") or splitter_class is None:
            raise InputError(f"cv.splitter={self.splitter} is not a scikit-learn splitter such as GroupKFold.")
        with sklearn_objects.translate_errors("cv"):
            return splitter_class(**self.parameters or {})
