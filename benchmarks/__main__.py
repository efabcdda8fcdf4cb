import argparse
import json
import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.measure import HAS_GPU, Row, run_benchmark
from neuromtl.kernels.gpu import list_fast_paths

#: The benchmarks of each module. A name is both a value of ``--only`` and a function of that module.
MODULES = {
    "networks": ("mmoe", "finetune"),
    "modules": ("modules",),
    "sparse": ("path", "one_fit", "coupled", "nested"),
    "connectomes": ("tangent", "reading"),
    "formats": ("formats",),
    "cpm": ("cpm",),
    "default_study": ("default",),
    "targets": ("targets",),
    "biobank": ("biobank",),
    "features": ("features", "adjustments"),
    "commands": ("everyday", "many_fits", "large"),
}
BENCHMARKS = {name: module for module, names in MODULES.items() for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time neuromtl beside its peers.")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that everything runs")
    parser.add_argument("--only", action="append", choices=BENCHMARKS, metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    options = parser.parse_args()
    device = f"{torch.get_num_threads()} CPU threads"
    if HAS_GPU:
        kernels = ", ".join(list_fast_paths(torch.device("cuda", 0))) or "none"
        device = f"{torch.cuda.get_device_name()} (fast paths: {kernels}), {device}"
    hardware = f"{device}, {platform.machine()}, torch {torch.__version__}"
    rows: list[Row] = []
    for name in options.only or BENCHMARKS:
        Console(stderr=True).print(f"Running {name}")
        # A new process isolates the start-up time and peak memory of each benchmark.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows += pool.submit(run_benchmark, BENCHMARKS[name], name, options.quick).result()
        if options.json:
            options.json.write_text(json.dumps({"hardware": hardware, "rows": [asdict(row) for row in rows]}, indent=2))
    table = Table(
        "Work", "Peer", "Ours, s", "Peer, s", "Ratio", "Peak GB", "Quality: ours, peer", "Notes", title=hardware
    )
    for row in rows:
        table.add_row(*row.format_cells())
    Console().print(table)


if __name__ == "__main__":
    main()
