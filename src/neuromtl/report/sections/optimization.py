"""The sentences of the methods paragraph on how a neural network was trained."""

from collections.abc import Iterator, Mapping
from typing import Any

from neuromtl.statistics.findings import join_names

OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "stochastic gradient descent"}
SCHEDULERS = {
    "cosine": "The learning rate followed a cosine decay.",
    "linear": "The learning rate decayed linearly.",
    "step": "The learning rate was divided by 10 after each third of the epochs.",
    "warmup_cosine": "The learning rate rose over the first tenth of the epochs, and then followed a cosine decay.",
}
TASK_WEIGHTINGS = {
    "uncertainty": "The tasks' losses were weighted by their learned uncertainty (Kendall et al., 2018).",
    "upgrad": "The tasks' gradients were combined by UPGrad (Quinton and Rey, 2024).",
}


def describe_optimization(model: Mapping[str, Any], texts: Mapping[str, str], epoch_count: int) -> Iterator[str]:
    """Yield sentences on the training of the config ``model``, whose formatted values are ``texts``."""
    details = [f"learning rate {texts['learning_rate']}"]
    if model["optimizer"] == "sgd":
        details.append(f"momentum {texts['momentum']}")
    if model["weight_decay"]:
        details.append(f"weight decay {texts['weight_decay']}")
    details.append(f"batches of {texts['batch_size']}")
    stopping = f", or until {model['patience']} epochs did not lower the validation loss" if model["patience"] else ""
    optimizer = OPTIMIZERS[model["optimizer"]]
    yield f"It was trained with {optimizer} ({', '.join(details)}) for {epoch_count} epochs{stopping}."
    if model["scheduler"] in SCHEDULERS:
        yield SCHEDULERS[model["scheduler"]]
    if model["mixup"]:
        yield f"Minibatches were augmented by mixup (Zhang et al., 2018), with a Beta parameter of {texts['mixup']}."
    if model["task_weights"]:
        factors = join_names([f"{weight:g} for {task}" for task, weight in model["task_weights"].items()])
        yield f"The loss was multiplied by {factors}."
    if model["task_weighting"] in TASK_WEIGHTINGS:
        yield TASK_WEIGHTINGS[model["task_weighting"]]
