# The keys of every network. A list of rates, sizes or mixup values is a grid for the inner folds.
optimizer: adam        # or adamw, sgd
learning_rate: 0.001
weight_decay: 0.0
momentum: 0.9          # for sgd
scheduler: none        # or cosine, linear, step, warmup_cosine
batch_size: 64
mixup: 0.0             # the parameter of mixup's Beta distribution; 0 is no mixup
task_weighting: equal  # or fixed, uncertainty, upgrad
task_weights: null     # factors of the tasks' losses, as in 'model.task_weights={asd:2}'
patience: null         # stop after this many epochs without a better validation loss
validation: 0.1        # with patience, the fraction of each training set that validates
batch_fits: auto       # train many fits in one computation: auto (where faster), true or false
