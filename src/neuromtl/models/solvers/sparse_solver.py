"""Solves all fits of a sparse model with the back end for their device."""

from collections.abc import Callable
from contextlib import closing

from torch import Tensor

from neuromtl.fits import State
from neuromtl.models.base import Problem, Trained
from neuromtl.models.linear.base import RegressionBlocks
from neuromtl.models.solvers.options import SolverOptions
from neuromtl.models.solvers.proximal.backend import ProximalBackend
from neuromtl.models.solvers.results import FitResults

UNCONVERGED = "did not converge within model.max_steps"
FLOORED = "fit their training subjects almost exactly, where the root is smoothed"


class SparseSolver:
    """Solves sparse regressions. Call ``solve``, then use ``results``, ``get_state`` or ``create_trained``."""

    def __init__(self, problem: Problem, options: SolverOptions) -> None:
        self.options = options
        self.blocks = RegressionBlocks(problem, options.pooling)
        self.results = FitResults(problem)

    def solve(self, initial_weights: Tensor | None = None, progress: Callable[[float], None] | None = None) -> None:
        """Solve all fits from ``[task, feature]`` ``initial_weights`` or zeros. ``progress`` gets the fraction done."""
        arguments = (self.blocks, self.options, initial_weights, self.results)
        if self.options.uses_coordinate_descent(self.blocks.problem.device):
            from neuromtl.models.solvers.coordinate_descent.threaded import ThreadedBackend

            fractions = ThreadedBackend(*arguments).run()
        else:
            fractions = ProximalBackend(*arguments).run()
        with closing(fractions):
            for fraction in fractions:
                if progress:
                    progress(fraction)

    def get_state(self, fit_index: int) -> State:
        values = self.results.loaders[fit_index]()
        state = self.blocks.create_state(values["weights"], values["intercept"], values["offset"], values["scale"])
        state["gamma"] = values["gamma"]
        if self.options.form.root:
            state |= {"alpha": values["alpha"], "beta": values["beta"], "coupling": values["coupling"][0]}
        return state

    def create_trained(self, fit_count: int) -> Trained:
        """Return test scores, warning masks, objective curves and nonzero counts of the first ``fit_count`` fits."""
        results = self.results
        warnings = {UNCONVERGED: ~results.converged[:fit_count], FLOORED: results.floored[:fit_count]}
        curves = {"objective": results.stack_objectives()[:fit_count]}
        return Trained(results.scores[:fit_count], self.get_state, warnings, curves, results.nonzero_count[:fit_count])
