"""Steps that turn connectomes into model inputs, each learned from training subjects only."""
