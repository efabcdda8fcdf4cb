"""Apply a saved model to a cohort. See ``python evaluate.py --help``."""

from neuromtl.cli import evaluate

if __name__ == "__main__":
    evaluate()
