"""UPGrad (Quinton and Rey, 2024) through TorchJD."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor
from torchjd.aggregation import UPGradWeighting
from torchjd.linalg import DualConeProjector, PSDMatrix

#: Added to the diagonal of the Gram matrix after dividing it by its trace, as TorchJD's default projector does.
REGULARIZATION = 1e-4


class _LeastSquaresProjector(DualConeProjector):
    """Minimises v'Gv over v >= u by non-negative least squares. TorchJD's default needs quadprog, which is GPL."""

    def __call__(self, U: Tensor, G: PSDMatrix) -> Tensor:
        root = np.linalg.cholesky((G / G.trace()).numpy() + REGULARIZATION * np.eye(len(G))).T
        return U + torch.from_numpy(np.stack([nnls(root, -root @ bound)[0] for bound in U.numpy()]))


def compute_upgrad_factors(losses: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Return the ``[task]`` factors of ``losses`` whose weighted sum has UPGrad's gradient; all 1 without conflict."""
    gradients = (torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True) for loss in losses)
    jacobian = torch.stack([torch.cat([part.flatten() for part in gradient]) for gradient in gradients]).double()
    gram = (jacobian @ jacobian.T).cpu()
    if not 0 < gram.trace() < torch.inf:
        return torch.ones_like(losses)
    return UPGradWeighting(gram.new_ones(len(gram)), _LeastSquaresProjector())(gram).to(losses)
