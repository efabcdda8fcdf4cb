# The centralized paper's regression problems (tasks task1, task2 ...). Needs no files.
name: synthetic
dataset: 3            # tasks x subjects x features: 1 is 30x1000x400, 2 is 50x1000x2000, 3 is 2x1000x400, 4 is 2x1000x2000
tasks: null           # these three override the data set's sizes
subjects: null        # in each task
features: null
relatedness: 0.0      # correlation between the tasks' weights: 0 is the paper's text, 1 makes them identical
noise_variance: 10.0  # the paper's N(0, 10); 100 reads that as an SD
seed: 0
