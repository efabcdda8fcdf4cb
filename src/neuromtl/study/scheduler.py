"""Runs the work units of a study: sharding, locking, resuming, progress and timing."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from neuromtl.models.engine import Engine
from neuromtl.statistics.serialization import to_json
from neuromtl.study.devices import Executor, list_device_warnings, use_device
from neuromtl.study.fitting.chunks import plan_chunks
from neuromtl.study.outputs.result_writer import write_results
from neuromtl.study.outputs.storage import is_state_valid
from neuromtl.study.run_folder import RunFolder
from neuromtl.study.work_units import FoldChunkUnit, LesionUnit, Study, WorkUnit, create_work_units, load_results
from neuromtl.study.workload import estimate_split_cost


def create_plan(study: Study, engine: Engine, max_chunk_size: int | None, shard_count: int) -> dict[str, Any]:
    """Return ``{"memory": limit in bytes, "chunks": each chunk's indices into study.splits}``, for resuming the run."""
    max_chunk_size = max_chunk_size or max(1, len(study.splits) // shard_count)
    chunks = plan_chunks(study.cohort, study.design, study.splits, engine, max_chunk_size)
    return {"memory": engine.memory, "chunks": chunks}


@dataclass(frozen=True)
class Scheduler:
    """Runs one process's share of the work units of ``run``: shard ``shard`` of ``shard_count``, or all if None."""

    study: Study
    run: RunFolder
    shard: int | None
    shard_count: int
    on_unit_finished: Callable[[WorkUnit, Any], None]
    say: Callable[[str], None] | None

    def run_shard(self, engine: Engine, start_time: float, load_seconds: float) -> None:
        """Run this shard's work units that lack a valid checkpoint. If all shards are done, write the results."""
        # Rounding depends on which fits are in one chunk, so resumed runs and shards follow the first recorded plan.
        plan = self.run.config()["provenance"]["plan"]
        engine = replace(engine, memory=min(engine.memory, plan["memory"]))
        units = create_work_units(self.study, self.run, plan["chunks"])
        shard_units = [unit for unit in units if self.shard is None or unit.index % self.shard_count == self.shard]
        bounds = [0.0, *accumulate(map(self._estimate_unit_cost, shard_units))]
        with use_device(self.run, engine.device, self.say) as execute:
            for unit, (start, stop) in zip(shard_units, pairwise(bounds), strict=True):
                unit_engine = engine.rescale_progress(start / bounds[-1], stop / bounds[-1])
                if not self.run.complete and not is_state_valid(unit.path):
                    self._run_unit(unit, unit_engine, execute)
                unit_engine.progress(1.0)
            self.study.inputs = None
            with self.run.lock():
                if not self.run.complete and all(is_state_valid(unit.path) for unit in units):
                    self._finish_run(units, start_time, load_seconds)

    def _estimate_unit_cost(self, unit: WorkUnit) -> float:
        """Return the run time of ``unit``, relative to an outer fold without permutations."""
        if isinstance(unit, FoldChunkUnit):
            return sum(estimate_split_cost(self.study.design, split) for split in unit.splits)
        if isinstance(unit, LesionUnit):
            # A network alone has few edges, so its folds are fast.
            return 1 + (unit.lesion.lesion == "without") * sum(split.role == "score" for split in self.study.splits)
        return 1

    def _run_unit(self, unit: WorkUnit, engine: Engine, execute: Executor) -> None:
        result = execute(partial(unit.run, engine))
        with self.run.lock():
            # Another process may have completed the run and removed its checkpoints.
            if not self.run.complete:
                unit.save(result)
        self.on_unit_finished(unit, result)

    def _finish_run(self, units: list[WorkUnit], start_time: float, load_seconds: float) -> None:
        merged, lesions = load_results(units)
        metrics = write_results(self.study.cohort, self.study.targets, self.study.design, merged, lesions, self.run)
        warnings = metrics.warnings + list_device_warnings(self.run.config()["provenance"])
        seconds = dict(merged.seconds)
        if lesions:
            seconds["lesions"] = sum(state.get("seconds", 0.0) for state in lesions.values())
        # In a resumed or sharded run, the units' durations add up to more than this process's.
        total = load_seconds + max(time.perf_counter() - start_time, sum(seconds.values()))
        seconds = {"load": load_seconds, **seconds, "total": total}
        self.run.finish(to_json(replace(metrics, warnings=warnings, seconds=seconds)))
