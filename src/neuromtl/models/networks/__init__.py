"""MMoE and its ablations: one network per fit, trained in batches of fits."""
