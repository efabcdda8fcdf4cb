"""ABIDE I and ADHD-200 as one cohort with two tasks."""

from typing import ClassVar, Self

from pydantic import model_validator

from neuromtl.configs import read_default
from neuromtl.data.assembly.alignment import Align, join_cohorts
from neuromtl.data.assembly.filtering import filter_cohort
from neuromtl.data.assembly.targets import TargetedSource
from neuromtl.data.checks.quality import Quality
from neuromtl.data.cohort import Cohort, Locations
from neuromtl.data.participants.column_tasks import create_no_match_error, match_columns
from neuromtl.data.sources.abide import Abide
from neuromtl.data.sources.adhd200 import Adhd200


class AbideAdhd200(TargetedSource, Quality):
    """ABIDE and ADHD-200 as tasks ``asd`` and ``adhd``. ``align`` sets how their two CC200 atlases are matched."""

    name: ClassVar[str] = "abide_adhd200"

    align: Align = read_default("data/abide_adhd200", "align")
    query: str | None = None
    abide: Abide = Abide()
    adhd200: Adhd200 = Adhd200()

    @model_validator(mode="after")
    def _check_single_input(self) -> Self:
        if self.abide.inputs:
            raise ValueError("data=abide_adhd200 takes one input; remove data.abide.inputs.")
        if self.abide.covariates or self.adhd200.covariates:
            raise ValueError("data=abide_adhd200 takes one list of covariates for both cohorts; set data.covariates.")
        return self

    def prepare(self, locations: Locations) -> None:
        # ADHD-200 first: its absence must be reported before ABIDE's long download.
        self.adhd200.prepare(locations)
        self.abide.prepare(locations)

    def load(self, locations: Locations, predicting: bool = False) -> Cohort:
        keys = (*TargetedSource.model_fields, *Quality.model_fields)
        overrides = {key: value for key in keys if (value := getattr(self, key)) and key != "covariates"}
        sources = [source.model_copy(update=overrides) for source in (self.abide, self.adhd200)]
        for source in sources:
            source._allows_absent_columns = bool(self.targets or self.auxiliary)
        cohort = join_cohorts([source.load(locations, predicting) for source in sources], self.align)
        columns = list(cohort.columns.columns)
        names = [*columns, *cohort.format_metadata().columns, *(task.name for task in cohort.tasks)]
        for key in () if predicting else ("targets", "auxiliary"):
            for entry in getattr(self, key) or ():
                if not match_columns(entry, names):
                    raise create_no_match_error(key, entry, "either table", columns)
        # The query reads both tables as one, so that it may name a site or a column that only one has.
        cohort = filter_cohort(cohort, self.query, Quality(), predicting)
        codes = {key: sum((getattr(source, key) or () for source in sources), ()) for key in ("missing", "extremes")}
        return self.model_copy(update=codes).add_covariates(cohort, predicting)
