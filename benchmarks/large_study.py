"""Time each stage of the default study on a large simulated cohort, from one file per subject to the report.

``python -m benchmarks.large_study --subjects 50000 --directory DIR [key=value ...]`` runs any size. The scans and the
cache stay in ``DIR``, so a second run is cached. At 200 regions they take about 0.6 MB per subject. Memory is read from
Linux's ``/proc``: mapped pages belong to files, and the system evicts them when memory is short.
"""

import argparse
import pkgutil
import runpy
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

VOLUME_COUNT = 150
NETWORK_COUNT = 20
TRAIT_COUNT = 50
SITE_COUNT = 8
SAMPLING_SECONDS = 0.05
OTHER = "imports and other"
#: The function of each stage, under the name by which its caller finds it.
STAGES = {
    "tables and cache": "cli.loading.CommonKeys.load",
    "reading scans": "data.assembly.cohort_reader.read_connectomes",
    "duplicates": "data.assembly.cohort_reader.find_duplicates",
    "folds": "study.training_run.prepare_study",
    "digest": "study.training_run.compute_study_digest",
    "features, both models": "study.work_units.read_inputs",
    "fits": "study.work_units.run_within_memory",
    "edge patterns": "study.fitting.chunks.add_patterns",
    "fallback fit": "study.work_units.run_chunk",
    "saved fingerprints": "study.outputs.result_writer.TrainingScans.from_cohort",
    "statistics and tables": "study.scheduler.write_results",
    "report": "report.page.write_report",
}


def write_cohort(directory: Path, subject_count: int, region_count: int) -> None:
    """Write ``table.csv`` and one ``[volume, region]`` series per subject, holding one series in memory at a time.

    Regions load on latent networks. The loadings vary with the site, with noise specific to the subject, and with
    traits of decreasing strength, whose sum explains half of the variance of the target ``score``.
    """
    generator = np.random.default_rng(0)
    shape = (NETWORK_COUNT, region_count)

    def draw_normal(*size: int) -> np.ndarray:
        return generator.standard_normal(size, np.float32)

    site_loadings = 0.3 * draw_normal(*shape) + 0.05 * draw_normal(SITE_COUNT, *shape)
    trait_loadings = 0.06 * draw_normal(TRAIT_COUNT, *shape) / np.arange(1, TRAIT_COUNT + 1)[:, None, None] ** 0.5
    amplitudes = np.linspace(1, 4, region_count, dtype=np.float32)
    (directory / "scans").mkdir(parents=True, exist_ok=True)
    rows = []
    for index in range(subject_count):
        traits = draw_normal(TRAIT_COUNT)
        site = index % SITE_COUNT
        loadings = site_loadings[site] + np.tensordot(traits, trait_loadings, 1) + 0.15 * draw_normal(*shape)
        series = draw_normal(VOLUME_COUNT, NETWORK_COUNT) @ loadings + draw_normal(VOLUME_COUNT, region_count)
        np.save(directory / "scans" / f"sub-{index:06}.npy", (series * amplitudes).astype(np.float32))
        rows.append((f"sub-{index:06}", f"site{site}", traits.sum() / TRAIT_COUNT**0.5 + generator.normal()))
    pd.DataFrame(rows, columns=["subject", "site", "score"]).to_csv(directory / "table.csv", index=False)


class StageProfiler:
    """Accumulates each stage's CPU seconds, without those of stages nested in it, and its peak memory."""

    def __init__(self) -> None:
        self.stack = [OTHER]
        self.cpu_seconds: dict[str, float] = defaultdict(float)
        #: The peak anonymous, mapped and total resident GB of each stage.
        self.peaks: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
        self.last_time = time.process_time()

    def record_time(self) -> None:
        current_time = time.process_time()
        self.cpu_seconds[self.stack[-1]] += current_time - self.last_time
        self.last_time = current_time

    @contextmanager
    def measure_stage(self, name: str) -> Iterator[None]:
        self.record_time()
        self.stack.append(name)
        try:
            yield
        finally:
            self.record_time()
            self.stack.pop()

    def sample_memory(self) -> None:
        while True:
            status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
            sizes = [int(status[key].split()[0]) * 1024 / 1e9 for key in ("RssAnon", "RssFile", "VmRSS")]
            name = self.stack[-1]
            self.peaks[name] = np.maximum(self.peaks[name], sizes)
            time.sleep(SAMPLING_SECONDS)

    def create_table(self) -> pd.DataFrame:
        rows = {name: [seconds, *self.peaks[name]] for name, seconds in self.cpu_seconds.items()}
        table = pd.DataFrame(rows, ["CPU s", "anonymous GB", "mapped GB", "resident GB"]).T
        table.loc["total"] = [table["CPU s"].sum(), *table.max().iloc[1:]]
        return table


def profile_training(overrides: list[str]) -> pd.DataFrame:
    """Run ``train.py`` with ``overrides`` in this process, and return the CPU time and peak memory of each stage."""
    profiler = StageProfiler()
    threading.Thread(target=profiler.sample_memory, daemon=True).start()
    script = str(Path(__file__).parents[1] / "train.py")
    with ExitStack() as stack:
        for name, path in STAGES.items():
            target = f"neuromtl.{path}"
            stack.enter_context(patch(target, profiler.measure_stage(name)(pkgutil.resolve_name(target))))
        stack.enter_context(patch.object(sys, "argv", [script, *overrides]))
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as error:
            if error.code:
                raise
    profiler.record_time()
    return profiler.create_table()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_study", description=__doc__)
    parser.add_argument("--subjects", type=int, default=10_000)
    parser.add_argument("--regions", type=int, default=200)
    parser.add_argument("--directory", type=Path, help="keeps the scans and the cache; by default a temporary one")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="further arguments of train.py")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(options.directory or temporary).absolute() / f"{options.subjects}x{options.regions}"
        if not (directory / "table.csv").exists():
            write_cohort(directory, options.subjects, options.regions)
        data = {
            "table": directory / "table.csv",
            "files": directory / "scans" / "*.npy",
            "id": "subject",
            "site": "site",
            "target": "score",
            "orientation": "time_by_region",
        }
        overrides = ["data=table", *(f"data.{key}='{value}'" for key, value in data.items())]
        overrides += [f"cache_dir='{directory}/cache'", f"out='{temporary}/run'", *options.overrides]
        start_time = time.perf_counter()
        table = profile_training(overrides)
        print(f"{table.round(2).to_string()}\nWall time: {time.perf_counter() - start_time:.0f} s")


if __name__ == "__main__":
    main()
