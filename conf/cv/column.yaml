name: column
column: ???  # the column of the participants table that names each fold
inner_folds: 5
train_sizes: null  # for a learning curve, as in 'cv.train_sizes=[40,80]'
