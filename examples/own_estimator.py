"""A study with a pipeline, a search and a splitter of scikit-learn's."""

from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import neuromtl
from neuromtl.data.simulated import Simulated

cohort = Simulated(subjects=120, regions=16, effect=3).load()

# Each task gets its own copy, which is fitted to each fold's training subjects.
pipeline = make_pipeline(StandardScaler(), SelectKBest(), SVC(kernel="linear", C=0.1))
search = GridSearchCV(pipeline, {"selectkbest__k": [5, 30]}, cv=2)
design = neuromtl.Design("pearson", search, cv=StratifiedKFold(3, shuffle=True))
run = neuromtl.run_study(cohort, design, "runs/estimator")

print(run.scores)
print(run.metrics()["storage"])
