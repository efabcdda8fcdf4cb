"""Cross-validate a model and train its final version. See ``python train.py --help``."""

from neuromtl.cli import train

if __name__ == "__main__":
    train()
