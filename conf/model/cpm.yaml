name: cpm
threshold: 0.01  # an edge joins a network below this two-sided p-value; a list is a grid for the inner folds
networks: both   # or positive, or negative: that network alone
