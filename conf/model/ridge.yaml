name: ridge
alpha: [0.01, 0.04, 0.12, 0.35, 1, 4, 30]  # times the sum of the features' variances
standardize: false
