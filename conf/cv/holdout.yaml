# One locked test set. All other rows train, and the saved model is never trained on the test rows.
name: holdout
column: ???  # a column of the participants table, or site
test: ???    # its value, or list of values, that marks the test set
inner_folds: 5
train_sizes: null  # for a learning curve, as in 'cv.train_sizes=[40,80]'
