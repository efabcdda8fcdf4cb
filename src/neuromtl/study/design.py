"""Everything that defines a study, apart from its cohort."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from os import PathLike
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, create_model

from neuromtl.components import Settings, resolve_component
from neuromtl.configs import read_default, read_recommended_options
from neuromtl.features.base import Features
from neuromtl.models.base import Model
from neuromtl.models.engine import TrainerSettings
from neuromtl.models.linear.centralized_ridge import CentralizedRidge
from neuromtl.models.networks.conversion import convert_network, is_network
from neuromtl.statistics.subgroups import Subgroups
from neuromtl.study.folds import CrossValidation
from neuromtl.study.outputs.model_files import load_model
from neuromtl.study.outputs.saved_model import SavedModel

#: The default features and model, which are those recommended for ``data=table``.
DEFAULT_COMPONENTS = read_recommended_options("data/table")
COMPONENT_GROUPS = ("features", "model", "cv")


@dataclass(frozen=True, init=False)
class Design:
    """The features, model, folds and seed of a study. Keys and defaults are those of the command line.

    Args:
        features: a name such as ``"tangent"``, a dictionary of its keys, a ``Features``, or a transformer or
            selector of scikit-learn's.
        model: a name, a dictionary of its keys, a ``Model`` such as ``TorchModel``, an ``nn.Module`` on feature
            vectors, a ``NetworkModule``, or a scikit-learn estimator.
        cv: a name, a dictionary of its keys, a ``CrossValidation``, or a scikit-learn splitter.
        trainer: the keys of ``trainer``, such as ``{"max_epochs": 10}``.
        keys: any of the attributes below.

    Attributes:
        seed: determines the folds, and each fit's initial weights and minibatches.
        ensemble: the number of neural networks, differing only in their seed, whose outputs are averaged.
        class_weight: ``balanced`` gives cases and controls equal weight.
        calibrate: calibrate a neural network's probabilities in inner folds. A linear model's are always calibrated.
        threshold: the probability above which a subject is predicted as a case, or ``balanced`` for the one that
            maximises balanced accuracy under the inner folds' calibration.
        coverage: the fraction of targets that prediction intervals, and sets of classes, should contain.
        permutations: the number of label permutations to train on, for a permutation test.
        stability: also train on two disjoint halves of the subjects, to test whether their Haufe patterns agree.
        lesions: also cross-validate without each brain network's regions, and with only those.
        compare_single_task: also retrain each scored task alone on the same folds, to measure its multi-task gain.
        subgroups: columns within whose groups the predictions are also scored, such as ``["sex", "age"]``.
        inner_score: run the inner folds even with a single candidate, so that a sweep can read their score.
        pretrained: an earlier run's directory, or its model, to fine-tune or to use its predictions as a prior.
            Borrowing also accepts a list of them. The attribute is a tuple of the loaded models.
        align: ``position`` matches regions by location, so that the pretrained model accepts another atlas.
        check_resemblance: reject scans that do not resemble the pretrained model's training scans.

    Example:
        ``Design("tangent", SVR(kernel="linear"), cv={"name": "kfold", "repeats": 5}, permutations=1000)``
    """

    features: Features
    model: Model
    cv: CrossValidation
    trainer: TrainerSettings
    seed: NonNegativeInt
    ensemble: Annotated[int, Field(gt=0, le=1000)]
    class_weight: Literal["none", "balanced"]
    calibrate: bool
    threshold: Annotated[float, Field(gt=0, lt=1)] | Literal["balanced"]
    coverage: Annotated[float, Field(gt=0, lt=1)]
    permutations: Annotated[int, Field(ge=0, le=100_000)]
    stability: bool
    lesions: bool
    compare_single_task: bool
    subgroups: Subgroups
    inner_score: bool | None
    pretrained: tuple[SavedModel, ...]
    align: Literal["name", "position"]
    check_resemblance: bool

    def __init__(
        self,
        features: Any = DEFAULT_COMPONENTS["features"],
        model: Any = DEFAULT_COMPONENTS["model"],
        cv: Any = "kfold",
        trainer: Any = TrainerSettings(),  # noqa: B008
        **keys: Any,
    ) -> None:
        if is_network(model):
            model = convert_network(model)
        components = {
            group: resolve_component(group, value)
            for group, value in zip(COMPONENT_GROUPS, (features, model, cv), strict=True)
        }
        pretrained = keys.pop("pretrained", None)
        settings = _Keys.parse({**keys, "trainer": trainer})
        vars(self).update(components | dict(settings), pretrained=_load_pretrained_models(pretrained))

    @property
    def borrows(self) -> bool:
        """Whether ``pretrained`` is set and the model, ``centralized_ridge``, uses its predictions as a prior mean."""
        return bool(self.pretrained) and isinstance(self.model, CentralizedRidge)

    def describe(self) -> dict[str, Any]:
        """Return every setting except ``pretrained`` as a JSON-compatible dictionary, keyed as on the command line."""
        keys = _Keys.model_construct(**{key: getattr(self, key) for key in _Keys.model_fields})
        return (
            {group: getattr(self, group).describe() for group in COMPONENT_GROUPS}
            | keys.model_dump(mode="json")
            | {"inner_score": bool(self.inner_score)}
        )


def _load_pretrained_models(runs: Any) -> tuple[SavedModel, ...]:
    if runs is None:
        return ()
    if isinstance(runs, str) or not isinstance(runs, Sequence):
        runs = [runs]
    return tuple(map(_load_pretrained_model, runs))


def _load_pretrained_model(run: Any) -> SavedModel:
    if isinstance(run, SavedModel):
        return run
    return load_model(run if isinstance(run, PathLike) else str(run), require_network=False)


_KEY_FIELDS: dict[str, Any] = {
    field.name: (field.type, ... if field.name == "trainer" else read_default("train", field.name))
    for field in fields(Design)
    if field.name not in (*COMPONENT_GROUPS, "pretrained")
}
_Keys = create_model("_Keys", __base__=Settings, **_KEY_FIELDS)
