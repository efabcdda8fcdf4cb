# The run directory, and losses, progress and scores during training, in RUN/csv/.
name: csv
