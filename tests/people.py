"""Simulated people with individual connectomes, for generating repeated scans."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from neuromtl.data.regions.atlas import Regions
from neuromtl.data.sources.arrays import from_scans


class People:
    """Three common networks and a mixing matrix per person. The coupling of regions 0 to 5 depends on ``score``."""

    def __init__(self, count, regions=50, individuality=0.04, volumes=150):
        random = np.random.default_rng(0)
        self.volumes, self.loadings = volumes, 0.5 * random.normal(size=(3, regions))
        self.mixing = np.eye(regions) + individuality * random.normal(size=(count, regions, regions))
        self.score = random.normal(size=count).round(3)
        self.centres = random.uniform(-60, 60, (regions, 3))

    def simulate_scan(self, person, visit=0, regress_global=False, volumes=None):
        random, volumes = np.random.default_rng([person, visit, 1]), (volumes or self.volumes) + 1
        x = random.normal(size=(volumes, 3)) @ self.loadings + random.normal(size=(volumes, len(self.centres)))
        x[:, :6] += max(0.1, 1 + 0.4 * self.score[person]) * random.normal(size=(volumes, 1))
        x = (x[1:] + x[:-1]) @ self.mixing[person]
        x -= x.mean(0)
        if regress_global:
            mean = x.mean(1, keepdims=True)
            x -= mean @ (mean.T @ x) / (mean.T @ mean)
        return x

    def create_cohort(self, people, prefix="sub", order=slice(None), **scan_options):
        scans = [self.simulate_scan(person, **scan_options)[:, order] for person in people]
        cohort = from_scans(scans, orientation="time_by_region")
        ids = [f"{prefix}{person:03d}" for person in people]
        names = [f"{prefix} {number}" for number in range(len(cohort.regions))]
        return replace(
            cohort.replace_input(regions=Regions(tuple(names), self.centres[order], atlas=prefix)),
            subjects=cohort.subjects.assign(subject=ids, group=ids, cohort=prefix),
            inclusion_table=cohort.inclusion_table.assign(subject=ids, cohort=prefix),
        )

    def write_files(self, directory, people, ids=None, name="{}.tsv", form=np.asarray, header=(), **columns):
        """Write ``table.csv`` and ``scans/`` in ``directory``, and return the keys of ``data=table``."""
        (scans := Path(directory, "scans")).mkdir(parents=True, exist_ok=True)
        ids = ids or [f"sub-{person:03d}" for person in people]
        for subject, person in zip(ids, people, strict=True):
            values = form(self.simulate_scan(person))
            np.savetxt(scans / name.format(subject), values, "%.6f", "\t", header="\t".join(header), comments="")
        table = pd.DataFrame({"participant_id": ids, "score": self.score[list(people)], **columns})
        table.to_csv(Path(directory, "table.csv"), index=False)
        return {"table": f"{directory}/table.csv", "files": f"{scans}/*", "target": "score"}


def format_overrides(keys):
    return ["data=table", *(f"data.{key}={value}" for key, value in keys.items())]
