name: logistic
C: [1, 10, 100, 1000]  # over the sum of the features' variances; larger is less regularised
