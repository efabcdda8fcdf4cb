"""MMoE for the user's own Trainer."""

from collections.abc import Sequence
from typing import Any

from neuromtl.errors import InputError
from neuromtl.models.networks.architectures.mmoe import MMoENetwork
from neuromtl.models.networks.controls import TrainingControls
from neuromtl.models.networks.lightning_module import NetworkModule
from neuromtl.models.networks.mmoe import MMoE
from neuromtl.tasks import Task

DEFAULTS = MMoE().model_dump()


class MMoEModule(NetworkModule):
    """Multi-gate mixture of experts (``model=mmoe``): each task mixes shared experts through its own softmax gate.

    Args:
        experts: the number of experts. With 1, the network is a shared bottom.
        hidden: the number of units in each expert's single layer.
        tower: the number of units in each layer of a task's tower, the MLP that follows the experts.
        dropout: the dropout probability of the towers' first layer.
        standardize: scale each feature to zero mean and unit variance in the training set.
        seed: the seed of the initial weights. Defaults to the fold's if the DataModule sets the sizes, else random.
        width: the number of input features. Unless ``tasks`` is given too, both come from the DataModule.
        tasks: the tasks to predict.
        controls: the other keys of ``NetworkModule``, such as ``optimizer``.

    Example:
        ``L.Trainer(max_epochs=20).fit(MMoEModule(experts=12), AbideDataModule(locations, batch_size=64))``
    """

    def __init__(
        self,
        experts: int = DEFAULTS["experts"],
        hidden: int = DEFAULTS["hidden"],
        tower: Sequence[int] = DEFAULTS["tower"],
        dropout: float = DEFAULTS["dropout"],
        learning_rate: float = DEFAULTS["learning_rate"],
        standardize: bool = DEFAULTS["standardize"],
        seed: int | None = None,
        width: int | None = None,
        tasks: Sequence[Task | dict[str, Any]] | None = None,
        **controls: Any,
    ) -> None:
        sizes = {"experts": experts, "hidden": hidden, "tower": tower, "dropout": dropout}
        keys = TrainingControls.parse({**controls, "learning_rate": learning_rate}).model_dump()
        model = MMoE.parse({**sizes, **keys, "standardize": standardize})
        if len(model.grid()) > 1:
            raise InputError(f"MMoEModule({sizes}, {learning_rate=}): these take one value each. Pass no grid.")
        self.settings = model.list_variants()[0]
        parameters = self.settings.model_dump(include=set(sizes))
        keys = self.settings.model_dump(include=set(keys))
        super().__init__(MMoENetwork, parameters=parameters, standardize=model.standardize, seed=seed, **keys)
        self.initialize_layers(width, tasks)
        # A checkpoint's hyperparameters are the arguments of this constructor.
        self.hparams.update(parameters)
        del self.hparams["input"], self.hparams["parameters"]
        self._hparams_initial = dict(self.hparams)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Checkpoints of release 0.2 and earlier hold the weights outside ``network``.
        state = checkpoint["state_dict"]
        for name in [name for name in state if name.startswith("weights.")]:
            state[f"network.{name}"] = state.pop(name)
        super().on_load_checkpoint(checkpoint)
