"""Loading of the cohort that a config names, for both commands."""

from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from rich.console import Console
from rich.text import Text

from neuromtl.components import Settings
from neuromtl.data.checks.overview import describe_cohort
from neuromtl.data.cohort import Cohort, Locations, Source


class CommonKeys(Settings):
    data_root: str
    cache_dir: str | None
    out: str | None

    def get_output_directory(self) -> Path | None:
        return None if self.out is None else Path(self.out).expanduser()

    def load(
        self, source: Source, console: Console, stage: str = "fit", detailed: bool = False, lightning: bool = False
    ) -> Cohort:
        """Return the cohort of ``source`` and print its checks. ``stage="predict"`` keeps subjects without a target.

        With ``lightning``, a DataModule reads it. Otherwise Lightning is not imported.
        """
        cache = Path(self.cache_dir).expanduser() if self.cache_dir else user_cache_path("neuromtl")
        locations = Locations(Path(self.data_root).expanduser(), cache)
        if lightning:
            from neuromtl.data.modules import CohortDataModule

            data = CohortDataModule(source, locations)
            data.prepare_data()
            data.setup(stage)
            cohort = data.cohort
        else:
            source.prepare(locations)
            cohort = source.load(locations, stage == "predict")
        for note in (*cohort.notes, *describe_cohort(cohort, detailed)):
            console.print(Text(note), soft_wrap=True)
        return cohort

    def describe_config(self, source: Source) -> dict[str, Any]:
        """Return the config to store in the run directory."""
        return {**self.model_dump(mode="json"), "data": source.describe()}
