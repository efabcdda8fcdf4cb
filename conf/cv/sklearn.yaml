name: sklearn
splitter: ???  # a class such as GroupKFold or ShuffleSplit
parameters: null  # its keyword arguments, as in 'cv.parameters={n_splits:5}'
inner_folds: 5
train_sizes: null  # for a learning curve, as in 'cv.train_sizes=[40,80]'
