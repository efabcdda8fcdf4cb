# The run directory, and its losses, progress and group-level results in Weights & Biases. See docs/wandb.md.
name: wandb
project: neuromtl
entity: null     # null is your default team
group: null      # null is the name of the sweep's directory, if there is one
tags: []
offline: false   # always offline without an API key
model: false     # also log the trained model, as an artifact
subjects: false  # also log predictions with their IDs, and the figures that show individuals
