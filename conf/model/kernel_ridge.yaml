name: kernel_ridge
alpha: [0.01, 0.1, 0.5, 4]  # times the mean diagonal of the centred kernel
kernel: rbf                 # its saved model holds the training subjects' features; linear is model=ridge
gamma: [0.1, 0.5]           # over the sum of the features' variances
