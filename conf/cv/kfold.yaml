name: kfold
folds: 10
repeats: 1
inner_folds: 5
