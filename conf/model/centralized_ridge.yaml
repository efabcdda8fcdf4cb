name: centralized_ridge
alpha: [0.015, 0.06, 0.25, 0.5, 1, 4, 16]  # times the sum of the features' variances
coupling: [0, 0.5, 0.85, 1]  # between tasks that measure one quantity: 0 fits them separately, and 1 pools them
# Prior variances of a task's weights on other scores. Held-out training subjects weigh them, and 0 alone is no transfer.
sharing: [0, 0.04, 0.25]  # for the study's other targets
lending: [0, 0.03]        # for the tasks of pretrained=RUN
solver: auto  # exact, or iterative: no Gram matrix, for large cohorts. auto chooses by the size of the study
