"""Records the devices that compute a run, and selects each GPU's fast paths (optimised implementations) once."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from neuromtl.kernels import gpu
from neuromtl.study.run_folder import RunFolder

#: Calls a function without arguments, repeatedly if necessary, and returns its result.
Executor = Callable[[Callable[[], Any]], Any]


@contextmanager
def use_device(run: RunFolder, device: torch.device, say: Callable[[str], None] | None) -> Iterator[Executor]:
    """Record ``device`` in ``run``. Yield ``execute(f)``, which returns ``f()``; GPU self-tests may restart ``f``."""
    if device.type != "cuda":
        run.record_device(device.type)
        yield lambda function: function()
        return
    selector = _FastPathSelector(run, device, say)
    with gpu.use_path_selector(selector.select_path):
        yield selector.run_with_retry


class _FastPathSelector:
    def __init__(self, run: RunFolder, device: torch.device, say: Callable[[str], None] | None) -> None:
        from neuromtl.kernels.certification import describe_environment

        self.run = run
        self.device = device
        self.say = say
        self.override = gpu.read_override()
        self.gpu_description = describe_environment(device)
        self.can_retry = False
        self.is_enabled: dict[str, bool] = {}
        run.record_device("cuda", self.gpu_description)

    def select_path(self, device: torch.device, path: str) -> bool:
        """Return whether the optimised GPU implementation named ``path`` is enabled, deciding once per run."""
        if path not in self.is_enabled:
            verdict = self._find_recorded_rejection(path) or gpu.get_verdict(device, path, self.say, self.can_retry)
            self.run.record_device("cuda", self.gpu_description, {path: verdict})
            self.is_enabled[path] = gpu.is_enabling_verdict(verdict)
        return self.is_enabled[path]

    def _find_recorded_rejection(self, path: str) -> str | None:
        for record in () if self.override else self.run.config()["provenance"].get("gpus", ()):
            verdict = record["paths"].get(path)
            if verdict and not gpu.is_enabling_verdict(verdict) and self.gpu_description.items() <= record.items():
                return str(verdict)
        return None

    def run_with_retry(self, function: Callable[[], Any]) -> Any:
        """Return ``function()``. If it leaves too little GPU memory to test a fast path, abort, test and retry."""
        from neuromtl.kernels.certification import InsufficientDeviceMemoryError

        while True:
            try:
                self.can_retry = True
                return function()
            except InsufficientDeviceMemoryError as error:
                path = error.path
            finally:
                self.can_retry = False
            # The traceback holds the tensors until the except block ends, and a Trainer has reference cycles.
            gc.collect()
            self.select_path(self.device, path)


def list_device_warnings(provenance: Mapping[str, Any]) -> list[str]:
    """Return one warning if ``provenance`` records several devices, or a GPU fast path both on and off; else none."""
    records = provenance.get("gpus", ())
    states = {
        (path, gpu.is_enabling_verdict(verdict)) for record in records for path, verdict in record["paths"].items()
    }
    device_names = list(dict.fromkeys(record["card"] for record in records))
    if "cpu" in provenance.get("device", "").split("+"):
        device_names.append("a CPU")
    differences = [f"on {' and '.join(device_names)}"] if len(device_names) > 1 else []
    if mixed_paths := sorted(path for path, is_enabled in states if is_enabled and (path, False) in states):
        differences.append(f"with and without the fast paths {', '.join(mixed_paths)}")
    warning = (
        f"Parts of this run were computed {', and '.join(differences)}. Its results can differ from those of a run "
        "on one device by rounding and, between a CPU and a GPU, by a network's random numbers."
    )
    return [warning] if differences else []
