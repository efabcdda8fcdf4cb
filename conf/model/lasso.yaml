name: lasso
gamma: [0.6, 0.35, 0.2, 0.12, 0.07, 0.04, 0.02]  # one value, or a grid for the inner folds
relative: true     # gamma is a fraction of the smallest gamma that zeroes every weight
standardize: true  # one scale for each feature, pooled over tasks
tolerance: 0.001   # duality gap, relative to the objective
max_steps: 5000
