"""Trials of fast paths (optimised GPU code) against the reference code, in a subprocess. The verdicts are cached."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from filelock import FileLock
from platformdirs import user_cache_path

from neuromtl.files import write_text
from neuromtl.hashing import compute_digest

#: A path must match the reference with all certified paths enabled, and be faster than with the earlier ones only.
FAST_PATHS = (
    "logarithm",
    "input_layer",
    "adam",
    "network_graph",
    "proximal",
    "proximal_graph",
    "side_by_side",
    "module_graph",
)
USED = "used"
DISAGREED = "disagreed"
#: The timeout of one trial, including imports and compilation.
TRIAL_TIMEOUT_SECONDS = 240.0
#: The free device memory that a trial needs for its CUDA context, libraries and data.
TRIAL_BYTES = 2e9
#: Hours until any other verdict, which may be due to load, expires after the first, second and later trials.
EXPIRY_HOURS = (1, 24, 24 * 30)
PACKAGE_DIRECTORY = Path(__file__).parents[1]

_process_verdicts: dict[torch.device, dict[str, str]] = {}


class InsufficientDeviceMemoryError(Exception):
    """This process holds GPU memory that is needed to test the optimised GPU implementation named ``path``."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path


@dataclass(frozen=True)
class _CachedVerdict:
    """The cached outcome of testing an optimised GPU implementation, the trial count, and the last one's Unix time."""

    verdict: str
    trials: int
    when: float

    @property
    def expiry_hours(self) -> int | None:
        is_permanent = self.verdict.startswith((USED, DISAGREED))
        return None if is_permanent else EXPIRY_HOURS[min(self.trials, len(EXPIRY_HOURS)) - 1]

    @property
    def is_valid(self) -> bool:
        # The clocks of machines that share a cache may differ in either direction.
        return self.expiry_hours is None or abs(time.time() - self.when) < 3600 * self.expiry_hours


def get_verdict(
    device: torch.device, path: str, say: Callable[[str], None] | None = None, can_free_memory: bool = False
) -> str:
    """Return ``USED`` if the optimised GPU implementation named ``path`` passed its trial, or else the reason why not.

    The trial runs unless an unexpired result is cached, at most once per process. ``say`` receives progress
    messages. With ``can_free_memory``, raise ``InsufficientDeviceMemoryError`` if a trial would lack memory.
    """
    verdicts = _process_verdicts.setdefault(device, {})
    if path not in verdicts:
        verdicts[path] = _load_or_certify(device, path, say or partial(print, file=sys.stderr), can_free_memory)
    return verdicts[path]


def describe_environment(device: torch.device) -> dict[str, str]:
    """Return the GPU model, software versions and source digest under which GPU trial results are cached."""
    environment = {
        "card": torch.cuda.get_device_name(device),
        "capability": ".".join(map(str, torch.cuda.get_device_capability(device))),
        "cuda": str(torch.version.cuda or torch.version.hip),
        "python": platform.python_version(),
        "code": _hash_source_code(),
    }
    for package in ("neuromtl", "torch", "triton", "lightning"):
        with suppress(PackageNotFoundError):
            environment[package] = version(package)
    return environment


@cache
def _hash_source_code() -> str:
    files = (file for part in ("kernels", "features", "models") for file in (PACKAGE_DIRECTORY / part).rglob("*.py"))
    return compute_digest(map(Path.read_bytes, sorted(files)), 8)


def _load_or_certify(device: torch.device, path: str, say: Callable[[str], None], can_free_memory: bool) -> str:
    environment = describe_environment(device)
    digest = compute_digest(json.dumps(environment).encode(), 16)
    file = user_cache_path("neuromtl") / "gpu" / f"{digest}.json"
    # Check before locking, because another job may hold the lock for the trial of another path.
    if (previous := _read_cache(file).get(path)) and previous.is_valid:
        return previous.verdict
    with ExitStack() as stack:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            # Concurrent jobs wait for the first one's trial, so that they do not disturb its timings.
            stack.enter_context(FileLock(file.with_suffix(".lock")))
        except (OSError, NotImplementedError) as error:
            say(f"The GPU fast path {path} is disabled, because its verdict cannot be cached in {file.parent}: {error}")
            return "not tried"
        entries = _read_cache(file)
        if (previous := entries.get(path)) and previous.is_valid:
            return previous.verdict
        # Leave the device idle for the subprocess, and release this process's cached memory.
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
        if can_free_memory and torch.cuda.mem_get_info(device)[0] < TRIAL_BYTES:
            raise InsufficientDeviceMemoryError(path)
        say(f"Testing the GPU fast path {path} on {environment['card']}. Set NEUROMTL_GPU_KERNELS=0 to skip trials.")
        verdicts = {name: entry.verdict for name, entry in entries.items()} | _process_verdicts[device]
        result = _run_trial(device, path, [name for name in FAST_PATHS if verdicts.get(name) == USED])
        entries[path] = _CachedVerdict(result, 1 + (previous.trials if previous else 0), time.time())
        with suppress(OSError):
            paths = {name: asdict(entry) for name, entry in entries.items()}
            write_text(file, json.dumps({**environment, "paths": paths}, indent=2))
        hours = entries[path].expiry_hours
        retry_note = "" if hours is None else f" The trial is repeated after {hours} h, or once {file} is removed."
        say(f"  {path}: {result}.{retry_note}")
        return result


def _read_cache(file: Path) -> dict[str, _CachedVerdict]:
    try:
        return {
            path: _CachedVerdict(str(entry["verdict"]), max(1, int(entry["trials"])), float(entry["when"]))
            for path, entry in json.loads(file.read_bytes())["paths"].items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _get_trial_command() -> list[str]:
    # -P keeps files in the working directory from being imported.
    return [sys.executable, "-P", "-m", "neuromtl.study.gpu_trials"]


def _run_trial(device: torch.device, path: str, certified_paths: list[str]) -> str:
    """Test the GPU implementation ``path`` in a subprocess; return its verdict, or describe its crash or timeout."""
    # The child must import the same libraries as this process, and this copy of the package, installed or not.
    import_paths = [*filter(None, map(str, sys.path)), str(PACKAGE_DIRECTORY.parent)]
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            verdict_file = Path(directory, "verdict")
            log = Path(directory, "log")
            # Not a pipe, which a compiler that outlives the child would hold open.
            with log.open("wb") as output:
                child = subprocess.Popen(
                    [
                        *_get_trial_command(),
                        str(verdict_file),
                        str(device),
                        torch.cuda.get_device_name(device),
                        path,
                        *certified_paths,
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(import_paths)},
                )
            try:
                status = child.wait(TRIAL_TIMEOUT_SECONDS)
            finally:
                child.kill()
                # subprocess.run would block forever on a child that hangs in the GPU driver.
                with suppress(subprocess.TimeoutExpired):
                    child.wait(10)
            if status == 0 and verdict_file.exists():
                return verdict_file.read_text(encoding="utf-8")
            return f"crashed ({_find_last_error(log) or f'exit status {status}'})"
    except subprocess.TimeoutExpired:
        return f"did not finish in {TRIAL_TIMEOUT_SECONDS:.0f} s"
    except OSError as error:
        return f"could not be tried ({error})"


def _find_last_error(log: Path) -> str:
    """Return the first line of the last exception in ``log``, or "". CUDA errors append several lines of advice."""
    errors = re.findall(r"(?m)^[\w.]*(?:Error|Exception)\b.*", log.read_text("utf-8", errors="replace"))
    return errors[-1].strip()[:200] if errors else ""
