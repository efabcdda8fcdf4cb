"""From time series and a table in memory to cross-validated scores, edges and a report."""

import neuromtl
from neuromtl.data.simulated import Simulated

# Stand-ins for your own data: a [subject, volume, region] array, and a DataFrame with a row for each subject.
simulated = Simulated(subjects=100, regions=16, effect=3)
series, table = simulated.series(), simulated.table()

cohort = neuromtl.Cohort.from_arrays(series, table, target="case", site="site")
run = neuromtl.run_study(cohort, neuromtl.Design("tangent", "ridge"), "runs/arrays")

print(run.scores)
print(run.edges.nlargest(5, "pattern"))
print(f"Open {run.path / 'report.html'}")

# The run holds a model that was trained on everyone, for new scans.
print(neuromtl.load_model(run.path).predict(series[:3]))
