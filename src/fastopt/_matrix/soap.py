"""SOAP: Adam in the eigenbases of each matrix's gradient covariances."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from fastopt._docstrings import inherit_parameters
from fastopt._matrix.eigenbases import Eigenbases
from fastopt._optimizer import LearningRate, Optimizer
from fastopt._presets import make_unsupported_presets
from fastopt._spec import (
    SQUARE_AVG,
    VELOCITY,
    Count,
    Eps,
    FixedAfterFirstStep,
    Fraction,
    MatrixSpec,
    PositiveCount,
    fused,
)
from fastopt.optimizers import Adam, NAdam

FOR_MATRICES = MatrixSpec(
    Eigenbases(),
    kernel=lambda values: (NAdam if values["nesterov"] else Adam)._spec.kernel,
    states=(SQUARE_AVG, VELOCITY),
    constants={"momentum_decay": math.inf, "avoids_blas": False},
)


@inherit_parameters(Adam)
@fused("adam", SQUARE_AVG, VELOCITY, for_matrices=FOR_MATRICES, lr_factor=0.7)
@dataclass(eq=False, repr=False, slots=True)
class SOAP(Optimizer):
    """SOAP: Adam in the eigenbases of each matrix's gradient covariances.

    For a matrix ``w`` with gradient ``g``::

        L = beta2 * L + (1 - beta2) * g @ g.T  # its eigenvectors are the columns of U
        R = beta2 * R + (1 - beta2) * g.T @ g  # its eigenvectors are the columns of V
        w -= lr * U @ adam_direction(U.T @ g @ V) @ V.T

    The state is Adam's ``velocity`` and ``square_avg``, stored in the eigenbases, ``left_avg`` (L),
    ``left_basis`` (U), ``right_avg`` (R) and ``right_basis`` (V). Complex matrices use the
    conjugate transpose.

    Pass the whole model. Matrices and the weights of 2-D convolutions get this update. Other
    arrays get `Adam` with the same learning rate, unless a group sets ``"output_axis"`` or
    ``"stacked"`` for them.

    Parameters
    ----------
    beta2 : float, default 0.95
        Decay rate of the second moment, and of ``L`` and ``R``, in [0, 1).
    nesterov : bool, default True
        For matrices, use the direction of ``NAdam.like("optax")``. The paper uses Adam's (False).
    renew_every : int, default 48
        Maximum number of steps between updates of ``U`` and ``V``. The interval starts at 1 and
        grows with the step count. ``L`` and ``R`` are updated on every fourth step, or more often
        while the interval is below 16.
    longest_axis : int, default 400
        Length of the longest axis that gets an eigenbasis. An eigenbasis for an axis of length
        ``n`` costs ``2 * n**2`` elements of state, and ``4 * n`` operations per weight and step.
        A matrix with no eigenbasis gets the plain direction that `nesterov` selects. It cannot
        change after the first step.

    Notes
    -----
    The default betas and Nesterov momentum need fewer steps than the paper's settings. The
    differences from the authors' code are:

    - The first step updates the weights, and the eigenbases include the current gradient.
    - An eigenbasis update transforms the second moment as a variance, instead of permuting it.
    - For a matrix, `eps` is raised above the rounding error of ``U.T @ g @ V``.
    - A gradient whose squares could overflow is scaled down.

    References
    ----------
    Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.

    Examples
    --------
    Without Nesterov momentum, the first update is the orthogonal matrix nearest to the gradient:

    >>> w = np.zeros((2, 2))
    >>> fastopt.SOAP(lr=1.0, nesterov=False).step(w, np.array([[1.0, -4.0], [4.0, 5.0]]))
    >>> w.round(3)
    array([[-0.6,  0.8],
           [-0.8, -0.6]])
    """

    lr: LearningRate = 0.003
    beta1: Fraction = 0.95
    beta2: Fraction = 0.95
    eps: Eps = None
    _: KW_ONLY
    eps_mode: Literal["inside", "outside", "hat"] = "inside"
    nesterov: bool = True
    renew_every: PositiveCount = 48
    longest_axis: Annotated[
        Count, FixedAfterFirstStep("the axes with a basis are already chosen")
    ] = 400

    _presets = make_unsupported_presets(
        "other implementations skip the first step and update the eigenbases differently. "
        "SOAP(lr, nesterov=False, renew_every=10, longest_axis=10_000) is closest to the paper's"
    )
