# wandb sweep --project neuromtl dashboards/sweep.yaml, and then the wandb agent command that it prints.
program: train.py
method: bayes
run_cap: 20
metric:
  name: inner_score  # never test_score: a search would fit the test folds
  goal: maximize
parameters:
  model.experts: {distribution: int_uniform, min: 2, max: 8}
  model.dropout: {distribution: uniform, min: 0.0, max: 0.7}
  model.learning_rate: {distribution: log_uniform_values, min: 0.0001, max: 0.01}
# Add your experiment and data keys. Leave out `out`, so that each trial gets a folder of its own under runs/.
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - logger=wandb
  - inner_score=true
  - ${args_no_hyphens}
