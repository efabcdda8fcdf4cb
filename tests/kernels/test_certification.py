"""Certification of fast GPU paths, device selection, and runs that move between devices."""

import itertools
import sys
import time
import weakref

import numpy as np
import pytest
import torch

from neuromtl import InputError
from neuromtl.features import spd
from neuromtl.kernels import certification, gpu
from neuromtl.kernels.certification import FAST_PATHS
from neuromtl.models import engine
from neuromtl.models.engine import TrainerSettings
from neuromtl.models.networks.fused.network import Networks
from neuromtl.study import gpu_trials
from neuromtl.study.fitting import chunks
from tests.simulated_gpu import GPU, simulate_gpu
from tests.studies import create_small_cohort, create_small_design, run_study

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")

TRIAL_SIZE = gpu_trials.ProblemSize(
    subject_count=40, feature_count=11, region_count=12, fold_count=2, hidden_size=4, epoch_count=1
)
COHORT = create_small_cohort(subjects=40, regions=8)
#: A stub for the trial process, without its imports.
TRIAL_SCRIPT = """
import os, sys
answer, device, card, path, *passed = sys.argv[1:]
if path == "input_layer":
    raise RuntimeError("illegal memory access\\nFor debugging consider")
failing = {"proximal_graph": f"disagreed beside {passed}", "network_graph": "not faster"}
open(answer, "w").write(failing.get(path, "used"))
if path == "adam":
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(autouse=True)
def empty_certification_cache(monkeypatch, tmp_path):
    monkeypatch.delenv(gpu.OVERRIDE_VARIABLE, raising=False)
    monkeypatch.setattr(certification, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(certification, "_process_verdicts", {})


@pytest.fixture
def child_processes(monkeypatch):
    """Return a list that gains an item for each child process."""
    launches = []
    monkeypatch.setattr(
        certification, "_get_trial_command", lambda: launches.append(1) or [sys.executable, "-S", "-c", TRIAL_SCRIPT]
    )
    return launches


def get_enabled_paths():
    return [path for path in ("logarithm", "adam", "side_by_side") if gpu.use_kernels(torch.ones(1).cuda(), path)]


def get_recorded_paths(run):
    return [device["paths"] for device in run.config()["provenance"]["gpus"]]


def test_a_study_tries_only_the_paths_that_it_uses_and_only_once(child_processes, tmp_path):
    messages = []
    for index, (name, features, expected, trial_count) in enumerate(
        [
            ("Simulated", "pearson", {}, 0),
            ("Simulated", "tangent", {"logarithm": "used"}, 1),
            ("Simulated", "tangent", {"logarithm": "used"}, 1),
            ("Another", "tangent", {"logarithm": "used"}, 2),
        ]
    ):
        certification._process_verdicts.clear()
        design = create_small_design(features=features, model="ridge", trainer={})
        with simulate_gpu(name=name):
            run = run_study(COHORT, design, tmp_path / str(index), say=messages.append)
        assert get_recorded_paths(run) == [expected] and run.config()["provenance"]["gpus"][0]["card"] == name
        assert len(child_processes) == messages.count("  logarithm: used.") == trial_count


def test_a_crash_disables_only_its_path(child_processes):
    with simulate_gpu():
        assert {path: certification.get_verdict(GPU, path) for path in FAST_PATHS} == dict.fromkeys(
            FAST_PATHS, "used"
        ) | {
            "input_layer": "crashed (RuntimeError: illegal memory access)",
            "adam": "crashed (exit status -9)",
            "network_graph": "not faster",
            "proximal_graph": "disagreed beside ['logarithm', 'proximal']",
        }
        assert get_enabled_paths() == ["logarithm", "side_by_side"] and len(child_processes) == len(FAST_PATHS)


def test_a_verdict_that_a_busy_device_could_cause_is_retried_with_backoff(child_processes, monkeypatch):
    counts = []
    for hours in (0, 0.9, 1.1, 25, 26, 700, 750, 1500):
        monkeypatch.setattr(time, "time", lambda hours=hours: 1e9 + 3600 * hours)
        certification._process_verdicts.clear()
        with simulate_gpu():
            for path in ("logarithm", "proximal_graph", "network_graph", "adam"):
                certification.get_verdict(GPU, path)
        counts.append(len(child_processes))
    assert counts == [4, 4, 6, 6, 8, 8, 10, 12]


def test_a_chunk_that_fills_device_memory_is_released_before_a_trial(monkeypatch, tmp_path):
    design, live_networks, trials = create_small_design(trainer={"max_epochs": 1}), weakref.WeakSet(), []
    original_init = Networks.__init__

    def record_instance(self, *arguments, **keywords):
        original_init(self, *arguments, **keywords)
        live_networks.add(self)

    monkeypatch.setattr(Networks, "__init__", record_instance)
    monkeypatch.setattr(
        certification, "_run_trial", lambda _, path, __: trials.append((path, len(live_networks))) or "slow"
    )
    with simulate_gpu(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (1e8 if live_networks else 4e10, 4e10))
        low_memory_run = run_study(COHORT, design, tmp_path / "crowded")
        patch.setenv(gpu.OVERRIDE_VARIABLE, "0")
        reference_run = run_study(COHORT, design, tmp_path / "plain", memory_gb=32)
    assert trials == [("input_layer", 0), ("network_graph", 0), ("adam", 0)]
    assert low_memory_run.predictions.equals(reference_run.predictions)


@pytest.mark.parametrize("override", ["", "1"])
def test_shards_reuse_the_runs_reference_path_or_the_run_warns(monkeypatch, tmp_path, override):
    design = create_small_design(features="tangent", model="ridge", trainer={})
    with simulate_gpu():
        certification._process_verdicts[GPU] = {"logarithm": "not faster"}
        run_study(COHORT, design, tmp_path / "run", shard=0, shards=2)
        certification._process_verdicts[GPU] = {"logarithm": "used"}
        monkeypatch.setenv(gpu.OVERRIDE_VARIABLE, override)
        run = run_study(COHORT, design, tmp_path / "run", shard=1, shards=2)
    second_shard_paths = [{"logarithm": f"used ({gpu.OVERRIDE_VARIABLE}=1)"}] if override else []
    assert get_recorded_paths(run) == [{"logarithm": "not faster"}, *second_shard_paths]
    warnings = " ".join(run.metrics()["warnings"])
    assert ("with and without the fast paths logarithm" in warnings) == bool(override)


def test_a_kernel_that_this_machine_cannot_build_is_not_recorded_as_used(monkeypatch):
    monkeypatch.setattr(gpu, "_supports_triton", lambda _: False)
    certification._process_verdicts[GPU] = {"adam": "used"}
    assert gpu.get_verdict(GPU, "adam") == "not available"


def test_a_hang_disables_only_its_path(monkeypatch):
    scripts = iter(["import time; time.sleep(600)", *[TRIAL_SCRIPT] * len(FAST_PATHS)])

    def get_next_command():
        script = next(scripts)
        monkeypatch.setattr(certification, "TRIAL_TIMEOUT_SECONDS", 60 if script == TRIAL_SCRIPT else 0.1)
        return [sys.executable, "-S", "-c", script]

    monkeypatch.setattr(certification, "_get_trial_command", get_next_command)
    with simulate_gpu():
        assert get_enabled_paths() == ["side_by_side"]
        assert certification.get_verdict(GPU, "logarithm").startswith("did not finish")


def test_corrupt_verdicts_are_recomputed_and_without_a_cache_nothing_is_tried(child_processes, tmp_path, monkeypatch):
    with simulate_gpu():
        get_enabled_paths()
        (file,) = tmp_path.glob("cache/gpu/*.json")
        file.write_text('{"paths": [')
        certification._process_verdicts.clear()
        assert get_enabled_paths() and len(child_processes) == 6
        monkeypatch.setattr(certification, "user_cache_path", lambda _: file)
        certification._process_verdicts.clear()
        assert not get_enabled_paths() and len(child_processes) == 6


def test_neither_the_override_nor_a_cpu_run_tries_anything(child_processes, monkeypatch, tmp_path):
    run = run_study(create_small_cohort(), create_small_design(model="ridge"), tmp_path / "run")
    assert "gpus" not in run.config()["provenance"]
    monkeypatch.setattr(gpu, "_supports_triton", lambda _: False)
    with simulate_gpu():
        for override, expected in (("0", []), ("1", ["logarithm", "side_by_side"])):
            monkeypatch.setenv(gpu.OVERRIDE_VARIABLE, override)
            assert get_enabled_paths() == expected
        monkeypatch.setenv(gpu.OVERRIDE_VARIABLE, "off")
        with pytest.raises(InputError, match="0 or 1"):
            get_enabled_paths()
    assert not child_processes


def run_trial(monkeypatch, path, fast_seconds=0.5):
    """Run the trial with a mock clock: a run takes ``fast_seconds`` with ``path`` and 1 second without it."""
    ticks = itertools.cycle([0, 1])
    monkeypatch.setattr(
        gpu_trials, "perf_counter", lambda: next(ticks) and (fast_seconds if gpu._path_selectors[-1](GPU, path) else 1)
    )
    with simulate_gpu():
        return gpu_trials.evaluate_fast_path(gpu_trials.TRIALS[path](GPU, TRIAL_SIZE), path, ())


@pytest.mark.parametrize(
    ("factor", "seconds", "verdict"),
    [(1, 0.5, "used"), (1, 1.0, "not faster"), (1.01, 0.5, "disagreed"), (torch.nan, 0.5, "disagreed")],
)
def test_a_path_must_agree_and_be_faster(monkeypatch, factor, seconds, verdict):
    logarithm = spd._compute_series_logarithm
    monkeypatch.setattr(spd, "_compute_series_logarithm", lambda matrices: factor * logarithm(matrices))
    assert run_trial(monkeypatch, "logarithm", seconds).startswith(verdict)


def test_a_path_that_its_trial_never_executed_is_not_used(monkeypatch):
    monkeypatch.setattr(gpu, "_supports_triton", lambda _: False)
    assert set(gpu_trials.TRIALS) == set(FAST_PATHS)
    assert run_trial(monkeypatch, "input_layer") == run_trial(monkeypatch, "proximal") == "not available"


def test_the_child_writes_its_verdict(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_trials, "ProblemSize", lambda: TRIAL_SIZE)
    monkeypatch.setattr(gpu_trials, "MAX_TIME_RATIO", np.inf)
    assert certification._get_trial_command()[-1] == gpu_trials.__name__
    with simulate_gpu():
        gpu_trials.main(str(tmp_path / "verdict"), "cuda:0", "Simulated", "logarithm", "adam")
        with pytest.raises(RuntimeError, match="CUDA_DEVICE_ORDER"):
            gpu_trials.main(str(tmp_path / "verdict"), "cuda:0", "Another", "logarithm")
    assert (tmp_path / "verdict").read_text() == "used"


def test_auto_skips_a_device_that_pytorch_cannot_run(monkeypatch):
    def raise_no_kernel_image(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging")

    with simulate_gpu(), monkeypatch.context() as patch:
        patch.setattr(torch, "ones", raise_no_kernel_image)
        with pytest.warns(UserWarning, match="no kernel image"):
            assert TrainerSettings().select_device().type == "cpu"
        with pytest.raises(InputError, match="no kernel image"):
            TrainerSettings(accelerator="gpu").select_device()
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        patch.setattr(engine, "detect_device_error", lambda device: None if device.index else "too old")
        with pytest.warns(UserWarning, match="too old"):
            assert TrainerSettings().select_device().index == 1


def test_a_gpus_run_is_resumed_on_the_cpu_within_its_memory(monkeypatch, tmp_path):
    monkeypatch.setenv(gpu.OVERRIDE_VARIABLE, "0")
    cohort, sizes, run_chunk = create_small_cohort(), [], chunks.run_chunk
    on_gpu, on_cpu = (
        create_small_design(
            features="tangent", model="ridge", permutations=1, trainer={"accelerator": name, "precision": 64}
        )
        for name in ("gpu", "cpu")
    )
    expected = run_study(cohort, on_cpu, tmp_path / "whole")

    def interrupt_second_chunk(*arguments):
        sizes.append(len(arguments[4]))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return run_chunk(*arguments)

    monkeypatch.setattr(chunks, "run_chunk", interrupt_second_chunk)
    with simulate_gpu(), pytest.raises(KeyboardInterrupt):
        run_study(cohort, on_gpu, tmp_path / "run")
    run = run_study(cohort, on_cpu, tmp_path / "run", memory_gb=1e-4)
    assert sizes[1] > 1 and set(sizes[2:]) == {1}
    np.testing.assert_allclose(run.predictions["prediction"], expected.predictions["prediction"], atol=1e-8)
    provenance = run.config()["provenance"]
    assert provenance["device"] == "cuda+cpu" and provenance["gpus"][0]["card"] == "Simulated"
    assert any("on Simulated and a CPU" in warning for warning in run.metrics()["warnings"])
    assert list(provenance)[-1] == "format"


@pytest.mark.parametrize("package", ["features", "kernels", "models"])
def test_the_source_digest_covers_every_package_with_gpu_code(monkeypatch, tmp_path, package):
    monkeypatch.setattr(certification, "PACKAGE_DIRECTORY", tmp_path)
    hash_source_code = certification._hash_source_code.__wrapped__
    empty_digest = hash_source_code()
    (tmp_path / package).mkdir()
    (tmp_path / package / "kernel.py").write_text("TILE = 16")
    assert hash_source_code() != empty_digest
