name: pearson
combat: false     # harmonise sites within each fold
keep: [age, sex]  # whose effects ComBat keeps
confounds: []     # to regress out of every edge: age, sex, motion, volumes, minutes, dead_regions, site, or any column
covariates: []    # to add as inputs: the same
