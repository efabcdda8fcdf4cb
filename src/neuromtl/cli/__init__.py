"""The commands. Nothing heavy is imported until a config has been composed, so that ``--help`` is quick."""

import gc
import sys
from collections.abc import Callable

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from neuromtl.cli import help_text, plug_ins, sweeping
from neuromtl.cli.jobs import USER_ERRORS, convert_config, format_error
from neuromtl.cli.quoting import quote_overrides
from neuromtl.cli.signals import exit_on_sigterm
from neuromtl.cli.study_file import register_study_files
from neuromtl.configs import CONFIG_DIRECTORY

#: The classes that a config may make Hydra instantiate, apart from its launchers, sweepers and logging handlers.
EXECUTION_WHITELIST = ("neuromtl.cli.sweeping.SweepStart",)


def train() -> None:
    """Run ``neuromtl-train`` or ``python train.py``."""

    def run_job(config: DictConfig) -> float | None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return sweeping.run_job(config)
        keys = convert_config(config)
        from neuromtl.cli.training import run

        return run(keys)

    with sweeping.manage_sweep(sys.argv[1:]):
        _run_command("train", run_job)


def evaluate() -> None:
    """Run ``neuromtl-evaluate`` or ``python evaluate.py``."""

    def run_job(config: DictConfig) -> None:
        keys = convert_config(config)
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            keys["out"] = HydraConfig.get().runtime.output_dir
        from neuromtl.cli.evaluating import run

        run(keys)

    _run_command("evaluate", run_job)


def _run_command(name: str, run_job: Callable[[DictConfig], float | None]) -> None:
    def run_task(config: DictConfig) -> float | None:
        # Hydra would print a traceback.
        try:
            with exit_on_sigterm():
                return run_job(config)
        except USER_ERRORS as error:
            sys.exit(f"Error: {format_error(error)}")

    # Imports create half a million long-lived objects. Scanning them would add a third to the import time.
    gc.set_threshold(600_000)
    original_argv = sys.argv
    help_text.register_resolvers(CONFIG_DIRECTORY)
    try:
        sweeping.check_extras(original_argv)
        if name == "evaluate":
            help_text.check_cohort_named(original_argv[1:])
        for group, option in help_text.parse_selected_options(CONFIG_DIRECTORY, original_argv[1:]):
            plug_ins.register_plug_in_options(group, option)
        arguments = sweeping.add_multirun_mode(register_study_files(original_argv[1:], name))
        sys.argv = [original_argv[0], *quote_overrides(arguments)]
        hydra.main(config_path=str(CONFIG_DIRECTORY), config_name=name, execution_whitelist=EXECUTION_WHITELIST)(
            run_task
        )()
    except USER_ERRORS as error:
        sys.exit(f"Error: {format_error(error)}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to resume.")
    finally:
        sys.argv = original_argv
