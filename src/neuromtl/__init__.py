"""Multi-task prediction from functional connectomes."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neuromtl.data.cohort import Cohort as Cohort
    from neuromtl.data.modules import AbideAdhd200DataModule as AbideAdhd200DataModule
    from neuromtl.data.modules import AbideDataModule as AbideDataModule
    from neuromtl.data.modules import Adhd200DataModule as Adhd200DataModule
    from neuromtl.data.modules import CohortDataModule as CohortDataModule
    from neuromtl.data.modules import PncDataModule as PncDataModule
    from neuromtl.errors import InputError as InputError
    from neuromtl.estimators import CentralizedRegressor as CentralizedRegressor
    from neuromtl.estimators import MMoEClassifier as MMoEClassifier
    from neuromtl.models.linear.module import CentralizedModule as CentralizedModule
    from neuromtl.models.networks.lightning_module import NetworkModule as NetworkModule
    from neuromtl.models.networks.module import MMoEModule as MMoEModule
    from neuromtl.models.networks.torch_model import TorchModel as TorchModel
    from neuromtl.models.solvers.objective import centralized_objective as centralized_objective
    from neuromtl.study.design import Design as Design
    from neuromtl.study.outputs.model_files import load_model as load_model
    from neuromtl.study.predict import evaluate_model as evaluate_model
    from neuromtl.study.run_folder import RunFolder as RunFolder
    from neuromtl.study.training_run import run_study as run_study

#: Each public name's module. They load on first use, so that importing the package does not import PyTorch.
_PUBLIC = {
    "Cohort": "data.cohort",
    "Design": "study.design",
    "run_study": "study.training_run",
    "RunFolder": "study.run_folder",
    "evaluate_model": "study.predict",
    "load_model": "study.outputs.model_files",
    "CohortDataModule": "data.modules",
    "AbideDataModule": "data.modules",
    "Adhd200DataModule": "data.modules",
    "AbideAdhd200DataModule": "data.modules",
    "PncDataModule": "data.modules",
    "TorchModel": "models.networks.torch_model",
    "NetworkModule": "models.networks.lightning_module",
    "MMoEModule": "models.networks.module",
    "CentralizedModule": "models.linear.module",
    "CentralizedRegressor": "estimators",
    "MMoEClassifier": "estimators",
    "centralized_objective": "models.solvers.objective",
    "InputError": "errors",
}
__all__ = list(_PUBLIC)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_PUBLIC[name]}"), name)
