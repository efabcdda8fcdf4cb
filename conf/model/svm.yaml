name: svm
C: [0.1, 0.5, 2, 10]  # over the sum of the features' variances; larger is less regularised
kernel: linear        # or rbf, whose saved model holds the training subjects' features
gamma: 0.25           # for rbf, over the sum of the features' variances
epsilon: 0.1          # for a continuous target, the unpenalised error, in its SDs
